"""Masks the tokens that each method ranks highest, and measures how far the answer's probability falls."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...estimates.estimate import make_sums
from ...inference.loop import Inference
from ...inference.terms.answers import Answer, ordinary_positions
from ...inference.terms.masking import Masked, gradient_times_input, probabilities

OURS, GRADIENT, RANDOM = "attribution", "gradient × input", "random"
_PERCENTS = range(10, 100, 10)


def falls(inference: Inference, answers: Sequence[Answer], totals: Sequence[np.ndarray], seed: int) -> pd.DataFrame:
    """A row for each sentence (`unit`), `order` and `percent` masked, with the fall in probability as `total`.

    `totals` are the tokens' contributions to each whole answer. Special tokens and a chat's markers are never masked.
    """
    rows, passes = [], {}
    gradients = gradient_times_input(inference, [one.query for one in answers])
    for answer, total, gradient in zip(answers, totals, gradients, strict=True):
        query, sentence = answer.query, answer.query.sentence
        given = (sentence.source_ids or sentence.ids)[: answer.given]
        places = np.array(ordinary_positions(inference.checkpoint, given, sentence.text), int)
        drawn = np.random.default_rng([seed, sentence.number]).random(len(given))
        passes[sentence.number, ()] = Masked(query)
        for order, scores in ((OURS, total), (GRADIENT, gradient), (RANDOM, drawn)):
            ranked = places[np.argsort(-scores[places], kind="stable")].tolist()
            for percent in _PERCENTS:
                masked = tuple(sorted(ranked[: -(-percent * len(ranked) // 100)]))
                passes[sentence.number, masked] = Masked(query, masked)  # In a short sentence, many are the same.
                rows.append((order, percent, sentence.number, masked))
    found = dict(zip(passes, probabilities(inference, list(passes.values())), strict=True))
    return pd.DataFrame(
        [(order, percent, unit, found[unit, ()] - found[unit, masked]) for order, percent, unit, masked in rows],
        columns=pd.Index(["order", "percent", "unit", "total"]),
    )


def sums_of(falls: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """AOPC is the mean fall over the percents. A lead is attribution's AOPC less another order's, by sentence."""
    areas = falls.pivot_table("total", "unit", "order", sort=False)
    leads = areas.drop(columns=OURS).rsub(areas[OURS], axis=0)
    aopc, lead = (one.melt(value_name="total", ignore_index=False).reset_index() for one in (areas, leads))
    return {
        "aopc": make_sums(aopc.assign(weight=1), "sentences", bounds=(-1, 1), table="aopc"),
        "lead": make_sums(lead.assign(weight=1), "sentences", is_change=True, table="lead"),
        "masking": make_sums(falls.assign(weight=1), "sentences", bounds=(-1, 1), table="masking"),
    }
