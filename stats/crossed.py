"""Variance components of crossed factors, such as initialisation and data order, or seed and task."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks
from .arrays import ROUNDING, Ints, renumber
from .codes import group_codes
from .errors import TableError
from .groups import Group, split
from .reml import RandomEffects
from .results import NO_ROWS, result_table
from .roles import Roles

RESIDUAL = "residual"
_ROW = "data row"
_MOST_LEVELS = 3_000  # Of all factors but the largest, which are solved for as one dense matrix.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Component:
    factor: str
    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    share: float = math.nan
    n_units: int
    generalises_over: str
    n_dropped: int
    note: str = ""


def crossed_variance(
    table: pd.DataFrame,
    *,
    value: str,
    factors: str | Sequence[str],
    by: str | Sequence[str] | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """Splits the variance of `value` among factors whose levels are each a random sample.

    The model is value = mean + an effect of each factor + a residual, all normal, fitted by restricted maximum
    likelihood as lme4's `value ~ 1 + (1 | a) + (1 | b)` is. Cells may be missing or repeated. `a:b` names the
    interaction of two columns, which needs repeats to be told from the residual.

    Returns:
      A row per group and factor, and one for the residual: factor, estimate (its variance), low and high (by
      profile likelihood), share (of the sum of the variances), n_units (its levels), and the rest as in `correlate`.

    >>> runs = pd.DataFrame({"init": list("aaabbbccc"), "order": list("xyz" * 3), "y": [1, 2, 4, 5, 7, 7, 9, 9, 12]})
    >>> crossed_variance(runs, value="y", factors=["init", "order"])["estimate"].round(2).tolist()
    [14.5, 1.61, 0.61]
    """
    checks.share("confidence", confidence)
    factors = checks.column_list(factors)
    if not factors or RESIDUAL in factors:
        raise TableError(f"factors must name one or more columns, none of them called {RESIDUAL!r}.")
    columns = {name: [name] if name in checks.data_frame(table) else str(name).split(":") for name in factors}
    named = checks.column_list([column for names in columns.values() for column in names])
    is_labelled = pd.concat([checks.column(table, name) for name in named], axis=1).notna().all(axis=1)
    codes = {factor: group_codes(table, names) for factor, names in columns.items()} if len(table) else {}

    # A row without its factors' labels is dropped, and has not failed.
    used = table.assign(**{_ROW: np.where(is_labelled, np.arange(len(table)) + 1, np.nan)}).astype({_ROW: "Int64"})
    roles = Roles(run=_ROW, runs="forks", drop_failed=True)  # The factors say what rows share, a parent included.
    labels, groups = split(used, [value], roles, by, one_row_each=False)
    rows = []
    for group in groups:
        rows += _components(group, {factor: renumber(code[group.rows]) for factor, code in codes.items()}, confidence)
    labels = labels.iloc[np.repeat(np.arange(len(groups)), len(factors) + 1)].reset_index(drop=True)
    return result_table(labels, rows, [group.failures for group in groups for _ in range(len(factors) + 1)])


def _components(group: Group, levels: dict[str, Ints], confidence: float) -> list[_Component]:
    # In an order that does not depend on the table's.
    order = np.lexsort([*levels.values(), group.values[0]])
    values, levels = group.values[0, order], {factor: codes[order] for factor, codes in levels.items()}
    sizes = {factor: len(np.unique(codes)) for factor, codes in levels.items()} | {RESIDUAL: len(values)}
    rows = [
        _Component(
            factor=factor,
            n_units=size,
            generalises_over="new levels of every factor",
            n_dropped=group.n_dropped,
        )
        for factor, size in sizes.items()
    ]
    if sum(sorted(sizes[factor] for factor in levels)[:-1]) > _MOST_LEVELS:
        raise TableError(f"all factors but one may have {_MOST_LEVELS:,} levels between them. Keep fewer rows.")
    if reason := _why_not(values, levels, sizes):
        return [dataclasses.replace(row, note=reason) for row in rows]
    model = RandomEffects(values, list(levels.values()))
    if model.is_exact:
        return [dataclasses.replace(row, note="the factors leave no residual to judge them by") for row in rows]
    found = []
    for number, (row, variance) in enumerate(zip(rows, model.variances.tolist(), strict=True)):
        low, high = model.profile_interval(number, confidence)
        share = variance / model.variances.sum()
        found.append(dataclasses.replace(row, estimate=variance, low=low, high=high, share=share))
    return found


def _why_not(values: np.ndarray, levels: dict[str, Ints], sizes: dict[str, int]) -> str:
    if len(values) == 0:
        return NO_ROWS
    if np.ptp(values) <= ROUNDING * np.abs(values).max():
        return "the rows all tie"
    for place, (factor, codes) in enumerate(levels.items()):
        if sizes[factor] == 1:
            return f"{factor} has a single level"
        if sizes[factor] == len(values):
            return f"{factor} has a level for each row, and cannot be told from the residual"
        for other in list(levels)[:place]:
            if sizes[factor] == sizes[other] == len(np.unique(codes * sizes[other] + levels[other])):
                return f"{other} and {factor} group the rows alike, and cannot be told apart"
    return ""
