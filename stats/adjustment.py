"""Adjustment of p-values for the number of tests."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks
from .arrays import Floats
from .codes import group_codes
from .errors import TableError

ADJUSTMENTS = ("bh", "by", "holm")


def adjust_p_values(
    table: pd.DataFrame, *, p: str = "p", by: str | Sequence[str] | None = None, method: str = "bh"
) -> pd.DataFrame:
    """Returns the table with a column `p_adjusted`. Each `by` group is one family of tests.

    `bh` (Benjamini and Hochberg, 1995) and `by` (Benjamini and Yekutieli, 2001, for any dependence) bound
    the expected share of false findings; `holm` bounds the chance of any. An empty cell is not a test.

    >>> adjust_p_values(pd.DataFrame({"p": [0.01, 0.04, 0.03]}))["p_adjusted"].round(2).tolist()
    [0.03, 0.04, 0.04]
    """
    checks.one_of("method", method, ADJUSTMENTS)
    values = checks.numeric_column(table, p)
    for row in np.flatnonzero((values < 0) | (values > 1)):
        raise TableError(f"p-values lie between 0 and 1, but data row {row + 1} of {p!r} has {values[row]}.")
    if len(table) == 0:
        return table.assign(p_adjusted=values)
    families = pd.Series(values).groupby(group_codes(table, checks.column_list(by)))
    result = families.transform(lambda family: adjusted(family.to_numpy(), method))
    return table.assign(p_adjusted=result.to_numpy())


def adjusted(p: Floats, method: str = "bh") -> Floats:
    """Not from `scipy.stats`, which is slow to import and has neither Holm's method nor empty cells."""
    n_tests = np.count_nonzero(~np.isnan(p))
    order = np.argsort(p)[:n_tests]  # NaN sorts last.
    rank = np.arange(1, n_tests + 1)
    if method == "holm":
        rising = np.maximum.accumulate(p[order] * (n_tests - rank + 1))
    else:
        dependence = np.sum(1 / rank) if method == "by" else 1
        rising = np.minimum.accumulate((p[order] * n_tests * dependence / rank)[::-1])[::-1]
    result = np.full(len(p), np.nan)
    result[order] = np.minimum(rising, 1)
    return result
