"""The columns that give a table its structure, and the rows of the runs that failed."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, clustering, failures, gaps
from .arrays import Floats, Ints
from .codes import combined, group_codes
from .errors import TableError

RUNS = ("separate", "shared", "rows", "forks")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    """The columns that give a table its structure. A run is known by its task and its label together."""

    task: str | None = None
    run: str | None = None
    sentence: str | None = None
    along: str | None = None
    runs: str | None = None  # One of RUNS. None takes the reading that holds for separate and for shared runs.
    drop_failed: bool = False

    def __post_init__(self) -> None:
        if self.runs is not None:
            checks.one_of("runs", self.runs, RUNS)
        if self.runs == "shared" and self.run is None:
            raise TableError("runs can be shared only if they are known. Name their column with `run`.")
        if self.runs == "rows" and self.run is not None:
            raise TableError("runs=rows says that no column names the runs. Leave out either that or `run`.")

    def named(self) -> list[str]:
        return [name for name in (self.task, self.run, self.sentence, self.along) if name is not None]

    def check_tasks(self, tasks: str) -> None:
        if tasks == "sampled" and self.task is None:
            raise TableError("tasks can be sampled only if they are known. Name their column with `task`.")


def failed_rows(
    table: pd.DataFrame, outcomes: Sequence[str], roles: Roles, by: Sequence[str], *, along_conditions: bool = False
) -> np.ndarray:
    """A mask of the rows of failed runs, from where each failed."""
    numbers, failed = numbers_of(table, outcomes), failures.is_recorded(table)
    if failures.is_number(numbers).all():
        return failed
    cells = [checks.column(table, name) for name in outcomes]
    numbers = np.where(list(map(gaps.logged_nan, cells)), np.inf, numbers)
    order = None if along_conditions else roles.along
    if order is None:  # Steps in `by` still show whether a run went on after a gap.
        order = next((name for name in by if clustering.holds_steps(table, name)), None)
        failed |= failures.is_infinite(numbers).any(axis=0)
    step = np.zeros(len(table)) if order is None else np.nan_to_num(checks.numeric_column(table, order), nan=-np.inf)
    series = group_codes(table, [name for name in by if name != order])
    run = combined(series, trained_runs(table, roles, along_conditions=along_conditions))
    place = group_codes(table, [*by, *(name for name in (roles.task, roles.along) if name is not None)])
    return failed | failures.after_failure(
        table, numbers, np.array(list(map(gaps.not_logged, cells))), run, step, place
    )


def numbers_of(table: pd.DataFrame, names: Sequence[str]) -> Floats:
    return np.array([checks.numeric_column(table, name) for name in names]).reshape(-1, len(table))


def is_a_run_per_row(roles: Roles, *, along_conditions: bool) -> bool:
    return roles.run is None and roles.sentence is None and (roles.along is None or along_conditions)


def trained_runs(table: pd.DataFrame, roles: Roles, *, along_conditions: bool) -> Ints:
    """Numbers what fails as one: a run of one task, under one condition."""
    if is_a_run_per_row(roles, along_conditions=along_conditions):
        return np.arange(len(table))
    names = (roles.task, roles.run, roles.along if along_conditions else None)
    return group_codes(table, [name for name in names if name is not None])
