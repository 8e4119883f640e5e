"""Summaries over many tasks that one outlying run cannot carry (Agarwal and others, 2021)."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from . import designs, matching
from .arrays import Floats, Ints
from .bounds import Bounds
from .contrasts import NOTHING_IN_COMMON, Contrast, contrasts
from .groups import Group, split
from .intervals import RESAMPLES, Options, infer
from .resampling import RunAverage, Statistic
from .results import NEXT_SEED, NO_ROWS, Result, result_table
from .roles import Roles


def interquartile_mean(
    table: pd.DataFrame,
    *,
    value: str,
    run: str | None = None,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
    runs: str | None = None,
    bounds: tuple[float, float] | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
    drop_failed: bool = False,
    match: bool = True,
) -> pd.DataFrame:
    """The mean of the middle half of all runs' scores on all tasks, from a row per run and task.

    Tasks count equally. Where they have equal numbers of runs, this is `scipy.stats.trim_mean(scores, 0.25)`.
    The other arguments and the result are those of `mean_interval`, with no next-seed interval.

    >>> interquartile_mean(pd.DataFrame({"score": [0, 2, 4, 100]}), value="score")["estimate"].item()
    3.0
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, runs=runs, drop_failed=drop_failed)
    roles.check_tasks(tasks)
    limits = Bounds.of_column(bounds, table, value)
    labels, groups = split(table, [value], roles, by, one_row_each=run is not None)
    if match:
        groups = matching.on_shared_tasks(groups, table, roles)
    results = [_of_group(group if run is not None else group.with_a_run_per_row(), options) for group in groups]
    found = result_table(labels, results, [group.failures for group in groups])
    return limits.applied(found, interval).drop(columns=NEXT_SEED)


def probability_of_improvement(
    table: pd.DataFrame,
    *,
    value: str,
    condition: str,
    baseline: Hashable | None = None,
    run: str | None = None,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
    runs: str | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """The chance that a run of each condition scores above a run of the baseline, on a task picked at random.

    That is the mean over tasks of Mann and Whitney's U / (n m), in which a tie counts half. The two runs are drawn
    independently, whatever their seeds, and p tests against one half. The other arguments and the result are
    those of `compare`, with no next-seed interval.

    >>> runs = pd.DataFrame({"size": list("aaabbb"), "bleu": [20, 25, 30, 24, 31, 33]})
    >>> probability_of_improvement(runs, value="bleu", condition="size")["estimate"].round(2).item()
    0.78
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed, null=0.5)
    roles = Roles(task=task, run=run, runs=runs, drop_failed=drop_failed)
    roles.check_tasks(tasks)
    labels, found = contrasts(table, value, condition, baseline, roles, by, paired=False)
    results = result_table(
        labels, [_of_contrast(contrast, options) for contrast in found], [contrast.group.failures for contrast in found]
    )
    return Bounds(0, 1).applied(results, interval).drop(columns=NEXT_SEED)


class _TrimmedMean(Statistic):
    def __init__(self, values: Floats, task_of_run: Ints) -> None:
        self._order = np.argsort(values)
        self._values, self._weights = values[self._order], 1 / np.bincount(task_of_run)[task_of_run[self._order]]
        self._trim = len(values) // 4 / len(values)
        self.scale, self.width = float(np.abs(values).max()), len(values)
        self.estimate = float(self(np.ones((1, len(values))), None)[0])

    def __call__(self, run_counts: Floats | None, point_counts: Floats | None) -> Floats:
        assert run_counts is not None
        up_to = np.cumsum(run_counts[:, self._order] * self._weights, axis=1)
        untrimmed = np.diff(np.clip(up_to / up_to[:, -1:], self._trim, 1 - self._trim), prepend=self._trim)
        return untrimmed @ self._values / (1 - 2 * self._trim)


def _wins(contrast: Contrast) -> RunAverage:
    """U / (n m) as an average over runs, from the share of the other side that each beats (DeLong and others, 1988)."""
    group, is_condition = contrast.group, contrast.side_of_run == 1
    scores = np.where(is_condition, group.values[0], -group.values[0])  # A contrast holds the baseline's negated.
    values = np.empty(len(scores))
    for task in np.unique(group.task):
        ours, theirs = ((group.task == task) & side for side in (is_condition, ~is_condition))
        wins = (np.sign(scores[ours, None] - scores[theirs]) + 1) / 2
        # Each side has half the weight of the average, but moves U in full: so its deviations are doubled.
        values[ours], values[theirs] = (2 * wins.mean(axis=axis) - wins.mean() for axis in (1, 0))
    return RunAverage(values, contrast.cell_of_run)


def _of_group(group: Group, options: Options) -> Result:
    if group.n_rows == 0:
        return Result(n_dropped=group.n_dropped, note=NO_ROWS)
    statistic = _TrimmedMean(group.values[0], group.task_of_run)
    return infer(statistic, designs.over_group(group, options.tasks), options).about(group)


def _of_contrast(contrast: Contrast, options: Options) -> Result:
    group = contrast.group
    if group.n_rows == 0:
        return Result(n_dropped=group.n_dropped, note=NOTHING_IN_COMMON)
    return infer(_wins(contrast), contrast.design(options.tasks), options).about(group)
