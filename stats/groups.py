"""Splits a table into its `by` groups, as arrays in an order that does not depend on the table's."""

import dataclasses
import functools
import logging
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from . import checks, clustering
from .arrays import Floats, Ints, renumber, segment_means, segment_starts
from .errors import TableError

_LOG = logging.getLogger(__name__)

RUNS = ("separate", "shared")
_SEPARATE = "runs taken as separate for each task"
_SHARING_NOTES = {
    None: f"{_SEPARATE} (if one model was scored on every task, set runs to shared)",
    "separate": _SEPARATE,
    "shared": "runs taken as shared by all tasks",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """The columns that give a table its structure. A run is known by its task and its label together."""

    task: str | None = None
    run: str | None = None
    sentence: str | None = None
    along: str | None = None
    runs: str | None = None  # Whether runs of one label are one model in all tasks. None is taken as separate.

    def __post_init__(self) -> None:
        if self.runs is not None:
            checks.one_of("runs", self.runs, RUNS)
        if self.runs == "shared" and self.run is None:
            raise TableError("runs can be shared only if they are known. Name their column with `run`.")

    def named(self) -> list[str]:
        return [name for name in (self.task, self.run, self.sentence, self.along) if name is not None]

    def check_tasks(self, tasks: str) -> None:
        if tasks == "sampled" and self.task is None:
            raise TableError("tasks can be sampled only if they are known. Name their column with `task`.")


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
    def n_models(self) -> int:
        """The trained models: a run that several tasks share counts once."""
        return self.n_runs if self.model is None else len(np.unique(self.model))

    def at_shared_steps(self) -> np.ndarray:
        """A mask of the rows at steps that every run has."""
        step = renumber(self.along)
        return np.bincount(step)[step] == self.n_runs

    def run_slices(self) -> list[slice]:
        edges = [*self.run_starts, self.n_rows]
        return [slice(edges[run], edges[run + 1]) for run in range(self.n_runs)]

    def select(self, keep: np.ndarray) -> "Group":
        """The rows at a mask or at some positions. The others are counted as dropped."""
        rows = self.rows[keep]
        task, run, sentence = (renumber(codes[keep]) for codes in (self.task, self.run, self.sentence))
        n_dropped = self.n_dropped + self.n_rows - len(rows)
        model = None if self.model is None else renumber(self.model[keep])
        return Group(self.values[:, keep], rows, task, run, sentence, self.along[keep], n_dropped, model, self.notes)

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
    shown: pd.DataFrame | None = None,
) -> tuple[pd.DataFrame, list[Group]]:
    """Returns the labels of the groups, a row each, and the groups.

    Rows that lack a finite value or a label are dropped and counted. With `one_row_each`, so are exact
    repeats, and any other rows that share all their roles are refused. That message quotes `shown`, if the
    caller has recoded a column of the user's table.
    """
    by = checks.column_list(by)
    named = roles.named()
    for name in [*values, *named, *by]:
        checks.column(table, name)
    if len(checks.data_frame(table)) == 0:
        raise TableError("the table has no rows.")
    for name in {roles.along, roles.sentence}.intersection(by):
        raise TableError(f"column {name!r} is in `by`, so it cannot also vary within a group. Name it once.")

    numbers = np.array([checks.numeric_column(table, name) for name in values]).reshape(-1, len(table))
    along = np.zeros(len(table)) if roles.along is None else checks.numeric_column(table, roles.along)
    task, label, sentence = (label_codes(table, name) for name in (roles.task, roles.run, roles.sentence))
    usable = np.isfinite(numbers).all(axis=0) & np.isfinite(along)
    usable &= (task >= 0) & (label >= 0) & (sentence >= 0)
    run = task * (label.max() + 1) + label
    group = group_codes(table, by)

    rows = np.flatnonzero(usable)
    keys = [group, run, sentence, along]
    tie_breakers = [] if one_row_each else list(numbers)
    rows = rows[np.lexsort([key[rows] for key in reversed(keys + tie_breakers)])]
    if one_row_each:
        rows = _without_repeats(table if shown is None else shown, rows, keys, [*by, *named])
    notes = ()
    if roles.run is None and roles.sentence is None:
        others = [name for name in table.columns.drop_duplicates(keep=False) if name not in (*by, *named, *values)]
        cell = pd.factorize(group[rows] * (task.max() + 1) + task[rows])[0]
        notes = clustering.warn_of_unnamed_runs(table, others, rows, cell, along[rows], numbers[:, rows])
    if roles.runs == "shared" and task.max() > 0 and not _has_labels_in_several_tasks(label[rows], run[rows]):
        raise TableError(f"runs cannot be shared, since no value of {roles.run!r} occurs in two tasks.")

    def group_of(piece: Ints, size: int) -> Group:
        fits_both = roles.run is not None and _has_labels_in_several_tasks(label[piece], run[piece])
        return Group(
            values=numbers[:, piece],
            rows=piece,
            task=renumber(task[piece]),
            run=renumber(run[piece]),
            sentence=renumber(sentence[piece]),
            along=along[piece],
            n_dropped=size - len(piece),
            model=renumber(label[piece]) if fits_both and roles.runs == "shared" else None,
            notes=(_SHARING_NOTES[roles.runs],) if fits_both else notes,
        )

    _, first_rows, sizes = np.unique(group, return_index=True, return_counts=True)
    pieces = np.split(rows, np.searchsorted(group[rows], np.arange(1, len(sizes))))
    groups = [group_of(piece, int(size)) for piece, size in zip(pieces, sizes, strict=True)]
    return table.iloc[first_rows].loc[:, by].reset_index(drop=True), groups


def _has_labels_in_several_tasks(label: Ints, run: Ints) -> bool:
    starts = segment_starts(run)
    return len(np.unique(label[starts])) < len(np.unique(run[starts]))


def label_codes(table: pd.DataFrame, name: str | None) -> Ints:
    """Numbers the labels of a column in their sorted order, with -1 for an empty cell."""
    if name is None:
        return np.zeros(len(table), np.int64)
    codes, labels = pd.factorize(checks.column(table, name), sort=True)
    if labels.dtype.kind == "O":
        warn_of_lookalikes(labels, name)
    return codes.astype(np.int64)


def warn_of_lookalikes(labels: Iterable[object], name: str) -> None:
    """A slip of the keyboard would otherwise make a run or a task of its own, unnoticed."""
    seen: dict[str, object] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", str(label)).casefold().strip().rstrip(".")
        if seen.setdefault(plain, label) != label:
            _LOG.warning("Column %r has both %r and %r, which count as different.", name, seen[plain], label)
            return


def group_codes(table: pd.DataFrame, by: Sequence[str]) -> Ints:
    """Numbers the combinations of some columns from 0. An empty cell is a label like any other."""
    group = np.zeros(len(table), np.int64)
    for name in by:
        codes = label_codes(table, name) + 1
        group = pd.factorize(group * (codes.max() + 1) + codes, sort=True)[0]
    return group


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
        "or keep only the rows that you mean."
    )
