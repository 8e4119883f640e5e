"""How far two runs agree on which words of a text matter, and an interval over seeds for that."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .... import stats
from ....checkpoints.references import Found, ModelReference
from ..over_pairs import side_by_side, step_of

RANKS, TOP = "rank correlation", "same top word"
_FEWEST_WORDS = 3


def agreement_tables(
    found: Found, words_of: Callable[[ModelReference], pd.DataFrame], *, drop_failed: bool = False
) -> dict[str, pd.DataFrame]:
    """Every two runs of one task and condition, at each step. The pairs of a run that diverged have no value."""
    rows = []
    for models in side_by_side(found):
        read = functools.cache(words_of)
        for first, second in itertools.combinations(models, 2):
            if (first.task, first.variant) != (second.task, second.variant):
                continue
            labels = {name: first.labels[name] for name in ("task", "variant") if name in first.labels}
            labels |= {"step": None if found.is_final else step_of(first, second)}
            has_failed = first in found.failed or second in found.failed
            values = dict.fromkeys([RANKS, TOP], (np.nan, np.nan)) if has_failed else compare(read(first), read(second))
            for measure, (value, chance) in values.items():
                pair = {"first": first.run, "second": second.run}
                rows.append(labels | pair | {"measure": measure, "value": value, "chance": chance})
    pairs: Any = pd.DataFrame(rows)
    if not rows or pairs["value"].isna().all():
        return {}
    pairs = pairs.astype({"step": "Int64"})
    keys = [name for name in ("task", "variant", "step", "measure") if name in pairs and pairs[name].notna().all()]
    intervals = [
        stats.pair_interval(
            pairs.loc[pairs["measure"] == measure], value="value", by=keys, bounds=(least, 1), drop_failed=drop_failed
        )
        for measure, least in ((RANKS, -1), (TOP, 0))
    ]
    chances = pairs.groupby(keys, as_index=False)["chance"].mean()
    return {
        "pairs": pairs,
        "agreement": pd.concat(intervals, ignore_index=True).drop(columns=["p", "p_adjusted"]).merge(chances),
    }


def compare(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, tuple[float, float]]:
    """Each measure's mean over sentences, with what chance would give. Words matter by their contributions' sizes.

    Sizes, since two classifiers that predict opposite labels for the same reasons give opposite signs.
    """
    sizes: Any = _on_shared_words(first, second).abs()
    sizes = sizes.loc[sizes.groupby("sentence")["first"].transform("size") >= _FEWEST_WORDS]
    ranks, counts = sizes.groupby("sentence").rank(), sizes.groupby("sentence").size()
    ranks -= ranks.groupby("sentence").transform("mean")
    squares = (ranks**2).groupby("sentence").sum()
    products = (ranks["first"] * ranks["second"]).groupby("sentence").sum()
    top = sizes.groupby("sentence").idxmax()
    return {
        RANKS: (float((products / np.sqrt(squares["first"] * squares["second"])).mean()), 0.0),
        TOP: (float((top["first"] == top["second"]).mean()), float((1 / counts).mean())),
    }


def _on_shared_words(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Both runs' contributions, by sentence and word. Where tokenizers part words differently, those are joined."""
    each = {}
    for name, words in (("first", first), ("second", second)):
        words = words.loc[~words["is_special"]]
        letters = words["word"].str.replace(r"\s", "", regex=True).str.len()
        ends = letters.groupby(words["sentence"]).cumsum().rename("end")
        each[name] = words["contribution"].groupby([words["sentence"], ends]).sum()
    both = pd.DataFrame(each).sort_index()
    is_shared = both.notna().all(axis=1)
    word = (is_shared.cumsum() - is_shared).rename("word")
    return pd.DataFrame(both.groupby(["sentence", word]).sum())
