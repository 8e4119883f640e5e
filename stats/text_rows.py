"""From bytes to text, and from delimited text to rows. Tables of results and corpora are both read through this."""

import codecs
import collections
import csv
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from .errors import TableError

Row = tuple[int, list[str]]  # The number of its first line, and its cells.

SAMPLE_ROWS = 200
_LONGEST_CELL = 2**28  # A cell may hold a whole document.


def encoding_of(start: bytes) -> str:
    """The codec for a file that begins so. Text is UTF-8, unless a byte-order mark declares UTF-16."""
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def split_rows(lines: Iterable[str], delimiter: str, *, quotes: bool = True, strict: bool = True) -> Iterator[Row]:
    """Streams the rows of lines that still have their ends. Unless `strict`, it stops at a fault without a word."""
    csv.field_size_limit(_LONGEST_CELL)
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader, number = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            if cells:
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise TableError(
                f"line {number} is not valid CSV ({error}). Put quotes around the cell, and double those inside it."
            ) from None


def find_delimiter(candidates: str, rows_under: Callable[[str], Iterable[Row]]) -> str | None:
    """The candidate that parts most of the first rows into equally many cells. The earlier one wins a tie."""

    def agreeing(delimiter: str) -> int:
        sample = itertools.islice(rows_under(delimiter), SAMPLE_ROWS)
        return max(collections.Counter(len(cells) for _, cells in sample if len(cells) > 1).values(), default=0)

    counts = {delimiter: agreeing(delimiter) for delimiter in candidates}
    return max(counts, key=counts.__getitem__) if any(counts.values()) else None


def filled(cells: Sequence[str]) -> int:
    """How many cells hold more than white space."""
    return sum(bool(cell.strip()) for cell in cells)
