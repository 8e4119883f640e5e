"""Intervals and p-values, from a statistic and a design."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from . import checks
from .arrays import ROUNDING, root
from .designs import TASKS, Design
from .resampling import Statistic, jackknife, replicates
from .results import Result

INTERVALS = ("t", "percentile", "bca")
RESAMPLES = 2_000

_FEWEST_UNITS_FOR_QUANTILES = 30
_NO_SPREAD = "every resample gives the same value, so the spread is unknown"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    tasks: str = "fixed"
    interval: str = "t"
    confidence: float = 0.95
    resamples: int = RESAMPLES
    seed: int = 0

    def __post_init__(self) -> None:
        checks.one_of("tasks", self.tasks, TASKS)
        checks.one_of("interval", self.interval, INTERVALS)
        checks.share("confidence", self.confidence)
        checks.resamples(self.resamples)
        checks.whole_number("seed", self.seed, least=0)

    def rng(self) -> np.random.Generator:
        """Each group starts from the seed, so that its result does not depend on the other groups."""
        return np.random.default_rng(self.seed)


class Spread(NamedTuple):
    """An estimated variance, and the degrees of freedom behind it."""

    variance: float
    df: float


def infer(statistic: Statistic, design: Design, options: Options) -> Result:
    """The estimate, its interval, and the two-sided p-value against zero that agrees with that interval."""
    result = Result(estimate=statistic.estimate, generalises_over=design.generalises_over, note=design.note)
    if not design.strata and design.points is None:
        return dataclasses.replace(result, n_units=1)
    units = [sum(stratum.df for stratum in design.strata) + 1] if design.strata else []
    units += [design.points.df + 1] if design.points else []
    result = dataclasses.replace(result, n_units=min(units))
    method = _by_t if options.interval == "t" else _by_quantiles
    return method(result, statistic, design, options)


def welch(spreads: Sequence[Spread]) -> Spread:
    """The sum of independent variances, with the Welch–Satterthwaite degrees of freedom."""
    total = sum(spread.variance for spread in spreads)
    if len(spreads) == 1 or not total > 0:
        return Spread(total, sum(spread.df for spread in spreads))
    return Spread(total, 1 / sum((variance / total) ** 2 / df for variance, df in spreads))


def with_t_interval(result: Result, spreads: Sequence[Spread], confidence: float, scale: float) -> Result:
    """Adds estimate ± t · standard error to a result.

    Crossed factors each bring their own t: the half-width is √Σ t(df)² · variance (Banerjee, 1961). One t for
    both would be far too wide with three runs and noisy sentences, or too narrow if its df were estimated.
    """
    result = dataclasses.replace(result, n_units=min(spread.df for spread in spreads) + 1)
    error = math.sqrt(sum(spread.variance for spread in spreads))
    if math.isnan(error):
        return result.noting("the statistic is undefined in the resamples")
    if error <= ROUNDING * scale:
        return result.noting(_NO_SPREAD)

    def half_width(alpha: float) -> float:
        return math.sqrt(sum(special.stdtrit(df, alpha / 2) ** 2 * variance for variance, df in spreads))

    # Each factor's own t gives a p-value, and the one that matches the interval lies between them.
    bounds = [max(2 * special.stdtr(df, -abs(result.estimate) / error), 1e-300) for _, df in spreads]
    low, high = math.log(max(min(bounds), 1e-100)), math.log(max(bounds))

    def excess(log_p: float) -> float:
        return half_width(math.exp(log_p)) - abs(result.estimate)

    p = max(bounds)
    if low < high and excess(high) < 0:
        p = math.exp(root(excess, low, high) if excess(low) > 0 else low)
    half = half_width(1 - confidence)
    return dataclasses.replace(result, low=result.estimate - half, high=result.estimate + half, p=float(p))


def _by_t(result: Result, statistic: Statistic, design: Design, options: Options) -> Result:
    rng, resamples = options.rng(), options.resamples
    strata = [
        Spread(statistic.variance_over_runs(stratum, rng, resamples) * design.inflation(stratum), stratum.df)
        for stratum in design.strata
    ]
    spreads = [welch(strata)] if strata else []
    if points := design.points:
        variance, undefined = statistic.variance_over_points(design, options.rng(), resamples)
        spreads.append(Spread(variance * points.n / points.df, points.df))
        result = result.noting(_undefined_note(undefined))
    return with_t_interval(result, spreads, options.confidence, statistic.scale)


def _by_quantiles(result: Result, statistic: Statistic, design: Design, options: Options) -> Result:
    if design.n_borrowing:
        return result.noting("only the t interval can borrow a variance")
    values = replicates(statistic, design.strata, design.points, options.rng(), options.resamples)
    values = values[np.isfinite(values)]
    result = result.noting(_undefined_note(1 - len(values) / options.resamples))
    rounding = ROUNDING * statistic.scale
    if len(values) < 2 or np.ptp(values) <= rounding:
        return result.noting(_NO_SPREAD)

    bias = acceleration = 0.0
    if options.interval == "bca":
        gap = values - statistic.estimate
        bias = special.ndtri((np.mean(gap < -rounding) + np.mean(gap <= rounding)) / 2)
        acceleration = _acceleration(statistic, design)
    shifted = bias + special.ndtri((1 - options.confidence) / 2) * np.array([1, -1])
    if not (np.isfinite(shifted).all() and (acceleration * shifted < 1).all()):
        return result.noting("the resamples are too lopsided for a BCa interval")
    low, high = np.quantile(values, special.ndtr(bias + shifted / (1 - acceleration * shifted)))
    if high - low <= rounding:
        return result.noting("nearly every resample gives the same value, so the spread is unknown")

    # The level at which an end of the interval reaches zero, which undoes the map above.
    below, above = ((np.sum(side) + 1) / (len(values) + 1) for side in (values <= 0, values >= 0))
    at_zero = special.ndtri(min(below, 0.5) if below < above else 1 - min(above, 0.5)) - bias
    p = 2 * special.ndtr(-abs(at_zero / max(1 + acceleration * at_zero, 1e-9) - bias))
    if result.n_units < _FEWEST_UNITS_FOR_QUANTILES:
        result = result.noting(f"with so few units, a {options.interval} interval is too narrow")
    return dataclasses.replace(result, low=float(low), high=float(high), p=float(p))


def _acceleration(statistic: Statistic, design: Design) -> float:
    """The skewness of the units' influence, over six (Efron, 1987)."""
    left_out = [jackknife(statistic, stratum, of_runs=True) for stratum in design.strata]
    left_out += [jackknife(statistic, design.points, of_runs=False)] if design.points else []
    influence = np.concatenate([(one.mean() - one) * (len(one) - 1) / len(one) for one in left_out])
    squares = np.sum(influence**2)
    return 0.0 if squares == 0 else float(np.sum(influence**3) / (6 * squares**1.5))


def _undefined_note(share: float) -> str:
    return f"undefined in {share:.0%} of the resamples, which were left out" if share >= 0.01 else ""
