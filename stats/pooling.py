"""Combines the correlations of several runs by their mean on Fisher's z scale."""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, designs
from .coefficients import fisher_z
from .errors import TableError
from .failures import RECORD
from .groups import Group, split
from .intervals import RESAMPLES, Options, infer
from .resampling import RunAverage
from .results import Result, result_table
from .roles import Roles
from .sums import Mean


def pool_correlations(
    table: pd.DataFrame,
    *,
    run: str,
    estimate: str = "estimate",
    n_points: str = "n_points",
    task: str | None = None,
    sentence: str | None = None,
    by: str | Sequence[str] | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
    runs: str | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Pools correlations that are already computed, a row per run, just as `correlate` does.

    `estimate` names the column of correlations, and `n_points` that of the length of each series. The
    defaults fit the output of `correlate_runs`. With `sentence`, there is a row per run and sentence. A run has
    failed if a column n_failed says so: an empty correlation is only undefined.

    >>> runs = pd.DataFrame({"run": [0, 1, 2], "estimate": [0.5, 0.6, 0.7], "n_points": 40})
    >>> pool_correlations(runs, run="run")[["estimate", "low", "high"]].round(2).values.tolist()
    [[0.61, 0.3, 0.8]]
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence, runs=runs, drop_failed=drop_failed)
    roles.check_tasks(tasks)
    if "n_failed" in checks.data_frame(table):
        table = table.assign(**{RECORD: checks.numeric_column(table, "n_failed") > 0})
    labels, groups = split(table, [estimate, n_points], roles, by, one_row_each=True, outcomes=[])
    for group in groups:
        r, length = group.values
        if (np.abs(r) > 1 + 1e-9).any():
            raise TableError(f"column {estimate!r} must hold correlations, but has {r[np.abs(r).argmax()]}.")
        if (length < 2).any():
            raise TableError(f"column {n_points!r} must hold lengths of series, but has {length.min():g}.")
    results = [pool(group, options, sentences=sentence is not None) for group in groups]
    return result_table(labels, results, [group.failures for group in groups])


def pool(series: Group, options: Options, *, sentences: bool) -> Result:
    """Pools a group whose rows are series, and whose two values are their correlation and their length."""
    if series.n_rows == 0:
        return Result(n_dropped=series.n_dropped, note="no run has a correlation")
    r, length = series.values
    z = fisher_z(r, length)
    if sentences:
        statistic = Mean(z, None, series.run, series.sentence, series.task_of_run)
    else:
        statistic = RunAverage(z, series.task_of_run)
    result = infer(statistic, designs.over_group(series, options.tasks, sentences=sentences), options).mapped(np.tanh)
    estimate = float(r[0]) if series.n_rows == 1 else result.estimate
    return dataclasses.replace(result, estimate=estimate).about(series)


def left_out_note(reasons: np.ndarray, things: str) -> str:
    """Says how many of the series have no value, and why. `reasons` is empty for those that have one."""
    counts = collections.Counter(reason for reason in reasons if reason)
    if len(counts) == 1 and counts.total() == len(reasons):
        return next(iter(counts))
    return "; ".join(f"{n} of {len(reasons)} {things} left out: {why}" for why, n in sorted(counts.items()))
