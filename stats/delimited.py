"""Splits delimited text into a header and rows of cells."""

import collections
import csv
import dataclasses
import io
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .errors import TableError

_LOG = logging.getLogger(__name__)

_DELIMITERS = "\t;,|"  # The first wins a tie: a comma is the likeliest to stand inside a cell.
_SAMPLE_ROWS = 200
_TOTALS = ("total", "totals", "grand total")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")

_Row: TypeAlias = tuple[int, tuple[str, ...]]  # the number of its line, and its cells


@dataclasses.dataclass(frozen=True)
class Cells:
    header: list[str]
    rows: list[tuple[str, ...]]
    lines: list[int]
    delimiter: str


def split_cells(text: str) -> Cells:
    delimiter = max(_DELIMITERS, key=lambda candidate: _agreeing_rows(_sample(text, candidate)))
    sample = _sample(text, delimiter)
    if not sample:
        raise TableError("the file is empty.")
    if delimiter == "," and _is_one_column(sample):
        delimiter = "\t"
    rows = _all_rows(text, delimiter)
    start = _header_position(rows[:_SAMPLE_ROWS])
    header_line, header = rows[start]
    header = [name.strip() for name in header]
    if all(_NUMBER.fullmatch(name) for name in header if name):
        raise TableError(f"line {header_line} holds only numbers. Add a header that names the columns.")
    if start:
        _LOG.info("Taking line %d as the header, and what is above it as a title.", header_line)

    width = max(position for position, name in enumerate(header) if name) + 1
    # Files that were joined end to end repeat their header.
    body = [(line, cells) for line, cells in rows[start + 1 :] if cells != rows[start][1]]
    if not body:
        raise TableError(f"there are no rows under the header on line {header_line}.")
    for line, cells in body:
        if len(cells) != width and (len(cells) < width or _is_filled(cells[width:])):
            raise TableError(
                f"line {line} has {len(cells)} cells, but the header on line {header_line} names {width}. "
                f"Complete or remove the line, and put quotes around any cell that holds {delimiter!r}."
            )
    _refuse_a_summary_row(body, width)
    names = [name or f"column {position + 1}" for position, name in enumerate(header[:width])]
    return Cells(names, [cells[:width] for _, cells in body], [line for line, _ in body], delimiter)


def _refuse_a_summary_row(body: list[_Row], width: int) -> None:
    """A spreadsheet's last row of totals or means would pass for one more observation."""
    *others, (line, last) = body
    label = last[0].strip().rstrip(":").casefold()
    if label not in (*_TOTALS, "sum", "mean", "average", "avg") or not others:
        return
    labels = {cells[0].strip() for _, cells in others}
    # `mean` may as well be the name of a method, in a full row among other names.
    is_out_of_place = not all(map(str.strip, last[:width])) or all(map(_NUMBER.fullmatch, labels))
    if last[0].strip() not in labels and (label in _TOTALS or is_out_of_place):
        raise TableError(f"line {line} ({last[0]!r}) seems to sum up the others. Remove it, or rename it.")


def _rows(text: str, delimiter: str, *, strict: bool, quotes: bool = True) -> Iterator[_Row]:
    reader = csv.reader(
        io.StringIO(text, newline=""),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if _is_filled(cells):
                yield line, tuple(cells)
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise TableError(f"line {line} has a quote that is not closed properly ({error}).") from None


def _sample(text: str, delimiter: str) -> list[_Row]:
    rows = _rows(text[: 1 << 20], delimiter, strict=False, quotes=delimiter != "\t")
    return list(itertools.islice(rows, _SAMPLE_ROWS))


def _all_rows(text: str, delimiter: str) -> list[_Row]:
    if delimiter != "\t":
        return list(_rows(text, delimiter, strict=True))
    # TSV is written with quoting or without. Without, a sentence's opening quote would swallow whole rows.
    try:
        rows = list(_rows(text, delimiter, strict=True))
        if '"' not in text or not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    except TableError:
        pass
    return list(_rows(text, delimiter, strict=True, quotes=False))


def _agreeing_rows(sample: list[_Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in sample if len(cells) > 1)
    return max(widths.values(), default=0)


def _is_one_column(sample: list[_Row]) -> bool:
    """A name over numbers, whose commas can only be part of them."""
    (_, first), *rest = sample
    split = (",".join(cells) for _, cells in rest if len(cells) > 1)
    return len(first) == 1 and all(map(_NUMBER.fullmatch, split))


def _header_position(sample: list[_Row]) -> int:
    """The first row of words that names every column with data; failing that, the first with two cells."""
    filled = [{position for position, cell in enumerate(cells) if cell.strip()} for _, cells in sample]
    used = set().union(*filled[len(filled) // 2 :])
    if len(used) < 2:
        return 0
    for position, (_, cells) in enumerate(sample):
        # pandas leaves the column of its index, the first, without a name.
        if len(filled[position]) > 1 and filled[position] >= used - {min(used)}:
            has_numbers = any(_NUMBER.fullmatch(cell.strip()) for cell in cells)
            if not has_numbers:
                return position
            break
    return next((position for position, cells in enumerate(filled) if len(cells) > 1), 0)


def _is_filled(cells: Sequence[str]) -> bool:
    return any(map(str.strip, cells))
