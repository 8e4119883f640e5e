"""The one estimator: from sums to an interval, over units. `over_runs` goes on from the same sums to several runs.

*Sums* are a tidy table. Beside an analysis's own keys, they have:

    metric          the column of the one-model table that they estimate
    unit            what is resampled, such as a sentence; rows that share one are added. NO_UNITS where there are none
    total, weight   the metric is Σ total / Σ weight
    units           what the units are, in the plural
    least, most     the metric's range
    is_change       whether zero means no effect
    is_log          whether the table gives its exponential
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ... import stats
from ...stats.bounds import Bounds
from .frames import ENDS, group_numbers

NO_UNITS = -1
GROUP = "estimate number"  # A working column, which no analysis would have as a key.
ABOUT = ["generalises_over", "note"]
TRAITS = ["units", "least", "most", "is_change", "is_log"]


def make_sums(
    rows: Any,
    units: str,
    *,
    metric: str = "estimate",
    bounds: tuple[float, float] | None = None,
    is_change: bool = False,
    is_log: bool = False,
    **keys: Any,
) -> pd.DataFrame:
    """Sums, from columns unit, total and weight, after any keys. `keys` are further ones that all rows share."""
    least, most = bounds or (-math.inf, math.inf)
    traits = {"units": units, "least": float(least), "most": float(most), "is_change": is_change, "is_log": is_log}
    return pd.DataFrame({**keys, **rows, "metric": metric, **traits})


def keys_of(sums: pd.DataFrame) -> list[str]:
    """The columns that tell one estimate from another, ending with `metric`."""
    return [name for name in sums.columns if name not in ("metric", "unit", "total", "weight", *TRAITS)] + ["metric"]


def estimate(sums: pd.DataFrame, *, seed: int = 0, by_label: bool = False, repeats: str | None = None) -> pd.DataFrame:
    """One run's estimates, in the order of the sums: the keys, estimate, low, high, p, n_units and ABOUT.

    Args:
        sums: See `make_sums`.
        seed: Of the resampling.
        by_label: Draw units in the order of their labels, and so alike for every estimate, and not of their values.
        repeats: A column of a second random factor, such as "trial". Its levels count equally, and are resampled too.
    """
    keys = [name for name in keys_of(sums) if name != repeats]
    group = group_numbers(sums, keys)
    labels = sums.loc[~pd.Series(group, sums.index).duplicated(), [*keys, *TRAITS]].reset_index(drop=True)
    place = [GROUP, "unit", *filter(None, [repeats])]
    cells = added_within(sums.assign(**{GROUP: group}), place)
    broken = cells.loc[~np.isfinite(cells["total"]), GROUP].unique()
    cells = cells.loc[(cells["weight"] > 0) & ~cells[GROUP].isin(broken)]

    found = pd.DataFrame(columns=[GROUP, *ENDS, "next_low", "next_high", "p", "n_units", *ABOUT])
    if len(cells):
        unit = "unit" if by_label or repeats else None
        rows = cells.loc[:, place if unit else [GROUP]].assign(mean=cells["total"] / cells["weight"], n=cells["weight"])
        found = stats.mean_interval(rows, value="mean", weight="n", run=repeats, sentence=unit, by=GROUP, seed=seed)
    found = found.set_index(GROUP).reindex(labels.index).astype(dict.fromkeys([*ENDS, "p", "n_units"], float))
    found = found.fillna({"generalises_over": "", "note": "nothing was counted"})
    found.loc[broken, "note"] = "a score is not finite"
    found = presented(pd.concat([labels, found], axis=1), repeats)
    return found.loc[:, [*keys, *ENDS, "p", "n_units", *ABOUT]]


def estimate_statistic(
    of_sums: Callable[[np.ndarray], np.ndarray],
    counts: np.ndarray,
    axes: Sequence[str],
    *,
    seed: int = 0,
    bounds: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """A row of `stats.bootstrap`, for a statistic that needs several sums, such as macro-F1 or a correlation.

    Args:
        of_sums: From the counts added over units, [resamples, ...], to [resamples].
        counts: [*axes, ...].
        axes: What is resampled. ["sentence"] draws units by their place, and so alike for every statistic;
            ["run", "sentence"] draws repeats too; ["row"] draws units in the order of their values.
        seed: Of the resampling.
        bounds: The statistic's range.
    """
    resampled, shape = counts.shape[: len(axes)], counts.shape[len(axes) :]
    table = pd.DataFrame(counts.reshape(math.prod(resampled), -1)).rename(columns=str)
    labels = {axis: index.ravel() for axis, index in zip(axes, np.indices(resampled), strict=True) if axis != "row"}
    roles: dict[str, Any] = {axis: axis for axis in labels}

    def statistic(*columns: np.ndarray) -> np.ndarray:
        return of_sums(np.stack(columns, -1).reshape(-1, *shape)).reshape(columns[0].shape)

    found = stats.bootstrap(
        table.assign(**labels), statistic=stats.FromSums(statistic, list(table)), seed=seed, **roles
    )
    return _bounded(found, Bounds.of(bounds)).iloc[0].to_dict()


def added_within(rows: pd.DataFrame, place: list[str]) -> pd.DataFrame:
    """Total and weight, added within each place. A total that is not a number spoils its sum."""
    rows = rows.loc[:, [*place, "total", "weight"]].astype({"total": float, "weight": float})
    added = pd.DataFrame(rows.assign(spoilt=rows["total"].isna()).groupby(place, as_index=False).sum())
    added.loc[added["spoilt"] > 0, "total"] = math.nan
    return added.drop(columns="spoilt")


def presented(found: pd.DataFrame, repeats: str | None = None, *, over_seeds: bool = False) -> pd.DataFrame:
    """Applies each row's bounds and scale, and words its notes in the analysis's terms."""
    ends = [*ENDS, "next_low", "next_high"]
    found = found.astype(dict.fromkeys(ends, float))
    for (least, most), rows in found.groupby(["least", "most"]):  # pyright: ignore[reportGeneralTypeIssues]
        bounds = Bounds(least, most)
        found.loc[rows.index, ends] = (bounds.applied(rows, "t") if over_seeds else _bounded(rows, bounds)).loc[:, ends]
    for end in ends:
        found[end] = unlogged(found[end], found["is_log"])
    for column in ABOUT:
        found[column] = [
            _reworded(text, units, repeats) for text, units in zip(found[column], found["units"], strict=True)
        ]
    return found


def _bounded(found: pd.DataFrame, bounds: Bounds) -> pd.DataFrame:
    """A signed result is only cut, so that its interval holds zero just when its p-value says so."""
    return bounds.cut(found) if bounds.least < 0 else bounds.allowing_for_skew(found)


def unlogged(values: Any, is_log: Any) -> Any:
    with np.errstate(over="ignore"):
        return values.mask(is_log.astype(bool), np.exp(values))


def _reworded(text: str, units: str, repeats: str | None) -> str:
    text = re.sub(r"(?<=new )rows|sentences", units, text)
    text = re.sub(r"(?<=single )(row|sentence)", "unit", text)
    return text.replace("seeds", f"{repeats}s").replace("run", repeats) if repeats else text
