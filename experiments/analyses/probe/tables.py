"""Probes' answers into scores, with intervals over test sentences and seeds."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.probes import subsets

from ...estimates.differences import with_adjusted_p
from ...estimates.estimate import estimate_statistic, make_sums
from ...estimates.frames import ENDS
from ..dissect.encoder import TERMS
from .extraction import Examples

SUBSETS = tuple("+".join(np.array(TERMS)[subset > 0]) for subset in subsets(len(TERMS)))
WHOLE = SUBSETS[-1]

_RESAMPLED = ["run", "sentence"]
_ABOUT = ["n_runs", "n_units", "generalises_over", "note"]


class Answers(NamedTuple):
    """Predicted labels. A probe that no seed changes has one."""

    test: Examples
    real: np.ndarray  # [seeds, subsets, examples]
    shuffled: np.ndarray  # The same, from the control.
    majority: np.ndarray  # [examples]


def score(predicted: np.ndarray, examples: Examples, metric: str) -> np.ndarray:
    """[rows, examples] -> [rows]."""
    return _mean_ratio(_counts(predicted, examples, metric).sum(1))


def score_table(answers: Answers, metric: str, seed: int) -> pd.DataFrame:
    def row(predicted: np.ndarray) -> dict[str, Any]:
        counts = _counts(predicted, answers.test, metric)
        return estimate_statistic(_mean_ratio, counts, _RESAMPLED, seed=seed, bounds=(0, 1))

    rows = [
        {"condition": condition, "subset": subset} | row(predicted[:, number])
        for condition, predicted in (("real", answers.real), ("shuffled", answers.shuffled))
        for number, subset in enumerate(SUBSETS)
    ]
    rows.append({"condition": "majority", "subset": "none"} | row(answers.majority[None]))
    table = pd.DataFrame(rows).assign(metric=metric)
    return table.loc[:, ["condition", "subset", "metric", *ENDS, *_ABOUT]]


def difference_table(answers: Answers, metric: str, seed: int) -> pd.DataFrame:
    """Each subset's score less the whole embedding's, paired by sentence and by seed."""
    whole = _counts(answers.real[:, -1], answers.test, metric)

    def difference(sums: np.ndarray) -> np.ndarray:
        return _mean_ratio(sums[:, 0]) - _mean_ratio(sums[:, 1])

    rows = []
    for number, subset in enumerate(SUBSETS[:-1]):
        both = np.stack([_counts(answers.real[:, number], answers.test, metric), whole], 2)
        found = estimate_statistic(difference, both, _RESAMPLED, seed=seed, bounds=(-1, 1))
        rows.append({"subset": subset, "metric": metric} | found)
    table = with_adjusted_p(pd.DataFrame(rows))
    return table.loc[:, ["subset", "metric", *ENDS, "p", "p_adjusted", *_ABOUT]]


def score_sums(answers: Answers, metric: str) -> pd.DataFrame:
    """The rows of both tables, averaged over the probes' seeds. Each sentence carries its influence on the score."""

    def by_sentence(predicted: np.ndarray) -> np.ndarray:
        above, below = _counts(predicted, answers.test, metric).transpose(2, 3, 0, 1)  # [parts, seeds, sentences]
        whole = below.sum(-1, keepdims=True)
        ratios = above.sum(-1, keepdims=True) / np.maximum(whole, 1)
        shares = ratios / above.shape[-1] + (above - ratios * below) / np.maximum(whole, 1)
        return (shares.sum(0) / np.sum(whole > 0, 0)).mean(0)

    def sums(totals: np.ndarray, **more: Any) -> pd.DataFrame:
        rows = {"unit": np.arange(len(totals)), "total": totals, "weight": 1 / len(totals)}
        return make_sums(rows, "sentences", score=metric, **more)

    tables, whole = [], by_sentence(answers.real[:, -1])
    for number, subset in enumerate(SUBSETS):
        real, shuffled = by_sentence(answers.real[:, number]), by_sentence(answers.shuffled[:, number])
        for labels, totals in (("real", real), ("shuffled", shuffled)):
            tables.append(sums(totals, bounds=(0, 1), table="scores", labels=labels, subset=subset))
        if subset != WHOLE:
            tables.append(sums(real - whole, bounds=(-1, 1), is_change=True, table="differences", subset=subset))
    return pd.concat(tables, ignore_index=True)


def _counts(predicted: np.ndarray, examples: Examples, metric: str) -> np.ndarray:
    """[rows, sentences, 2, parts]: the numerators, then the denominators, of the ratios that a metric averages.

    Accuracy has one part. Macro-F1 has one for each true label: 2 · hits / (predicted + true).
    """
    sentence = np.unique(examples.about["sentence"], return_inverse=True)[1]
    right = (predicted[..., None] == examples.labels).any(-1)
    row, shape = np.arange(len(predicted))[:, None], (len(predicted), sentence.max() + 1)

    def tally(values: Any, part: Any = 0, parts: int = 1) -> np.ndarray:
        cells = np.ravel_multi_index(np.broadcast_arrays(row, sentence, part), (*shape, parts))
        sums = np.bincount(cells.ravel(), np.broadcast_to(values, cells.shape).ravel(), parts * np.prod(shape))
        return sums.reshape(*shape, parts)

    if metric == "accuracy":
        return np.stack([tally(right), tally(1)], 2)
    labels, true = np.unique(examples.labels[:, 0], return_inverse=True)
    said = np.minimum(np.searchsorted(labels, predicted), len(labels) - 1)
    sizes = tally(1, true, len(labels)) + tally(labels[said] == predicted, said, len(labels))
    return np.stack([tally(2 * right, true, len(labels)), sizes], 2)


def _mean_ratio(sums: np.ndarray) -> np.ndarray:
    """[rows, 2, parts] -> [rows]. A label that a resample neither holds nor predicts is left out."""
    above, below = sums[:, 0], sums[:, 1]
    return np.sum(above / np.maximum(below, 1), -1) / np.sum(below > 0, -1)
