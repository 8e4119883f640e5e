"""Are trajectories closer between the seeds of one task than between tasks?"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, grids, matching
from .arrays import ROUNDING, Floats
from .groups import Group, split
from .pooling import left_out_note
from .results import MOSTLY_CUT, NO_ROWS, beside, join_notes, result_table
from .roles import Roles
from .task_test import TaskTest, permute_tasks
from .warping import pairwise_distances

_FEWEST_POINTS = 3


def compare_trajectories(
    table: pd.DataFrame,
    *,
    value: str,
    run: str,
    along: str,
    task: str,
    by: str | Sequence[str] | None = None,
    seed: int = 0,
    resamples: int = 9_999,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Tests whether runs of one task lie closer together than runs of different tasks.

    The distances are those of `warping_distances`. Task labels are permuted over runs: in every way where
    there are at most 50,000, and otherwise `resamples` times at random.

    Returns:
      A row per group: estimate (across - within, so positive where seeds are closer), within and across (mean
      distances), p (one-sided), p_adjusted, p_min (the smallest p that these numbers of runs allow), exact,
      n_tasks, and the counts and note of `correlate`.
    """
    checks.whole_number("seed", seed, least=0)
    checks.resamples(resamples)
    for name in (run, along, task):
        checks.column(table, name)
    roles = Roles(task=task, run=run, along=along, drop_failed=drop_failed)
    labels, groups = split(table, [value], roles, by, one_row_each=True)
    tests = [_test(*_standardised(group.averaged_over_forks(), value), seed, resamples) for group in groups]
    return result_table(labels, tests, [group.failures for group in groups])


def warping_distances(
    table: pd.DataFrame,
    *,
    value: str,
    run: str,
    along: str,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """The dynamic-time-warping distance between every two runs of each group.

    All series are put on the steps that they share, and each is then standardised by its mean and sample standard
    deviation. The cost of matching two points is their absolute difference. Runs that failed, are constant or have
    under three points are left out, as `note` says.

    Returns:
      A row per pair: the `by` columns, task_a and task_b (if `task` is given), run_a, run_b, distance, note, n_failed.

    >>> curves = pd.DataFrame({"run": list("aaabbb"), "step": [1, 2, 3] * 2, "y": [1, 2, 3, 30, 20, 10]})
    >>> warping_distances(curves, value="y", run="run", along="step")["distance"].tolist()
    [4.0]
    """
    for name in (run, along):
        checks.column(table, name)
    roles = Roles(task=task, run=run, along=along, drop_failed=True)  # A distance is no claim about other seeds.
    labels, groups = split(table, [value], roles, by, one_row_each=True)
    pieces = []
    for group in groups:
        group, note = _standardised(group, value)
        note, n_failed = join_notes(group.failures.note, note), group.failures.n_failed
        if group.n_runs < 2:
            note = join_notes(note, "under two runs")
            pieces.append(pd.DataFrame({"distance": [math.nan], "note": note, "n_failed": n_failed}))
            continue
        sides = dict(zip("ab", np.triu_indices(group.n_runs, 1), strict=True))
        names = {
            f"{role}_{side}": table[name].iloc[group.rows[group.run_starts[runs]]].to_numpy(object)
            for role, name in (("task", task), ("run", run))
            for side, runs in sides.items()
            if name is not None
        }
        pieces.append(pd.DataFrame({**names, "distance": _distances(group), "note": note, "n_failed": n_failed}))
    columns = [*(["task_a", "task_b"] if task is not None else []), "run_a", "run_b", "distance", "note", "n_failed"]
    labels = labels.iloc[np.repeat(np.arange(len(groups)), [len(piece) for piece in pieces])]
    return beside(labels.reset_index(drop=True), pd.concat(pieces, ignore_index=True).reindex(columns=columns))


def _standardised(group: Group, value: str) -> tuple[Group, str]:
    """Cuts first: standardised over different stretches, one curve would give different series."""
    if group.n_rows == 0:
        return group, NO_ROWS
    group, note = _without_flat_runs(group, value)
    if group.n_rows == 0:
        return group, note
    grid = grids.common_grid([group.along[rows] for rows in group.run_slices()])
    if len(grid) < _FEWEST_POINTS:
        why = f"the runs share fewer than {_FEWEST_POINTS} steps"
        return group.select(np.zeros(group.n_rows, bool)), join_notes(note, why)
    if len(grid) * group.n_runs < group.n_rows / 2:
        note = join_notes(note, MOSTLY_CUT)
    group = matching.on_grids(dataclasses.replace(group, notes=()), [grid] * group.n_runs)
    note = join_notes(note, *group.notes)
    group, flat_there = _without_flat_runs(group, value)
    scores = np.zeros(group.n_rows)
    for rows in group.run_slices():
        series = group.values[0, rows]
        scores[rows] = (series - series.mean()) / series.std(ddof=1)
    return dataclasses.replace(group, values=scores[None]), join_notes(note, flat_there)


def _without_flat_runs(group: Group, value: str) -> tuple[Group, str]:
    reasons = np.full(group.n_runs, "", object)
    for run, rows in enumerate(group.run_slices()):
        series = group.values[0, rows]
        if len(series) < _FEWEST_POINTS:
            reasons[run] = f"fewer than {_FEWEST_POINTS} points"
        elif np.ptp(series) <= ROUNDING * np.abs(series).max():
            reasons[run] = f"{value} is constant"
    return group.select(reasons[group.run] == ""), left_out_note(reasons, "runs")


def _distances(group: Group) -> Floats:
    return pairwise_distances([group.values[0, rows] for rows in group.run_slices()])


def _test(group: Group, note: str, seed: int, resamples: int) -> TaskTest:
    task, n = group.task_of_run, group.n_runs
    test = TaskTest(n_runs=n, n_tasks=len(np.unique(task)), n_units=n, n_dropped=group.n_dropped, note=note)
    if n == 0:
        return test
    distances = _distances(group) if n > 1 else np.zeros(0)
    untestable = "all runs have the same trajectory" if (distances < 1e-9).all() else ""
    return permute_tasks(test, distances, task, seed, resamples, untestable=untestable)
