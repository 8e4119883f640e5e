"""Correlations within and across runs, with intervals."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, single_correlation
from .arrays import FLOAT32_ROUNDING, Floats, Ints, segment_starts
from .codes import group_codes
from .coefficients import Coefficient
from .errors import TableError
from .groups import Group, split
from .intervals import RESAMPLES, Options
from .pooling import left_out_note, pool
from .results import NO_ROWS, Result, beside, result_table
from .roles import Roles, failed_rows


def correlate(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    run: str | None = None,
    along: str | None = None,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
    method: str = "spearman",
    transform: str = "levels",
    seed: int = 0,
    tasks: str = "fixed",
    sentence: str | None = None,
    partial: str | None = None,
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    runs: str | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Correlates two columns, and gives an interval that fits the structure of the table.

    The correlation is taken within each run, and runs are combined as tanh(mean artanh r), within each
    task first. With `run` but neither `along` nor `sentence`, each run is one point.

    Args:
      table: a row per observation.
      x: a column of numbers.
      y: another.
      run: the column that names the run. Runs are independent; the rows of one run are not.
      along: the column that orders a run's checkpoints, such as the step.
      task: the column that names the task of each run.
      by: columns whose every combination gets a row of the result.
      method: `spearman` or `pearson`.
      transform: `levels`, `pairs` (all differences) or `successive` (differences of neighbours).
      seed: of the resampling.
      tasks: `fixed` for these very tasks, or `sampled` to generalise to new ones.
      sentence: the column that names the sentence. Alone, the correlation is across each run's sentences.
        With `along`, it is along each sentence's checkpoints, and then averaged.
      partial: a column to partial out of both, such as the sentence's length.
      interval: `t`, or for many units `percentile` or `bca`.
      confidence: of the interval.
      resamples: how many to draw, where there is no closed form.
      runs: `separate` where each task trains its own runs, or `shared` where one model is scored on every task.
        Such tables look alike, so by default runs of one label are averaged over tasks, which holds for both.
        `rows` says that rows are independent, though a column seems to group them. Runs named PARENT-forkN count
        as their parent, unless this is `forks`.
      drop_failed: give p and the next seed's interval although runs failed. They are then of the survivors alone.

    Returns:
      A row per group: the `by` columns, estimate, low, high, p, p_adjusted (Benjamini–Hochberg over these
      rows), n_runs, n_units, generalises_over, n_dropped (rows not used) and note. Where runs are
      averaged, next_low and next_high hold what one new seed would give, and seed_sd is its standard deviation
      (for a correlation, on Fisher's z scale). n_failed counts the runs that are recorded as diverged, or whose
      values end in NaN, infinity or the largest float. They are left out, and `note` names them.

    >>> scores = pd.DataFrame({"x": [1, 2, 3, 4, 5], "y": [2, 1, 4, 3, 5]})
    >>> correlate(scores, x="x", y="y")[["estimate", "p"]].round(3).values.tolist()
    [[0.8, 0.133]]
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence, along=along, runs=runs, drop_failed=drop_failed)
    roles.check_tasks(tasks)
    coefficient = _coefficient(x, y, partial, method, transform, roles)
    within_runs = along is not None or sentence is not None
    outcomes = [x, y] if roles.named() else []  # Plain rows are not runs.
    one_row_each = within_runs or run is not None
    labels, groups = split(table, coefficient.columns, roles, by, one_row_each=one_row_each, outcomes=outcomes)
    if within_runs:
        series = _correlate_series(groups, coefficient, roles)
        results = [_within_runs(*both, coefficient, roles, options) for both in zip(groups, series, strict=True)]
    else:
        are_runs = run is not None or task is not None
        results = [
            single_correlation.across_rows(group, coefficient, options, are_runs=are_runs)
            if group.n_rows
            else Result(n_dropped=group.n_dropped, note=NO_ROWS)
            for group in groups
        ]
    return result_table(labels, results, [group.failures for group in groups])


def correlate_runs(
    table: pd.DataFrame,
    *,
    x: str,
    y: str,
    run: str | None = None,
    along: str | None = None,
    task: str | None = None,
    by: str | Sequence[str] | None = None,
    method: str = "spearman",
    transform: str = "levels",
    sentence: str | None = None,
    partial: str | None = None,
) -> pd.DataFrame:
    """The correlation within each run, with no resampling. `pool_correlations` combines them.

    The arguments are those of `correlate`. The result has a row per group and run (and per sentence, if both
    `sentence` and `along` are given): their labels, estimate, n_points, n_dropped, note and n_failed, which is
    1 for a failed run. That has no estimate.

    >>> curve = pd.DataFrame({"run": "a", "step": [1, 2, 3, 4], "x": [1, 3, 2, 4]})
    >>> correlate_runs(curve, x="x", y="step", run="run", along="step")["estimate"].round(2).tolist()
    [0.8]
    """
    roles = Roles(task=task, run=run, sentence=sentence, along=along, runs=None if run else "rows")
    coefficient = _coefficient(x, y, partial, method, transform, roles)
    within_runs = along is not None or sentence is not None
    names = [*checks.column_list(by), task, run, sentence if along is not None else None]
    names = checks.column_list([name for name in names if name is not None])
    outcomes = [x, y] if roles.named() else []
    _, groups = split(table, coefficient.columns, roles, by, one_row_each=within_runs, outcomes=outcomes)

    # Every series of the table gets a row, even one with no usable point.
    code = group_codes(table, names)
    _, first_rows, sizes = np.unique(code, return_index=True, return_counts=True)
    r, n_points = np.full(len(sizes), np.nan), np.zeros(len(sizes), int)
    notes = np.full(len(sizes), NO_ROWS, object)
    for group, series in zip(groups, _correlate_series(groups, coefficient, roles), strict=True):
        at = code[group.rows[series.starts]]
        r[at], n_points[at], notes[at] = series.r, series.lengths, series.reasons
    n_failed = np.zeros(len(sizes), int)
    if any(group.failures.n_failed for group in groups):
        trained = group_codes(table, [name for name in names if name != sentence])
        n_failed[np.isin(trained[first_rows], trained[failed_rows(table, outcomes, roles, checks.column_list(by))])] = 1
        notes[n_failed > 0] = "the run failed"
    results = pd.DataFrame(
        {"estimate": r, "n_points": n_points, "n_dropped": sizes - n_points, "note": notes, "n_failed": n_failed}
    )
    return beside(table.iloc[first_rows].loc[:, names].reset_index(drop=True), results)


@dataclasses.dataclass(frozen=True)
class _Series:
    """The series of one group: a run each, or a run and a sentence."""

    starts: Ints
    lengths: Ints
    r: Floats
    reasons: np.ndarray


def _coefficient(x: str, y: str, partial: str | None, method: str, transform: str, roles: Roles) -> Coefficient:
    coefficient = Coefficient((x, y) if partial is None else (x, y, partial), method, transform)
    if transform != "levels" and roles.along is None:
        raise TableError(f"transform {transform!r} needs the order of the rows. Name it with `along`.")
    return coefficient


def _correlate_series(groups: list[Group], coefficient: Coefficient, roles: Roles) -> list[_Series]:
    """All groups go through together, so that series of one length are computed as one array."""
    starts = [
        segment_starts(group.run, group.sentence) if roles.along is not None else group.run_starts for group in groups
    ]
    offsets = np.cumsum([0] + [group.n_rows for group in groups])
    values = np.concatenate([group.values for group in groups], axis=1)
    all_starts = np.concatenate([firsts + offset for firsts, offset in zip(starts, offsets, strict=False)])
    r, reasons = coefficient.of_series(values, all_starts)
    for name, column in zip(coefficient.columns[:2], values, strict=False):
        is_rounding = ~np.isnan(r) & _is_rounding(column, all_starts)
        r[is_rounding] = np.nan
        reasons[is_rounding] = f"{name} varies by under a millionth of its size (if not by rounding, subtract its mean)"
    cuts = np.cumsum([len(firsts) for firsts in starts])[:-1]
    return [
        _Series(firsts, np.diff(firsts, append=group.n_rows), group_r, group_reasons)
        for group, firsts, group_r, group_reasons in zip(
            groups, starts, np.split(r, cuts), np.split(reasons, cuts), strict=True
        )
    ]


def _within_runs(group: Group, series: _Series, coefficient: Coefficient, roles: Roles, options: Options) -> Result:
    per_sentence = roles.along is not None and roles.sentence is not None
    defined = ~np.isnan(series.r)
    note = left_out_note(series.reasons, "series" if per_sentence else "runs")
    if not defined.any():
        return Result(n_dropped=group.n_dropped + group.n_rows, note=note or NO_ROWS)
    r = series.r[defined]
    usable = group if defined.all() else group.select(np.repeat(defined, series.lengths))
    if roles.along is None:
        result = single_correlation.across_sentences(usable, r, coefficient, options)
    elif len(defined) == 1 and options.tasks == "fixed":
        result = single_correlation.along_one_run(usable.values, r[0], coefficient, options)
    else:
        rows = group.select(series.starts[defined])
        rows = dataclasses.replace(rows, values=np.array([r, series.lengths[defined]]), notes=())
        result = pool(rows, options, sentences=per_sentence)
    return result.about(usable).noting(note)


def _is_rounding(values: Floats, starts: Ints) -> np.ndarray:
    """Which series only jitter as float32 rounds. Times differ in their last digits too, but they keep rising."""
    if len(starts) == 0:
        return np.zeros(0, bool)
    low, high = (extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum))
    rises = np.diff(values, prepend=-np.inf) > 0
    rises[starts] = True
    return (high - low <= FLOAT32_ROUNDING * np.abs(high)) & ~np.logical_and.reduceat(rises, starts)
