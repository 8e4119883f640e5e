"""Checks of columns and options, each with a message that names the cause and the mend."""

import difflib
import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import numpy as np
import pandas as pd

from .arrays import Floats
from .cells import numbers_in
from .errors import TableError

PARTS = ("head", "neuron", "expert")  # The keys whose numbers differ from seed to seed.
STARTS_DIFFER = "starts_differ"  # In a table's `attrs`.

FEWEST_RESAMPLES = 100


def data_frame(table: object) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise TableError(f"the table must be a pandas DataFrame, not a {type(table).__name__}.")
    return table


def column(table: pd.DataFrame, name: Hashable) -> pd.Series:
    if not isinstance(name, Hashable) or name not in data_frame(table).columns:
        raise TableError(f"the table has no column {name!r}. {_nearest(str(name), table.columns)}")
    found = table[name]
    if isinstance(found, pd.DataFrame):
        raise TableError(f"the table has {found.shape[1]} columns named {name!r}. Rename all but one.")
    return cast(pd.Series, found)


def numeric_column(table: pd.DataFrame, name: Hashable) -> Floats:
    """The column as float64, with NaN in its empty cells."""
    cells = column(table, name)
    if cells.dtype.kind in "mM":
        return (cells - cells.min()).dt.total_seconds().to_numpy(float, na_value=np.nan)
    if cells.dtype.kind not in "biuf":
        cells = cells.astype(object).replace("", None)
        parsed = cast(pd.Series, pd.to_numeric(cells, errors="coerce"))
        unreadable = np.flatnonzero(parsed.isna() & cells.notna())
        if len(unreadable):
            # In a column of decimal commas, the culprit is the cell that is no number at all.
            is_word = ~cells.iloc[unreadable].astype(str).str.fullmatch(r"[-+\d.,eE]*\d").to_numpy(bool)
            row = unreadable[np.argmax(is_word)]
            raise TableError(
                f"column {name!r} must hold numbers, but data row {row + 1} has {cells.iloc[row]!r}. "
                "Correct the cell, or leave it empty."
            )
        cells = parsed
    return cells.to_numpy(float, na_value=np.nan)


def column_list(names: str | Sequence[str] | None) -> list[str]:
    if names is None:
        return []
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def label_named(typed: Hashable, labels: Sequence[Hashable], column: str) -> Hashable:
    """The label that `typed` means. It may be text from a command line, where `1e-3` means 0.001."""
    for label in labels:
        if str(label) == str(typed) or (isinstance(label, bool | np.bool_) and str(label) == str(typed).title()):
            return label
    number = pd.to_numeric(typed, errors="coerce") if isinstance(typed, str) else typed
    values = numbers_in([str(label) for label in labels])
    equal = [
        label for label, value in zip(labels, labels if values is None else values, strict=True) if value == number
    ]
    if len(equal) == 1:
        return equal[0]
    shown = ", ".join(map(str, labels[:20])) + (", ..." if len(labels) > 20 else "")
    raise TableError(f"column {column!r} has no value {typed!r}. It has {shown}.")


def one_of(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise TableError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")


def share(option: str, value: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < 1):
        raise TableError(f"{option} must lie between 0 and 1, like 0.95, not {value!r}.")


def positive(option: str, value: float) -> None:
    if not (isinstance(value, numbers.Real) and 0 < value < np.inf):
        raise TableError(f"{option} must be a positive number, not {value!r}.")


def whole_number(option: str, value: int, *, least: int, most: float = np.inf) -> None:
    if not (isinstance(value, numbers.Integral) and least <= value <= most):
        bounds = f"{least} or more" if most == np.inf else f"from {least} to {most:,}"
        raise TableError(f"{option} must be a whole number, {bounds}, not {value!r}.")


def resamples(value: int) -> None:
    whole_number("resamples", value, least=FEWEST_RESAMPLES, most=10_000_000)


def _nearest(name: str, columns: Iterable[Hashable]) -> str:
    by_folded = {str(column).casefold(): repr(column) for column in columns}
    near = [by_folded[match] for match in difflib.get_close_matches(name.casefold(), by_folded, n=3)]
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return f"Its columns are {', '.join(list(by_folded.values())[:30])}."


def refuse_numbered_parts(table: pd.DataFrame, by: Sequence[str]) -> None:
    """Refuses to pool heads, neurons or experts by number, over runs that `runs.measure` knows to start apart."""
    parts = [name for name in by if name in PARTS]
    if parts and table.attrs.get(STARTS_DIFFER) and "run" not in by and "run" in table and len(set(table["run"])) > 1:
        raise TableError(
            f"these runs began from different weights, so a {parts[0]}'s number means something else in each. Write "
            f"an Analysis, whose {parts[0]}s are pooled by rank; or, if you have ranked or matched them already, give "
            f"the column {parts[0]!r} another name."
        )
