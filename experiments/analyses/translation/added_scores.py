"""Scores that another tool wrote, per checkpoint or per sentence."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....stats import TableError, checks, read_table
from ...store.files import read_own_table, read_parquet
from .joining import CHECKPOINT, SENTENCE, add_scores, check_name

_LOG = logging.getLogger(__name__)


def add_from_table(
    folder: epath.Path, path: str, names: Sequence[str], decimal: str | None, encoding: str | None = None
) -> None:
    """Everything is checked before anything is written."""
    table = read_table(path, decimal=decimal, text=["run", "task"], encoding=encoding)
    quality = read_own_table(folder / "quality.csv")
    keys = SENTENCE if "sentence" in table else CHECKPOINT
    labels = _labels(table, keys, quality, path)
    # A column of numbers with a slip in it is refused below, and not passed over as text.
    numeric = [name for name in table if pd.Series(pd.to_numeric(table[name], errors="coerce")).notna().mean() >= 0.5]
    numeric += [name for name in table.select_dtypes("number").dropna(axis=1, how="all") if name not in numeric]
    names = names or [name for name in numeric if name not in (*SENTENCE, "task", "seed")]
    if not names:
        raise InputError(f"{path} has no column of numbers besides its labels. Name the scores in --value.")
    checked = {}
    for name in names:
        check_name(name)
        scores = labels.assign(value=_numbers(table, name, path)).dropna().drop_duplicates()
        if scores.empty:
            raise InputError(f"{path}: the column {name} is empty. Name the scores that you want in --value.")
        if (repeated := scores.duplicated(keys)).any():
            raise InputError(f"{path} gives {_first(scores.loc[repeated], keys)} two values of {name}. Keep one.")
        if keys == SENTENCE:
            _check_whole(scores, len(read_parquet(folder / "test.parquet")), name, path)
        checked[name] = scores
    for name, scores in checked.items():
        add_scores(folder, name, scores)
        _LOG.info(f"Added {name} to {len(scores.drop_duplicates(CHECKPOINT))} of {len(quality)} checkpoints.")


def _labels(table: pd.DataFrame, keys: list[str], quality: pd.DataFrame, path: str) -> pd.DataFrame:
    labels = pd.DataFrame({key: _numbers(table, key, path) for key in keys[1:]})
    labels.insert(0, "run", checks.column(table, "run").astype("str"))
    if labels.isna().to_numpy().any() or (labels[keys[1:]] % 1).to_numpy().any():
        raise InputError(f"{path}: every row needs a run, and a whole number for {' and '.join(keys[1:])}.")
    labels = labels.astype(dict.fromkeys(keys[1:], int))
    known = pd.MultiIndex.from_frame(labels.loc[:, CHECKPOINT]).isin(quality.set_index(CHECKPOINT).index)
    if not known.all():
        raise InputError(
            f"{path} has {_first(labels.loc[~known], CHECKPOINT)}, which the study has not measured. Label rows as "
            f"quality.csv does: {_first(quality, CHECKPOINT)}."
        )
    return labels


def _numbers(table: pd.DataFrame, name: str, path: str) -> pd.Series:
    try:
        numbers = pd.Series(checks.numeric_column(table, name), table.index)
    except TableError as error:
        raise InputError(f"{path}: {error}") from None
    if np.isinf(numbers).any():
        raise InputError(f"{path}: the column {name} holds an infinite value. Correct the cell, or leave it empty.")
    return numbers


def _check_whole(scores: pd.DataFrame, sentences: int, name: str, path: str) -> None:
    """A checkpoint's score is the mean of its sentences', which is comparable only if all have the same ones."""
    if (outside := ~scores["sentence"].between(0, sentences - 1)).any():
        raise InputError(
            f"{path} has {_first(scores.loc[outside], SENTENCE)}, but sentences are numbered from 0 to "
            f"{sentences - 1}, as in test.parquet."
        )
    counts = scores.groupby(CHECKPOINT).agg(scored=("value", "size")).reset_index()
    if len(short := counts.loc[counts["scored"] < sentences]):
        raise InputError(
            f"{path} has {name} for {short['scored'].iloc[0]} of the {sentences} sentences of "
            f"{_first(short, CHECKPOINT)}. Score them all, or leave that checkpoint out."
        )


def _first(table: pd.DataFrame, keys: list[str]) -> str:
    return ", ".join(f"{key} {table[key].iloc[0]}" for key in keys)
