"""Lines up two conditions, by seed where they share seeds, as values whose mean is their difference."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from . import checks, designs
from .arrays import Ints, renumber
from .errors import TableError
from .failures import listed
from .groups import Group, split
from .labels import unified
from .results import beside
from .roles import Roles

NOTHING_IN_COMMON = "the two conditions have no usable rows in common"


@dataclasses.dataclass(frozen=True)
class Contrast:
    """The mean of `group`'s values, within each cell and then over cells, is condition - baseline.

    Paired, the values are differences and a cell is a task. Unpaired, a cell is one condition of one task, so
    there are twice as many, and the values are doubled and signed.
    """

    group: Group
    cell_of_run: Ints
    paired: bool
    note: str = ""

    @property
    def side_of_run(self) -> Ints:
        """Unpaired: 1 for a run of the condition, and 0 for one of the baseline."""
        return self.cell_of_run % 2 if not self.paired else np.zeros_like(self.cell_of_run)

    def design(self, tasks: str, *, sentences: bool = False) -> designs.Design:
        group = self.group
        by_cell = tasks == "fixed" and group.model is None
        strata = self.cell_of_run if by_cell else group.task_of_run
        design = designs.over_runs(strata, tasks, group.model_of_run, self.side_of_run, group.parent_of_run)
        if sentences:
            design = designs.over_sentences(group.n_sentences, design)
        if by_cell and not self.paired:
            return design.of_conditions(several_tasks=bool(group.task.any()))
        return design


def contrasts(
    table: pd.DataFrame,
    value: str,
    condition: str,
    baseline: Hashable | None,
    roles: Roles,
    by: str | Sequence[str] | None,
    paired: bool | None,
) -> tuple[pd.DataFrame, list[Contrast]]:
    """The labels and the contrast of each group and each condition other than the baseline."""
    by = checks.column_list(by)
    if condition in [*by, *roles.named()]:
        raise TableError(f"column {condition!r} is the condition, so it cannot have another role as well.")
    has_labels = roles.run is not None or roles.sentence is not None
    if paired and not has_labels:
        raise TableError("a paired comparison needs to know the pairs. Name the seeds' column with `run`.")
    cells = unified(checks.column(table, condition))
    side, names = pd.factorize(cells, sort=True)
    if len(names) < 2:
        raise TableError(f"a comparison needs two conditions, but column {condition!r} has {len(names)}.")
    base = 0 if baseline is None else list(names).index(checks.label_named(baseline, list(names), condition))

    # With the condition in the place of `along`, a run has a row for each, and repeats are refused.
    numbered = table.copy(deep=False)
    numbered[condition] = np.where(side < 0, np.nan, side)
    keys = dataclasses.replace(roles, along=condition)
    labels, groups = split(numbered, [value], keys, by, one_row_each=has_labels, conditions=cells)
    others = [other for other in range(len(names)) if other != base]
    found = []
    for group in groups:
        if not has_labels:
            group = group.with_a_run_per_row()
        for other in others:
            two = group.select((group.along == base) | (group.along == other))
            failures = group.failures.of_conditions(str(names[base]), str(names[other]))
            two = dataclasses.replace(two, n_dropped=group.n_dropped, failures=failures)
            if roles.task is not None and not (is_shared := _on_both_sides(two.task, two.along == other)).all():
                lacking = table[roles.task].iloc[two.rows[~is_shared]].unique()
                two = two.noting(f"left out, since one condition lacks them: {roles.task} {listed(list(lacking))}")
            found.append(_contrast(two, other, paired))
    labels = labels.iloc[np.repeat(np.arange(len(groups)), len(others))].reset_index(drop=True)
    compared = pd.DataFrame({"condition": names.take(others * len(groups)), "baseline": names[base]})
    return beside(labels, compared), found


def _contrast(group: Group, other: int, paired: bool | None) -> Contrast:
    for label in ("task", "sentence"):
        group = group.select(_on_both_sides(getattr(group, label), group.along == other))
    is_other = group.along == other
    runs = [np.unique(group.run[is_other == side]) for side in (False, True)]
    n_shared, n_fewer = len(np.intersect1d(runs[0], runs[1])), min(map(len, runs))
    if paired is None:
        paired = n_shared > 0 and (n_shared == max(map(len, runs)) or n_shared >= max(2, n_fewer / 2))

    if paired:
        both = _on_both_sides(group.run * (group.sentence.max(initial=0) + 1) + group.sentence, is_other)
        note = "" if both.all() else f"{np.sum(~both)} rows with no partner left out"
        group, is_other = group.select(both), is_other[both]
        differences = group.values[:, is_other] - group.values[:, ~is_other]
        pairs = dataclasses.replace(group.select(is_other), values=differences, n_dropped=group.n_dropped)
        return Contrast(pairs, pairs.task_of_run, True, note)

    run = renumber(group.run * 2 + is_other)
    order = np.argsort(run, kind="stable")
    model = None if group.model is None else group.model * 2 + is_other
    parent = None if group.parent is None else group.parent * 2 + is_other
    values = group.values * np.where(is_other, 2, -2)
    signed = dataclasses.replace(group, run=run, model=model, parent=parent, values=values).select(order)
    cell = renumber(signed.task * 2 + is_other[order])
    note = f"{n_shared} shared runs treated as independent" if n_shared else ""
    return Contrast(signed, cell[signed.run_starts], False, note)


def _on_both_sides(labels: Ints, is_other: np.ndarray) -> np.ndarray:
    return np.isin(labels, np.intersect1d(labels[is_other], labels[~is_other]))
