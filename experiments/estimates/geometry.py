"""The series of a study's geometry.csv. Some are constant by construction, and then differ only by rounding."""

from typing import Any

import numpy as np
import pandas as pd

from ...stats.arrays import FLOAT32_ROUNDING

SERIES = ["scheme", "layer", "term", "indicator"]  # With a decoding and a run, these name one series.


def is_rounding(low: Any, high: Any) -> Any:
    """Whether a series with this range does not move, relative to 1 or to itself."""
    return high - low <= FLOAT32_ROUNDING * np.maximum(1, np.abs(high))


def flatten_rounding(table: pd.DataFrame, series: list[str]) -> pd.Series:
    """The values, with a series that only wobbles by rounding made constant, so that no noise is ranked."""
    values = table.groupby(series, observed=True, sort=False)["value"]
    low, high = values.transform("min"), values.transform("max")
    return table.loc[:, "value"].mask(is_rounding(low, high) & table["value"].notna(), low)


def without_rounding(table: pd.DataFrame) -> pd.DataFrame:
    """A table of geometry with such series made constant, over all runs or in one. Any other table is unchanged."""
    if not {"run", "decoding", *SERIES, "value"} <= set(table) or table["value"].dtype.kind != "f":
        return table
    for runs in ([], ["run"]):
        table = table.assign(value=flatten_rounding(table, [*runs, "decoding", *SERIES]))
    return table
