"""Steps that a run logged more than once, because it was resumed from a checkpoint or started again."""

import logging
from collections.abc import Collection, Hashable

import numpy as np
import pandas as pd

from . import gaps
from .arrays import Floats, Ints, segment_starts
from .clustering import is_named_like_a_run

_LOG = logging.getLogger(__name__)

CHOICES = ("first", "last", "mean", "keep")


def without_repeats(table: pd.DataFrame, step: Hashable, labels: Collection[str], choice: str | None) -> pd.DataFrame:
    """By default, leaves out only what a run's log shows to be superseded. The rest is for the user's `choice`."""
    if choice == "keep" or len(table) < 2 or not table.columns.is_unique:
        return table
    steps = pd.Series(pd.to_numeric(table[step], errors="coerce")).to_numpy(float, na_value=np.nan)
    keys = [name for name, cells in table.items() if name != step and (name in labels or _is_label(cells))]
    series = table.groupby(keys, sort=False, dropna=False, observed=True).ngroup().to_numpy() if keys else steps * 0
    rows = np.flatnonzero(~np.isnan(steps))
    if choice is not None:
        return _as_chosen(table, rows, pd.DataFrame({"series": series, "step": steps}).iloc[rows], choice)

    rows = rows[np.argsort(series[rows], kind="stable")]
    goes_back = (np.diff(steps[rows]) < 0) & (np.diff(series[rows]) == 0)
    if not goes_back.any():
        return table
    others = [name for name in table if name != step and name not in keys]
    codes = np.array([pd.factorize(table[name])[0] for name in others]).reshape(len(others), len(table))
    has_failed = _has_failed(table.loc[:, others])
    suspects = set(series[rows[1:][goes_back]])
    superseded = [
        _superseded(of_run, steps, codes)
        for of_run in np.split(rows, segment_starts(series[rows])[1:])
        if series[of_run[0]] in suspects
    ]
    superseded = [
        of_run for of_run in superseded if len(of_run) and not has_failed[of_run].any()
    ]  # A failure must not vanish.
    if not superseded:
        return table
    example = ", ".join(
        f"{name}={table[name].iloc[superseded[0][0]]}" for name in keys if name != "file" or len(keys) < 3
    )
    _LOG.warning(
        "Runs that were resumed or started again: %d%s. Each keeps the attempt that got furthest, which leaves out "
        "%d rows.",
        len(superseded),
        f", such as {example}" if example else "",
        sum(map(len, superseded)),
    )
    return table.drop(index=table.index[np.concatenate(superseded)]).reset_index(drop=True)


def _is_label(cells: pd.Series) -> bool:
    """A run's name, or any text but such as the time of day, which differs on most rows."""
    if cells.dtype.kind == "O":
        return cells.name != "file" and 2 * cells.astype(str).nunique() <= len(cells)
    return is_named_like_a_run(cells.name) and cells.dtype.kind != "f"


def _has_failed(table: pd.DataFrame) -> np.ndarray:
    failed = np.zeros(len(table), bool)
    for _, cells in table.items():
        if cells.dtype.kind == "f":
            is_huge = np.abs(cells.to_numpy(float, na_value=0.0)) >= np.finfo(np.float32).max
            failed |= is_huge | gaps.logged_nan(cells)
    return failed


def _superseded(rows: Ints, steps: Floats, codes: Ints) -> Ints:
    """Which of one run's rows another attempt supersedes. None, if they may be anything but attempts at that run."""
    none = rows[:0]
    stretches = np.split(rows, np.flatnonzero(np.diff(steps[rows]) < 0) + 1)
    ends = [steps[stretch[-1]] for stretch in stretches]
    if ends.count(max(ends)) > 1 or len(np.unique(steps[rows])) == len(rows):
        return none
    if any(2 * len(np.unique(steps[stretch])) <= max(len(stretch), 2) for stretch in stretches):
        return none  # A log has about one row for each step, and several steps.
    is_constant = np.all([(codes[:, stretch] == codes[:, stretch[:1]]).all(axis=1) for stretch in stretches], axis=0)
    if (is_constant & (codes[:, rows] != codes[:, rows[:1]]).any(axis=1)).any():
        return none  # A setting, such as the rate of learning, tells them apart.
    attempts = [stretches[0]]
    for stretch in stretches[1:]:
        before = attempts[-1][steps[attempts[-1]] < steps[stretch[0]]]
        if len(before):
            attempts[-1] = np.concatenate([before, stretch])
        else:
            attempts.append(stretch)
    furthest = max(attempts, key=lambda stretch: steps[stretch[-1]])
    return np.setdiff1d(rows, furthest) if steps[furthest[-1]] == max(ends) else none


def _as_chosen(table: pd.DataFrame, rows: Ints, places: pd.DataFrame, choice: str) -> pd.DataFrame:
    """One row for each series and step. Each column's value comes from the rows that logged one."""
    place = np.arange(len(table)) + len(table)  # A row with no step stands alone.
    place[rows] = places.groupby(["series", "step"], sort=False).ngroup()
    place = pd.factorize(place)[0]
    result = table.iloc[np.unique(place, return_index=True)[1]].reset_index(drop=True)
    for name, cells in table.items():
        logged = np.flatnonzero(cells.notna())[:: -1 if choice == "last" else 1]
        filled, firsts = np.unique(place[logged], return_index=True)
        source = np.full(len(result), -1)
        source[filled] = logged[firsts]
        result[name] = chosen = pd.Series(cells.array.take(source, allow_fill=True))
        if choice == "mean" and cells.dtype.kind in "iuf":
            values, counts = cells.to_numpy(float, na_value=np.nan), np.bincount(place[logged], minlength=len(result))
            if not np.array_equal(values[logged], values[source[place[logged]]]):
                means = np.bincount(place[logged], values[logged], len(result)) / np.where(counts, counts, np.nan)
                is_plain = isinstance(chosen.dtype, np.dtype)
                result[name] = means if is_plain else gaps.with_gaps(means, counts == 0)
    return result
