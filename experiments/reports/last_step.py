"""Cuts a table of curves to the step at which its runs are compared."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ...stats import checks, clustering
from ...stats.codes import group_codes
from ...stats.errors import TableError
from ...stats.failures import RECORD, listed
from .aligning import CELL, INTERPOLATED, lined_up, run_keys

_LOG = logging.getLogger(__name__)


def at_last_step(table: pd.DataFrame, arguments: Mapping[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The rows at the last step that the runs share, as a report finds it, for a function with these arguments.

    Also returns that step under the name of its column. That is empty, and the table as it was, if it has no curves.
    """
    value, task, run = (arguments.get(name) for name in ("value", "task", "run"))
    by = [*checks.column_list(arguments.get("by")), *checks.column_list(arguments.get("condition"))]
    keys = [*by, *filter(None, [task])]
    for name in filter(None, [value, run, *keys]):
        checks.column(table, name)
    if table.empty or value is None or arguments.get("runs") == "rows":
        return table, {}
    run = run or clustering.unnamed_runs(table, keys, [value, *keys])
    along = arguments.get("along")
    if not along and run:
        along = clustering.unnamed_steps(table, [*keys, run], [value, *keys, run])
    elif not along:
        along = clustering.steps_of_one_run(table, group_codes(table, keys), [value, *keys])
    if not along or along in by:
        return table, {}

    values, last = lined_up(table, value, run, task, along, by, match=arguments.get("match", True))
    final = values.loc[values["step"] == values.join(last.rename("last"), on=CELL)["last"]]
    runs, place = run_keys(table, run, task, by), [*CELL, "run"]
    known = final.set_index(place).reindex(runs)
    steps = checks.numeric_column(table, along)
    is_logged = (known[RECORD].eq(False) & known[INTERPOLATED].eq(False)).to_numpy()
    logged = table.loc[is_logged & (steps == known["step"].to_numpy())]
    if run and "epoch" in logged and logged.groupby([*keys, run])["epoch"].nunique().to_numpy().max(initial=0) > 1:
        raise TableError(f"{along} starts again in each epoch. Choose one with --where=epoch=N, or give --by=epoch.")
    # A run that failed, or that logged on both sides of the step, keeps one row for its labels.
    is_made = known["step"].notna().to_numpy() & ~is_logged & ~runs.duplicated(keep="last")
    made = table.loc[is_made].assign(
        **{value: known["value"].to_numpy()[is_made], along: known["step"].to_numpy()[is_made]}
    )
    made[RECORD] = known[RECORD].to_numpy()[is_made].astype(bool)

    step = last.iloc[0] if last.nunique() == 1 else np.nan
    where = f"each group's last {along}" if np.isnan(step) else f"{along} {step:,.10g}, the last that the runs share"
    _LOG.info("Taking %s. For others, give --where=%s=N or --by=%s.", where, along, along)
    if final.loc[:, INTERPOLATED].any():
        _LOG.info("%d runs logged at other steps, and are interpolated linearly.", final[INTERPOLATED].sum())
    is_behind = runs.isin(pd.MultiIndex.from_frame(values.loc[:, place])) & known["step"].isna().to_numpy()
    if is_behind.any():
        behind = table.loc[is_behind, [*keys, *filter(None, [run])]].drop_duplicates().astype(str)
        _LOG.info("Left out, having no value there: %s.", listed(["/".join(row) for row in behind.to_numpy()]))
    rows = pd.concat([logged.assign(**{RECORD: False}), made]) if len(made) else logged
    return rows, {along: int(step) if step % 1 == 0 else step}
