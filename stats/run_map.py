"""Which run is different? A map of the runs, with its outliers and its kinds, from curves or from scores of pairs."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import checks, forks, grids, kinds, matching
from .arrays import COPIES_DIFFER, Floats
from .errors import TableError
from .failures import Failures
from .groups import Group, split
from .outliers import odd_point_out, outlying_points
from .pair_tables import CLOSER, Pairs, Tasks, split_pairs
from .results import MOSTLY_CUT, beside, join_notes
from .roles import Roles
from .scaling import principal_coordinates

_COLUMNS = ["run", "x", "y", "shown", "distance", "outlier", "kind"]
_ROUNDING_OF_SCORES = 1e-4  # A similarity that was summed in float32 may pass its greatest value by this much.


@dataclasses.dataclass(frozen=True)
class _Cloud:
    """One group's runs. Without distances, `note` says why."""

    runs: pd.DataFrame  # run, task, and any further columns for the result.
    distances: Floats | None  # For the map and the kinds.
    distances_for_outliers: Floats | None
    note: str
    failures: Failures


def map_curves(
    table: pd.DataFrame,
    *,
    value: str,
    run: str = "seed",
    along: str = "step",
    by: str | Sequence[str] | None = None,
    level: float = 0.05,
) -> pd.DataFrame:
    """Maps the runs by their whole curves, and finds those that lie apart and any distinct kinds.

    Curves are put on the steps that they share, and every checkpoint counts equally, in the units of `value`. Two runs'
    distance is the mean absolute difference of their curves. Outliers are sought by the root mean square, which weighs
    a short excursion more. Put any column of tasks in `by`.

    `level` bounds the chance of a false outlier in any group, if runs vary normally, and likewise that of a false kind.

    Returns:
      A row per surviving run: the `by` columns, run, x and y (its place on the map), shown (the share of the spread
      that the map shows), distance (its mean distance to the others), outlier, kind (from 1, the commonest first; 0 for
      an outlier), furthest_at (the step at which it is furthest from the median curve), n_runs, note and n_failed.
    """
    checks.share("level", level)
    for name in (run, along):
        checks.column(table, name)
    labels, groups = split(table, [value], Roles(run=run, along=along, drop_failed=True), by, one_row_each=True)
    clouds = [_of_curves(group, checks.column(table, run), along) for group in groups]
    return _mapped(labels, clouds, level, [*_COLUMNS, "furthest_at"])


def map_pairs(
    table: pd.DataFrame,
    *,
    value: str,
    closer: str,
    first: str = "first",
    second: str = "second",
    task: Tasks | None = None,
    by: str | Sequence[str] | None = None,
    identical: float | None = None,
    level: float = 0.05,
) -> pd.DataFrame:
    """Maps the runs by a score of each pair, and finds those that lie apart and any distinct kinds.

    `closer` is "lower" for a distance, and "higher" for a similarity, whose distance is √(identical − score).
    `identical` is a run's score with itself: by default 1 for a similarity, and 0 for a distance. Every pair needs a
    score, and the table is read as in `pair_interval`. With `task`, as in `compare_pairs`, all tasks share one map, but
    a run is tested against its own task's.

    Returns:
      The columns of `map_curves`, with task if it is given, and without furthest_at.
    """
    checks.share("level", level)
    checks.one_of("closer", closer, CLOSER)
    identical = float(closer == "higher") if identical is None else identical
    if not (isinstance(identical, numbers.Real) and math.isfinite(identical)):
        raise TableError(f"identical must be a number, not {identical!r}.")
    labels, groups = split_pairs(table, value, first, second, by, task=task, drop_failed=True)
    clouds = [_of_pairs(pairs, closer, identical) for pairs in groups]
    return _mapped(labels, clouds, level, _COLUMNS if task is None else ["task", *_COLUMNS])


def _of_curves(group: Group, names: pd.Series, along: str) -> _Cloud:
    runs = pd.DataFrame({"run": names.iloc[group.rows[group.run_starts]].to_numpy(object), "task": ""})
    if group.n_runs < 2:
        return _Cloud(runs, None, None, "fewer than two runs", group.failures)
    steps = [group.along[rows] for rows in group.run_slices()]
    grid = grids.common_grid(steps)
    if len(grid) == 0:
        return _Cloud(runs, None, None, f"the runs share no {along}", group.failures)
    is_cut = group.along.min() < grid[0] or grid[-1] < group.along.max()
    placed = matching.on_grids(group, [grid] * group.n_runs)
    note = join_notes(
        f"over the span of {along} that all runs share ({grid[0]:.10g} to {grid[-1]:.10g})" if is_cut else "",
        MOSTLY_CUT if np.mean(group.along > grid[-1]) > 0.5 else "",
        *placed.notes,
    )
    curves = placed.values[0].reshape(group.n_runs, len(grid))
    if np.ptp(curves, axis=0).max() <= COPIES_DIFFER * np.abs(curves).max():
        curves = np.zeros_like(curves)
    runs["furthest_at"] = grid[np.abs(curves - np.median(curves, axis=0)).argmax(axis=1)]
    absolute = np.array([np.abs(curves - curve).mean(axis=1) for curve in curves])
    squared = np.array([np.square(curves - curve).mean(axis=1) for curve in curves])
    return _Cloud(runs, absolute, np.sqrt(squared), note, group.failures)


def _of_pairs(pairs: Pairs, closer: str, identical: float) -> _Cloud:
    runs = pd.DataFrame({"run": pairs.names, "task": pairs.tasks})
    if pairs.n_runs < 2 or pairs.n_missing or np.isinf(pairs.scores).any():
        why = "fewer than two runs" if pairs.n_runs < 2 else "a map needs a finite score for every pair"
        return _Cloud(runs, None, None, join_notes(pairs.note, why), pairs.failures)
    gaps = np.nan_to_num(identical - pairs.scores if closer == "higher" else pairs.scores - identical)
    if gaps.min() < -_ROUNDING_OF_SCORES * max(abs(identical), gaps.max()):
        score = pairs.scores.flat[gaps.argmin()]
        raise TableError(
            f"a pair scores {score:g}, which is {closer} than the {identical:g} of a run with itself. Give that score "
            "as --identical, or check --closer. In Python, these are arguments."
        )
    are_copies = gaps.max() <= COPIES_DIFFER * abs(identical)
    gaps = np.zeros_like(gaps) if are_copies else np.maximum(gaps, 0)
    distances = np.sqrt(gaps) if closer == "higher" else gaps
    return _Cloud(runs, distances, distances, pairs.note, pairs.failures)


def _mapped(labels: pd.DataFrame, clouds: list[_Cloud], level: float, columns: list[str]) -> pd.DataFrame:
    """All tasks of all groups are one family of tests."""
    n_tests = sum(int((cloud.runs["task"].value_counts() >= 3).sum()) for cloud in clouds)
    pieces = [_rows(cloud, level / max(n_tests, 1)) for cloud in clouds]
    labels = labels.iloc[np.repeat(np.arange(len(pieces)), [len(piece) for piece in pieces])]
    results = pd.concat(pieces, ignore_index=True).reindex(columns=[*columns, "n_runs", "note", "n_failed"])
    return beside(labels.reset_index(drop=True), results)


def _rows(cloud: _Cloud, alpha: float) -> pd.DataFrame:
    n = len(cloud.runs)
    found: dict[str, Any] = {"outlier": np.zeros(n, bool), "kind": np.ones(n, int), "distance": np.full(n, np.nan)}
    notes = np.full(n, "", object)
    if cloud.distances is not None and cloud.distances_for_outliers is not None:
        coordinates, found["shown"] = principal_coordinates(cloud.distances)
        found["x"], found["y"] = coordinates.T
        for runs in cloud.runs.groupby("task").indices.values():
            distances, for_outliers = (
                one[np.ix_(runs, runs)] for one in (cloud.distances, cloud.distances_for_outliers)
            )
            found["distance"][runs] = distances.sum(axis=1) / (len(runs) - 1 or np.nan)
            names = cloud.runs["run"].iloc[runs].to_numpy(object)
            unit = forks.tested_units(names)
            distances, for_outliers = (forks.between_centres(one, unit) for one in (distances, for_outliers))
            usual = np.setdiff1d(np.arange(len(distances)), outlying_points(for_outliers, alpha))
            kind = np.zeros(len(distances), int)
            kind[usual] = kinds.kinds_of(distances[np.ix_(usual, usual)], alpha)
            found["outlier"][runs], found["kind"][runs] = ~np.isin(unit, usual), kind[unit]
            untested = _untested(distances, len(usual), names[np.unique(unit, return_index=True)[1]].tolist())
            notes[runs] = join_notes(forks.note_of(len(runs), len(distances)), untested)
    rows = cloud.runs.assign(**found, note=[join_notes(cloud.failures.note, cloud.note, note) for note in notes])
    if n == 0:  # The group keeps a row, for its note.
        rows = pd.DataFrame({"outlier": [False], "kind": 0, "note": join_notes(cloud.failures.note, cloud.note)})
    return rows.assign(n_runs=n, n_failed=cloud.failures.n_failed)


def _untested(distances: Floats, n_usual: int, names: list[Any]) -> str:
    if len(distances) < 3:
        return "it takes three runs to look for outliers"
    if not distances.any():
        return "all runs are the same"
    if n_usual == len(distances) and (odd := odd_point_out(distances)) is not None:
        return f"{names[odd]} alone differs, but the others tie, so no test applies"
    if n_usual < kinds.FEWEST_RUNS:
        return f"it takes {kinds.FEWEST_RUNS} runs to look for kinds"
    return "" if kinds.is_testable(distances) else "too many runs tie to look for kinds"
