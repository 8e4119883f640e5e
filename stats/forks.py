"""Forks of one parent share its luck, and so count as one cluster. A fork is named PARENT-forkN."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .arrays import Floats, Ints
from .codes import group_codes

_FORK = re.compile(r"(-fork\d+)+$")
_PARENT = re.compile(r"parent([\W_]?(run|id|name|seed))*|fork(ed)?[\W_]?(from|of)", re.IGNORECASE)


def parent_of(run: object) -> str:
    """The run that it was first forked from. Any other run is its own."""
    return _FORK.sub("", str(run))


def parent_codes(runs: Iterable[object]) -> Ints | None:
    """Numbers each run's parent, in their sorted order. None if no run is a fork."""
    codes, names = pd.factorize(runs if isinstance(runs, pd.Series) else pd.Series(list(runs), dtype=object))
    if not any(isinstance(name, str) and _FORK.search(name) for name in names):
        return None
    return np.unique([parent_of(name) for name in names], return_inverse=True)[1][codes]


def unnamed_parents(table: pd.DataFrame, run: str, within: Sequence[str]) -> str | None:
    """A column that gives runs a parent in common, among several parents, where the runs' names do not say so."""
    for name in table.columns.drop_duplicates(keep=False):
        if name not in (run, *within) and _PARENT.fullmatch(str(name)):
            rows = table.loc[table[name].notna() & table[run].notna()]
            labels = {"cell": group_codes(rows, within), "parent": rows[name].astype(str), "run": rows[run]}
            rows = pd.DataFrame(labels).drop_duplicates()
            sizes: Any = rows.assign(run=rows["run"].map(parent_of)).groupby(["cell", "parent"])["run"].nunique()
            if ((sizes > 1) & (sizes.groupby("cell").transform("size") > 1)).any():
                return name
    return None


def averaging(parent: Ints) -> Floats:
    """[parents, runs]: takes the mean over each parent's runs. Parents are numbered from 0."""
    belongs = np.arange(parent.max() + 1)[:, None] == parent
    return belongs / belongs.sum(axis=1, keepdims=True)


def tested_units(runs: Iterable[object]) -> Ints:
    """For a test of outliers: each run's parent; or the run itself, where all have one parent and so are alike."""
    runs = list(runs)
    parent = parent_codes(runs)
    return np.arange(len(runs)) if parent is None or not parent.any() else parent


def between_centres(distances: Floats, parent: Ints) -> Floats:
    """[parents, parents]: the distances between the means of their forks, which is exact for Euclidean ones."""
    if np.array_equal(parent, np.arange(len(parent))):
        return distances
    squares = averaging(parent) @ distances**2 @ averaging(parent).T
    return np.sqrt(np.maximum(squares - (np.diag(squares) + np.diag(squares)[:, None]) / 2, 0))


def with_forks_as_seeds(table: pd.DataFrame) -> pd.DataFrame:
    """Gives each fork a `seed` such as 2-fork1, which pairs it across conditions and still shows its parent."""
    if "run" not in table or parent_codes(table.loc[:, "run"]) is None:
        return table
    endings = [str(run).removeprefix(parent_of(run)) for run in table["run"]]
    seeds = [None if pd.isna(seed) else f"{seed}{ending}" for seed, ending in zip(table["seed"], endings, strict=True)]
    return table.assign(seed=seeds)


def note_of(n_runs: int, n_parents: int) -> str:
    parents = "their one parent" if n_parents == 1 else f"their {n_parents} parents"
    return f"{n_runs} forks count as {parents}" if n_parents < n_runs else ""
