"""Splits a table into its `by` groups, as arrays in an order that does not depend on the table's."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, clustering, failures, forks
from .arrays import Floats, Ints, renumber, segment_means, segment_starts
from .codes import combined, group_codes, label_codes
from .errors import TableError
from .failures import Failures, Tally
from .lasting_failures import with_lasting_failures
from .roles import Roles, failed_rows, is_a_run_per_row, numbers_of, trained_runs

_SEPARATE = "runs taken as separate for each task"
_SHARED = "runs taken as shared by all tasks"
_FORKS = "forks taken as separate runs, so this is of new forks of these parents, and not of new seeds"
_EITHER = "runs of one label averaged over tasks, which holds whether they are shared or separate"


@dataclasses.dataclass(frozen=True)
class Group:
    """The usable rows of one group, sorted by task, run, sentence and position along the run."""

    values: Floats  # [columns, rows]
    rows: Ints  # positions in the table
    task: Ints  # The three labels are numbered from 0, and are all 0 where no column has the role.
    run: Ints
    sentence: Ints
    along: Floats
    n_dropped: int
    model: Ints | None = None  # The trained model of each row, where tasks share their runs.
    notes: tuple[str, ...] = ()  # What was assumed of the table's structure.
    failures: Failures = dataclasses.field(default_factory=Failures)  # The runs that have no rows here for that reason.
    parent: Ints | None = None  # Where runs are forks: the label of each row's parent.

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def run_starts(self) -> Ints:
        return segment_starts(self.run)

    @property
    def n_runs(self) -> int:
        return len(self.run_starts)

    @property
    def n_sentences(self) -> int:
        return int(self.sentence.max()) + 1

    @property
    def task_of_run(self) -> Ints:
        return self.task[self.run_starts]

    @property
    def model_of_run(self) -> Ints | None:
        return None if self.model is None else self.model[self.run_starts]

    @property
    def parent_of_run(self) -> Ints | None:
        """Numbers the parents, which like runs are known by their task and their label together."""
        return None if self.parent is None or not self.n_rows else combined(self.task, self.parent)[self.run_starts]

    @property
    def n_models(self) -> int:
        """The trained models: a run that several tasks share counts once, and so do the forks of a parent."""
        units = self.parent_of_run if self.model is None else self.model
        return self.n_runs if units is None else len(np.unique(units))

    def at_shared_steps(self) -> np.ndarray:
        """A mask of the rows at steps that every run has."""
        step = renumber(self.along)
        return np.bincount(step)[step] == self.n_runs

    def run_slices(self) -> list[slice]:
        edges = [*self.run_starts, self.n_rows]
        return [slice(edges[run], edges[run + 1]) for run in range(self.n_runs)]

    def select(self, selected: np.ndarray) -> "Group":
        """The rows at a mask or at some positions. The others are counted as dropped."""
        rows = self.rows[selected]
        task, run, sentence = (renumber(codes[selected]) for codes in (self.task, self.run, self.sentence))
        n_dropped = self.n_dropped + self.n_rows - len(rows)
        model = None if self.model is None else renumber(self.model[selected])
        values, along = self.values[:, selected], self.along[selected]
        parent = None if self.parent is None else self.parent[selected]
        return Group(values, rows, task, run, sentence, along, n_dropped, model, self.notes, self.failures, parent)

    def averaged_over_forks(self) -> "Group":
        """A run for each parent, with the mean of its forks at each point."""
        if (parents := self.parent_of_run) is None:
            return self
        run = parents[self.run]
        point = combined(run, self.sentence, renumber(self.along))
        first = np.unique(point, return_index=True)[1]
        values = np.array([segment_means(column, point) for column in self.values])
        changes = {"values": values, "run": run[first], "n_dropped": self.n_dropped, "parent": None}
        return dataclasses.replace(self.select(first), **changes)

    def noting(self, note: str) -> "Group":
        return dataclasses.replace(self, notes=(*self.notes, note))

    def averaged_over_tasks(self) -> "Group":
        """Of a row per run: a row per shared model, with the mean over tasks of how far it is from their means."""
        if self.model is None:
            return self
        first = np.unique(self.model, return_index=True)[1]
        centred = [column - segment_means(column, self.task)[self.task] for column in self.values]
        values = np.array([segment_means(column, self.model) for column in centred])
        one_task, runs = np.zeros(len(first), int), np.arange(len(first))
        return dataclasses.replace(
            self.select(first), values=values, task=one_task, run=runs, n_dropped=self.n_dropped, model=None
        )

    def with_a_run_per_row(self) -> "Group":
        return dataclasses.replace(self, run=np.arange(self.n_rows))


def split(
    table: pd.DataFrame,
    values: Sequence[str],
    roles: Roles,
    by: str | Sequence[str] | None,
    *,
    one_row_each: bool,
    outcomes: Sequence[str] | None = None,
    conditions: pd.Series | None = None,
) -> tuple[pd.DataFrame, list[Group]]:
    """Returns the labels of the groups, a row each, and the groups.

    Runs that failed in one of `outcomes`, by default `values`, are left out and named. Other rows that lack a finite
    value or a label are dropped and counted. With `one_row_each`, so are exact repeats, and any other rows that share
    all their roles are refused. `conditions` holds the user's own labels, where `along` has their numbers instead.
    """
    by = checks.column_list(by)
    named = roles.named()
    for name in [*values, *named, *by]:
        checks.column(table, name)
    if len(checks.data_frame(table)) == 0:
        raise TableError("the table has no rows.")
    for name in {roles.along, roles.sentence}.intersection(by):
        raise TableError(f"column {name!r} is in `by`, so it cannot also vary within a group. Name it once.")
    checks.refuse_numbered_parts(table, by)
    cells = [name for name in (*by, roles.task, None if conditions is None else roles.along) if name is not None]
    if roles.run is not None and roles.runs != "forks" and (name := forks.unnamed_parents(table, roles.run, cells)):
        raise TableError(
            f"several runs share a value of {name!r}, so they are not independent seeds. Name them PARENT-fork0, "
            "PARENT-fork1 and so on, to count each parent once; or to count each run, give --runs=forks."
        )

    outcomes = values if outcomes is None else outcomes
    series = [*by, roles.task, None if conditions is None else roles.along]
    table, sources = with_lasting_failures(table, outcomes, roles.run, series)
    conditions = None if conditions is None else conditions.iloc[sources].set_axis(table.index)

    numbers = numbers_of(table, values)
    along = np.zeros(len(table)) if roles.along is None else checks.numeric_column(table, roles.along)
    task, label = (label_codes(table, name, are_pooled=True) for name in (roles.task, roles.run))
    sentence = label_codes(table, roles.sentence)
    is_labelled = np.isfinite(along) & (task >= 0) & (label >= 0) & (sentence >= 0)
    run = task * (label.max() + 1) + label
    group = group_codes(table, by)
    parent = None if roles.run is None else forks.parent_codes(table.loc[:, roles.run])
    are_forks, parent = parent is not None, None if roles.runs == "forks" else parent

    is_failed = is_labelled & failed_rows(table, outcomes, roles, by, along_conditions=conditions is not None)
    if is_failed.any():
        trained = combined(group, trained_runs(table, roles, along_conditions=conditions is not None))
        is_failed = is_labelled & np.isin(trained, trained[is_failed])

    rows = np.flatnonzero(is_labelled & failures.is_number(numbers).all(axis=0) & ~is_failed)
    is_counted = is_failed.copy()
    is_counted[rows] = True
    keys = [group, run, sentence, along]
    tie_breakers = [] if one_row_each else list(numbers)
    rows = rows[np.lexsort([key[rows] for key in reversed(keys + tie_breakers)])]
    if one_row_each:
        shown = table if conditions is None else table.assign(**{str(roles.along): conditions})
        rows = _without_repeats(shown, rows, keys, [*by, *named])
    if roles.run is None and roles.sentence is None and roles.runs != "rows":
        others = [name for name in table.columns.drop_duplicates(keep=False) if name not in (*by, *named, *values)]
        cell = combined(group, task)[rows]
        clustering.refuse_unnamed_runs(table, others, rows, renumber(cell), along[rows], numbers[:, rows])
    if roles.runs == "shared" and task.max() > 0 and not _recurs(label[is_counted], run[is_counted]):
        raise TableError(f"runs cannot be shared, since no value of {roles.run!r} occurs in two tasks.")

    def group_of(piece: Ints, whole: Ints) -> Group:
        reading = None if roles.run is None else _reading(task[piece], label[piece], run[piece], roles.runs)
        is_shared = reading in (_SHARED, _EITHER)
        counted = whole[is_counted[whole]]
        tallies = _tallies(table, counted, is_failed[counted], roles, conditions, is_shared=is_shared)
        notes = [reading, _FORKS if are_forks and parent is None else ""]
        if parent is not None and len(counted):
            own = (run, combined(task[counted], parent[counted])) if not is_shared else (label, parent[counted])
            n_runs, n_parents = len(np.unique(own[0][counted])), len(np.unique(own[1]))
            notes.append(forks.note_of(n_runs, n_parents))
            tallies = tuple(dataclasses.replace(tally, forks_a_parent=n_runs / n_parents) for tally in tallies)
        return Group(
            values=numbers[:, piece],
            rows=piece,
            task=renumber(task[piece]),
            run=renumber(run[piece]),
            sentence=renumber(sentence[piece]),
            along=along[piece],
            n_dropped=len(whole) - len(piece),
            model=renumber((label if parent is None else parent)[piece]) if is_shared else None,
            notes=tuple(filter(None, notes)),
            failures=Failures(tallies, roles.drop_failed),
            parent=None if parent is None else parent[piece],
        )

    _, first_rows, sizes = np.unique(group, return_index=True, return_counts=True)
    pieces = np.split(rows, np.searchsorted(group[rows], np.arange(1, len(sizes))))
    wholes = np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1])
    groups = [group_of(piece, whole) for piece, whole in zip(pieces, wholes, strict=True)]
    return table.iloc[first_rows].loc[:, by].reset_index(drop=True), groups


def _tallies(
    table: pd.DataFrame,
    rows: Ints,
    is_failed: np.ndarray,
    roles: Roles,
    conditions: pd.Series | None,
    *,
    is_shared: bool,
) -> tuple[Tally, ...]:
    """Counts one group's failures. Shared runs count once, on however many tasks they failed."""
    if not is_failed.any():
        return ()
    if roles.run is not None:
        label = [run_name(roles.run, cell) for cell in table[roles.run].iloc[rows]]
    elif is_a_run_per_row(roles, along_conditions=conditions is not None):
        label = [f"data row {row + 1}" for row in rows]
    else:
        label = "the run"
    task = "" if roles.task is None else " of " + table[roles.task].iloc[rows].astype(str).to_numpy(object)
    condition = "" if conditions is None else conditions.iloc[rows].astype(str).to_numpy(object)
    runs = pd.DataFrame({"label": label, "task": task, "condition": condition, "failed": is_failed}).drop_duplicates()
    tallies = []
    for name, members in runs.groupby("condition"):
        whole = members["label"] + members["task"]
        units = members["label"] if is_shared else whole
        # The task is named only where it tells a failed run from a survivor, or from another that failed.
        is_plain = members.groupby("label")["failed"].transform("all" if is_shared else "size") == 1
        names = tuple(
            sorted(set(members["label"].where(is_plain, whole)[members["failed"]]), key=lambda one: (len(one), one))
        )
        if names:
            counts = len(set(units[members["failed"]])), len(set(units))
            tallies.append(Tally(names, *counts, None if conditions is None else str(name)))
    return tuple(tallies)


def run_name(column: str, label: object) -> str:
    return f"{column} {label}" if str(label).replace(".", "").isdigit() else str(label)


def _reading(task: Ints, label: Ints, run: Ints, runs: str | None) -> str | None:
    """The note on how labels that recur in several tasks are read. None where none does."""
    if not _recurs(label, run):
        return None
    if runs is not None:
        return _SHARED if runs == "shared" else _SEPARATE
    # One model is scored on most tasks, if it is scored on several. Sparser labels are coincidences.
    sizes = np.bincount(renumber(task[segment_starts(run)]))
    is_filled = 2 * sizes.sum() >= len(sizes) * len(np.unique(label)) and np.median(sizes) > 1
    return _EITHER if is_filled else _SEPARATE


def _recurs(label: Ints, run: Ints) -> bool:
    """Whether a label occurs in several tasks."""
    return len(np.unique(label)) < len(np.unique(run))


def _without_repeats(table: pd.DataFrame, rows: Ints, keys: list[np.ndarray], names: list[str]) -> Ints:
    starts = segment_starts(*(key[rows] for key in keys))
    if len(starts) == len(rows):
        return rows
    first = np.repeat(rows[starts], np.diff(starts, append=len(rows)))
    later, first = rows[rows != first], first[rows != first]
    differing = {}
    for position, name in enumerate(table.columns):
        cells = table.iloc[:, position]
        a, b = (cells.iloc[side].astype(str).fillna("").to_numpy() for side in (first, later))
        if (a != b).any():
            differing[name] = first[np.argmax(a != b)]
    if not differing:
        return rows[starts]
    example = next(iter(differing.values()))
    where = ", ".join(f"{name}={table[name].iloc[example]}" for name in dict.fromkeys(names))
    raise TableError(
        f"several rows have {where}, and they differ in {', '.join(map(repr, differing))}. "
        "Name the column that tells them apart (in `by`, or as `run`, `task`, `along` or `sentence`), "
        "or keep only the rows that you mean. If a run logged a step twice, pass --repeats=first, last or mean (in "
        "Python, to read_table)."
    )
