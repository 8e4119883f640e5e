"""Matches the heads or neurons of one layer between runs, one to one, and says which every run has.

U and W count two runs' units, and N the numbers that describe one: its activations, or its attention weights.

>>> x = np.random.default_rng(0).normal(size=(60, 3))
>>> y = x[:, [2, 0, 1]]
>>> match(Profiles.of(x[:30], x[30:]), Profiles.of(y[:30], y[30:])).partners.tolist()
[1, 2, 0]
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment

__all__ = ["Matches", "Profiles", "floor_of", "head_profiles", "match", "universality"]

FLOOR_QUANTILE = 0.99


class Profiles(NamedTuple):
    """A layer's units on two halves of the texts, centred and of unit length. A unit that is constant on one is 0."""

    choosing: Float[np.ndarray, "U N"]
    scoring: Float[np.ndarray, "U M"]

    @classmethod
    def of(cls, choosing: Float[np.ndarray, "N U"], scoring: Float[np.ndarray, "M U"]) -> "Profiles":
        halves = [_standardised(half) for half in (choosing, scoring)]
        varies_U1 = np.all([half.any(1) for half in halves], 0).reshape(-1, 1)
        return cls(*(half * varies_U1 for half in halves))


class Matches(NamedTuple):
    """The first run's units, their partners in the second, and their correlations on the half that did not choose."""

    units: Int[np.ndarray, " K"]
    partners: Int[np.ndarray, " K"]
    scores: Float[np.ndarray, " K"]


Pairs = Mapping[tuple[Any, Any], Matches]  # By the names of two runs, each pair once.


def head_profiles(weights: Float[np.ndarray, "N H"]) -> Float[np.ndarray, "N H"]:
    """Attention weights less their median over the layer's heads, which holds what all share, such as a causal mask.

    Less their mean, every other head would carry the negative of a strong one, and seem universal with it.
    """
    return weights - np.median(weights, axis=1, keepdims=True)


def match(first: Profiles, second: Profiles) -> Matches:
    """The one-to-one matching with the greatest total correlation. The wider layer has units left over."""
    units, partners = linear_sum_assignment(first.choosing @ second.choosing.T, maximize=True)
    scores = np.einsum("un,un->u", first.scoring[units], second.scoring[partners])
    return Matches(units, partners, np.clip(scores.astype(float), -1, 1))


def floor_of(untrained_scores: Float[np.ndarray, " K"]) -> float:
    """The score that only one match in a hundred between untrained models exceeds."""
    return float(np.quantile(untrained_scores, FLOOR_QUANTILE, method="higher"))


def universality(
    pairs: Pairs, floors: Mapping[tuple[Any, Any], float], run: Any, size: int
) -> tuple[Float[np.ndarray, " U"], Float[np.ndarray, " U"]]:
    """For each of a run's units: its matches' mean score, and the share of other runs where they beat the floor.

    A unit is universal if that share is above a half. One that is left over scores 0.
    """
    own = [pair for pair in pairs if run in pair]
    scores_PU, beats_PU = np.zeros((2, len(own), size))
    for row, pair in enumerate(own):
        units, scores = pairs[pair][pair.index(run)], pairs[pair].scores
        scores_PU[row, units], beats_PU[row, units] = scores, scores > floors[pair]
    return scores_PU.mean(0), beats_PU.mean(0)


def _standardised(x_NU: np.ndarray) -> np.ndarray:
    x_UN = np.array(x_NU.T, np.float64, order="C")
    sizes = np.linalg.norm(x_UN, axis=1, keepdims=True)
    x_UN -= x_UN.mean(1, keepdims=True)
    spreads = np.linalg.norm(x_UN, axis=1, keepdims=True)
    return (x_UN / np.where(spreads > 1e-5 * sizes, spreads, np.inf)).astype(np.float32)
