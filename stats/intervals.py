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
from .resampling import RunAverage, Statistic, jackknife, replicates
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
    null: float = 0.0  # What the p-value tests against.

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
    """The estimate, its interval, and the two-sided p-value that agrees with that interval.

    An average over runs also gets the next seed's interval.
    """
    if design.parent_of_run is not None:
        statistic = statistic.over_parents(design.parent_of_run)
    result = Result(estimate=statistic.estimate, generalises_over=design.generalises_over, note=design.note)
    if not design.strata and design.points is None:
        return dataclasses.replace(result, n_units=1)
    dfs = [stratum.df for stratum in design.strata]
    dfs = dfs if design.is_crossed or not dfs else [sum(dfs)]
    result = dataclasses.replace(result, n_units=min([*dfs, design.points.df if design.points else math.inf]) + 1)
    has_next_seed = isinstance(statistic, RunAverage) and bool(design.strata)
    if options.interval != "t" and not has_next_seed:
        return _by_quantiles(result, statistic, design, options)

    rng, resamples = options.rng(), options.resamples
    of_strata = [statistic.variance_over_runs(stratum, rng, resamples) for stratum in design.strata]
    of_points, undefined = [], 0.0
    if points := design.points:
        variance, undefined = statistic.variance_over_points(design, options.rng(), resamples)
        of_points = [Spread(variance * points.n / points.df, points.df)]
    if options.interval == "t":
        pairs = zip(of_strata, design.strata, strict=True)
        strata = [Spread(variance * design.inflation(stratum), stratum.df) for variance, stratum in pairs]
        spreads = [welch(strata), *of_points] if strata else of_points
        result = with_t_interval(result.noting(_undefined_note(undefined)), spreads, options, statistic.scale)
    else:
        result = _by_quantiles(result, statistic, design, options)
    if isinstance(statistic, RunAverage) and has_next_seed:
        result = _with_next_seed(result, statistic, design, of_strata, of_points, options)
    return result


def welch(spreads: Sequence[Spread]) -> Spread:
    """The sum of independent variances, with the Welch–Satterthwaite degrees of freedom."""
    total = sum(spread.variance for spread in spreads)
    if len(spreads) == 1 or not total > 0:
        return Spread(total, sum(spread.df for spread in spreads))
    return Spread(total, 1 / sum((variance / total) ** 2 / df for variance, df in spreads))


def with_t_interval(result: Result, spreads: Sequence[Spread], options: Options, scale: float) -> Result:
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

    # Each factor's own t gives a p-value, and the one that matches the interval lies between them.
    distance = abs(result.estimate - options.null)
    bounds = [max(2 * special.stdtr(df, -distance / error), 1e-300) for _, df in spreads]
    low, high = math.log(max(min(bounds), 1e-100)), math.log(max(bounds))

    def excess(log_p: float) -> float:
        return _half_width(spreads, math.exp(log_p)) - distance

    p = max(bounds)
    if low < high and excess(high) < 0:
        p = math.exp(root(excess, low, high) if excess(low) > 0 else low)
    half = _half_width(spreads, 1 - options.confidence)
    return dataclasses.replace(result, low=result.estimate - half, high=result.estimate + half, p=float(p))


def _half_width(spreads: Sequence[Spread], alpha: float) -> float:
    return math.sqrt(sum(special.stdtrit(df, alpha / 2) ** 2 * variance for variance, df in spreads))


def _with_next_seed(
    result: Result,
    statistic: RunAverage,
    design: Design,
    of_strata: Sequence[float],
    of_points: Sequence[Spread],
    options: Options,
) -> Result:
    """Adds mean ± t · sd · √(1 + 1/n): one new unit varies n times as much as the mean of n, which is uncertain too.

    `of_strata` holds bootstrap variances. The doubt over sentences stays as it is, so this holds the usual interval.
    """
    of_next, of_difference = [], []
    for variance, stratum in zip(of_strata, design.strata, strict=True):
        unbiased = variance * stratum.n / stratum.df
        borrowed = variance * design.inflation(stratum) - unbiased  # By tasks of one run, for which n is 1.
        of_next.append(unbiased * stratum.n + borrowed)
        of_difference.append(Spread(unbiased * (stratum.n + 1) + 2 * borrowed, stratum.df))
    if options.tasks == "sampled" and (within := Spread(*statistic.variance_within_tasks())).df:
        of_next.append(within.variance)  # The next run is then one of a new task.
        of_difference.append(within)
    if (of_forks := Spread(*statistic.variance_within_parents(tasks_are_sampled=options.tasks == "sampled"))).df:
        of_next.append(of_forks.variance)  # The next seed is one run, and no mean of forks.
        of_difference.append(of_forks)
    sd = math.sqrt(sum(of_next))
    if not sd > ROUNDING * statistic.scale:
        return result
    half = _half_width([welch(of_difference), *of_points], 1 - options.confidence)
    return dataclasses.replace(result, next_low=result.estimate - half, next_high=result.estimate + half, seed_sd=sd)


def _by_quantiles(result: Result, statistic: Statistic, design: Design, options: Options) -> Result:
    if design.n_borrowing:
        return result.noting("only the t interval can borrow a variance")
    if not design.is_balanced:
        return result.noting("only the t interval allows for shared runs that lack a task")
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
    sides = (values <= options.null, values >= options.null)
    below, above = ((np.sum(side) + 1) / (len(values) + 1) for side in sides)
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
