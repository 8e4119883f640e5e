"""Reads a table with a row for each pair of runs into a symmetric matrix for each `by` group."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from . import checks, failures, forks
from .arrays import Floats, Ints, renumber
from .codes import combined, group_codes
from .errors import TableError
from .failures import Failures, Tally
from .groups import run_name
from .labels import unified
from .results import join_notes

CLOSER = ("higher", "lower")
# The columns with the tasks of the first and the second run, or each run's task by its name.
Tasks = Sequence[str] | Mapping[Any, Any]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The scores of one group's surviving runs."""

    scores: Floats  # [runs, runs], symmetric, with NaN on the diagonal and for a pair that has no score.
    names: list[str]
    tasks: list[str]  # Empty strings where no tasks were given.
    n_dropped: int
    note: str
    failures: Failures

    @property
    def n_runs(self) -> int:
        return len(self.names)

    @property
    def task_codes(self) -> Ints:
        return renumber(np.array(self.tasks))

    @property
    def n_missing(self) -> int:
        return int(np.isnan(self.scores).sum() - self.n_runs) // 2

    @property
    def parent_of_run(self) -> Ints | None:
        parent = forks.parent_codes(self.names)
        return None if parent is None else combined(self.task_codes, parent)

    def of_parents(self) -> tuple["Pairs", Floats]:
        """The mean scores of two parents' forks; and of two forks of each parent, which are far more alike."""
        if (parent := self.parent_of_run) is None:
            return self, np.zeros(0)
        means, first = forks.averaging(parent), np.unique(parent, return_index=True)[1]
        is_finite = np.isfinite(self.scores)
        with np.errstate(invalid="ignore"):
            scores = (means @ np.where(is_finite, self.scores, 0) @ means.T) / (means @ is_finite @ means.T)
        scores[means @ np.isinf(self.scores) @ means.T > 0] = np.inf
        siblings = np.diag(scores).copy()
        np.fill_diagonal(scores, np.nan)
        names, tasks = [forks.parent_of(self.names[run]) for run in first], [self.tasks[run] for run in first]
        note = join_notes(self.note, forks.note_of(self.n_runs, len(first)))
        return Pairs(scores, names, tasks, self.n_dropped, note, self.failures), siblings[~np.isnan(siblings)]


def split_pairs(
    table: pd.DataFrame,
    value: str,
    first: str,
    second: str,
    by: str | Sequence[str] | None,
    *,
    task: Tasks | None = None,
    drop_failed: bool = False,
) -> tuple[pd.DataFrame, list[Pairs]]:
    """Returns the labels of the groups, a row each, and the groups. A run is known by its task and its label."""
    by = checks.column_list(by)
    for name in [value, first, second, *by]:
        checks.column(table, name)
    if len(table) == 0:
        raise TableError("the table has no rows.")
    if first == second:
        raise TableError(f"first and second are both {first!r}. Name the two columns that hold a pair's runs.")
    for name in {first, second}.intersection(by):
        raise TableError(f"column {name!r} is in `by`, so it cannot also vary within a group. Name it once.")

    names = _labels(table, first, second)
    tasks = _tasks(table, names, task)
    name_codes, task_codes = (pd.factorize(cells, sort=True)[0] for cells in (names, tasks))
    runs = combined(task_codes, name_codes)
    sides = np.where((name_codes >= 0) & (task_codes >= 0), runs, -1).reshape(2, -1)
    if not ((sides >= 0).all(axis=0) & (sides[0] != sides[1])).any():
        raise TableError(
            f"no row has two different runs in {first!r} and {second!r}. One run cannot be compared with anything: "
            "give two runs for a score, and at least three for an interval."
        )
    example = np.unique(runs, return_index=True)[1]
    name_of, task_of = names.to_numpy(object)[example], tasks.to_numpy(object)[example]

    values = checks.numeric_column(table, value)
    values = np.where(failures.is_recorded(table), np.nan, np.where(failures.is_infinite(values), np.inf, values))
    group = group_codes(table, by)
    _refuse_conflicts(table, combined(group, *sides), values, sides, [*by, first, second], value)
    _, first_rows, sizes = np.unique(group, return_index=True, return_counts=True)
    pieces = np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1])
    groups = [_pairs(sides[:, rows], values[rows], name_of, task_of, drop_failed) for rows in pieces]
    return table.iloc[first_rows].loc[:, by].reset_index(drop=True), groups


def _labels(table: pd.DataFrame, first: str, second: str) -> pd.Series:
    """The cells of two columns, one after the other, as text: 1, 1.0 and "1" are one label."""
    columns = [checks.column(table, name) for name in (first, second)]
    codes, labels = pd.factorize(pd.concat([column.astype(object) for column in columns], ignore_index=True))
    cells = pd.Series(np.array([*map(_text, labels), None], object)[codes], dtype=object, name=first)
    are_deliberate = any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns)
    return cells if are_deliberate else unified(cells)


def _text(label: object) -> str:
    return str(int(label)) if isinstance(label, float) and label.is_integer() else str(label)


def _tasks(table: pd.DataFrame, names: pd.Series, task: Tasks | None) -> pd.Series:
    if task is None:
        return pd.Series("", names.index, dtype=object)
    if isinstance(task, Mapping):
        known = {_text(run): _text(label) for run, label in task.items()}
        if unknown := sorted(set(names.dropna()) - set(known)):
            raise TableError(f"task has no entry for the runs {failures.listed(unknown)}.")
        return names.map(known)
    if len(columns := checks.column_list(task)) != 2:
        raise TableError(
            "task must name two columns, with the tasks of the first run and of the second, like "
            "--task=first_task,second_task. In Python it may also be a dict from each run to its task."
        )
    return _labels(table, *columns)


def _refuse_conflicts(
    table: pd.DataFrame, key: Ints, values: Floats, sides: Ints, names: list[str], value: str
) -> None:
    """Rows of one pair in one order must agree. Otherwise a column such as the layer was forgotten."""
    earlier = np.unique(key, return_index=True)[1][key]
    agrees = (values == values[earlier]) | (np.isnan(values) & np.isnan(values[earlier]))
    conflicts = np.flatnonzero(~agrees & (sides >= 0).all(axis=0))
    if len(conflicts) == 0:
        return
    cells, others = (table.iloc[rows].astype(str).fillna("").to_numpy() for rows in (conflicts, earlier[conflicts]))
    differing = [name for name in table.columns[(cells != others).any(axis=0)] if name != value] or [value]
    where = ", ".join(f"{name}={table[name].iloc[conflicts[0]]}" for name in names)
    raise TableError(
        f"several rows have {where}, and they differ in {', '.join(map(repr, differing))}. Name the column that "
        "tells them apart in `by`, or keep only the rows that you mean."
    )


def _pairs(sides: Ints, values: Floats, name_of: np.ndarray, task_of: np.ndarray, drop_failed: bool) -> Pairs:
    is_labelled = (sides >= 0).all(axis=0)
    runs = np.unique(sides[:, is_labelled])
    first, second = np.searchsorted(runs, sides[:, is_labelled])
    ordered = np.full((len(runs), len(runs)), np.nan)
    ordered[first, second] = values[is_labelled]

    # A run with no finite score against another has failed; but if no run has one, it may only have lost its partners.
    is_finite = np.isfinite(ordered)
    if (with_others := is_finite & ~np.eye(len(runs), dtype=bool)).any():
        is_finite = with_others
    survives = is_finite.any(axis=0) | is_finite.any(axis=1)
    has_own_name = len(set(name_of[runs])) == len(runs)
    failed = [
        run_name("run", name_of[run]) + ("" if has_own_name else f" of {task_of[run]}") for run in runs[~survives]
    ]
    tallies = (Tally(tuple(failed), len(failed), len(runs)),) if failed else ()

    ordered, runs = ordered[np.ix_(survives, survives)], runs[survives]
    np.fill_diagonal(ordered, np.nan)
    has_both = ~np.isnan(ordered) & ~np.isnan(ordered.T)
    scores = np.where(has_both, (ordered + ordered.T) / 2, np.fmax(ordered, ordered.T))
    n_infinite = int(np.isinf(scores).sum()) // 2
    note = join_notes(
        "scores of a run with itself were left out" if (first == second).any() else "",
        "the two orders of a pair were averaged" if (ordered != ordered.T)[has_both].any() else "",
        f"the score is infinite for {n_infinite} of the pairs" if n_infinite else "",
    )
    n_dropped = len(values) - int((~np.isnan(ordered)).sum())
    return Pairs(scores, list(name_of[runs]), list(task_of[runs]), n_dropped, note, Failures(tallies, drop_failed))
