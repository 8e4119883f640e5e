"""Labels that look alike. A slip of the keyboard would otherwise make a run, a task or a condition of its own."""

import re
import unicodedata
from collections.abc import Hashable

import pandas as pd

from .cells import numbers_in
from .errors import TableError

CHOICES = ("same", "different")
_COUNTED = re.compile(r"(.*[\W_])?(v|ver|version|release|head|section)s?", re.IGNORECASE)  # Here 1.10 follows 1.9.
_PLAIN_DECIMAL = re.compile(r"\d+[.,]\d*[1-9]\d*")
_PADDED = re.compile(r"0\d+")


def unified(cells: pd.Series, choice: str | None = None) -> pd.Series:
    """The column with one spelling for each label: 1e-3 is 0.001.

    Labels that may or may not be one, such as Adam and adam or 0.1 and 0.10, are refused unless `choice` says
    "same" or "different". A categorical column has its labels on purpose, and is returned as it is.
    """
    if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.CategoricalDtype):
        return cells
    alike = lookalikes(cells)
    if choice == "different":
        return cells.astype("category") if alike else cells
    spelling, has_distinct = {}, False
    for first, *others in alike:
        for other in others:
            if choice == "same" or _are_one(first, other):
                spelling[other] = first
            elif _COUNTED.fullmatch(str(cells.name)) and _differ_in_last_zeros(first, other):
                has_distinct = True
            else:
                raise TableError(
                    f"column {cells.name!r} has both {first!r} and {other!r}. Say whether they are one label: "
                    "--lookalikes=same or --lookalikes=different (in Python, correct them, or make the column "
                    "categorical)."
                )
    cells = cells.replace(spelling) if spelling else cells
    return cells.astype("category") if has_distinct else cells


def lookalikes(cells: pd.Series) -> list[list[str]]:
    """Each set of labels that are equal as numbers, or but for case, spacing and a final full stop."""
    labels = [label for label in cells.dropna().drop_duplicates() if isinstance(label, str)]
    values = numbers_in(labels)
    sets: dict[Hashable, list[str]] = {}
    for label, key in zip(labels, map(_folded, labels) if values is None else values, strict=True):
        sets.setdefault(key, []).append(label)
    return [sorted(alike) for alike in sets.values() if len(alike) > 1]


def _folded(label: str) -> str:
    return re.sub(r"[\s\u200b\ufeff]+", "", unicodedata.normalize("NFKC", label).casefold()).rstrip(".")


def _are_one(first: str, other: str) -> bool:
    if numbers_in([first, other]) is not None:
        return not (_differ_in_last_zeros(first, other) or _PADDED.fullmatch(first) or _PADDED.fullmatch(other))
    as_printed = {unicodedata.normalize("NFC", label).replace("\u00a0", " ") for label in (first, other)}
    return len(as_printed) == 1


def _differ_in_last_zeros(first: str, other: str) -> bool:
    return all(map(_PLAIN_DECIMAL.fullmatch, (first, other))) and first.rstrip("0") == other.rstrip("0")
