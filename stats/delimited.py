"""Splits delimited text into a header and columns of cells."""

import collections
import concurrent.futures
import dataclasses
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.csv

from .arrays import Ints
from .errors import TableError
from .text_rows import SAMPLE_ROWS, Row, filled, find_delimiter, split_rows

_LOG = logging.getLogger(__name__)

pc: Any = pyarrow.compute  # Its functions are made on import, where no type checker sees them.
Texts: TypeAlias = Any  # An Arrow array of strings.

_DELIMITERS = "\t;,|"  # The first wins a tie: a comma is the likeliest to stand inside a cell.
_SAMPLE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 22
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_COMMENT = re.compile(rb"(?<![^\r\n])#(?!N/A|DIV/0!|NUM!|VALUE!)[^\r\n]*")  # Those are a spreadsheet's cells.
_LEADING_COMMENTS = re.compile(rb"(?:\s*#[^\r\n]*)+")
_UNIT = re.compile(r"[-–—%]*|\[\D*\]|\(\D*\)")

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class Cells:
    header: list[str]
    columns: list[Texts]  # Without the space around each cell.
    lines: Ints
    delimiter: str

    def rows(self) -> list[tuple[str, ...]]:
        return list(zip(*(column.to_pylist() for column in self.columns), strict=True))

    def without(self, rows: Sequence[int] | Ints) -> "Cells":
        if len(rows) == 0:
            return self
        stays = np.ones(len(self.lines), bool)
        stays[rows] = False
        return Cells(self.header, [column.filter(stays) for column in self.columns], self.lines[stays], self.delimiter)


def split_cells(data: bytes) -> Cells:
    """Finds the delimiter and the header of a table, which is valid UTF-8, and splits the rows under it."""
    data = _without_comments(data) if b"#" in data else data
    delimiter = _delimiter(data)
    sample = _sample(data, delimiter)
    if not sample:
        raise TableError("the file is empty.")
    if delimiter == "," and _is_one_column(sample):
        delimiter = "\t"
    head = _head(data, delimiter)
    start = _header_position(head)
    header_line, header = head[start][0], [name.strip() for name in head[start][1]]
    if all(_NUMBER.fullmatch(name) for name in header if name):
        raise TableError(f"line {header_line} holds only numbers. Add a header that names the columns.")
    if start:
        _LOG.info("Taking line %d as the header, and what is above it as a title.", header_line)

    header = header[: max(position for position, name in enumerate(header) if name) + 1]
    body = _regular_body(data, delimiter, head[start + 1][0], len(header)) if head[start + 1 :] else None
    columns, lines = body or _any_body(data, delimiter, header_line, len(header))
    names = [name or f"column {position + 1}" for position, name in enumerate(header)]
    cells = Cells(names, list(map(_trimmed, columns)), lines, delimiter)
    cells = cells.without(_rows_where(cells, lambda _: ""))
    cells = cells.without(_rows_where(cells, header.__getitem__))  # Files that were joined end to end repeat it.
    if len(cells.lines) > 1 and all(_UNIT.fullmatch(column[0].as_py()) for column in cells.columns):
        _LOG.info("Leaving out line %d, which holds only units or dashes.", cells.lines[0])
        cells = cells.without([0])
    if len(cells.lines) == 0:
        raise TableError(f"there are no rows under the header on line {header_line}.")
    return cells


def in_threads(function: Callable[[Any], _Result], items: Sequence[Any]) -> list[_Result]:
    """Arrow computes without Python's lock. The items are its arrays; small ones are not worth a thread."""
    if sum(item.nbytes for item in items) < _SAMPLE_BYTES:
        return list(map(function, items))
    with concurrent.futures.ThreadPoolExecutor(pa.cpu_count()) as pool:
        return list(pool.map(function, items))


def _as_one_cell(data: memoryview) -> Any:
    """An Arrow array that holds the bytes, without a copy."""
    ends = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, ends, pa.py_buffer(data)])


def _delimiter(data: bytes) -> str:
    return find_delimiter(_DELIMITERS, lambda candidate: _sample(data, candidate)) or "\t"


def _without_comments(data: bytes) -> bytes:
    """Empties the lines that begin with #, but for those that may be the header, or a row whose label begins so."""
    bare = _COMMENT.sub(b"", data[:_SAMPLE_BYTES])
    delimiter = _delimiter(bare)
    rows = [cells for _, cells in _sample(bare, delimiter)]
    if not rows:
        return data
    width = collections.Counter(map(len, rows)).most_common(1)[0][0]

    def has_numbers(cells: Sequence[str]) -> bool:
        return any(_NUMBER.fullmatch(cell.strip()) for cell in cells)

    has_header = not has_numbers(rows[0]) and any(map(has_numbers, rows))
    begins_with_numbers = len(rows) > 1 and all(has_numbers(cells[:1]) for cells in rows[1:])
    leading = _LEADING_COMMENTS.match(data)
    top = leading.end() if leading else 0

    def emptied(comment: re.Match[bytes]) -> bytes:
        line = comment[0]
        fits = not line.startswith(b"#{") and [len(cells) for _, cells in _sample(line, delimiter)] == [width]
        if comment.end() <= top:
            return line if fits and comment.end() == top and not has_header else b""
        ends_a_quoted_cell = line.count(b'"') % 2 == 1
        return line if ends_a_quoted_cell or (fits and not begins_with_numbers) else b""

    return _COMMENT.sub(emptied, data)


def _regular_body(data: bytes, delimiter: str, first_line: int, width: int) -> tuple[list[Texts], Ints] | None:
    """Splits the rows by Arrow, ten times as fast. None unless each line is one whole row, quoted by the rules."""
    start = sum(map(len, data[:_SAMPLE_BYTES].splitlines(keepends=True)[: first_line - 1]))
    has_quotes = b'"' in data
    if start >= _SAMPLE_BYTES or (has_quotes and not _keeps_quoting_rules(data, start, delimiter)):
        return None
    names = [str(place) for place in range(width)]
    arrow: Any = pyarrow.csv
    try:
        table = arrow.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:]),
            arrow.ReadOptions(column_names=names, block_size=_BLOCK_BYTES, use_threads=len(data) > _BLOCK_BYTES),
            arrow.ParseOptions(delimiter=delimiter, quote_char='"' if has_quotes else False, ignore_empty_lines=False),
            arrow.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return table.columns, first_line + np.arange(len(table))


def _keeps_quoting_rules(data: bytes, start: int, delimiter: str) -> bool:
    """Arrow lets an unclosed quote pass. No cell may span lines, so blocks of lines are checked side by side."""
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{delimiter}\r\n]*)'
    pattern = rf"\A(?:{cell}[{delimiter}\r\n])*{cell}\z"
    cuts = [start]
    while cuts[-1] < len(data):
        cuts.append(data.find(b"\n", cuts[-1] + _BLOCK_BYTES) + 1 or len(data))
    blocks = [_as_one_cell(memoryview(data)[first:end]) for first, end in itertools.pairwise(cuts)]
    return all(in_threads(lambda block: pc.match_substring_regex(block, pattern)[0].as_py(), blocks))


def _any_body(data: bytes, delimiter: str, header_line: int, width: int) -> tuple[list[Texts], Ints]:
    body = [(line, cells) for line, cells in _all_rows(data, delimiter) if line > header_line]
    for line, cells in body:
        if len(cells) != width and (len(cells) < width or filled(cells[width:])):
            raise TableError(
                f"line {line} has {len(cells)} cells, but the header on line {header_line} names {width}. "
                f"Complete or remove the line, and put quotes around any cell that holds {delimiter!r}."
            )
    columns = [pa.array([cells[place] for _, cells in body], pa.large_string()) for place in range(width)]
    return [pa.chunked_array([column]) for column in columns], np.array([line for line, _ in body], int)


def _trimmed(column: Texts) -> Texts:
    def trimmed(chunk: Texts) -> Texts:
        # Spares the copy where every byte is visible ASCII. As signed numbers, all others are at most a space.
        is_bare = np.frombuffer(chunk.buffers()[2], np.int8).min(initial=127) > ord(" ")
        return chunk if is_bare else pc.utf8_trim_whitespace(chunk)

    return pa.chunked_array(in_threads(trimmed, column.chunks), column.type)


def _rows_where(cells: Cells, wanted: Callable[[int], str]) -> Ints:
    """The rows whose cell in each column is the one that is `wanted` there."""
    rows = np.flatnonzero(np.array(pc.equal(cells.columns[0], wanted(0))))
    for place, column in enumerate(cells.columns):
        if len(rows):
            rows = rows[np.array(pc.equal(column.take(rows), wanted(place)))]
    return rows


def _head(data: bytes, delimiter: str) -> list[Row]:
    """The first rows, as the whole file would give them."""
    if len(data) > _SAMPLE_BYTES and (delimiter != "\t" or b'"' not in data):
        rows = list(itertools.islice(_rows(data[:_SAMPLE_BYTES], delimiter, strict=False), SAMPLE_ROWS + 1))
        if len(rows) > SAMPLE_ROWS:
            return rows[:SAMPLE_ROWS]
    return _all_rows(data, delimiter)[:SAMPLE_ROWS]


def _rows(data: bytes, delimiter: str, *, strict: bool, quotes: bool = True) -> Iterator[Row]:
    lines = io.TextIOWrapper(io.BytesIO(data), "utf-8", "ignore", newline="")  # A sample may end inside a character.
    return (row for row in split_rows(lines, delimiter, quotes=quotes, strict=strict) if filled(row[1]))


def _sample(data: bytes, delimiter: str) -> list[Row]:
    rows = _rows(data[:_SAMPLE_BYTES], delimiter, strict=False, quotes=delimiter != "\t")
    return list(itertools.islice(rows, SAMPLE_ROWS))


def _all_rows(data: bytes, delimiter: str) -> list[Row]:
    if delimiter != "\t":
        return list(_rows(data, delimiter, strict=True))
    # TSV is written with quoting or without. Without, a sentence's opening quote would swallow whole rows.
    try:
        rows = list(_rows(data, delimiter, strict=True))
        if b'"' not in data or not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    except TableError:
        pass
    return list(_rows(data, delimiter, strict=True, quotes=False))


def _is_one_column(sample: list[Row]) -> bool:
    """A name over numbers, whose commas can only be part of them."""
    (_, first), *rest = sample
    split = (",".join(cells) for _, cells in rest if len(cells) > 1)
    return len(first) == 1 and all(map(_NUMBER.fullmatch, split))


def _header_position(sample: list[Row]) -> int:
    """The first row of words that names every column with data; failing that, the first with two cells."""
    places = [{position for position, cell in enumerate(cells) if cell.strip()} for _, cells in sample]
    used = set().union(*places[len(places) // 2 :])
    if len(used) < 2:
        return 0
    for position, (_, cells) in enumerate(sample):
        # pandas leaves the column of its index, the first, without a name.
        if len(places[position]) > 1 and places[position] >= used - {min(used)}:
            has_numbers = any(_NUMBER.fullmatch(cell.strip()) for cell in cells)
            if not has_numbers:
                return position
            break
    return next((position for position, cells in enumerate(places) if len(cells) > 1), 0)
