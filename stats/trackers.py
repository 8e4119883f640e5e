"""The layouts in which experiment trackers write results, each turned into a row for each run and step."""

import io
import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .arrays import segment_starts
from .errors import TableError

_LOG = logging.getLogger(__name__)

_STEP = re.compile(r"(.*[_/])?step", re.IGNORECASE)
_RUN_AND_METRIC = re.compile(r"(.+) - (.+)")  # As Weights & Biases heads a chart's columns.
_EXTREMES = ("__MIN", "__MAX")


def json_table(text: str, as_text: Collection[str]) -> pd.DataFrame:
    """JSON Lines, a list of records, one record, lists of equal length, or the log in a `trainer_state.json`."""
    try:
        records = _records_in(json.loads(text))
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise TableError(
                f"line {error.lineno} is not JSON ({error.msg}). Mend it, or fetch the file again."
            ) from None
        lines = io.StringIO(text, newline=None)
        records = [_record(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    if not records or not all(isinstance(record, dict) and record for record in records):
        raise TableError('this JSON holds no table. Write a record for each row, such as {"seed": 0, "bleu": 20.5}.')
    table = pd.DataFrame([_flat(record) for record in records], dtype=object)
    return pd.DataFrame({name: _typed(cells, name in as_text) for name, cells in table.items()})


def _record(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise TableError(f"line {number} is not JSON ({error.msg}). Complete or remove it.") from None


def _records_in(content: Any) -> list[Any]:
    if not isinstance(content, dict):
        return content if isinstance(content, list) else []
    if isinstance(content.get("log_history"), list):
        return content["log_history"]
    if all(isinstance(value, list) for value in content.values()) and len(set(map(len, content.values()))) == 1:
        return [dict(zip(content, row, strict=True)) for row in zip(*content.values(), strict=True)]
    return [content]


def _flat(record: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"eval": {"loss": 2}} has the column eval.loss. A list, such as the layers [1, 3], is a label."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif isinstance(value, list):
            flat[prefix + key] = json.dumps(value, ensure_ascii=False)
        elif isinstance(value, str):
            flat[prefix + key] = value.strip() or None  # As in CSV, or "" would count as one more run.
        else:
            flat[prefix + key] = value
    return flat


def _typed(cells: pd.Series, is_text: bool) -> pd.Series:
    if is_text:
        return cells.map(str, na_action="ignore")
    # JSON has no words for these, so writers that keep to it quote them.
    spelt = cells.map(lambda cell: float(cell) if cell in ("NaN", "Infinity", "-Infinity") else cell)
    kind = pd.api.types.infer_dtype(spelt, skipna=True)
    if kind == "boolean":
        return spelt.astype("boolean" if spelt.hasnans else bool)
    if kind in ("integer", "floating", "mixed-integer-float"):
        return pd.Series(pd.to_numeric(spelt))
    return cells.map(str, na_action="ignore")


def join_sparse_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Lightning and the Trainer log a step's training and its evaluation as rows that follow each other.

    Such rows become one: they agree in every label and every column that has no gap, and no other column has a
    value in both.
    """
    if not table.columns.is_unique:
        return table
    has_gaps = [name for name in table if table[name].dtype.kind != "O" and table[name].hasnans]
    keys = [name for name in table if name not in has_gaps]
    metrics = [name for name in has_gaps if name != "epoch"]  # A row of learning rates has no epoch.
    if len(metrics) < 2 or not any(_STEP.fullmatch(str(name)) for name in keys):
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
    if begins.all():
        return table
    _LOG.info("Rows that log different things at one step are joined: %d become %d.", len(table), begins.sum())
    return table.groupby(begins.cumsum()).first().reset_index(drop=True)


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
            by_run.setdefault(label, {})[metric] = table.loc[:, name]
    for name in {run, *(metric for own in by_run.values() for metric in own)}.intersection(shared):
        raise TableError(f"the runs' columns cannot become {name!r}, since the table has a column of that name.")
    _LOG.info("Taking a column for each of %d runs: %s.", len(by_run), ", ".join(list(by_run)[:8]))
    parts = [table.loc[:, shared].assign(**{run: label}, **own) for label, own in by_run.items()]
    return pd.concat(parts, ignore_index=True)


def run_names(paths: Sequence[str]) -> list[str]:
    """The parts of each path that tell it from the others: version_0, of logs/version_0/metrics.csv."""
    parts = [path.split("/") for path in paths]
    for end in (0, -1):
        while min(map(len, parts)) > 1 and len({own[end] for own in parts}) == 1:
            parts = [own[1:] if end == 0 else own[:-1] for own in parts]
    return ["/".join(own) for own in parts]
