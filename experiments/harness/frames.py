"""Small things that are done to tidy tables everywhere."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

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
