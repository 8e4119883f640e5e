"""What a page over runs says of how it pooled heads, neurons and experts."""

import pandas as pd

from ..estimates.numbering import Numbering
from ..estimates.ranks import RANK
from .kit import join


def extreme_ranks(labels: pd.DataFrame) -> pd.DataFrame:
    """Leaves out the ranks between a layer's highest and its lowest."""
    family = [name for name in labels if name not in (RANK, "series")]
    lowest = labels.groupby(family, dropna=False)[RANK].transform("max")
    return labels.loc[labels[RANK].isna() | (labels[RANK] == 1) | (labels[RANK] == lowest)]


def pooling_method(numbering: Numbering, parts: list[str]) -> str:
    named = _plural(parts)
    if numbering.matches is not None:
        scores = numbering.matches.loc[numbering.matches["run"] != numbering.reference, "match_score"]
        return (
            f"Heads have their numbers in {numbering.reference}, and stand for their matches in the other runs. The "
            f"matches' correlations have a median of {scores.median():.2f}, and the lowest is {scores.min():.2f}. "
            "A head has a match even in a run that has nothing like it."
        )
    if numbering.keeps_numbers:
        return f"The runs that are averaged share their initial weights, so their {named} keep their numbers."
    return (
        f"The numbers of {named} are accidents of a seed, so they are pooled by rank within the layer, from 1 for the "
        "highest value. Ranks are chosen on one half of the data and measured on the other, and then the halves swap."
    )


def _plural(parts: list[str]) -> str:
    return join(f"{part}s" for part in parts)
