"""Small things that are done to tidy tables everywhere."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

ENDS = ["estimate", "low", "high"]


def where(table: Any, /, **values: Any) -> Any:
    """The rows that have these values in these columns."""
    for column, value in values.items():
        table = table[table[column] == value]
    return table


def stacked(tables: Mapping[Any, pd.DataFrame], column: str) -> pd.DataFrame:
    """One table under another, with a first column for their keys."""
    return pd.concat(tables, names=[column]).reset_index(level=0).reset_index(drop=True)


def labelled(table: pd.DataFrame, labels: Mapping[str, Any]) -> pd.DataFrame:
    """The table after a column for each label."""
    return pd.concat([pd.DataFrame(labels, index=table.index), table], axis=1)


def group_numbers(table: pd.DataFrame, keys: Sequence[str]) -> np.ndarray:
    """Numbers the combinations of some columns in the order of their first rows. An empty cell is a label too."""
    numbers = np.zeros(len(table), int)
    for key in keys:
        codes = pd.factorize(table[key])[0] + 1
        numbers = pd.factorize(numbers * (codes.max(initial=0) + 1) + codes)[0]
    return numbers


def last(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Moves these columns to the end, if it has them, for scripts that take the others by position."""
    return table.loc[:, sorted(table.columns, key=lambda name: name in columns)]


def long_table(axes: Sequence[Mapping[str, Sequence | np.ndarray]], **values: np.ndarray) -> pa.Table:
    """A row for each element of `values`, with the labels of each of its axes. NaN becomes null."""
    shape = next(iter(values.values())).shape
    columns = {
        name: pa.array(labels).take(index.ravel())
        for axis, index in zip(axes, np.indices(shape), strict=True)
        for name, labels in axis.items()
    }
    return pa.table(columns | {name: pa.array(x.ravel(), from_pandas=True) for name, x in values.items()})


def groups_of(runs: pd.DataFrame) -> Any:
    """What sets a run apart from all but its fellow seeds: its task, its variant, or where both differ, both."""
    if "variant" not in runs:
        return runs["task"]
    return runs["variant"] if len(set(runs["task"])) == 1 else runs["task"] + ", " + runs["variant"]
