"""Intervals and tests for a score of two runs, such as a similarity. Pairs that share a run are not independent."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from . import checks, forks
from .arrays import FLOAT32_ROUNDING, Floats
from .bounds import Bounds
from .intervals import Options, Spread, with_t_interval
from .pair_tables import CLOSER, Pairs, Tasks, split_pairs
from .results import NO_ROWS, Result, join_notes, result_table
from .task_test import TaskTest, permute_tasks


def pair_interval(
    table: pd.DataFrame,
    *,
    value: str,
    first: str = "first",
    second: str = "second",
    by: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    bounds: tuple[float, float] | None = None,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """An interval over new seeds for the mean score of a pair of runs, such as a similarity or a distance.

    The variance is the jackknife's over runs: with n runs, U the mean over pairs and mᵢ the mean of run i's pairs,
    4 (n − 1) / (n (n − 2)²) · Σ (mᵢ − U)², with t(n − 1). It is raised to what the pairs' own scatter would give
    it, if that is more, as it is when the runs are of two kinds in near equal numbers.

    `first` and `second` name the columns with each pair's runs. A pair counts once: its two orders are averaged, and
    a run's score with itself is left out. Pairs may be missing. A run that has no finite score has failed. Two runs
    get their score without an interval. `bounds` is as in `mean_interval`.

    Forks count as their parent, and the score is that of two parents' forks. A table with only pairs of one parent's
    forks, such as barriers.csv, gets the mean of those, with its interval over parents.

    Returns:
      The columns of `mean_interval`, and n_pairs. next_low and next_high hold a new seed's mean score against these.

    >>> pairs = pd.DataFrame({"a": [0, 0, 1], "b": [1, 2, 2], "cka": [0.80, 0.82, 0.84]})
    >>> pair_interval(pairs, value="cka", first="a", second="b")[["estimate", "low", "high"]].round(2).values.tolist()
    [[0.82, 0.72, 0.92]]
    """
    options = Options(confidence=confidence)
    labels, groups = split_pairs(table, value, first, second, by, drop_failed=drop_failed)
    limits = Bounds.of_column(bounds, table, value)
    results = result_table(
        labels, [_of_forks(pairs, options) for pairs in groups], [pairs.failures for pairs in groups]
    )
    n_pairs = [math.comb(pairs.n_runs, 2) - pairs.n_missing for pairs in groups]
    return limits.applied(results, "t").assign(n_pairs=n_pairs)


def compare_pairs(
    table: pd.DataFrame,
    *,
    value: str,
    task: Tasks,
    closer: str,
    first: str = "first",
    second: str = "second",
    by: str | Sequence[str] | None = None,
    confidence: float = 0.95,
    resamples: int = 9_999,
    seed: int = 0,
    drop_failed: bool = False,
) -> pd.DataFrame:
    """Tests whether the seeds of one task are closer to each other than runs of different tasks are.

    `task` names two columns, with the tasks of the first run and of the second, or is a dict from each run to its task.
    `closer` is "higher" for a similarity and "lower" for a distance. Task labels are permuted over runs, as in
    `compare_trajectories`, so every pair needs a score. The table is read as in `pair_interval`.

    Returns:
      The columns of `compare_trajectories`: within and across are mean scores, and the estimate is their difference,
      positive where seeds are closer. low and high are its two-sided interval, from the jackknife over runs.
    """
    options = Options(confidence=confidence, resamples=resamples, seed=seed)
    checks.one_of("closer", closer, CLOSER)
    labels, groups = split_pairs(table, value, first, second, by, task=task, drop_failed=drop_failed)
    groups = [pairs.of_parents()[0] for pairs in groups]
    sign = -1 if closer == "higher" else 1
    tests = [_test(pairs, sign, options) for pairs in groups]
    results = result_table(labels, tests, [pairs.failures for pairs in groups])
    ends = np.array(
        [_interval_of_gap(pairs, test, sign, confidence) for pairs, test in zip(groups, tests, strict=True)]
    )
    results.insert(len(labels.columns) + 1, "low", ends[:, 0])
    results.insert(len(labels.columns) + 2, "high", ends[:, 1])
    return results


def _of_forks(pairs: Pairs, options: Options) -> Result:
    """`_mean`, where the runs may be forks."""
    parents, siblings = pairs.of_parents()
    if len(siblings) and np.isnan(parents.scores).all():
        result = Result(estimate=float(siblings.mean()), n_runs=len(siblings), n_units=1, n_dropped=pairs.n_dropped)
        result = result.noting(parents.note, "each pair is two forks of one parent")
        if len(siblings) == 1 or np.isinf(siblings).any():
            return dataclasses.replace(result, generalises_over="these runs")
        spread = Spread(float(siblings.var(ddof=1)) / len(siblings), len(siblings) - 1)
        result = dataclasses.replace(result, generalises_over="new seeds")
        return with_t_interval(result, [spread], options, float(np.abs(siblings).max()))
    result, parent = _mean(parents, options), pairs.parent_of_run
    if len(siblings):
        result = result.noting(f"two forks of one parent score {siblings.mean():.3g} on average, and are left out")
    if parent is None or math.isnan(result.seed_sd):
        return result
    # The next seed is one run, whose mean score varies more than that of a parent's forks.
    own = pd.DataFrame(np.where(parent == parent[:, None], np.nan, pairs.scores)).mean().to_numpy()
    means = forks.averaging(parent)
    scatter = float(np.nan_to_num(np.mean(means @ (own - (means @ own)[parent]) ** 2)))
    sd = math.sqrt(result.seed_sd**2 + scatter)
    half = (result.next_high - result.estimate) * sd / result.seed_sd
    return dataclasses.replace(result, next_low=result.estimate - half, next_high=result.estimate + half, seed_sd=sd)


def _mean(pairs: Pairs, options: Options) -> Result:
    result = Result(n_runs=pairs.n_runs, n_dropped=pairs.n_dropped, note=pairs.note)
    is_scored = ~np.isnan(pairs.scores)
    if not is_scored.any():
        return result.noting("fewer than two runs" if pairs.n_runs else NO_ROWS)
    if np.isinf(pairs.scores).any():
        return result
    has_partner = is_scored.any(axis=0)
    scores = pairs.scores[np.ix_(has_partner, has_partner)]
    n, mean = len(scores), float(np.nanmean(scores))
    result = dataclasses.replace(result, estimate=mean, n_units=1, generalises_over="these runs")
    if pairs.n_missing:
        result = result.noting(f"{pairs.n_missing} of {math.comb(pairs.n_runs, 2)} pairs have no score")
    if n == 2:
        return result.noting("an interval needs three runs")
    partners = (~np.isnan(scores)).sum(axis=0)
    if 2 * partners.max() == partners.sum():
        return result.noting("one run is in every pair, so there is no interval: score all pairs of runs")

    variance = max(_jackknife_variance(scores - mean), _variance_from_scatter(scores - mean))
    # Satterthwaite's count, since a run's share of the variance goes with its pairs squared. With all pairs it is n.
    weights = partners.astype(float) ** 2
    n_units = float(weights.sum() ** 2 / (weights**2).sum())
    result = dataclasses.replace(result, generalises_over="new seeds")
    result = with_t_interval(result, [Spread(variance, n_units - 1)], options, float(np.nanmax(np.abs(scores))))
    if math.isnan(result.low):
        return result
    # The mean over pairs moves twice as far with a run as that run's own mean does.
    sd, half = math.sqrt(variance * n_units) / 2, (result.high - mean) * math.sqrt(n_units + 1) / 2
    return dataclasses.replace(result, next_low=mean - half, next_high=mean + half, seed_sd=sd)


def _without_each_run(scores: Floats) -> Floats:
    """[runs]: the mean of the pairs that do not hold that run."""
    sums, partners = np.nansum(scores, axis=0), (~np.isnan(scores)).sum(axis=0)
    return (sums.sum() / 2 - sums) / (partners.sum() / 2 - partners)


def _jackknife_variance(scores: Floats) -> float:
    return (len(scores) - 1) * float(np.var(_without_each_run(scores)))


def _variance_from_scatter(scores: Floats) -> float:
    """What the jackknife's variance would be on average if runs had no effects of their own, and only pairs varied.

    The scatter is the residual variance of score(i, j) = aᵢ + aⱼ, fitted by least squares.
    """
    n, is_scored = len(scores), ~np.isnan(scores)
    partners = is_scored.sum(axis=0)
    n_pairs, together = partners.sum() / 2, is_scored + np.diag(partners)
    effects, _, rank, _ = np.linalg.lstsq(together, np.nansum(scores, axis=0), rcond=1e-10)
    if n_pairs == rank:
        return 0.0
    scatter = np.nansum((scores - effects - effects[:, None]) ** 2) / 2 / (n_pairs - rank)
    left = n_pairs - partners
    covariance = (left + left[:, None] - n_pairs + together) / np.outer(left, left)  # Of the means without each run.
    return float(scatter * (n - 1) * (np.trace(covariance) / n - covariance.mean()))


def _test(pairs: Pairs, sign: int, options: Options) -> TaskTest:
    """`sign` turns the scores into distances."""
    n, task = pairs.n_runs, pairs.task_codes
    test = TaskTest(n_runs=n, n_tasks=len(set(pairs.tasks)), n_units=n, n_dropped=pairs.n_dropped, note=pairs.note)
    if pairs.n_missing:
        why = f"the test needs every pair, and {pairs.n_missing} of {math.comb(n, 2)} have no score"
        return dataclasses.replace(test, note=join_notes(test.note, why))
    if n == 0 or np.isinf(pairs.scores).any():
        return test
    distances = sign * pairs.scores[np.triu_indices(n, 1)]
    all_tie = n > 2 and np.ptp(distances) <= FLOAT32_ROUNDING * np.abs(distances).max()
    untestable = "all pairs have the same score" if all_tie else ""
    test = permute_tasks(test, distances, task, options.seed, options.resamples, untestable=untestable)
    return dataclasses.replace(test, within=sign * test.within, across=sign * test.across)


def _interval_of_gap(pairs: Pairs, test: TaskTest, sign: int, confidence: float) -> tuple[float, float]:
    task = pairs.task_codes
    if math.isnan(test.p) or np.bincount(task).min() < 2:
        return math.nan, math.nan
    is_within = task == task[:, None]
    within, across = (_without_each_run(np.where(mask, pairs.scores, np.nan)) for mask in (is_within, ~is_within))
    error = math.sqrt((pairs.n_runs - 1) * np.var(sign * (across - within)))
    if error <= FLOAT32_ROUNDING * abs(test.estimate):
        return math.nan, math.nan
    half = error * float(special.stdtrit(pairs.n_runs - test.n_tasks, (1 + confidence) / 2))
    return test.estimate - half, test.estimate + half
