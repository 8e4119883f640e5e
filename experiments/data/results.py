"""The table of results that a command's flags describe: its files, its labels, its rows, and a second table."""

import dataclasses
import fnmatch
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from geomjax.errors import InputError

from ...stats import checks, sources, trackers
from ...stats.cells import numbers_in
from ...stats.labels import lookalikes, unified
from ...stats.lasting_failures import with_lasting_failures
from ...stats.reading import Reader, are_runs
from ...stats.sources import Source
from ..estimates.geometry import without_rounding
from ..store.diverged import with_diverged

_LOG = logging.getLogger(__name__)

# Flags, by what their columns hold.
_OF_LABELS = ("run", "first", "second", "task", "sentence", "condition", "by", "factors")
_OF_NUMBERS = ("value", "x", "y", "along", "weight", "partial", "p")


def read_results(flags: Mapping[str, Any]) -> tuple[pd.DataFrame, str | None]:
    """The table, and its column of runs: the one that --run names, or one made from several files or columns."""
    numbers, run = _columns(flags, _OF_NUMBERS), flags.get("run") or None
    named = [part for name in _columns(flags, _OF_LABELS) for part in (name, *name.split(":"))]
    selecting = [condition.partition("=")[0] for condition in flags["where"]]
    labels = [name for name in dict.fromkeys(named + selecting) if name not in numbers]
    options = {name: flags.get(name) or None for name in ("decimal", "encoding", "summary_rows", "along", "repeats")}
    reader = Reader(text=labels, numbers=numbers, run=run, amend=with_diverged, **options)
    choice = flags.get("lookalikes")

    files = _files(flags["table"])
    table = reader.read(files, as_runs=are_runs(files))
    if are_runs(files):
        run = run or _default_run(table, files, flags, labels)
    elif columns := _columns_of_runs(table, flags, numbers):
        run = run or "run"
        table = trackers.stack_runs(table, columns, run)
    if selecting:  # Before --where cuts off the step at which a run failed.
        grouping = [name for name in [*labels, *selecting] if name != flags.get("sentence")]
        table, _ = with_lasting_failures(table, _columns(flags, ("value",)), run, grouping)
    tables = [table]
    if flags["join"]:
        files = _files(flags["join"])
        if are_runs(files):  # Its files have other names than those of --table.
            tables.append(reader.read(files, as_runs=True).drop(columns="file", errors="ignore"))
        else:
            tables.append(dataclasses.replace(reader, run=None, along=None, repeats=None).read(files, as_runs=False))
    if "value" in _columns(flags, ("x", "y")):  # A correlation would make a finding of rounding.
        tables = list(map(without_rounding, tables))
    for condition in flags["where"]:
        name = condition.partition("=")[0]
        holders = [position for position, one in enumerate(tables) if name in one.columns]
        for position in holders or [0]:
            tables[position] = _select(tables[position], condition, choice)
    table = _join(tables[0], tables[1], flags["join"]) if flags["join"] else tables[0]
    for name in filter(table.__contains__, labels):
        cells = checks.column(table, name)
        # Sentences that differ in case are different sentences.
        table = table.assign(**{name: _in_order(cells if name == flags.get("sentence") else unified(cells, choice))})
    return table, run


def _default_run(table: pd.DataFrame, files: list[Source], flags: Mapping[str, Any], labels: list[str]) -> str:
    """The column made from the paths, unless a file holds several seeds."""
    if "run" in table:
        is_clear = "seed" not in table or "seed" in labels or _has_one_seed_each(table)
        if is_clear or "run" not in flags or flags.get("factors"):
            return "run"
    elif set(files[0].labels) & set(labels) or "run" not in flags or flags.get("factors"):
        return "seed"  # Each file is a task or a condition.
    raise InputError(
        "a file holds several values of 'seed'. Pass --run=seed if those are the runs, or --run=run if each file "
        "is one run."
    )


def _has_one_seed_each(table: pd.DataFrame) -> bool:
    return table.loc[:, ["run", "seed"]].dropna().drop_duplicates()["run"].is_unique


def _columns(flags: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    return [column for name in names for column in checks.column_list(flags.get(name) or None)]


def _files(given: str) -> list[Source]:
    """A comma may be part of a name, so it is a separator only where no such file exists."""
    if whole := sources.find(given):
        return whole
    files, waiting = [], []
    for piece in given.split(","):
        waiting.append(piece)
        if matches := sources.find(",".join(waiting)):
            files, waiting = files + matches, []
    if waiting:
        raise InputError(f"{waiting[0] if files else given}: there is no such file.")
    return files


def _columns_of_runs(table: pd.DataFrame, flags: Mapping[str, Any], numbers: list[str]) -> dict[str, tuple[str, str]]:
    """The columns that --run_columns names; or those headed RUN - METRIC, if a metric of theirs is asked for."""
    columns = {}
    for pattern in flags.get("run_columns") or []:
        names = [pattern] if pattern in table else fnmatch.filter(map(str, table.columns), pattern)
        for name in names or [pattern]:
            checks.numeric_column(table, name)
            columns[name] = name, flags["value"]
    headed = trackers.metrics_of_runs(table)
    is_asked = any(metric in numbers and metric not in table for _, metric in headed.values())
    return columns or (headed if is_asked else {})


def _in_order(cells: pd.Series) -> pd.Series:
    """Labels that are all numbers keep their spelling, but sort by value: step 20 comes before step 100."""
    if cells.dtype.kind != "O":
        return cells
    cells = cells.map(str, na_action="ignore") if cells.dtype == object else cells
    labels = cells.dropna().unique().tolist()
    values = numbers_in(labels)
    if values is None or not labels:
        return cells
    by_value = dict(zip(labels, values.tolist(), strict=True))
    if not cells.hasnans and all(str(value) == label for label, value in by_value.items()):
        return cells.astype(object).map(by_value)  # The numbers print as they were typed.
    ordered = sorted(labels, key=lambda label: (by_value[label], label))
    return cells.astype(pd.CategoricalDtype(ordered, ordered=True))


def _select(table: pd.DataFrame, condition: str, choice: str | None) -> pd.DataFrame:
    name, equals, values = condition.partition("=")
    if not equals:
        raise InputError(f"--where={condition} has no value. Write it like --where=decoding=beam.")
    cells = checks.column(table, name)
    distinct = cells.dropna().drop_duplicates()
    labels = _in_order(distinct).tolist()
    spelt = dict(zip(labels, distinct.tolist(), strict=True))
    alike = lookalikes(distinct)
    wanted = []
    for value in [values] if values in labels else values.split(","):  # A label may hold a comma.
        spellings = next(
            (family for family in alike if lookalikes(pd.Series([family[0], value])) or value == family[0]), []
        )
        if spellings and unified(pd.Series(spellings, name=name), choice).nunique() == 1:
            wanted += spellings
        else:
            wanted.append(spelt[checks.label_named(value, labels, name)])
    return table.loc[cells.isin(wanted)]


def _join(table: pd.DataFrame, other: pd.DataFrame, path: str) -> pd.DataFrame:
    keys = [name for name in table.columns if name in other.columns]
    if not keys:
        raise InputError(f"{path} shares no column with --table, so their rows cannot be matched.")
    on = ", ".join(map(str, keys))
    other = other.dropna(subset=keys).drop_duplicates()
    for key in keys:
        other[key] = _spelt_like(checks.column(table, key), checks.column(other, key))
    if other.duplicated(keys).any():
        raise InputError(f"{path} has several rows for one {on}. Swap --table and --join, or add --where.")
    try:
        joined = pd.merge(table, other, on=keys, how="left", indicator="_matched")
    except ValueError as error:
        raise InputError(f"{path} cannot be matched with --table on {on}: {error}") from None
    unmatched = int((joined.pop("_matched") == "left_only").sum())
    if unmatched == len(joined):
        raise InputError(f"no row of {path} matches --table on {on}. Rename any column that is not a label.")
    _LOG.info("Matched the tables on %s. %d of %d rows have no partner.", on, unmatched, len(joined))
    return joined


def _spelt_like(ours: pd.Series, theirs: pd.Series) -> pd.Series:
    """Their labels in our spelling, so that 1e-3 meets 0.001: unless either table tells equal numbers apart."""
    if "O" not in (ours.dtype.kind, theirs.dtype.kind):
        return theirs
    our_labels, others = (cells.dropna().unique().tolist() for cells in (ours, theirs))
    our_values, other_values = (numbers_in([str(label) for label in labels]) for labels in (our_labels, others))
    spelling = {str(label): label for label in our_labels}
    if our_values is not None and other_values is not None and our_values.is_unique and other_values.is_unique:
        by_value = dict(zip(our_values, our_labels, strict=True))
        spelling |= {str(label): by_value[x] for label, x in zip(others, other_values, strict=True) if x in by_value}
    return theirs.map({label: spelling.get(str(label), str(label)) for label in others}).astype(object).infer_objects()
