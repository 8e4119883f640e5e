"""Numbers the labels in a table's columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from . import checks
from .arrays import Ints
from .labels import unified


def label_codes(table: pd.DataFrame, name: str | None, *, are_pooled: bool = False) -> Ints:
    """Numbers the labels of a column in their sorted order, with -1 for an empty cell.

    Where the labels `are_pooled`, as runs and tasks are, one that is spelt in two ways must not count twice.
    """
    if name is None:
        return np.zeros(len(table), np.int64)
    cells = checks.column(table, name)
    return pd.factorize(unified(cells) if are_pooled else cells, sort=True)[0].astype(np.int64)


def group_codes(table: pd.DataFrame, by: Sequence[str]) -> Ints:
    """Numbers the combinations of some columns from 0. An empty cell is a label like any other."""
    return combined(np.zeros(len(table), np.int64), *(label_codes(table, name) for name in by))


def combined(first: Ints, *others: Ints) -> Ints:
    """Numbers the combinations of some codes from 0, in their sorted order. Codes may be -1."""
    for codes in others:
        first = pd.factorize(first * (codes.max() + 2) + codes + 1, sort=True)[0]
    return first
