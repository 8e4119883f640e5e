"""Paired intervals: the same units, scored twice."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ...stats import mean_interval


def ratio_of_sums(
    totals: ArrayLike, counts: ArrayLike, units: ArrayLike, *, bounds: tuple[float, float] | None = None, seed: int = 0
) -> dict[str, float]:
    """Σ totals / Σ counts, with a 95% interval over new units: estimate, low, high and p.

    Rows that share a unit are drawn together. A total that is not finite leaves everything undefined.
    """
    rows = pd.DataFrame({"total": totals, "count": counts, "unit": units})
    sums = pd.DataFrame(rows.groupby("unit").sum())
    if not np.isfinite(rows["total"]).all() or not sums["count"].to_numpy().any():
        return dict.fromkeys(("estimate", "low", "high", "p"), math.nan)
    table = sums.assign(mean=sums["total"] / sums["count"]).loc[sums["count"] > 0]
    result = mean_interval(table, value="mean", weight="count", bounds=bounds, seed=seed).iloc[0]
    return {name: float(result[name]) for name in ("estimate", "low", "high", "p")}


def check_paired(scores: pd.DataFrame, baseline: pd.DataFrame, key: str) -> None:
    """Refuses two tables that do not list the same units in the same order."""
    if scores[key].tolist() != baseline[key].tolist():
        raise ValueError(f"a paired interval needs the same {key}s on both sides, in the same order.")
