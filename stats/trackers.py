"""The layouts in which experiment trackers write results, each turned into a row for each run and step."""

import logging
import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from . import gaps
from .arrays import segment_starts
from .cells import STEP
from .errors import TableError

_LOG = logging.getLogger(__name__)

_RUN_AND_METRIC = re.compile(r"(.+) - (.+)")  # As Weights & Biases heads a chart's columns.
_EXTREMES = ("__MIN", "__MAX")


def step_column(table: pd.DataFrame, along: str | None = None) -> str | None:
    """The column that orders a run's rows: `along`, or else one that is named like a step."""
    names = [along, "step", *(name for name in table if STEP.fullmatch(str(name)))]
    return next((str(name) for name in names if name in table), None)


def harness_revision(table: pd.DataFrame) -> str | None:
    """The revision that a file of lm-evaluation-harness scored: "" for the default one, None for any other file."""
    names = [name for name in table if str(name).startswith("config.model_args")]
    if not names or len(table) != 1:
        return None
    arguments = ",".join(f"{name}={table[name].iloc[0]}" for name in names)
    revision = re.search(r"\brevision=([^,]*)", arguments)
    return revision[1] if revision else ""


def join_sparse_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Lightning and the Trainer log a step's training and its evaluation as rows that follow each other.

    Such rows become one: they agree in every label and every column that has no gap, and no other column has a
    value in both. The cells that stay empty are then known to be gaps.
    """
    if not table.columns.is_unique:
        return table
    has_gaps = [name for name in table if table[name].dtype.kind != "O" and table[name].hasnans]
    keys = [name for name in table if name not in has_gaps]
    metrics = [name for name in has_gaps if name != "epoch"]  # A row of learning rates has no epoch.
    if len(metrics) < 2 or not any(STEP.fullmatch(str(name)) for name in keys):
        return table
    starts = segment_starts(*(pd.factorize(table[name])[0] for name in keys))
    filled = table[metrics].notna().to_numpy()
    begins = np.zeros(len(table), bool)
    begins[starts] = True
    collides = np.add.reduceat(filled.astype(np.int32), starts).max(axis=1) > 1
    for start, end in zip(starts[collides], np.append(starts[1:], len(table))[collides], strict=True):
        held = filled[start]
        for row in range(start + 1, end):
            begins[row] = (held & filled[row]).any()
            held = filled[row] if begins[row] else held | filled[row]
    begins |= ~filled.any(axis=1)  # An empty row is a result that is missing, and is counted as that.
    is_sparse = filled.any(axis=1).all() and not filled[:, filled.any(axis=0)].all(axis=1).any()
    if not begins.all():
        _LOG.info("Rows that log different things at one step are joined: %d become %d.", len(table), begins.sum())
        starts, rows = np.flatnonzero(begins), np.arange(len(table))
        columns = {}
        for name, cells in table.items():  # groupby's `first` would pass over a NaN that was logged.
            last_filled = np.maximum.reduceat(np.where(cells.notna(), rows, 0), starts)
            columns[name] = cells.iloc[np.maximum(last_filled, starts)].reset_index(drop=True)
        table = pd.DataFrame(columns)
    if is_sparse:
        table = table.assign(**{name: gaps.blanks_as_gaps(table.loc[:, name]) for name in metrics})
    return table


def metrics_of_runs(table: pd.DataFrame) -> dict[str, tuple[str, str]]:
    """The run and the metric of each column that is headed `RUN - METRIC`."""
    found = {name: _RUN_AND_METRIC.fullmatch(name) for name in table.columns if isinstance(name, str)}
    return {name: (match[1], match[2]) for name, match in found.items() if match}


def is_chart(table: pd.DataFrame) -> bool:
    """Whether it is laid out as Weights & Biases exports a chart: its x axis, and then only runs."""
    return len(metrics_of_runs(table)) >= max(table.shape[1] - 1, 1)


def stack_runs(table: pd.DataFrame, columns: Mapping[str, tuple[str, str]], run: str) -> pd.DataFrame:
    """From a column for each run to a row for each. `columns` gives the run and the metric that each holds."""
    for name in table.columns[table.columns.duplicated()]:
        raise TableError(f"several columns are named {name!r}, so their runs cannot be told apart. Rename them.")
    for name in columns:
        low, high = (table.get(name + extreme) for extreme in _EXTREMES)
        if low is not None and high is not None and not low.equals(high):
            raise TableError(
                f"{name!r} is a mean of several runs or steps, as its __MIN and __MAX differ. Export the chart "
                "without grouping or smoothing, so that each column is one run."
            )
    shared = [name for name in table if name not in columns]
    by_run: dict[str, dict[str, pd.Series]] = {}
    for name, (label, metric) in columns.items():
        if not metric.endswith(_EXTREMES):
            cells = table.loc[:, name]  # A chart has a row for each step at which any of its runs logged.
            by_run.setdefault(label, {})[metric] = cells if label == name else gaps.blanks_as_gaps(cells)
    for name in {run, *(metric for metrics in by_run.values() for metric in metrics)}.intersection(shared):
        raise TableError(f"the runs' columns cannot become {name!r}, since the table has a column of that name.")
    _LOG.info("Taking a column for each of %d runs: %s.", len(by_run), ", ".join(list(by_run)[:8]))
    parts = [table.loc[:, shared].assign(**{run: label}, **metrics) for label, metrics in by_run.items()]
    return gaps.concat(parts)
