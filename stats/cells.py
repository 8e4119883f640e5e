"""Turns columns of text into numbers where they hold numbers, under one decimal mark."""

import dataclasses
import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from .arrays import Ints
from .delimited import Cells
from .errors import TableError
from .writing import unmarked

# These mean "missing" only among numbers. Among words, `nan` and `NA` may be a language and a country.
_MISSING = {"", "na", "n/a", "nan", "<na>", "null", "-", "–", "—", "#n/a", "#div/0!", "#num!", "#value!"}
_GROUPING = " \u00a0\u202f'’"
_OTHER_MARK = {".": ",", ",": "."}
_PADDED = re.compile(r"0\d+")


def _number_pattern(mark: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[mark]}{_GROUPING}]\d{{3}})+)"
    return re.compile(rf"[-+−]?(({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?|[iI]nf(inity)?)", re.ASCII)


_NUMBER = {mark: _number_pattern(mark) for mark in ".,"}


@dataclasses.dataclass(frozen=True)
class _Column:
    codes: Ints  # each row's place in `distinct`
    distinct: list[str]
    filled: list[str]  # the distinct cells that are not missing
    marks: set[str]  # the decimal marks under which all of those are numbers

    @classmethod
    def of(cls, cells: np.ndarray) -> "_Column":
        codes, distinct = pd.factorize(cells)
        distinct = [cell.strip() for cell in distinct]
        filled = [cell for cell in distinct if cell.casefold() not in _MISSING]
        marks = {mark for mark, number in _NUMBER.items() if all(map(number.fullmatch, filled))}
        # 007 is a label, and so is a column whose only word is `NA`.
        is_label = any(map(_PADDED.fullmatch, filled)) or (not filled and any(map(str.isalpha, distinct)))
        return cls(codes, distinct, filled, set() if is_label else marks)

    def text(self) -> pd.Series:
        return pd.Series(np.array([unmarked(cell) or None for cell in self.distinct], object)[self.codes])

    def numbers(self, mark: str) -> pd.Series:
        plain = str.maketrans({mark: ".", "−": "-"} | dict.fromkeys(_OTHER_MARK[mark] + _GROUPING))
        cells = ["nan" if cell.casefold() in _MISSING else cell.translate(plain) for cell in self.distinct]
        try:
            return pd.Series(np.array([int(cell) for cell in cells], np.int64)[self.codes])
        except OverflowError:
            return self.text()
        except ValueError:
            return pd.Series(np.array([float(cell) for cell in cells])[self.codes])


def typed_table(cells: Cells, decimal: str | None, text: Collection[str] = ()) -> pd.DataFrame:
    columns = [_Column.of(column) for column in np.array(cells.rows, object).T]
    evidence = {decimal} if decimal else {mark for one in columns if len(one.marks) == 1 for mark in one.marks}
    typed = []
    for name, column in zip(cells.header, columns, strict=True):
        if name in text:
            typed.append(column.text())
            continue
        marks = column.marks if len(column.marks) < 2 else _settle(name, column, evidence, cells)
        typed.append(column.numbers(min(marks)) if marks else column.text())
    return pd.concat(typed, axis=1).set_axis(list(map(unmarked, cells.header)), axis=1)


def _settle(name: str, column: _Column, evidence: set[str], cells: Cells) -> set[str]:
    """The mark of a column that reads under both, such as one of 1,234 and 12."""
    doubtful = next((cell for cell in column.filled if "." in cell or "," in cell), None)
    if doubtful is None:
        return {"."}
    if len(evidence) == 1:
        return evidence
    if not evidence and "." in doubtful and cells.delimiter != ";":
        return {"."}
    line = cells.lines[int(np.argmax(column.codes == column.distinct.index(doubtful)))]
    raise TableError(
        f"{doubtful!r} (line {line}, column {name!r}) may hold a decimal mark or a thousands separator. "
        "Say which mark is decimal: --decimal=. or --decimal=, (in Python, decimal=)."
    )
