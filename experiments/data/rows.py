"""Streams the cells of a corpus that is saved as TSV or CSV."""

import collections
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from geomjax.errors import InputError

from ...stats.errors import TableError
from ...stats.text_rows import SAMPLE_ROWS, Row, find_delimiter, split_rows
from .text import ending, read_lines

TABLES = (".csv", ".tsv")
ROWS_FOR_HEADER = 20

_DELIMITERS = "\t;|,"  # The first wins a tie: a comma is the likeliest to stand inside a sentence.
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_QUOTES = "\"'”’"
_ROWS_SAMPLED = 10_000
_CHARACTERS_SAMPLED = 10_000


def read_rows(path: str, delimiter: str, *, unquote: bool) -> Iterator[Row]:
    """`unquote` is for TSV, in which quotes are otherwise text."""
    if delimiter != "\t":
        return _comma_separated(path, delimiter)
    if unquote:
        return ((number, list(map(_unquoted, cells))) for number, cells in _tab_separated(path))
    return _tab_separated(path)


def delimiter_of(path: str, is_header: Callable[[Sequence[str]], bool]) -> str:
    """The delimiter of a .csv file reveals a header, or else parts most lines alike. Other files have tabs."""
    if ending(path) not in TABLES:
        return "\t"
    lines = _sample(path, SAMPLE_ROWS)
    rows = {mark: _line_by_line(lines, mark) for mark in _DELIMITERS}
    if ending(path) == ".tsv":
        # A spreadsheet may have saved it again with its own delimiter, under the old name.
        headed = (mark for mark in rows if lines and rows[mark][0][1:] and is_header(rows[mark][0]))
        return "\t" if any("\t" in line for line in lines) else next(headed, "\t")
    for place in range(min(len(lines), ROWS_FOR_HEADER)):
        headers = {mark: len(rows[mark][place]) for mark in rows if is_header(rows[mark][place])}
        widest = max(headers, key=headers.__getitem__, default=None)
        if widest and headers[widest] > 1:
            return widest
        if widest and not place:
            return ","  # The name of a lone column is a header under any delimiter.
    return find_delimiter(_DELIMITERS, lambda mark: enumerate(rows[mark])) or ","


def is_quoted(path: str) -> bool:
    """Whether a TSV's quotes are a spreadsheet's.

    They are text, unless all keep CSV's rules and one is doubled, or they mark every cell or those with commas.
    """
    rows = [cells for _, cells in itertools.islice(_tab_separated(path), _ROWS_SAMPLED)]
    if ending(path) not in TABLES and all(len(cells) == 1 for cells in rows):
        return False  # Sentences, not a table.
    cells = [cell for row in rows for cell in row if cell]
    quoted = [cell for cell in cells if '"' in cell]
    if not all(map(_QUOTED.fullmatch, quoted)):
        return False
    is_systematic = len(quoted) > 2 and quoted in (cells, [cell for cell in cells if "," in cell])
    return is_systematic or any('""' in cell[1:-1] for cell in quoted)


def is_prose(path: str, delimiter: str, is_header: Callable[[Sequence[str]], bool]) -> bool:
    """Whether a .csv holds plain sentences, whose commas and quotes are their own.

    Its lines do not part into columns alike, and in most of them a space follows each delimiter.
    """
    if delimiter == "\t":
        return False
    lines = _sample(path, _ROWS_SAMPLED)
    rows = _line_by_line(lines, delimiter)
    if not rows or any(map(is_header, rows[1:ROWS_FOR_HEADER])):
        return False
    # Under the name of a lone column, a comma can only be text, unless the file has quoting.
    if is_header(rows[0]) and (len(rows[0]) > 1 or any(line.startswith('"') for line in lines)):
        return False
    try:
        rows = [cells for _, cells in itertools.islice(_comma_separated(path, delimiter), _ROWS_SAMPLED)]
        if not any(cells[1:] for cells in rows):
            return False  # A proper CSV of one column.
    except InputError:
        if any(map(_QUOTED.fullmatch, lines)):
            return False  # A damaged one.
    width, alike = collections.Counter(map(len, rows)).most_common(1)[0]
    are_alike = width > 1 and 4 * alike > 3 * len(rows)
    unspaced = re.compile(rf"{re.escape(delimiter)}[{_QUOTES}]?[^\s{_QUOTES}]")
    return not are_alike and 2 * sum(bool(unspaced.search(line)) for line in lines) < len(lines)


def _tab_separated(path: str) -> Iterator[Row]:
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    return ((number, [cell.strip() for cell in line.split("\t")]) for number, line in lines)


def _unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"').strip() if _QUOTED.fullmatch(cell) else cell


def _comma_separated(path: str, delimiter: str) -> Iterator[Row]:
    try:
        yield from split_rows((f"{line}\n" for _, line in read_lines(path)), delimiter)
    except TableError as error:
        raise InputError(f"{path}, {error}") from None


def _sample(path: str, most: int) -> list[str]:
    """The starts of the first lines that are not blank."""
    lines = itertools.islice((line for _, line in read_lines(path) if line.strip()), most)
    return [line[:_CHARACTERS_SAMPLED].replace("\r", " ") for line in lines]


def _line_by_line(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    """Each line's cells. A sentence may open a quote and never close it, so no cell spans lines here."""
    return [cells for line in lines for _, cells in split_rows([line], delimiter, strict=False)]
