"""How many seeds a study needs."""

import bisect
import dataclasses
import math
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from . import checks
from .arrays import ROUNDING, Ints
from .contrasts import Contrast, contrasts
from .errors import TableError
from .groups import Group, split
from .results import join_notes, result_table
from .roles import Roles
from .variance import variance_bounds, within_variance

_MOST_SEEDS = 10**6


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Plan:
    seeds: float = math.nan
    low: float = math.nan
    high: float = math.nan
    sd: float = math.nan
    plans_for: str
    n_runs: int
    n_units: int = 0
    generalises_over: str
    n_dropped: int
    note: str = ""


def seeds_needed(
    table: pd.DataFrame,
    *,
    value: str,
    width: float | None = None,
    difference: float | None = None,
    power: float = 0.8,
    run: str | None = None,
    task: str | None = None,
    condition: str | None = None,
    baseline: Hashable | None = None,
    by: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    runs: str | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """The seeds needed for each task and condition, given the spread between the seeds of this table.

    Give either `width`, the whole width wanted of the t interval, or `difference`, the smallest difference
    between two conditions that a two-sided t-test should find with probability `power`. With `condition`,
    both refer to the comparison that `compare` would make. Without it, `width` refers to the mean, and
    `difference` to two unpaired conditions that each spread like this table. Tasks are fixed, and averaged.
    `runs` and `drop_failed` are those of `correlate`. Where runs failed, the seeds are those that must survive.

    Returns:
      A row per group: seeds; low and high, the seeds needed at either end of the interval of the spread; sd,
      pooled within tasks (of the differences, if paired); plans_for; and the counts and note of `correlate`.

    >>> pilot = pd.DataFrame({"bleu": [29.0, 30.0, 31.0]})
    >>> seeds_needed(pilot, value="bleu", difference=1)["seeds"].tolist()
    [17]
    """
    goal = _Goal(width, difference, power, confidence)
    roles = Roles(task=task, run=run, runs=runs, drop_failed=drop_failed)
    if condition is not None:
        labels, found = contrasts(table, value, condition, baseline, roles, by, None)
        plans = [_plan_comparison(contrast, goal) for contrast in found]
        groups = [contrast.group for contrast in found]
    elif baseline is not None:
        raise TableError("a baseline is a value of the conditions' column. Name that with `condition`.")
    else:
        labels, groups = split(table, [value], roles, by, one_row_each=run is not None)
        plans_for = "mean" if width is not None else "unpaired difference"
        plans = [_plan(group, group.task, np.zeros(group.n_rows, int), plans_for, goal) for group in groups]
    results = result_table(labels, plans, [group.failures for group in groups])
    return results.astype({"seeds": "Int64", "low": "Int64", "high": "Int64"})


@dataclasses.dataclass(frozen=True)
class _Goal:
    width: float | None
    difference: float | None
    power: float
    confidence: float

    def __post_init__(self) -> None:
        if (self.width is None) == (self.difference is None):
            raise TableError("give one of `width` (of the interval) and `difference` (to detect).")
        for name, size in (("width", self.width), ("difference", self.difference)):
            if size is not None:
                checks.positive(name, size)
        checks.share("power", self.power)
        checks.share("confidence", self.confidence)

    def is_met(self, error: float, df: int) -> bool:
        t = special.stdtrit(df, (1 + self.confidence) / 2)
        if self.difference is None:
            return bool(2 * t * error <= self.width)
        # Far in a tail, where it is as good as zero, the noncentral t can come back as NaN.
        below = np.nan_to_num(special.nctdtr(df, self.difference / error, [t, -t]))
        return bool(1 - below[0] + below[1] >= self.power)

    def seeds(self, variance: float, n_tasks: int, n_sides: int) -> float:
        def suffices(n: int) -> bool:
            return self.is_met(math.sqrt(variance * n_sides / (n_tasks * n)), n_sides * n_tasks * (n - 1))

        n = bisect.bisect_left(range(_MOST_SEEDS + 1), True, lo=2, key=suffices)
        return n if n <= _MOST_SEEDS else math.nan


def _plan_comparison(contrast: Contrast, goal: _Goal) -> _Plan:
    group, plans_for = contrast.group, "paired difference"
    if not contrast.paired:  # Its values are held doubled.
        group, plans_for = dataclasses.replace(group, values=group.values / 2), "unpaired difference"
    return _plan(group, contrast.cell_of_run, contrast.side_of_run, plans_for, goal)


def _plan(group: Group, cell: Ints, side: Ints, plans_for: str, goal: _Goal) -> _Plan:
    over = "new seeds, these tasks" if group.task.any() else "new seeds"
    if (parents := group.parent_of_run) is not None:  # The seeds that are needed then have as many forks each.
        first = np.unique(parents, return_index=True)[1]
        group, cell, side = group.averaged_over_forks(), cell[first], side[first]
    if group.model is not None:
        side_of_model = side[np.unique(group.model, return_index=True)[1]]
        group, cell = dataclasses.replace(group, task=cell).averaged_over_tasks(), side_of_model
    plan = _Plan(plans_for=plans_for, n_runs=group.n_rows, generalises_over=over, n_dropped=group.n_dropped)
    plan = _with_seeds(plan, group, cell, goal)
    return dataclasses.replace(plan, note=join_notes(*group.notes, plan.note))


def _with_seeds(plan: _Plan, group: Group, cell: Ints, goal: _Goal) -> _Plan:
    if group.n_rows == len(np.unique(cell)):
        return dataclasses.replace(plan, note="the spread of seeds takes two runs of one task and condition")
    variance, df = within_variance(group.values[0], cell)
    plan = dataclasses.replace(plan, n_units=df + 1)
    if math.sqrt(variance) <= ROUNDING * np.abs(group.values).max():
        return dataclasses.replace(plan, note="the runs all tie, so the spread of seeds is unknown")
    n_tasks = len(np.unique(group.task))
    n_sides = 2 if plan.plans_for == "unpaired difference" else 1
    variances = (variance, *variance_bounds(variance, df, goal.confidence))
    seeds, low, high = (goal.seeds(one, n_tasks, n_sides) for one in variances)
    note = f"an empty cell means over {_MOST_SEEDS:,} seeds" if math.isnan(high) else ""
    return dataclasses.replace(plan, seeds=seeds, low=low, high=high, sd=math.sqrt(variance), note=note)
