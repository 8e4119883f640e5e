"""Running totals over a corpus, in memory that does not grow with it."""

import collections
import logging
from typing import Any

import numpy as np
import pandas as pd

from ...stats import mean_interval
from ..averaging import Exactness, mean
from .request import Request
from .result import Result, long_table
from .splitting import Split

MOST_BUNDLES = 1000

_LOG = logging.getLogger(__name__)


def exactness_of(result: Result) -> Exactness:
    return Exactness(*(float(x.max()) for x in (result.error, result.error_over_terms, result.cancellation)))


def exactness_warning(exactness: Exactness, dtype: np.dtype, float64: str) -> str | None:
    """Logs and returns a warning where the terms miss their sum. `float64` is how to ask for that type."""
    half_the_digits = np.finfo(dtype).eps ** 0.5
    if exactness.max_reconstruction_error_over_terms < half_the_digits:
        return exactness.warn(float64) if dtype != np.float64 else None
    message = (
        "The terms do not sum to the embedding: they miss it by up to "
        f"{exactness.max_reconstruction_error:.1e} of its length, which is far beyond "
        "rounding. If the scheme is your own, check its rules."
    )
    _LOG.warning(message)
    return message


class Means:
    """Each indicator's mean over all real tokens, undefined values left out.

    A term that a sentence lacks, such as a position past its end, is a zero vector there. Importances then
    sum to 1 over the terms, and nothing depends on padding.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._numbers: dict[str, int] = {}
        layers = request.config.stack(request.stack).layers + 1
        # Sum and count, by layer, term and indicator: the totals were each term always absent, and the rest.
        self._if_absent = np.zeros((2, layers, 1, len(request.indicators)))
        self._beyond = np.zeros((2, layers, 0, len(request.indicators)))
        self._longest = (0, 0)

    def add(self, split: Split) -> np.ndarray:
        """Returns the sentence's own means, by layer, term and indicator."""
        result = split.result
        self._longest = np.maximum(self._longest, (len(result.tokens), len(result.source_tokens))).tolist()
        numbers = [self._numbers.setdefault(term, len(self._numbers)) for term in result.terms]
        if more := len(self._numbers) - self._beyond.shape[2]:
            self._beyond = np.pad(self._beyond, [(0, 0), (0, 0), (0, more), (0, 0)])
        own = _sum_and_count(np.stack(list(result.indicators.values()), -2))
        absent: Any = 0
        if split.of_absent_term is not None:
            by_name = [split.of_absent_term[name] for name in result.indicators]
            absent = _sum_and_count(np.stack(by_name, -2))[:, :, None]
        self._if_absent += absent
        self._beyond[:, :, numbers] += own - absent
        return mean(*own)

    def table(self) -> pd.DataFrame:
        """layer, term, indicator, value."""
        terms = [term for term in self._request.names(*self._longest) if term in self._numbers]
        means = mean(*(self._beyond + self._if_absent))[:, [self._numbers[term] for term in terms]]
        indicators = [name for name, _ in self._request.indicators]
        axes = [{"layer": range(len(means))}, {"term": terms}, {"indicator": indicators}]
        return long_table(axes, value=means).to_pandas()


class Shares:
    """The importance of each kind of term, kept apart by sentence so that sentences can be resampled.

    Past `MOST_BUNDLES`, sentences are dealt into that many bundles. Bundles of independent sentences are
    independent too, so resampling them estimates the same spread.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        shape = (MOST_BUNDLES, request.config.stack(request.stack).layers + 1)
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(shape))
        self._counts = np.zeros(shape)

    def add(self, split: Split) -> None:
        bundle, importance = split.sentence.number % MOST_BUNDLES, split.result.indicators["importance"]
        self._counts[bundle] += np.sum(~np.isnan(importance[:, 0]), -1)
        for kind, values in self._by_kind(split.result).items():
            self._sums[kind][bundle] += np.nansum(values, -1, np.float64)

    def table(self) -> pd.DataFrame:
        """layer, term, estimate, low, high: 95% intervals over sentences."""
        sums = np.stack(list(self._sums.values()), -1)
        counts = np.broadcast_to(self._counts[..., None], sums.shape)
        axes = [{"bundle": range(MOST_BUNDLES)}, {"layer": range(sums.shape[1])}, {"term": list(self._sums)}]
        rows = long_table(axes, value=mean(sums, counts), tokens=counts).to_pandas().query("tokens > 0")
        shares = mean_interval(rows, value="value", weight="tokens", sentence="bundle", by=["layer", "term"])
        order = pd.MultiIndex.from_product([range(sums.shape[1]), list(self._sums)], names=["layer", "term"])
        return shares.set_index(["layer", "term"]).reindex(order, columns=["estimate", "low", "high"]).reset_index()

    def _by_kind(self, result: Result) -> dict[str, np.ndarray]:
        """Importance is linear in the term, so a group's is the sum of its members'."""
        importance = result.indicators["importance"].astype(np.float64)
        kinds = np.array([term.partition(".")[0] for term in result.terms])
        by_kind = {str(kind): importance[:, kinds == kind].sum(1) for kind in dict.fromkeys(kinds)}
        if not self._request.terms_are_tokens:
            return by_kind
        own = np.diagonal(importance, axis1=1, axis2=2)
        return {"own token": own, "other tokens": by_kind.pop("target") - own} | by_kind


def _sum_and_count(values: np.ndarray) -> np.ndarray:
    return np.stack([np.nansum(values, -1, np.float64), np.sum(~np.isnan(values), -1)])
