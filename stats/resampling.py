"""The one resampler: evaluates a statistic under the counts that a design draws."""

import abc
import math
from collections.abc import Callable, Sequence

import numpy as np

from .arrays import Floats, Ints, batches, segment_means
from .designs import Design, Units
from .forks import averaging

_MOST_JACKKNIFE_PARTS = 2_000


class Statistic(abc.ABC):
    """A number computed from a resample."""

    estimate: float  # its value on the data as they are
    scale: float  # the size of the numbers that go into it, to tell spread from rounding
    width: int  # array elements that one resample needs

    @abc.abstractmethod
    def __call__(self, run_counts: Floats | None, point_counts: Floats | None) -> Floats:
        """[resamples, runs], [resamples, points] -> [resamples]. None leaves that axis as it is."""

    def variance_over_runs(self, stratum: Units, rng: np.random.Generator, resamples: int) -> float:
        """The bootstrap variance when only this stratum is drawn."""
        return finite_variance(replicates(self, [stratum], None, rng, resamples))

    def variance_over_points(self, design: Design, rng: np.random.Generator, resamples: int) -> tuple[float, float]:
        """The bootstrap variance when only points are drawn, and the share of resamples with no value."""
        values = replicates(self, (), design.points, rng, resamples)
        return finite_variance(values), float(np.mean(~np.isfinite(values)))

    def over_parents(self, parent_of_run: Ints) -> "Statistic":
        """The same statistic, on an axis of parents in place of that of their forks."""
        return _OfParents(self, parent_of_run)


class _OfParents(Statistic):
    """A parent is drawn with all its forks."""

    def __init__(self, of_runs: Statistic, parent_of_run: Ints) -> None:
        self._of_runs, self._parent_of_run = of_runs, parent_of_run
        self.estimate, self.scale, self.width = of_runs.estimate, of_runs.scale, of_runs.width

    def __call__(self, run_counts: Floats | None, point_counts: Floats | None) -> Floats:
        return self._of_runs(None if run_counts is None else run_counts[:, self._parent_of_run], point_counts)


class RunAverage(Statistic):
    """A value per run, averaged within each task and then over the tasks."""

    def __init__(
        self,
        values: Floats,
        task_of_run: Ints,
        resampled: Callable[[Floats], Floats] | None = None,
        width: int = 0,
    ) -> None:
        """`resampled` maps counts of points [resamples, points] to the runs' values [resamples, runs]."""
        sizes = np.bincount(task_of_run)
        self._values, self._resampled, self._task_of_run = values, resampled, task_of_run
        self._weights = 1 / (len(sizes) * sizes[task_of_run])
        self.estimate = float(self._weights @ values)
        self.scale = float(np.abs(values).max())
        self.width = max(width, len(values))

    def __call__(self, run_counts: Floats | None, point_counts: Floats | None) -> Floats:
        values = self._values
        if point_counts is not None and self._resampled is not None:
            values = self._resampled(point_counts)
        weights = self._weights if run_counts is None else self._weights * run_counts
        return np.sum(weights * values, axis=-1) / np.sum(weights, axis=-1)

    def variance_over_runs(self, stratum: Units, rng: np.random.Generator, resamples: int) -> float:
        """A mean's bootstrap variance has a closed form: the limit of infinitely many resamples."""
        return float(np.sum(self._centred_shares(stratum, self._values) ** 2))

    def variance_over_points(self, design: Design, rng: np.random.Generator, resamples: int) -> tuple[float, float]:
        """Leaves out the noise of one run on one point, which the variance over runs holds already."""
        assert design.points is not None
        covariance, undefined = self._covariance(design.points, rng, resamples)
        variance = self._weights @ covariance @ self._weights
        for stratum in design.strata:
            of_units = self._centred_shares(stratum, self._centred_shares(stratum, covariance).T)
            variance -= design.inflation(stratum) * np.trace(of_units)
        return float(np.maximum(variance, 0)), undefined

    def over_parents(self, parent_of_run: Ints) -> "RunAverage":
        return _ParentAverage(self, parent_of_run)

    def variance_within_parents(self, *, tasks_are_sampled: bool) -> tuple[float, int]:
        """By how much one fork's result varies more than the mean of a parent's forks; and the degrees of freedom."""
        return 0.0, 0

    def variance_within_tasks(self) -> tuple[float, int]:
        """By how much one run of a task varies more than the mean of its runs does; and the degrees of freedom."""
        sizes = np.bincount(self._task_of_run)
        df = len(self._values) - len(sizes)
        squares = np.sum((self._values - segment_means(self._values, self._task_of_run)[self._task_of_run]) ** 2)
        return float(squares / max(df, 1) * (1 - np.mean(1 / sizes))), df

    def _covariance(self, points: Units, rng: np.random.Generator, resamples: int) -> tuple[Floats, float]:
        """[runs, runs]: of the runs' values when points are drawn; and the share of resamples with none."""
        assert self._resampled is not None
        sizes = (batch.stop - batch.start for batch in batches(resamples, self.width))
        values = np.concatenate([self._resampled(points.draw(rng, size)) for size in sizes])
        values = values[np.isfinite(values).all(axis=1)]
        if len(values) < 2:
            return np.full((len(self._values),) * 2, np.nan), 1.0
        return np.atleast_2d(np.cov(values.T)), 1 - len(values) / resamples

    def _centred_shares(self, stratum: Units, values: Floats) -> Floats:
        """[runs, ...] -> [units, ...]: what each unit adds to the average, less what a typical one does."""
        assert stratum.unit_of is not None
        drawn, shares = stratum.unit_of >= 0, np.zeros((stratum.size, *values.shape[1:]))
        weights = self._weights
        if stratum.task_of is not None:
            # A model that lacks an easy task must not look worse for it. The root undoes a smaller task's shrinkage.
            sizes = np.bincount(stratum.task_of)[stratum.task_of]
            sums = np.zeros_like(values)
            np.add.at(sums, stratum.task_of, values)
            values = values - (sums[stratum.task_of].T / sizes).T
            weights = weights * np.sqrt(sizes / np.maximum(sizes - 1, 1) * stratum.df / stratum.n)
        np.add.at(shares, stratum.unit_of[drawn], (weights * values.T).T[drawn])
        return shares - shares.mean(axis=0)


class _ParentAverage(RunAverage):
    """Each parent's value is the mean of its forks', so parents count equally however many forks they have."""

    def __init__(self, of_runs: RunAverage, parent_of_run: Ints) -> None:
        self._of_runs, self._means_PR = of_runs, averaging(parent_of_run)
        values, first = self._means_PR @ of_runs._values, np.unique(parent_of_run, return_index=True)[1]
        each = of_runs._resampled
        resampled = each and (lambda counts: each(counts) @ self._means_PR.T)
        super().__init__(values, of_runs._task_of_run[first], resampled, of_runs.width)
        self.scale = of_runs.scale
        self._scatter = self._means_PR @ (of_runs._values - values[parent_of_run]) ** 2

    def variance_within_parents(self, *, tasks_are_sampled: bool) -> tuple[float, int]:
        n_tasks = 1 if tasks_are_sampled else self._task_of_run.max() + 1
        n_parents, n_runs = self._means_PR.shape
        return float(self._weights @ self._scatter / n_tasks), n_runs - n_parents

    def _covariance(self, points: Units, rng: np.random.Generator, resamples: int) -> tuple[Floats, float]:
        covariance, undefined = self._of_runs._covariance(points, rng, resamples)
        return self._means_PR @ covariance @ self._means_PR.T, undefined


def replicates(
    statistic: Statistic,
    strata: Sequence[Units],
    points: Units | None,
    rng: np.random.Generator,
    resamples: int,
) -> Floats:
    """The statistic in each of many resamples, computed a batch at a time to bound the memory."""
    result = np.empty(resamples)
    for batch in batches(resamples, statistic.width):
        size = batch.stop - batch.start
        run_counts = np.prod([stratum.draw(rng, size) for stratum in strata], axis=0) if strata else None
        result[batch] = statistic(run_counts, None if points is None else points.draw(rng, size))
    return result


def jackknife(statistic: Statistic, units: Units, *, of_runs: bool) -> Floats:
    """The statistic with each unit left out in turn, or each of 2,000 parts where there are more units."""
    n_parts = min(math.floor(units.n), _MOST_JACKKNIFE_PARTS)
    result = np.empty(n_parts)
    for batch in batches(n_parts, statistic.width):
        counts = units.without(np.arange(n_parts)[batch], n_parts)
        if of_runs and units.unit_of is not None:
            # The runs that stay stand in for the one left out, so that their task keeps its weight.
            counts = np.where(units.unit_of < 0, 1, counts * n_parts / (n_parts - 1))
        result[batch] = statistic(counts, None) if of_runs else statistic(None, counts)
    return result


def finite_variance(values: Floats) -> float:
    finite = values[np.isfinite(values)]
    return float(np.var(finite, ddof=1)) if len(finite) > 1 else math.nan
