"""Intervals for any statistic, and for means."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from . import checks, clustering, designs, matching
from .arrays import Ints, renumber
from .bounds import Bounds
from .codes import group_codes
from .errors import TableError
from .failures import is_number
from .groups import Group, split
from .intervals import RESAMPLES, Options, infer
from .results import NO_ROWS, Result, result_table
from .roles import Roles
from .sums import FromSums, Mean, OfSums
from .table_statistic import OfTable


def bootstrap(
    table: pd.DataFrame,
    *,
    statistic: Callable[[pd.DataFrame], float] | FromSums,
    run: str | None = None,
    along: str | None = None,
    task: str | None = None,
    sentence: str | None = None,
    by: str | Sequence[str] | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
    runs: str | None = None,
    bounds: tuple[float, float] | None = None,
    drop_failed: bool = False,
    match: bool = True,
) -> pd.DataFrame:
    """An interval for any statistic, resampling whatever the table's structure makes independent.

    `statistic` is either of:

    - A function from a DataFrame to a number. It gets the whole of a group, and then each resample of it, in
      which a run or sentence that is drawn again has a new label (`a#2`). It must not depend on the order of
      the rows, and it sees their empty cells. Runs that failed in a column that it depends on are left out.
    - A `FromSums`, which is far faster. It is taken per run, and averaged within and then over tasks.

    `bounds` are the statistic's, and `match` is as in `mean_interval`. The other arguments and the result are those of
    `correlate`. The p-value tests against zero.

    >>> runs = pd.DataFrame({"run": range(5), "bleu": [30.0, 31.0, 29.5, 32.0, 30.5]})
    >>> bootstrap(runs, statistic=lambda t: t["bleu"].median(), run="run", resamples=200)["estimate"].item()
    30.5
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence, along=along, runs=runs, drop_failed=drop_failed)
    limits = Bounds.of(bounds)
    if isinstance(statistic, FromSums):
        function = statistic.function
        columns = [statistic.columns] if isinstance(statistic.columns, str) else list(statistic.columns)

        roles = _completed(roles, table, columns, by)

        def of_sums(group: Group, point: Ints) -> OfSums:
            return OfSums(function, group.values, group.run, point, group.task_of_run)

        labels, groups = _like_groups(table, columns, columns, roles, by, match=match)
        return limits.applied(_results(labels, groups, of_sums, roles, options), interval)
    if not callable(statistic):
        raise TableError("statistic must be a function or a FromSums. For a column's mean, use mean_interval.")
    table = _in_order_of_content(checks.data_frame(table))
    roles = _completed(roles, table, [], by)

    def of_table(group: Group, point: Ints) -> OfTable:
        drawn = [name for name in (roles.run, task if tasks == "sampled" else None) if name is not None]
        sentences = checks.column_list(sentence)
        rows = table.iloc[group.rows]
        return OfTable(statistic, rows, group.run, point, run_columns=drawn, point_columns=sentences)

    labels, groups = _like_groups(table, [], _outcomes_of(statistic, table, by), roles, by, match=match)
    return limits.applied(_results(labels, groups, of_table, roles, options), interval)


def mean_interval(
    table: pd.DataFrame,
    *,
    value: str,
    weight: str | None = None,
    run: str | None = None,
    along: str | None = None,
    task: str | None = None,
    sentence: str | None = None,
    by: str | Sequence[str] | None = None,
    tasks: str = "fixed",
    interval: str = "t",
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
    runs: str | None = None,
    bounds: tuple[float, float] | None = None,
    drop_failed: bool = False,
    match: bool = True,
) -> pd.DataFrame:
    """An interval for the mean of the column `value`.

    The mean is taken per run, as Σ weight · value / Σ weight if `weight` names a column. Runs then count
    equally within their task, and tasks equally. `bounds` gives the least and greatest possible value, such as
    (0, 1) for an accuracy, and keeps both intervals between them. The scores in geomjax's own tables need none.

    With `match`, groups are cut to the tasks that they all have, and the runs of a task to the steps that they all
    reach, on one grid. If several rows share a label in a column named like a run or a seed, that is the default of
    `run`, and a column of steps is then that of `along`. The other arguments and the result are those of `correlate`.

    >>> runs = pd.DataFrame({"run": range(3), "bleu": [30.0, 31.0, 32.0]})
    >>> mean_interval(runs, value="bleu", run="run")[["estimate", "low", "high"]].round(2).values.tolist()
    [[31.0, 28.52, 33.48]]
    """
    options = Options(tasks=tasks, interval=interval, confidence=confidence, resamples=resamples, seed=seed)
    roles = Roles(task=task, run=run, sentence=sentence, along=along, runs=runs, drop_failed=drop_failed)
    if weight is not None:
        weights = checks.numeric_column(table, weight)
        for row in np.flatnonzero(weights < 0):
            raise TableError(f"weights cannot be negative, but data row {row + 1} of {weight!r} is.")

    def mean(group: Group, point: Ints) -> Mean:
        weights = None if weight is None else group.values[1]
        return Mean(group.values[0], weights, group.run, point, group.task_of_run)

    def has_weight(group: Group) -> Group:
        return group if weight is None or group.values[1].all() else group.select(group.values[1] > 0)

    columns = [value] if weight is None else [value, weight]
    limits = Bounds.of_column(bounds, table, value)
    roles = _completed(roles, table, columns, by)
    labels, groups = _like_groups(table, columns, [value], roles, by, match=match)
    return limits.applied(_results(labels, list(map(has_weight, groups)), mean, roles, options), interval)


def _completed(roles: Roles, table: pd.DataFrame, columns: list[str], by: str | Sequence[str] | None) -> Roles:
    """Adds the runs and steps that the table shows, where they were not named."""
    if roles.sentence is not None or roles.runs == "rows" or checks.data_frame(table).empty:
        return roles
    keys = [*checks.column_list(by), *filter(None, [roles.task])]
    taken = [*columns, *keys, *roles.named()]
    run = clustering.unnamed_runs(table, keys, taken) if roles.run is None else roles.run
    along = roles.along
    if run is not None and along is None:
        along = clustering.unnamed_steps(table, [*keys, run], taken)
    # A run that is alone in its group would get an interval over its checkpoints, which nobody asked for.
    if run is not None and along != roles.along:
        group = group_codes(table, checks.column_list(by))
        along = along if min(table.groupby(group)[run].nunique()) > 1 else None
    return dataclasses.replace(roles, run=run, along=along)


def _outcomes_of(
    statistic: Callable[[pd.DataFrame], float], table: pd.DataFrame, by: str | Sequence[str] | None
) -> list[str]:
    """The columns that are not all finite, and whose numbers change the statistic."""
    outcomes = []
    for name, cells in table.select_dtypes("floating").items():
        values = cells.to_numpy(float, na_value=np.nan)
        if is_number(values).all():
            continue
        group = group_codes(table, checks.column_list(by))
        rows = table.loc[group == np.bincount(group, is_number(values)).argmax()]
        rising = np.linspace(0.1, 0.4, len(rows))
        first, second = (statistic(rows.assign(**{str(name): other})) for other in (rising, 1 - rising**2))
        if not np.array_equal(first, second):
            outcomes.append(name)
    return outcomes


def _like_groups(
    table: pd.DataFrame,
    columns: list[str],
    outcomes: list[str],
    roles: Roles,
    by: str | Sequence[str] | None,
    *,
    match: bool,
) -> tuple[pd.DataFrame, list[Group]]:
    # A function of the table may need several rows to a checkpoint, such as one for each of two conditions.
    one_row_each = bool(columns) and (roles.along is not None or roles.sentence is not None)
    labels, groups = split(table, columns, roles, by, one_row_each=one_row_each, outcomes=outcomes)
    if match:
        groups = matching.on_shared_tasks(groups, table, roles)
        groups = matching.on_shared_steps(groups, table, roles, interpolate=bool(columns) and roles.sentence is None)
    return labels, groups


def _results(
    labels: pd.DataFrame,
    groups: list[Group],
    make: Callable[[Group, Ints], OfSums | OfTable],
    roles: Roles,
    options: Options,
) -> pd.DataFrame:
    roles.check_tasks(options.tasks)
    results = [_of_group(group, make, roles, options) for group in groups]
    return result_table(labels, results, [group.failures for group in groups])


def _of_group(group: Group, make: Callable[[Group, Ints], OfSums | OfTable], roles: Roles, options: Options) -> Result:
    if group.n_rows == 0:
        return Result(note=NO_ROWS).about(group)
    rows_alone = roles.along is None and roles.sentence is None
    if rows_alone and roles.run is None and roles.task is not None:
        group = group.with_a_run_per_row()
    in_blocks = roles.along is not None and group.n_runs == 1 and options.tasks == "fixed"

    if not roles.named():
        statistic, design = make(group, np.arange(group.n_rows)), designs.over_rows(group.n_rows)
    elif roles.sentence is not None:
        statistic = make(group, group.sentence)
        design = designs.over_group(group, options.tasks, sentences=True)
    elif in_blocks:
        statistic = make(group, renumber(group.along))
        influence = statistic.without_each_point() - statistic.estimate
        design = designs.over_checkpoints([np.nan_to_num(influence, posinf=0, neginf=0)])
    else:
        statistic = make(group, np.zeros(group.n_rows, int))
        design = designs.over_group(group, options.tasks)

    if not math.isfinite(statistic.estimate):
        result = Result(note="the statistic is undefined on these rows")
    else:
        result = infer(statistic, design, options)
    if rows_alone and roles.run is not None and len(group.values) and group.n_rows > group.n_runs:
        result = result.noting(f"up to {np.bincount(group.run).max()} rows of a run were combined")
    return result.about(group)


def _in_order_of_content(table: pd.DataFrame) -> pd.DataFrame:
    """So that a shuffled table gives the same resamples."""
    try:
        hashes = pd.util.hash_pandas_object(table, index=False)  # pyright: ignore
    except TypeError:  # Cells such as lists have no hash.
        hashes = pd.util.hash_pandas_object(table.astype(str), index=False)  # pyright: ignore
    return table.iloc[np.argsort(hashes.to_numpy(), kind="stable")]
