"""Differences between conditions, paired by seed, and the one adjustment that every table of differences gets."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ... import stats
from ...stats.codes import group_codes
from ...stats.failures import RECORD
from ...stats.forks import with_forks_as_seeds
from .frames import group_numbers

ADJUSTMENT = "Holm's adjustment"  # As reports name it.

Pair = tuple[str, str]  # A baseline, and a condition that is set against it.


def with_adjusted_p(differences: pd.DataFrame) -> pd.DataFrame:
    """Adds `p_adjusted` after `p`. All the rows are one family, in which the chance of any false finding is bounded."""
    columns = [name for name in differences.columns if name != "p_adjusted"]
    columns.insert(columns.index("p") + 1, "p_adjusted")
    return stats.adjust_p_values(differences, method="holm").loc[:, columns]


def against_baseline(conditions: Iterable[str]) -> list[Pair]:
    """Pairs each condition with `none`, or else with the first."""
    names = list(dict.fromkeys(conditions))
    baseline = "none" if "none" in names else names[0]
    return [(baseline, name) for name in names if name != baseline]


def every_pair(conditions: Iterable[str]) -> list[Pair]:
    """Pairs each condition with each earlier one."""
    return list(itertools.combinations(dict.fromkeys(conditions), 2))


def paired_differences(
    table: pd.DataFrame,
    pairs: Sequence[Pair],
    *,
    value: str = "value",
    condition: str = "variant",
    by: Sequence[str] = (),
    paired: bool | None = True,
    **options: Any,
) -> pd.DataFrame:
    """Each pair's condition less its baseline, paired by the column `seed`: a row for each `by` group and pair.

    The arguments and columns are those of `stats.compare`, except that p is adjusted by `with_adjusted_p`.

    >>> runs = pd.DataFrame({"seed": [0, 1, 2] * 2, "variant": list("aaabbb"), "value": [20, 25, 30, 21, 27, 33]})
    >>> paired_differences(runs, [("a", "b")])[["condition", "estimate"]].values.tolist()
    [['b', 2.0]]
    """
    options |= {"value": value, "condition": condition, "run": "seed", "by": list(by), "paired": paired}
    found = pd.concat(
        [stats.compare(table.loc[table[condition].isin(pair)], baseline=pair[0], **options) for pair in pairs],
        ignore_index=True,
    )
    return with_adjusted_p(found.iloc[np.argsort(group_numbers(found, by), kind="stable")].reset_index(drop=True))


def by_seed(table: pd.DataFrame, value: str, keys: list[str]) -> pd.DataFrame:
    """Each seed's mean over its tasks or data orders. It has failed if it did on any, and is left out if it lacks one.

    In `table` and in the result, RECORD marks what has failed.
    """
    table = with_forks_as_seeds(table.loc[table[RECORD] | table[value].notna()])
    summary = {value: (value, "mean"), "size": (value, "size"), RECORD: (RECORD, "any")}
    cells = table.groupby([*keys, "variant", "seed"], sort=False, dropna=False).agg(**summary).reset_index()
    whole = cells.groupby(group_codes(cells, keys))["size"].transform("max")
    cells[value] = cells[value].mask(cells[RECORD])
    return cells.loc[cells[RECORD] | (cells["size"] == whole)].drop(columns="size")
