"""Finds the runs and steps of a table whose user has not named them.

Checkpoints that pass for independent rows give an interval far too narrow, and nothing else looks wrong.
"""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from .arrays import ROUNDING, Floats, Ints, renumber, segment_means
from .codes import combined, group_codes
from .errors import TableError

_RUN_WORD = re.compile(r"run(id|name)?|seed|trial|rep|replica(te)?|repeat|repetition|restart|fold|job|exp(eriment)?")
STEP_OR_EPOCH = re.compile(r"(.*[_/. ])?(steps?|iter(ation)?s?|epochs?|updates?|checkpoint|xs)", re.IGNORECASE)
_FALSE_ALARMS = 0.001  # Of the test for a column of any other name.


def unnamed_runs(table: pd.DataFrame, keys: Sequence[str], taken: Sequence[str]) -> str | None:
    """The column that is named like a run and has several rows to a label, if all such columns agree on the runs."""
    cell = group_codes(table, keys)
    found = {}
    for name in table.columns.drop_duplicates(keep=False):
        if name not in taken and is_named_like_a_run(name) and (labels := _labels(table.loc[:, name])) is not None:
            runs = combined(cell, labels)
            if cell.max() < runs.max():
                found[name] = runs
    finest = max(found, key=lambda name: found[name].max(), default=None)
    if finest is None or found[finest].max() + 1 == len(table):
        return None
    return finest if combined(*found.values()).max() == min(runs.max() for runs in found.values()) else None


def unnamed_steps(table: pd.DataFrame, keys: Sequence[str], taken: Sequence[str]) -> str | None:
    """The column of steps that varies within the runs that `keys` tell apart."""
    run = group_codes(table, keys)
    if run.max() + 1 == len(table):
        return None
    names = [name for name in table.columns.drop_duplicates(keep=False) if name not in taken]
    for name in _step_columns(table, names):
        if group_codes(table, [*keys, name]).max() > run.max():
            return name
    return None


def steps_of_one_run(table: pd.DataFrame, cell: Ints, taken: Sequence[Hashable]) -> str | None:
    """A column of steps that rises down the rows of each cell, as in one run's log, where no column names several."""
    names = [name for name in table.columns.drop_duplicates(keep=False) if name not in taken]
    n_cells = len(np.unique(cell))
    if len(table) == n_cells:
        return None
    for name in filter(is_named_like_a_run, names):
        if (labels := _labels(table.loc[:, name])) is not None and combined(cell, labels).max() + 1 > n_cells:
            return None
    for name in _step_columns(table, names):
        if not (table.loc[:, name].groupby(cell).diff() <= 0).any():
            return name
    return None


def _step_columns(table: pd.DataFrame, names: Sequence[Any]) -> list[Any]:
    """Epochs come last, since several rows may share one."""
    return sorted((name for name in names if holds_steps(table, name)), key=lambda name: "epoch" in str(name).lower())


def holds_steps(table: pd.DataFrame, name: Hashable) -> bool:
    return bool(STEP_OR_EPOCH.fullmatch(str(name))) and table[name].dtype.kind in "iuf"


def refuse_unnamed_runs(
    table: pd.DataFrame, columns: Sequence[Hashable], rows: Ints, cell: Ints, along: Floats, values: Floats
) -> None:
    """Refuses to take rows as independent if one of `columns` is named like a run, or groups similar values.

    `cell` (the group and task), `along` and `values` [variables, rows] are those of the table's `rows`.
    """
    if len(rows) < 2:
        return
    place = combined(cell, renumber(along))  # Rows are taken as independent within one of these.
    in_order = np.argsort(rows)
    if step := steps_of_one_run(table.iloc[rows[in_order]].loc[:, list(columns)], place[in_order], ()):
        raise TableError(
            f"the rows seem to be checkpoints of one run, which are not independent. If so, give --along={step}. If "
            "every row is independent, give --runs=rows. In Python, these are arguments."
        )
    suspects = {}
    for name in columns:
        labels = _labels(table.loc[:, name].iloc[rows])
        if labels is None:
            continue
        clusters = combined(place, labels)
        shares_a_value = clusters.max() + 1 < len(rows)
        if is_named_like_a_run(name):
            # Runs that log at different steps look like one long run.
            interleaves = place.max() + 1 == len(rows) and cell.max() < combined(cell, labels).max() < len(rows) - 1
            # The rows of a single run may well be independent, as its sentences are; its checkpoints are not.
            are_several = clusters.max() > place.max() or any(
                _varies_as_steps(table, other, rows, place) for other in columns
            )
            if (shares_a_value and are_several) or interleaves:
                suspects[name] = -1.0
        elif shares_a_value:
            suspects[name] = min((_p_of_no_clustering(column, place, clusters) for column in values), default=1.0)
    name = min(suspects, key=suspects.__getitem__, default=None)
    if name is not None and suspects[name] <= _FALSE_ALARMS:
        raise TableError(
            f"several rows share a value of {name!r}, so they may not be independent. If it names the runs, give "
            f"--run={name}, and any order of their checkpoints as --along. To keep its values apart, give --by={name}. "
            "If every row is independent, give --runs=rows. In Python, these are arguments."
        )


def _varies_as_steps(table: pd.DataFrame, name: Hashable, rows: Ints, place: Ints) -> bool:
    return holds_steps(table, name) and combined(place, pd.factorize(table[name].iloc[rows])[0]).max() > place.max()


def is_named_like_a_run(name: Hashable) -> bool:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))
    return any(_RUN_WORD.fullmatch(word.lower()) for word in words)


def _labels(cells: pd.Series) -> Ints | None:
    """None for a column of measurements, or of things that cannot be labels."""
    if cells.dtype.kind == "f" and (cells.dropna() % 1 != 0).any():
        return None
    try:
        codes = pd.factorize(cells)[0]
    except TypeError:  # Cells such as lists have no hash.
        return None
    return None if codes.max() < 0 else codes + 1


def _p_of_no_clustering(values: Floats, place: Ints, clusters: Ints) -> float:
    """The F-test of a one-way analysis of variance, with each place standardised and all of them pooled."""
    between_df, within_df = clusters.max() - place.max(), len(values) - clusters.max() - 1
    values = values / (np.abs(values).max() or 1)
    centred = values - segment_means(values, place)[place]
    spread = np.sqrt(segment_means(centred**2, place))[place]
    centred = centred / np.where(spread > ROUNDING, spread, np.inf)
    means = segment_means(centred, clusters)[clusters]
    between, within = np.sum(means**2), np.sum((centred - means) ** 2)
    if between_df == 0 or between == 0:
        return 1.0
    return float(special.fdtrc(between_df, within_df, between / between_df / max(within / within_df, ROUNDING)))
