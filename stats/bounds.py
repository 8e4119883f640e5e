"""Keeps the intervals of a bounded score within its range."""

import math
import numbers
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from . import checks
from .arrays import Floats
from .errors import TableError
from .failures import is_number

_SLACK = 1e-9  # sacreBLEU gives a perfect translation 100.00000000000004.
_OWN_LABELS = {"task", "run", "seed", "step"}  # Every table of runs that geomjax writes has these.
# The ranges that a score of such a name may have, the narrowest first.
_RANGES = {
    "accuracy": [(0, 1), (0, 100)],
    "bleu": [(0, 100)],
    "chrf": [(0, 100)],
    "loss": [(0, math.inf)],
    "perplexity": [(1, math.inf)],
}


class Bounds(NamedTuple):
    least: float = -math.inf
    most: float = math.inf

    @classmethod
    def of(cls, given: tuple[float, float] | None) -> "Bounds":
        if given is None:
            return cls()
        is_pair = np.shape(given) == (2,) and all(isinstance(end, numbers.Real) for end in given)
        if not is_pair or not given[0] < given[1]:
            raise TableError(f"bounds must be two numbers, the lower first, like (0, 1), not {given!r}.")
        return cls(*map(float, given))

    @classmethod
    def of_column(cls, given: tuple[float, float] | None, table: pd.DataFrame, value: str) -> "Bounds":
        """The user's bounds, once the column is seen to keep to them; or those of a score in a table of ours."""
        values = checks.numeric_column(table, value)
        if given is None and _OWN_LABELS.issubset(table.columns):
            metrics = table["metric"].unique() if value == "value" and "metric" in table else [value]
            return cls.of_score(str(metrics[0]), values) if len(metrics) == 1 else cls()
        bounds = cls.of(given)
        bounds._check(values, f"column {value!r} has")
        return bounds

    @classmethod
    def of_score(cls, name: str, values: Floats) -> "Bounds":
        """The range of a score such as `bleu` or `test_accuracy`. A user's own loss may be negative, and has none."""
        ranges = (cls(*ends) for ends in _RANGES.get(re.split(r"[_/ ]", name.lower())[-1], []))
        return next((bounds for bounds in ranges if len(bounds._outside(values)) == 0), cls())

    def applied(self, results: pd.DataFrame, interval: str) -> pd.DataFrame:
        self._check(results["estimate"].to_numpy(float), "the statistic is")
        return self.allowing_for_skew(results) if interval == "t" else self.cut(results)

    def of_differences(self) -> "Bounds":
        return Bounds(self.least - self.most, self.most - self.least)

    def allowing_for_skew(self, results: pd.DataFrame) -> pd.DataFrame:
        """Moves each end of a t interval out to that of the same interval on the logit scale, where that is further.

        Scores near a bound have their long tail away from it, which a few runs or a few mistakes seldom show. The
        result is `cut`.
        """
        span = self.most - self.least
        if math.isinf(span):
            return self.cut(results)
        mean, low, high = ((results[name].to_numpy(float) - self.least) / span for name in ("estimate", "low", "high"))
        with np.errstate(divide="ignore", invalid="ignore"):
            half = (high - low) / 2 / (mean * (1 - mean))
            ends = self.least + span * special.expit(special.logit(mean) + np.array([-half, half]))
        return self.cut(results.assign(low=np.fmin(results["low"], ends[0]), high=np.fmax(results["high"], ends[1])))

    def cut(self, results: pd.DataFrame) -> pd.DataFrame:
        """Neither a mean nor a new run lies beyond the bounds, so cutting there loses no coverage."""
        ends = ("estimate", "low", "high", "next_low", "next_high")
        return results.assign(**{end: results[end].clip(self.least, self.most) for end in ends})

    def _outside(self, values: Floats) -> Floats:
        values = values[is_number(values)]
        slack = _SLACK * np.maximum(1, np.abs(values))
        return values[(values + slack < self.least) | (values - slack > self.most)]

    def _check(self, values: Floats, subject: str) -> None:
        for value in self._outside(values):
            raise TableError(
                f"{subject} {value:g}, outside the bounds {self.least:g} to {self.most:g}. Give the bounds on the "
                "same scale."
            )
