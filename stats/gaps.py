"""Tells a NaN that a run logged, which is a failure, from a row on which nothing was logged.

Where a file shows the difference, its column has pandas' nullable type: NaN is a value there, and pd.NA is a gap.
A NaN in a plain column may be either, since pandas writes both as an empty cell.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from .arrays import Floats


def not_logged(cells: pd.Series) -> np.ndarray:
    """A mask of the rows that certainly had no value."""
    return cells.isna().to_numpy() if _is_nullable(cells) else np.zeros(len(cells), bool)


def logged_nan(cells: pd.Series) -> np.ndarray:
    """A mask of the rows whose value certainly was NaN."""
    return np.isnan(cells.to_numpy(float, na_value=0.0)) if _is_nullable(cells) else np.zeros(len(cells), bool)


def with_gaps(values: Floats, is_gap: np.ndarray) -> pd.Series:
    """A column in which every NaN outside the gaps was logged."""
    if not is_gap.any() and not np.isnan(values).any():
        return pd.Series(values)
    return pd.Series(pd.arrays.FloatingArray(np.array(values, float), np.array(is_gap)))


def blanks_as_gaps(cells: pd.Series) -> pd.Series:
    """Makes gaps of empty cells, in a layout where they can only mean that nothing was logged."""
    if cells.dtype != np.float64:
        return cells
    return with_gaps(cells.to_numpy(), cells.isna().to_numpy()).set_axis(cells.index)


def concat(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """One table under another. A table that lacks a column logged nothing in it."""
    joined = pd.concat(tables, ignore_index=True)
    for name in joined.columns[joined.dtypes == np.float64]:
        lacks = np.repeat([name not in table for table in tables], [len(table) for table in tables])
        if lacks.any() and np.array_equal(joined[name].isna(), lacks):
            joined[name] = with_gaps(joined[name].to_numpy(), lacks)
    return joined


def _is_nullable(cells: pd.Series) -> bool:
    return cells.dtype.kind in "biuf" and not isinstance(cells.dtype, np.dtype)
