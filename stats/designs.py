"""What is resampled, and so what an interval generalises over.

A resample is a vector of counts on each of two axes: how often each run is drawn, and how often each point
(a row, a checkpoint or a sentence) is. All runs share the points' counts, which crosses the two.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from . import autocorrelation
from .arrays import Floats, Ints, renumber
from .codes import combined
from .groups import Group

TASKS = ("fixed", "sampled")
TOO_SHORT = "too short for its memory: the interval may be too narrow"
_NO_TWO_RUNS = "no task has two runs, so the spread of seeds is unknown"
_SINGLE_RUN = "a single run gives no interval over seeds"


@dataclasses.dataclass(frozen=True)
class Units:
    """Things that are drawn with replacement, alone or in circular blocks of neighbours."""

    size: int
    unit_of: Ints | None = None  # each place on the axis -> its unit, or -1 for a place that is not drawn
    block: int = 1
    fitted: int = 1  # means that were estimated from these units, each costing a degree of freedom
    task_of: Ints | None = None  # each place's task, where a unit is a model that several tasks share

    @property
    def n(self) -> float:
        return self.size / self.block

    @property
    def df(self) -> float:
        return self.n - self.fitted

    def draw(self, rng: np.random.Generator, resamples: int) -> Floats:
        """[resamples, places]: how often each place is drawn."""
        drawn = rng.integers(self.size, size=(resamples, math.ceil(self.n)))
        if self.block > 1:
            drawn = (drawn[..., None] + np.arange(self.block)).reshape(resamples, -1)
            drawn = drawn[:, : self.size] % self.size
        drawn += self.size * np.arange(resamples)[:, None]
        counts = np.bincount(drawn.ravel(), minlength=resamples * self.size)
        return self._on_axis(counts.reshape(resamples, self.size).astype(float))

    def without(self, parts: Ints, n_parts: int) -> Floats:
        """[parts, places]: counts that leave out one of `n_parts` parts each, for a jackknife."""
        units = np.arange(self.size)
        part_of = units * n_parts // self.size if self.block > 1 else units % n_parts
        return self._on_axis((part_of != parts[:, None]).astype(float))

    def _on_axis(self, counts: Floats) -> Floats:
        return counts if self.unit_of is None else np.where(self.unit_of < 0, 1, counts[:, self.unit_of])


@dataclasses.dataclass(frozen=True)
class Design:
    """A way to resample. One with nothing to draw gives no interval, and its note says why."""

    generalises_over: str
    strata: tuple[Units, ...] = ()  # drawn separately, on the axis of runs
    points: Units | None = None
    n_borrowing: float = 0  # fixed tasks that have one run, in units of what one stratum lends
    note: str = ""
    is_crossed: bool = False  # whether the strata draw the same runs in two ways: by task, and by model
    is_balanced: bool = True  # whether every shared model has every task
    parent_of_run: Ints | None = None  # where runs are forks: the strata then draw these, on an axis of their own

    def inflation(self, stratum: Units) -> float:
        """What turns a stratum's bootstrap variance into its part of the estimate's variance.

        That is n / (n - 1), and a share of what each task with one run borrows: Σ df · n · variance / Σ df.
        """
        borrowed = self.n_borrowing * stratum.df * stratum.n / sum(other.df for other in self.strata)
        return stratum.n / stratum.df * (1 + borrowed)

    def of_conditions(self, *, several_tasks: bool) -> "Design":
        """The same design, worded for strata that are conditions, or the conditions of each task."""
        name = self.generalises_over if several_tasks else self.generalises_over.removesuffix(", these tasks")
        stratum = "task-condition cell" if several_tasks else "condition"
        return dataclasses.replace(self, generalises_over=name, note=self.note.replace("task", stratum))


def over_group(group: Group, tasks: str, *, sentences: bool = False) -> Design:
    """A group's runs or tasks, and perhaps its sentences."""
    runs = over_runs(group.task_of_run, tasks, group.model_of_run, parent_of_run=group.parent_of_run)
    return over_sentences(group.n_sentences, runs) if sentences else runs


def over_rows(n_rows: int, *, fitted: int = 1, name: str = "new rows") -> Design:
    if n_rows <= fitted:
        return Design(name, note="a single row gives no interval")
    return Design(name, points=Units(n_rows, fitted=fitted))


def over_checkpoints(series: Sequence[Floats]) -> Design:
    """Blocks of one run's checkpoints, as long as the memory of `series` asks for."""
    if len(series[0]) < 6:
        return Design("this run", note="too few checkpoints for an interval")
    blocks = Units(len(series[0]), block=autocorrelation.block_length(series))
    return Design("this run", points=blocks, note=TOO_SHORT if autocorrelation.is_too_short(series) else "")


def over_runs(
    task_of_run: Ints,
    tasks: str,
    model_of_run: Ints | None = None,
    side_of_run: Ints | None = None,
    parent_of_run: Ints | None = None,
) -> Design:
    """Whole runs within each task, or whole tasks where they are a sample.

    Where tasks share their runs, each model is drawn with all its tasks: within its side, for two unpaired conditions.
    """
    if parent_of_run is not None:
        unit = combined(task_of_run, parent_of_run, *([] if side_of_run is None else [side_of_run]))
        first = np.unique(unit, return_index=True)[1]
        model, side = (None if codes is None else codes[first] for codes in (model_of_run, side_of_run))
        return dataclasses.replace(over_runs(task_of_run[first], tasks, model, side), parent_of_run=unit)
    if model_of_run is not None:
        return _over_shared_runs(task_of_run, tasks, model_of_run, side_of_run)
    sizes = np.bincount(task_of_run)
    if tasks == "sampled":
        if len(sizes) == 1:
            return Design("new tasks", note="a single task gives no interval over tasks")
        return Design("new tasks", strata=(Units(len(sizes), task_of_run),))
    name = "new seeds" if len(sizes) == 1 else "new seeds, these tasks"
    if len(task_of_run) == 1:
        return Design(name, note=_SINGLE_RUN)
    if sizes.max() == 1:
        return Design(name, note=_NO_TWO_RUNS)
    strata = tuple(
        Units(int(size), np.where(task_of_run == task, np.cumsum(task_of_run == task) - 1, -1))
        for task, size in enumerate(sizes)
        if size > 1
    )
    n_single = len(sizes) - len(strata)
    note = f"{n_single} of {len(sizes)} tasks with one run: variance borrowed from the others"
    return Design(name, strata, n_borrowing=n_single, note=note if n_single else "")


def _over_shared_runs(task_of_run: Ints, tasks: str, model_of_run: Ints, side_of_run: Ints | None) -> Design:
    side_of_run = np.zeros_like(task_of_run) if side_of_run is None else side_of_run
    models, missing = [], 0
    for side in np.unique(side_of_run):
        is_drawn = side_of_run == side
        unit_of = np.full(len(is_drawn), -1)
        unit_of[is_drawn] = renumber(model_of_run[is_drawn])
        models.append(Units(int(unit_of.max()) + 1, unit_of, task_of=renumber(task_of_run * 2 + side_of_run)))
        missing += models[-1].size * len(np.unique(task_of_run[is_drawn])) - int(is_drawn.sum())
    has_spread = all(units.size > 1 for units in models)
    if tasks == "sampled":
        design = over_runs(task_of_run, tasks)
        if design.strata and has_spread:
            design = Design("new tasks and seeds", (*design.strata, *models), is_crossed=True)
    elif has_spread:
        # A task with one run shows no spread, so it adds as much as one run of another task does.
        sizes = np.bincount(renumber(task_of_run * 2 + side_of_run))
        if sizes.max() == 1:
            return Design("new seeds, these tasks", note=_NO_TWO_RUNS)
        borrowing = np.sum(sizes == 1) / np.sum(1 / sizes[sizes > 1]) * len(models) ** 2 / sum(u.n for u in models)
        design = Design("new seeds, these tasks", tuple(models), n_borrowing=float(borrowing))
    else:
        return Design("new seeds, these tasks", note=_SINGLE_RUN)
    note = f"{missing} of the runs' results on tasks are missing" if missing else design.note
    return dataclasses.replace(design, note=note, is_balanced=not missing)


def over_sentences(n_sentences: int, runs: Design) -> Design:
    """Sentences, the same draw for every run, crossed with the runs where they can be drawn too."""
    alone = runs.generalises_over != "new tasks" and not runs.strata
    name = "new sentences" if alone else _WITH_SENTENCES[runs.generalises_over]
    if n_sentences == 1:
        return Design(name, note="a single sentence gives no interval over sentences")
    if alone:
        return Design(name, points=Units(n_sentences), note="" if runs.note == _SINGLE_RUN else runs.note)
    return dataclasses.replace(runs, generalises_over=name, points=Units(n_sentences) if runs.strata else None)


_WITH_SENTENCES = {
    "new seeds": "new seeds and sentences",
    "new seeds, these tasks": "new seeds and sentences, these tasks",
    "new tasks": "new tasks and sentences",
    "new tasks and seeds": "new tasks, seeds and sentences",
}
