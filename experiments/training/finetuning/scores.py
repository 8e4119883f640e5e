"""A classifier's scores, from a table with a row for each sentence or word: example, label and prediction."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.stats

_TAG = re.compile(r"O|[BIESLU]-.+")
_OPENING, _CLOSING = "BSU", "ESLU"


def are_entity_tags(labels: Iterable[str]) -> bool:
    return all(map(_TAG.fullmatch, labels))


def entities(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """(start, end, type), as conlleval finds them in IOB1, BIO or BIOES: an I- that continues nothing opens one."""
    start, kind = 0, ""
    for place, tag in enumerate([*tags, "O"]):
        if kind and (tag[2:] != kind or tag[0] in _OPENING or tags[place - 1][0] in _CLOSING):
            yield start, place, kind
            kind = ""
        if not kind:
            start, kind = place, tag[2:]


def entity_scores(words: pd.DataFrame) -> dict[str, float]:
    """An entity is right if its type and both its ends are. All entities count alike."""

    def found(column: str) -> set[Any]:
        sentences = words.groupby("example")[column]
        return {(number, *entity) for number, tags in sentences for entity in entities(tags.tolist())}

    true, predicted = found("label"), found("prediction")
    right = len(true & predicted)
    return {
        "f1": 2 * right / max(len(true) + len(predicted), 1),
        "precision": right / max(len(predicted), 1),
        "recall": right / max(len(true), 1),
    }


def macro_f1(rows: pd.DataFrame) -> float:
    """The mean F1 of the labels that the set holds, so that every run is averaged over the same ones."""
    label, prediction = rows["label"].to_numpy(), rows["prediction"].to_numpy()
    sides = ((label == one, prediction == one) for one in np.unique(label))
    return float(np.mean([2 * (true & said).sum() / (true.sum() + said.sum()) for true, said in sides]))


def p_of_chance(rows: pd.DataFrame) -> float:
    """Tests, one-sided, whether predictions agree with their labels more often than they would if shuffled.

    That is Cohen's kappa above zero. Even a random head on trained features may pass that, so p is also 1 where the
    commonest label alone would be as accurate.
    Each row's excess is centred on both margins, and a sentence's words are summed, since they are not independent.
    """
    codes, names = pd.factorize(np.concatenate([rows["label"], rows["prediction"]]))
    label, prediction = codes.reshape(2, -1)
    true, said = (np.bincount(side, minlength=len(names)) / len(rows) for side in (label, prediction))
    excess = (label == prediction) - true[prediction] - said[label] + true @ said
    sums = np.bincount(pd.factorize(rows["example"])[0], excess)
    if len(sums) < 2 or (label == prediction).sum() <= np.bincount(label).max():
        return 1.0
    error = sums.std(ddof=1) / np.sqrt(len(sums))
    return float(scipy.stats.t.sf(sums.mean() / max(error, 1e-300), len(sums) - 1))
