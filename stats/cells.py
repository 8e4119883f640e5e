"""Turns columns of text into numbers where they hold numbers, under one decimal mark."""

import dataclasses
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from . import gaps
from .delimited import Cells, Texts, in_threads, pc
from .errors import TableError
from .writing import unmarked

# These mean "missing" only among numbers. Among words, `nan` and `NA` may be a language and a country.
MISSING = ["", "na", "n/a", "nan", "<na>", "null", "-", "–", "—", "#n/a", "#div/0!", "#num!", "#value!"]
STEP = re.compile(r"(.*[_/])?step|iter(ation)?|update|xs", re.IGNORECASE)  # Names of a column of steps.
# As Python, C, YAML, Windows and spreadsheets spell them, in lower case.
_NAN = r"[-+−]?(\.?[qs]?nan(\(\w*\))?|1\.#(ind|[qs]nan)0*)|#div/0!|#num!"
_INFINITY = r"([-+−]?)(?:\.?inf|infinity|∞|1\.#inf0*)"
_GROUPING = " \u00a0\u202f'’"
_OTHER_MARK = {".": ",", ",": "."}
_HEAD = 200  # Cells that are tried first: most columns show there what they are not.


def _number_pattern(mark: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING}]\d{{3}})+)"
    return rf"[-+−]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)"


_NUMBER = {mark: _number_pattern(mark) for mark in ".,"}


@dataclasses.dataclass(frozen=True)
class _Column:
    cells: Texts
    filled: Texts  # The same, with nulls for the missing ones.
    marks: set[str]  # The decimal marks under which all of those are numbers.
    plain: pd.Series | None = None  # The numbers, where they are written as programs write them.
    is_nan: Any = None  # Which of the missing cells spell NaN, if any does.

    @classmethod
    def of(cls, cells: Texts) -> "_Column":
        head = _without_missing(cells[:_HEAD])
        if not any(_all_match(head, pattern) for pattern in (*_NUMBER.values(), "(?i:true|false)")):
            return cls(cells, cells, set())
        is_pointed = _all_match(head, _NUMBER["."])
        # Most columns hold only numbers and empty cells, which spares the search for words that mean "missing".
        filled = _without_empty(cells)
        plain, is_nan = _plain_numbers(filled) if is_pointed else None, None
        if plain is None or plain.isna().sum() > filled.null_count:
            filled, is_nan = _without_missing(cells), _spells(cells, _NAN)
            is_nan = is_nan if pc.any(is_nan).as_py() else None
            plain = _plain_numbers(filled) if is_pointed else None
        # 007 is a label, and so is a column whose only word is `NA`.
        if _has_padded_numbers(filled):
            return cls(cells, filled, set())
        if filled.null_count == len(filled):
            others = cells if is_nan is None else cells.filter(pc.invert(is_nan))
            if pc.any(pc.utf8_is_alpha(others)).as_py():
                return cls(cells, filled, set())
        if plain is not None and plain.dtype.kind == "i":
            return cls(cells, filled, {".", ","}, plain)
        marks = {"."} if plain is not None or _all_match(filled, _NUMBER["."]) else set()
        return cls(cells, filled, marks | {","} if _all_match(filled, _NUMBER[","]) else marks, plain, is_nan)

    def typed(self, mark: str | None) -> pd.Series:
        if mark is not None:
            numbers = self.plain if mark == "." and self.plain is not None else _numbers(self.filled, mark)
            if numbers is None or self.is_nan is None:
                return _text(self.cells) if numbers is None else numbers
            # A writer that spells NaN leaves a cell empty only where it has nothing to log.
            return gaps.with_gaps(numbers.to_numpy(), numbers.isna().to_numpy() & ~np.array(self.is_nan))
        if self.filled.null_count < len(self.filled) and _all_match(self.filled, "(?i:true|false)"):
            is_true = pc.equal(pc.ascii_lower(self.filled), "true").to_pandas()
            return is_true.astype("boolean") if self.filled.null_count else is_true
        return _text(self.cells)

    def looks_like_labels(self) -> bool:
        """Whether each value repeats, as the layers `1,3` do. Measurements seldom all do."""
        return pc.min(pc.value_counts(self.filled.drop_null()).field("counts")).as_py() > 1


def typed_table(cells: Cells, decimal: str | None, text: Collection[str] = ()) -> pd.DataFrame:
    """The columns named in `text` stay as typed, and have no say in how the others are read."""
    places = [place for place, name in enumerate(cells.header) if name not in text]
    places.sort(key=lambda place: -cells.columns[place].nbytes)  # The slowest first, so that threads end together.
    columns = dict(zip(places, in_threads(_Column.of, [cells.columns[place] for place in places]), strict=True))
    unambiguous = [column for column in columns.values() if len(column.marks) == 1]
    typed = []
    for place, name in enumerate(cells.header):
        if place not in columns:
            typed.append(_text(cells.columns[place]))
        elif len(columns[place].marks) < 2:
            typed.append(columns[place].typed(min(columns[place].marks, default=None)))
        else:
            typed.append(columns[place].typed(decimal or _settle(name, columns[place], unambiguous, cells)))
    return pd.concat(typed, axis=1).set_axis(list(map(unmarked, cells.header)), axis=1)


def numbers_in(labels: Collection[str]) -> pd.Series | None:
    """What some labels come to as numbers, if all are numbers. For their order, and to find one by its value."""
    cells = pa.array(list(labels), pa.large_string())
    return next((_numbers(cells, mark) for mark in ".," if _all_match(cells, _NUMBER[mark])), None)


def as_numbers(cells: Sequence[str]) -> pd.Series | None:
    """The numbers that a program wrote, with a decimal point. None if any cell is something else."""
    column = _Column.of(pa.chunked_array([["" if cell == "None" else cell for cell in cells]], pa.large_string()))
    if "." not in column.marks:
        return None
    numbers = column.typed(".")
    return numbers if numbers.dtype.kind in "if" else None


def is_no_plain_number(word: str) -> bool:
    """Whether, among numbers, it would mean NaN, infinity or a missing value."""
    return word.lower() in MISSING or re.fullmatch(f"{_NAN}|{_INFINITY}", word.lower()) is not None


def _settle(name: str, column: _Column, unambiguous: list[_Column], cells: Cells) -> str:
    """The mark of a column that reads under both, such as one of 1,234 and 12."""
    if column.plain is not None and column.plain.dtype.kind == "i":
        return "."
    row = pc.index(pc.match_substring_regex(column.filled, "[.,]"), True).as_py()
    if row < 0:
        return "."
    doubtful = column.cells[row].as_py()
    written = "." if "." in doubtful else ","
    shown = {mark for other in unambiguous for mark in other.marks}
    # Steps are whole, so 1.000 and 2.000 may well be thousands.
    if shown == {written} or (not shown and written == "." and cells.delimiter != ";" and not STEP.fullmatch(name)):
        return written
    # To multiply by a thousand takes more: a column of measurements, in a file that could be written so.
    is_possible = shown == {_OTHER_MARK[written]} and (written, cells.delimiter) != (".", ",")
    if is_possible and not all(other.looks_like_labels() for other in unambiguous):
        return _OTHER_MARK[written]
    raise TableError(
        f"{doubtful!r} (line {cells.lines[row]}, column {name!r}) may hold a decimal mark or a thousands separator. "
        "Say which mark is decimal: --decimal=. or --decimal=, (in Python, decimal=)."
    )


def _numbers(filled: Texts, mark: str) -> pd.Series | None:
    plain = pc.replace_substring_regex(filled, f"^[+]|[{_OTHER_MARK[mark]}{_GROUPING}]", "")
    return _plain_numbers(pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-"))


def _plain_numbers(filled: Texts) -> pd.Series | None:
    """None if a cell is no number, or is a whole number too long to hold, as an identifier is."""
    try:
        is_whole = filled.null_count < len(filled) and _all_whole(filled[:_HEAD]) and _all_whole(filled)
        numbers = pc.cast(filled, pa.int64() if is_whole else pa.float64())
    except pa.ArrowInvalid:
        return None
    return pd.Series(np.require(np.asarray(numbers), requirements="W"), copy=False)


def _has_padded_numbers(filled: Texts) -> bool:
    several_digits = pc.and_(pc.ascii_is_decimal(filled), pc.greater(pc.binary_length(filled), np.int32(1)))
    return pc.any(several_digits).as_py() and pc.any(pc.and_(several_digits, pc.starts_with(filled, "0"))).as_py()


def _all_whole(filled: Texts) -> bool:
    def are_digits(cells: Texts) -> bool:
        return pc.all(pc.ascii_is_decimal(cells), min_count=0).as_py()

    return are_digits(filled) or are_digits(pc.ascii_ltrim(filled, "-"))


def _text(cells: Texts) -> pd.Series:
    if pc.any(pc.starts_with(cells, "'")).as_py():
        cells = pa.array(map(unmarked, cells.to_pylist()), cells.type)
    return _without_empty(cells).to_pandas()


def _without_empty(cells: Texts) -> Texts:
    return _with_nulls(cells, pc.equal(cells, ""))


def _without_missing(cells: Texts) -> Texts:
    """Makes the missing cells and NaN null, and gives infinity one spelling."""
    if pc.any(is_infinite := _spells(cells, _INFINITY)).as_py():
        respelt = pc.replace_substring_regex(pc.ascii_lower(cells), f"^{_INFINITY}$", r"\1inf")
        cells = pc.if_else(is_infinite, respelt, cells)
    return _with_nulls(cells, pc.or_(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)), _spells(cells, _NAN)))


def _spells(cells: Texts, pattern: str) -> Any:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$", ignore_case=True)


def _with_nulls(cells: Texts, where: Any) -> Texts:
    return pc.if_else(where, None, cells) if pc.any(where).as_py() else cells


def _all_match(cells: Texts, pattern: str) -> bool:
    parts = (cells[:_HEAD], cells[_HEAD:])
    return all(pc.all(pc.match_substring_regex(part, f"^(?:{pattern})$"), min_count=0).as_py() for part in parts)
