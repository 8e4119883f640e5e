"""Runs that failed. That is an outcome, so they are named and counted, and not taken for missing values."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from .arrays import Floats, Ints

RECORD = "diverged"  # A column that says which rows are of failed runs.
_STATUS = ("status", "state")
_FAILED = ("diverged", "failed", "crashed", "killed")  # With those of Weights & Biases and MLflow.
_LARGEST = 1.797e308  # Trackers store infinity as the largest float.
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MOST_NAMED = 10


@dataclasses.dataclass(frozen=True)
class Tally:
    """The failed runs of one group, or of one of its conditions."""

    names: tuple[str, ...]
    n_failed: int
    n_runs: int  # With the failed ones.
    condition: str | None = None
    forks_a_parent: float = 1  # They may well fail together, so the interval counts only the parents.

    def __str__(self) -> str:
        whose = "" if self.condition is None else f" of {self.condition}"
        low, high = rate_interval(self.n_failed / self.forks_a_parent, self.n_runs / self.forks_a_parent)
        return (
            f"{self.n_failed} of {self.n_runs} runs{whose} failed ({listed(self.names)}), "
            f"a rate of {self.n_failed / self.n_runs:.0%} [{low:.0%}, {high:.0%}]"
        )


@dataclasses.dataclass(frozen=True)
class Failures:
    tallies: tuple[Tally, ...] = ()
    are_dropped: bool = False  # Whether the user asked for claims about the survivors alone.

    @property
    def n_failed(self) -> int:
        return sum(tally.n_failed for tally in self.tallies)

    @property
    def bar_claims(self) -> bool:
        """Whether there may be no p-value and no next-seed interval."""
        return bool(self.tallies) and not self.are_dropped

    @property
    def note(self) -> str:
        if not self.tallies:
            return ""
        barred = ", and makes no claim about the next seed without drop_failed" if self.bar_claims else ""
        return f"{' and '.join(map(str, self.tallies))}: the result is of the survivors{barred}"

    def of_conditions(self, *conditions: str) -> "Failures":
        return dataclasses.replace(self, tallies=tuple(one for one in self.tallies if one.condition in conditions))


def rate_interval(n_failed: float, n_runs: float) -> tuple[float, float]:
    """The exact 95% interval of the failure rate (Clopper and Pearson, 1934)."""
    low = special.betaincinv(n_failed, n_runs - n_failed + 1, 0.025) if n_failed else 0.0
    high = special.betaincinv(n_failed + 1, n_runs - n_failed, 0.975) if n_failed < n_runs else 1.0
    return float(low), float(high)


def listed(names: Sequence[object]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(str, names[:_MOST_NAMED])) + more


def is_infinite(values: Floats) -> np.ndarray:
    """Infinity, or the largest float that stands for it."""
    size = np.abs(values)
    return (size >= _LARGEST) | (np.abs(size - _LARGEST_FLOAT32) <= 1e-6 * _LARGEST_FLOAT32)


def is_number(values: Floats) -> np.ndarray:
    return ~np.isnan(values) & ~is_infinite(values)


def is_recorded(table: pd.DataFrame) -> np.ndarray:
    """A mask of the rows that the table itself calls diverged or failed."""
    recorded = np.zeros(len(table), bool)
    for place, name in enumerate(table.columns):
        if str(name).lower() in (RECORD, *_STATUS):
            words = ("true", "yes", "1", "1.0") if str(name).lower() == RECORD else _FAILED
            codes, cells = pd.factorize(table.iloc[:, place])
            recorded |= np.isin(codes, [code for code, cell in enumerate(cells) if str(cell).lower() in words])
    return recorded


def after_failure(
    table: pd.DataFrame, outcomes: Floats, gaps: np.ndarray, run: Ints, step: Floats, place: Ints
) -> np.ndarray:
    """A mask of each run's rows from where its values stop being numbers, never to recover.

    `outcomes` is [columns, rows], and `gaps` marks those that certainly were not logged. A `place` holds the rows that
    could have been logged together, such as one step of one task. An empty cell is no failure where the log has a
    reason for it.
    """
    failed = np.zeros(len(table), bool)
    are_numbers = is_number(outcomes)
    for values, is_good, is_gap in zip(outcomes, are_numbers, gaps, strict=True):
        if (is_good | is_gap).all():
            continue
        is_unlogged = ~np.isin(place, place[~np.isnan(values)])
        # A table that keeps a record of failures, or a row that logs something else instead, explains a gap.
        if is_unlogged.any() and RECORD not in table:
            is_unlogged &= are_numbers.any(axis=0) | _logs_something_else(table, is_good)
        rows = np.flatnonzero(~is_unlogged & ~is_gap)
        failed[rows] |= _is_past_last_number(values[rows], run[rows], step[rows])
    return failed


def _logs_something_else(table: pd.DataFrame, has_value: np.ndarray) -> np.ndarray:
    """A mask of the rows with a number in a column that is empty wherever the value is not."""
    filled = table.select_dtypes("number").notna().to_numpy()
    is_exclusive = ~filled[has_value].any(axis=0) & has_value.any()
    return filled[:, is_exclusive].sum(axis=1) > 0


def _is_past_last_number(values: Floats, run: Ints, step: Floats) -> np.ndarray:
    rows = pd.DataFrame({"run": run, "step": step, "good": is_number(values), "infinite": is_infinite(values)})
    rows[["good", "infinite"]] = rows.groupby(["run", "step"])[["good", "infinite"]].transform("any")
    rows["good"] &= ~rows["infinite"]
    last = rows["step"].where(rows["good"]).groupby(run).transform("max").fillna(-np.inf)
    is_past = rows["step"] > last

    # A run that logs the value on only some of its rows has failed once it misses a turn.
    is_sparse = (~rows["good"] & ~rows["infinite"] & ~is_past & (rows["step"] > 0)).groupby(run).transform("any")
    logged = rows.loc[rows["good"], ["run", "step"]].drop_duplicates().sort_values("step")
    turns = logged.groupby("run")["step"].diff().fillna(logged["step"]).groupby(logged["run"]).median()
    is_due = ~is_sparse | (rows["step"] - last >= rows["run"].map(turns)) | rows["infinite"]
    return (is_past & (is_past & is_due).groupby(run).transform("any")).to_numpy()
