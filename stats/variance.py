"""The one-way random-effects model: value = mean + task effect + seed effect."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from . import checks
from .arrays import ROUNDING, Floats, Ints, root, segment_means
from .errors import TableError
from .groups import Group, split
from .results import result_table
from .roles import Roles

_FALSE_ALARMS = 0.01  # Of the test that runs of one label are one model, over all groups together.


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Components:
    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    seed_share: float = math.nan
    task_variance: float = math.nan
    task_variance_low: float = math.nan
    task_variance_high: float = math.nan
    seed_variance: float = math.nan
    seed_variance_low: float = math.nan
    seed_variance_high: float = math.nan
    n_runs: int
    n_units: int
    generalises_over: str = "new tasks"
    n_dropped: int
    note: str = ""


def variance_components(
    table: pd.DataFrame,
    *,
    value: str,
    task: str,
    run: str | None = None,
    by: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    runs: str | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Splits the variance of one value per run into a part due to the task and a part due to the seed.

    Tasks may have unequal numbers of runs. The variances are the analysis-of-variance estimates, cut at zero.
    The interval of the share is Wald's (1940), which is exact for normal effects. Each task must
    train its own runs: where runs of one label score alike in all tasks, the table is refused unless `runs` is
    `separate`. For shared runs, use `crossed_variance`. `drop_failed` is that of `correlate`.

    Returns:
      A row per group: estimate (the task's share of the variance), low, high, p (the one-sided F-test that
      tasks do not differ), p_adjusted, seed_share, task_variance and seed_variance (each with its _low and
      _high), and the counts and note of `correlate`. The units are tasks.

    >>> runs = pd.DataFrame({"task": list("aabbcc"), "bleu": [10, 12, 20, 22, 30, 32]})
    >>> parts = variance_components(runs, value="bleu", task="task")
    >>> parts[["task_variance", "seed_variance"]].values.tolist()
    [[99.0, 2.0]]
    """
    checks.share("confidence", confidence)
    checks.column(table, task)
    roles = Roles(task=task, run=run, runs=runs, drop_failed=drop_failed)
    labels, groups = split(table, [value], roles, by, one_row_each=run is not None)
    groups = [group.averaged_over_forks() for group in groups]
    for group in groups:
        if runs == "shared" or _p_of_separate_runs(group) < _FALSE_ALARMS / len(groups):
            raise TableError(
                f"each {run!r} seems to be one model that was scored on every task. If so, give --factors={task},{run} "
                "(in Python, use crossed_variance). If each task trained its own runs, set runs to separate."
            )
    results = [_components(group, confidence) for group in groups]
    return result_table(labels, results, [group.failures for group in groups])


def _p_of_separate_runs(group: Group) -> float:
    """The F-test that a run's label says nothing of its value, once each task's mean is removed."""
    if group.model is None:
        return 1.0
    centred = group.values[0] - segment_means(group.values[0], group.task)[group.task]
    effects = segment_means(centred, group.model)[group.model]
    label_df, residual_df = group.n_models - 1, group.n_rows - group.n_models - int(group.task.max())
    between, within = np.sum(effects**2), np.sum((centred - effects) ** 2)
    if residual_df < 1 or within <= ROUNDING * between:
        return 1.0
    return float(special.fdtrc(label_df, residual_df, between / label_df / (within / residual_df)))


def within_variance(values: Floats, cell: Ints) -> tuple[float, int]:
    """The pooled variance within cells, and its degrees of freedom."""
    means = segment_means(values, cell)
    df = len(values) - len(means)
    return float(np.sum((values - means[cell]) ** 2) / df), df


def variance_bounds(variance: float, df: int, confidence: float) -> tuple[float, float]:
    """The chi-squared interval of a normal variance."""
    tail = (1 - confidence) / 2
    return df * variance / special.chdtri(df, tail), df * variance / special.chdtri(df, 1 - tail)


def _components(group: Group, confidence: float) -> _Components:
    values, sizes = group.values[0], np.bincount(group.task)
    result = _Components(n_runs=len(values), n_units=len(sizes), n_dropped=group.n_dropped)
    if len(sizes) < 2:
        return dataclasses.replace(result, note="fewer than two tasks")
    if sizes.max() < 2:
        return dataclasses.replace(result, note="no task has two runs, so seeds and tasks cannot be told apart")
    rounding = ROUNDING * np.abs(values).max()
    if np.ptp(values) <= rounding:
        return dataclasses.replace(result, note="the runs all tie")

    means, task_df = np.bincount(group.task, values) / sizes, len(sizes) - 1
    seed_variance, seed_df = within_variance(values, group.task)
    between = np.sum(sizes * (means - values.mean()) ** 2) / task_df
    typical_size = (len(values) - np.sum(sizes**2) / len(values)) / task_df
    task_variance = max(0.0, float((between - seed_variance) / typical_size))
    share = task_variance / (task_variance + seed_variance)
    result = dataclasses.replace(
        result, estimate=share, seed_share=1 - share, task_variance=task_variance, seed_variance=seed_variance
    )
    if math.sqrt(seed_variance) <= rounding:
        return dataclasses.replace(result, note="the runs of each task tie, so the spread of seeds is unknown")

    shares = _share_bounds(means, sizes, seed_variance, seed_df, confidence)
    task_bounds = _task_variance_bounds(means, sizes, seed_variance, seed_df, confidence)
    (low, high), (task_low, task_high) = (b if b[1] > 0 else (math.nan,) * 2 for b in (shares, task_bounds))
    seed_low, seed_high = variance_bounds(seed_variance, seed_df, confidence)
    return dataclasses.replace(
        result,
        low=low,
        high=high,
        p=float(special.fdtrc(task_df, seed_df, between / seed_variance)),
        task_variance_low=task_low,
        task_variance_high=task_high,
        seed_variance_low=seed_low,
        seed_variance_high=seed_high,
        note="tasks differ less than seeds alone would make them" if math.isnan(high + task_high) else "",
    )


def _share_bounds(
    means: Floats, sizes: Ints, seed_variance: float, seed_df: int, confidence: float
) -> tuple[float, float]:
    """The shares at which the weighted F ratio, which falls as the share rises, meets its two quantiles."""
    task_df = len(sizes) - 1

    def f_ratio(share: float) -> float:
        weights = 1 / (share + (1 - share) / sizes)
        squares = np.sum(weights * (means - np.average(means, weights=weights)) ** 2)
        return float((1 - share) * squares / task_df / seed_variance)

    def share_at(level: float) -> float:
        quantile = special.fdtri(task_df, seed_df, level)
        if f_ratio(0) <= quantile:
            return 0.0
        return root(lambda share: f_ratio(share) - quantile, 0, 1)

    return share_at((1 + confidence) / 2), share_at((1 - confidence) / 2)


def _task_variance_bounds(
    means: Floats, sizes: Ints, seed_variance: float, seed_df: int, confidence: float
) -> tuple[float, float]:
    """The modified large-sample interval of a - b (Ting and others, 1990).

    a is the variance of the tasks' means, and b the part of it that seeds explain.
    """
    task_df, tail = len(sizes) - 1, (1 - confidence) / 2
    a, b = float(np.var(means, ddof=1)), seed_variance * float(np.mean(1 / sizes))
    (a_down, a_up), (b_down, b_up) = (
        np.abs(np.subtract(variance_bounds(1, df, confidence), 1)) for df in (task_df, seed_df)
    )

    def margin(of_a: float, of_b: float, level: float) -> float:
        f = special.fdtri(task_df, seed_df, level)
        cross = ((f - 1) ** 2 - (of_a * f) ** 2 - of_b**2) / f
        return math.sqrt(max(0, (of_a * a) ** 2 + (of_b * b) ** 2 + cross * a * b))

    return max(0.0, a - b - margin(a_down, b_up, 1 - tail)), max(0.0, a - b + margin(a_up, b_down, tail))
