"""Lines up runs' curves for a report: on one grid of steps, and with one last step at which all are compared."""

from typing import Any

import numpy as np
import pandas as pd

from ...stats import checks, grids
from ...stats.codes import group_codes
from ...stats.errors import TableError
from ...stats.failures import RECORD, is_number
from ...stats.roles import Roles, failed_rows

CELL = ["series", "task"]
INTERPOLATED = "interpolated"
_MOST_LEFT_OUT = 0.1  # Of the cells: those that stop soonest do not cut the many others short.


def lined_up(
    table: pd.DataFrame, value: str, run: str | None, task: str | None, along: str | None, by: list[str], *, match: bool
) -> tuple[pd.DataFrame, pd.Series]:
    """A user's table as `_aligned` gives it, and each cell's last step. With `match`, all have the same."""
    numbers = checks.numeric_column(table, value)
    failed = failed_rows(table, [value], Roles(task=task, run=run, along=along), by)
    values = run_keys(table, run, task, by).to_frame(index=False)
    values["step"] = checks.numeric_column(table, along) if along else 0
    values["value"], values[RECORD] = np.where(failed, np.nan, numbers), failed
    is_labelled = table.loc[:, list(filter(None, [task, run]))].notna().to_numpy().all(axis=1) & values["step"].notna()
    values = values.loc[is_labelled & (failed | is_number(numbers))]
    if values.empty:
        raise TableError(f"no row has both a {value!r} and its labels.")
    logged = values.sort_values(RECORD, ascending=False).drop_duplicates([*CELL, "run", "step"])
    logged = logged.assign(**{INTERPOLATED: False})
    values = _aligned(logged)
    last = last_steps(values)
    if match:
        last = pd.Series(common_last_step(values), last.index)
    values = _with_steps(values, logged, last)
    # A run that ends too soon is named and left out. Where most have no value there, nothing is left to compare.
    n_there: Any = (values["step"] == values.join(last.rename("last"), on=CELL)["last"]).sum()
    if 2 * n_there < len(values.loc[:, [*CELL, "run"]].drop_duplicates()):
        raise TableError(
            f"no {along} is shared by half of the runs, so they cannot be set side by side. Keep the rows that you "
            f"mean with --where; or to take each task and series at its own last {along}, give mean, iqm or report "
            f"--nomatch (in Python, match=False). To compare each run's last value, keep one row a run, and leave out "
            f"the column {along!r}."
        )
    return values.astype({"step": int}) if (values.loc[:, "step"] % 1 == 0).all() else values, last


def run_keys(table: pd.DataFrame, run: str | None, task: str | None, by: list[str]) -> pd.MultiIndex:
    """The series, task and run of each row of a user's table."""
    labels = [checks.column(table, name).astype(str) if name else [""] * len(table) for name in (task, run)]
    return pd.MultiIndex.from_arrays([group_codes(table, by), *labels], names=[*CELL, "run"])


def _aligned(values: pd.DataFrame) -> pd.DataFrame:
    """The runs of each cell on one grid, each as far as it goes. A failed run has empty values to the end.

    `values` has series, task, run, step, value, and in RECORD whether the run had failed by then. INTERPOLATED marks
    the values that were not logged.
    """
    n_runs: Any = values.groupby(CELL)["run"].transform("nunique")
    lacks_runs = values.groupby([*CELL, "step"])["run"].transform("size") < n_runs
    is_ragged = lacks_runs.groupby([values[name] for name in CELL]).transform("any")
    pieces = [values.loc[~is_ragged]]
    for _, cell in values.loc[is_ragged].groupby(CELL):
        logged = cell.loc[~cell[RECORD]].sort_values("step")
        curves = [steps.to_numpy(float) for _, steps in logged.groupby("run")["step"]]
        grid = grids.whole_grid(curves) if curves else np.array([])
        failed_at = cell.loc[cell[RECORD], "step"].to_numpy(float)
        is_kept = np.isin(logged["step"], grid).all()  # Then gaps are left as they are.
        grid = np.union1d(grid, failed_at[failed_at > grid.max(initial=-np.inf)])
        pieces += [logged, _at(cell, grid).loc[lambda rows: rows[RECORD]]] if is_kept else [_at(cell, grid)]
    return pd.concat(pieces).sort_values([*CELL, "run", "step"], ignore_index=True)


def last_steps(values: pd.DataFrame) -> pd.Series:
    """Of each cell: the last step that most of its surviving runs reach, or if none survives, its last."""
    return _last_steps_of_survivors(values).combine_first(values.groupby(CELL)["step"].max())


def _last_steps_of_survivors(values: pd.DataFrame) -> Any:
    runs: Any = values.groupby([*CELL, "run"]).agg(step=("step", "max"), failed=(RECORD, "any"))
    return runs.loc[~runs["failed"]].groupby(CELL)["step"].quantile(0.5, interpolation="lower")


def common_last_step(values: pd.DataFrame) -> float:
    """The last step that the cells reach, or one just before it at which more of them logged."""
    lasts = _last_steps_of_survivors(values)
    limit = (lasts if len(lasts) else last_steps(values)).quantile(_MOST_LEFT_OUT, interpolation="lower")
    before = values.loc[values["step"] <= limit, [*CELL, "step"]].drop_duplicates()
    gap = grids.spacing([np.sort(steps.to_numpy(float)) for _, steps in before.groupby(CELL)["step"]])
    n_cells = before.loc[(before["step"] > limit - gap) | (before["step"] == limit)].groupby("step").size()
    return n_cells.iloc[::-1].idxmax()


def _with_steps(values: pd.DataFrame, logged: pd.DataFrame, steps: pd.Series) -> pd.DataFrame:
    """With a row at its cell's step for every run that lacks one, but `logged` on both sides or has failed by then."""
    wanted = values.join(steps.rename("wanted"), on=CELL)["wanted"]
    there = values.loc[values["step"] == wanted].set_index([*CELL, "run"]).index
    lacking = logged.loc[~logged.set_index([*CELL, "run"]).index.isin(there)]
    added = [_at(rows, np.array([steps[cell]])) for cell, rows in lacking.groupby(CELL)]
    return pd.concat([values, *added]).sort_values([*CELL, "run", "step"], ignore_index=True)


def _at(cell: pd.DataFrame, grid: np.ndarray) -> pd.DataFrame:
    """One cell's runs at those of these steps that each spans, or that follow its failure."""
    pieces = []
    for run, rows in cell.sort_values("step").groupby("run"):
        logged = rows.loc[~rows[RECORD]]
        value, is_failed = np.full(len(grid), np.nan), np.zeros(len(grid), bool)
        if len(logged):
            value = np.interp(grid, logged["step"], logged["value"], left=np.nan, right=np.nan)
        if len(logged) < len(rows):
            is_failed = grid > logged["step"].to_numpy(float).max(initial=-np.inf)
        piece = {"run": run, "step": grid, "value": value, RECORD: is_failed}
        piece[INTERPOLATED] = ~is_failed & ~np.isin(grid, logged["step"])
        pieces.append(pd.DataFrame(piece).loc[is_failed | ~np.isnan(value)])
    return pd.concat(pieces).assign(**{name: cell[name].iloc[0] for name in CELL})
