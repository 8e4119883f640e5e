"""Notices rows that are taken as independent, though a column that was given no role groups them.

Checkpoints that pass for independent rows give an interval far too narrow, and nothing else looks wrong.
"""

import logging
import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
from scipy import special

from .arrays import ROUNDING, Floats, Ints, renumber, segment_means

_LOG = logging.getLogger(__name__)

_RUN_WORD = re.compile(r"run(id|name)?|seed|trial|rep|replica(te)?|repeat|repetition|restart|fold|job|exp(eriment)?")
_FALSE_ALARMS = 0.001  # Of the test for a column of any other name.


def warn_of_unnamed_runs(
    table: pd.DataFrame, columns: Sequence[Hashable], rows: Ints, cell: Ints, along: Floats, values: Floats
) -> tuple[str, ...]:
    """Logs a warning, and returns a note, if one of `columns` is named like a run or groups similar values.

    `cell` (the group and task), `along` and `values` [variables, rows] are those of the table's `rows`.
    """
    if len(rows) < 2:
        return ()
    place = _combined(cell, renumber(along))  # Rows are taken as independent within one of these.
    suspects = {}
    for name in columns:
        labels = _labels(table.loc[:, name].iloc[rows])
        if labels is None:
            continue
        clusters = _combined(place, labels)
        shares_a_value = clusters.max() + 1 < len(rows)
        if is_named_like_a_run(name):
            # Runs that log at different steps look like one long run.
            interleaves = place.max() + 1 == len(rows) and cell.max() < _combined(cell, labels).max() < len(rows) - 1
            if shares_a_value or interleaves:
                suspects[name] = -1.0
        elif shares_a_value:
            suspects[name] = min((_p_of_no_clustering(column, place, clusters) for column in values), default=1.0)
    name = min(suspects, key=suspects.__getitem__, default=None)
    if name is None or suspects[name] > _FALSE_ALARMS:
        return ()
    _LOG.warning(
        "Several rows share a value of %r, yet all are taken as independent, so intervals may be far too narrow. "
        "Name the runs with `run`, and the order of their checkpoints with `along`.",
        name,
    )
    return (f"rows that share a value of {name!r} are taken as independent: the interval may be far too narrow",)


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


def _combined(first: Ints, second: Ints) -> Ints:
    return pd.factorize(first * (second.max() + 1) + second)[0]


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
