"""The measures and matches of some pairs of models, a layer and a term at a time."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax import similarity
from geomjax.matching import Profiles, head_profiles, match
from geomjax.similarity import Centred

from .activations import EMBEDDING, Activations, Wanted, probed

Pair = tuple[Any, Any]


class _Space(NamedTuple):
    whole: Centred
    in_context: Centred
    neighbours: np.ndarray

    @classmethod
    def of(cls, vectors: np.ndarray, types: np.ndarray) -> "_Space":
        rows, whole = probed(len(types)), Centred.of(vectors)
        if math.isnan(whole.own_hsic):
            return cls(whole, whole, np.zeros((0, 0), int))
        neighbours = similarity.nearest_neighbours(vectors[rows], types[rows])
        return cls(whole, similarity.in_context(vectors, types), neighbours)

    def against(self, other: "_Space") -> dict[str, float]:
        cka, procrustes = similarity.cka_and_procrustes(self.whole, other.whole)
        if math.isnan(cka):
            return {}
        return {
            "cka": cka,
            "cka_in_context": similarity.cka(self.in_context, other.in_context),
            "procrustes": procrustes,
            "neighbours": similarity.shared_neighbours(self.neighbours, other.neighbours),
        }


def scores_of(
    pairs: Sequence[Pair], models: Mapping[Any, Activations], types: np.ndarray, wanted: Wanted
) -> dict[Pair, list[tuple[int, str, str, float]]]:
    """Each pair's layers, terms, measures and values. A term that does not vary, as a branch at layer 0, has none."""
    scores: dict[Pair, list[tuple[int, str, str, float]]] = {pair: [] for pair in pairs}
    for layer in range(wanted.depth + 1):
        for term in (EMBEDDING, *wanted.terms):
            spaces = {name: _Space.of(models[name].vectors(layer, term), types) for name in members_of(pairs)}
            for first, second in pairs:
                found = spaces[first].against(spaces[second]).items()
                scores[first, second] += [(layer, term, name, value) for name, value in found if not math.isnan(value)]
    for pair in pairs if wanted.predictions else ():
        first, second = (models[name] for name in pair)
        found = {
            "agreement": similarity.agreement(first.predicted, second.predicted),
            "divergence": similarity.divergence(first.probabilities(), second.probabilities()),
        }
        scores[pair] += [(wanted.depth, EMBEDDING, name, value) for name, value in found.items()]
    return scores


def matches_of(pairs: Sequence[Pair], models: Mapping[Any, Activations], wanted: Wanted) -> dict[Pair, pd.DataFrame]:
    """Each pair's table of kind, layer, unit, match and score."""
    tables: dict[Pair, list[pd.DataFrame]] = {}
    for kind in wanted.kinds:
        for layer in range(1, wanted.depth + 1):
            profiles = {name: _profiles(models[name], kind, layer) for name in members_of(pairs)}
            for first, second in pairs:
                units, partners, scores = match(profiles[first], profiles[second])
                table = pd.DataFrame({"kind": kind, "layer": layer, "unit": units, "match": partners, "score": scores})
                tables.setdefault((first, second), []).append(table)
    return {pair: pd.concat(of_pair, ignore_index=True) for pair, of_pair in tables.items()}


def members_of(pairs: Sequence[Pair]) -> list[Hashable]:
    return list(dict.fromkeys(name for pair in pairs for name in pair))


def _profiles(model: Activations, kind: str, layer: int) -> Profiles:
    halves = model.halves(kind, layer)
    return Profiles.of(*(halves if kind == "neuron" else map(head_profiles, halves)))
