"""A run that failed and then stopped logging has still failed at every later step."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks, clustering, failures
from .arrays import Ints
from .codes import group_codes
from .roles import Roles, failed_rows


def with_lasting_failures(
    table: pd.DataFrame, values: Sequence[str], run: str | None, labels: Sequence[str | None]
) -> tuple[pd.DataFrame, Ints]:
    """Repeats a failed run's last rows at the later steps of its group, if a column of steps is among the `labels`.

    Taken one step at a time, the table would otherwise show only the survivors. The labels are the columns that choose
    or group its rows. Also returns, for each row, the position of its original.
    """
    sources = np.arange(len(checks.data_frame(table)))
    named = [name for name in dict.fromkeys(labels) if name and name != run and name in table]
    step = next((name for name in named if clustering.STEP_OR_EPOCH.fullmatch(str(name))), None)
    if step is None or not values or any(name not in table for name in [*values, *filter(None, [run])]):
        return table, sources
    keys = [name for name in named if name != step]
    steps = pd.Series(pd.to_numeric(table[step].to_numpy(object), errors="coerce"))
    has_gap = any(not failures.is_number(checks.numeric_column(table, name)).all() for name in values)
    if not (has_gap or failures.is_recorded(table).any()):
        return table, sources
    run = run or clustering.unnamed_runs(table, keys, [*values, *named])
    if run is None or max(steps.groupby(group_codes(table, [*keys, run])).nunique()) < 2:  # No run is followed.
        return table, sources

    is_failed = failed_rows(table.assign(**{step: steps.to_numpy()}), values, Roles(run=run, along=step), keys)
    is_last = steps == steps.groupby(group_codes(table, [*keys, run])).transform("max")
    rows = pd.DataFrame({"group": group_codes(table, keys), "step": steps, "row": steps.index})
    logged = rows.drop_duplicates(["group", "step"])
    pairs = rows.loc[is_failed & is_last].merge(logged, on="group", suffixes=("", "_later")).query("step < step_later")
    if pairs.empty:
        return table, sources
    added = table.iloc[pairs["row"]].assign(**{step: table[step].array[pairs["row_later"].to_numpy()]})
    return pd.concat([table, added], ignore_index=True), np.concatenate([sources, pairs["row"]])
