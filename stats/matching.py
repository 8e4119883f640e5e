"""Cuts groups and runs to the tasks and steps that they share, so that like is set beside like."""

import dataclasses

import numpy as np
import pandas as pd

from . import grids
from .arrays import Floats
from .errors import TableError
from .failures import listed
from .groups import Group
from .roles import Roles

_EACH_ALONE = "Keep fewer rows, or take each as it is with --nomatch (in Python, match=False)."


def on_shared_tasks(groups: list[Group], table: pd.DataFrame, roles: Roles) -> list[Group]:
    """Groups that have some tasks in common keep only the tasks that all of them have."""
    if roles.task is None or len(groups) < 2:
        return groups
    from scipy import sparse  # Slow to import, and seldom needed.
    from scipy.sparse import csgraph

    task, names = pd.factorize(table[roles.task], sort=True)
    has = np.array([np.bincount(task[group.rows], minlength=len(names)) > 0 for group in groups])
    if (has == has[0]).all():
        return groups
    links = sparse.csr_array(has)
    family = csgraph.connected_components(sparse.block_array([[None, links], [links.T, None]]))[1][: len(groups)]
    are_several = len(np.unique(family[has.any(axis=1)])) > 1
    matched = []
    for group, has_task, number in zip(groups, has, family, strict=True):
        shared = np.logical_and.reduce(has[family == number])
        if has_task.any() and not shared.any():
            raise TableError(
                f"the groups have different values of {roles.task!r}, and none is in all of them, so their means "
                f"cannot be compared. {_EACH_ALONE}"
            )
        if (has_task != shared).any():
            note = f"left out, since other groups lack them: {roles.task} {listed(list(names[has_task & ~shared]))}"
            group = group.select(shared[task[group.rows]]).noting(note)
        if are_several and has_task.any():
            group = group.noting(f"of {roles.task} {listed(list(names[shared]))} alone, which some groups lack")
        matched.append(group)
    return matched


def on_shared_steps(groups: list[Group], table: pd.DataFrame, roles: Roles, *, interpolate: bool) -> list[Group]:
    """All the runs of a task, in every group, on one grid. Without `interpolate` they are only cut to one span."""
    if roles.along is None:
        return groups
    task = np.zeros(len(table), int) if roles.task is None else pd.factorize(table[roles.task])[0]
    curves: dict[int, dict[bytes, Floats]] = {}
    for group in groups:
        for rows in group.run_slices():
            steps = np.unique(group.along[rows])
            curves.setdefault(int(task[group.rows[rows.start]]), {})[steps.tobytes()] = steps
    if all(len(distinct) == 1 for distinct in curves.values()):
        return groups
    grid_of = {number: grids.common_grid(list(distinct.values())) for number, distinct in curves.items()}
    matched = []
    for group in groups:
        run_grids = [grid_of[number] for number in task[group.rows[group.run_starts]]]
        if not all(map(len, run_grids)):
            note = f"some runs end before others begin, so they share no {roles.along}: turn match off to average them"
            matched.append(group.select(np.zeros(group.n_rows, bool)).noting(note))
            continue
        cut = on_grids(group, run_grids) if interpolate else _within(group, run_grids)
        if not np.array_equal(cut.along, group.along):
            spans = {f"{grid[0]:.10g} to {grid[-1]:.10g}" for grid in run_grids}
            span = spans.pop() if len(spans) == 1 else "in each task"
            cut = cut.noting(f"over the span of {roles.along} that all runs share ({span})")
        matched.append(cut)
    return matched


def on_grids(group: Group, grid_of_run: list[Floats]) -> Group:
    """Each run at the steps of its grid, along straight lines between the points that it logged."""
    if group.n_rows == 0:
        return group
    nearest, values, n_used = [], [], 0
    for rows, grid in zip(group.run_slices(), grid_of_run, strict=True):
        steps = group.along[rows]
        nearest.append(rows.start + np.searchsorted(steps, grid))
        values.append([np.interp(grid, steps, column) for column in group.values[:, rows]])
        n_used += len(np.unique(nearest[-1]))
    chosen, along = group.select(np.concatenate(nearest)), np.concatenate(grid_of_run)
    n_dropped = group.n_dropped + group.n_rows - n_used
    placed = dataclasses.replace(chosen, values=np.concatenate(values, axis=1), along=along, n_dropped=n_dropped)
    return placed if np.array_equal(chosen.along, along) else placed.noting("curves interpolated onto one grid")


def _within(group: Group, grid_of_run: list[Floats]) -> Group:
    if group.n_rows == 0:
        return group
    start, end = np.array([(grid[0], grid[-1]) for grid in grid_of_run])[group.run].T
    return group.select((start <= group.along) & (group.along <= end))
