"""Running totals over a corpus, in memory that does not grow with it."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS, long_table
from ...inference.averaging import mean
from ...inference.terms.request import Request
from ...inference.terms.result import Result
from ...inference.terms.splitting import Split

MOST_BUNDLES = 1000
_BUNDLES_OF_MEANS = 50  # Fewer, since a scheme may have thousands of terms. They serve intervals over several runs.


class Means:
    """Each indicator's mean over all real tokens, undefined values left out.

    A term that a sentence lacks, such as a position past its end, is a zero vector there. Importances then
    sum to 1 over the terms, and nothing depends on padding.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        shape = (2, _BUNDLES_OF_MEANS, request.config.stack(request.stack).layers + 1)
        # Sum and count, by bundle, layer, term and indicator: the totals were each term always absent, and the rest.
        self._if_absent, self._beyond = (np.zeros((*shape, terms, len(request.indicators))) for terms in (1, 0))
        self._numbers: dict[str, int] = {}  # Of each term.
        self._longest = [0, 0]  # Target and source.

    def add(self, split: Split) -> np.ndarray:
        """Adds a sentence, and returns its means by layer, term and indicator."""
        result, bundle = split.result, split.sentence.number % _BUNDLES_OF_MEANS
        numbers = self._make_room(result.terms, (len(result.tokens), len(result.source_tokens)))
        own = _sum_and_count(np.stack(list(result.indicators.values()), -2))
        absent: Any = 0
        if split.of_absent_term is not None:
            by_name = [split.of_absent_term[name] for name in result.indicators]
            absent = _sum_and_count(np.stack(by_name, -2))[:, :, None]
        self._if_absent[:, bundle] += absent
        self._beyond[:, bundle][:, :, numbers] += own - absent
        return mean(*own)

    def totals(self) -> dict[str, Any]:
        """All that was added, as `merge` takes it."""
        arrays = {"if_absent": self._if_absent, "beyond": self._beyond}
        return {"terms": list(self._numbers), "longest": self._longest, **arrays}

    def merge(self, totals: Mapping[str, Any]) -> None:
        numbers = self._make_room(totals["terms"], totals["longest"])
        self._if_absent += totals["if_absent"]
        self._beyond[:, :, :, numbers] += totals["beyond"]

    def table(self) -> pd.DataFrame:
        """layer, term, indicator, value."""
        axes, totals = self._by_term()
        return long_table(axes, value=mean(*totals.sum(axis=1))).to_pandas()

    def sums(self) -> pd.DataFrame:
        axes, (total, weight) = self._by_term()
        rows = long_table([{"unit": range(_BUNDLES_OF_MEANS)}, *axes], total=total, weight=weight).to_pandas()
        return make_sums(rows.query("weight > 0 or unit == 0"), "sentences", metric="value", table="geometry")

    def _make_room(self, terms: Sequence[str], lengths: Sequence[int]) -> list[int]:
        """Returns the number of each term, which may be new."""
        self._longest = np.maximum(self._longest, lengths).tolist()
        numbers = [self._numbers.setdefault(term, len(self._numbers)) for term in terms]
        if more := len(self._numbers) - self._beyond.shape[3]:
            self._beyond = np.pad(self._beyond, [(0, 0), (0, 0), (0, 0), (0, more), (0, 0)])
        return numbers

    def _by_term(self) -> tuple[list[Any], np.ndarray]:
        terms = [term for term in self._request.names(*self._longest) if term in self._numbers]
        totals = (self._beyond + self._if_absent)[:, :, :, [self._numbers[term] for term in terms]]
        indicators = [name for name, _ in self._request.indicators]
        return [{"layer": range(totals.shape[2])}, {"term": terms}, {"indicator": indicators}], totals


class Shares:
    """The importance of each kind of term, kept apart by sentence so that sentences can be resampled.

    Past `MOST_BUNDLES`, sentences are dealt into that many bundles. Bundles of independent sentences are
    independent too, so resampling them estimates the same spread.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._counts = np.zeros((MOST_BUNDLES, request.config.stack(request.stack).layers + 1))
        self._sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros_like(self._counts))

    def add(self, split: Split) -> None:
        bundle, importance = split.sentence.number % MOST_BUNDLES, split.result.indicators["importance"]
        self._counts[bundle] += np.sum(~np.isnan(importance[:, 0]), -1)
        for kind, values in self._by_kind(split.result).items():
            self._sums[kind][bundle] += np.nansum(values, -1, np.float64)

    def totals(self) -> dict[str, Any]:
        """All that was added, as `merge` takes it."""
        return {"kinds": list(self._sums), "shares": np.stack(list(self._sums.values())), "counts": self._counts}

    def merge(self, totals: Mapping[str, Any]) -> None:
        self._counts += totals["counts"]
        for kind, sums in zip(totals["kinds"], totals["shares"], strict=True):
            self._sums[kind] += sums

    def table(self) -> pd.DataFrame:
        """layer, term, and the estimate with its 95% interval over sentences."""
        return estimate(self.sums(), by_label=True).loc[:, ["layer", "term", *ENDS, *ABOUT]]

    def sums(self) -> pd.DataFrame:
        totals = np.stack(list(self._sums.values()), -1)
        counts = np.broadcast_to(self._counts[..., None], totals.shape)
        axes = [{"unit": range(MOST_BUNDLES)}, {"layer": range(totals.shape[1])}, {"term": list(self._sums)}]
        rows = long_table(axes, total=totals, weight=counts).to_pandas()
        return make_sums(rows.query("weight > 0 or unit == 0"), "sentences", table="shares")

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
