"""Statistics that depend only on sums of columns, so that all resamples are one matrix product."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from .arrays import Floats, Ints
from .designs import Units
from .errors import TableError
from .resampling import RunAverage


@dataclasses.dataclass(frozen=True)
class FromSums:
    """A statistic of the sums of some columns, for `bootstrap`. It is taken per run, and then averaged.

    `function` gets one array of sums per column, in the order of `columns`, and must work elementwise.

    >>> precision = FromSums(lambda matches, total: matches / total, ["matches", "total"])
    """

    function: Callable[..., np.ndarray]
    columns: Sequence[str]


class OfSums(RunAverage):
    """A function of each run's sums over its points, averaged over runs."""

    def __init__(
        self, function: Callable[..., np.ndarray], values: Floats, run: Ints, point: Ints, task_of_run: Ints
    ) -> None:
        """`values` is [columns, rows]; `run` and `point` say where each row belongs."""
        n_points, n_runs = int(point.max()) + 1, len(task_of_run)
        cells = [np.bincount(point * n_runs + run, column, n_points * n_runs) for column in values]
        self._function = function
        self._cells = np.reshape(cells, (len(values), n_points, n_runs))
        self._sums = self._cells.sum(axis=1, keepdims=True)
        width = max(n_points, n_runs * len(values))
        super().__init__(self._of(self._sums)[0], task_of_run, lambda c: self._of(c @ self._cells), width)

    def without_each_point(self) -> Floats:
        return self._of(self._sums - self._cells) @ self._weights

    def _of(self, sums: Floats) -> Floats:
        """[columns, resamples, runs] -> [resamples, runs]"""
        with np.errstate(invalid="ignore", divide="ignore"):
            values = np.asarray(self._function(*sums), float)
        if values.shape != sums.shape[1:]:
            raise TableError("the function of FromSums must work elementwise: one result per set of sums.")
        return np.where(np.isfinite(values), values, np.nan)


class Mean(OfSums):
    """Each run's mean, or weighted mean, averaged over runs."""

    def __init__(self, values: Floats, weights: Floats | None, run: Ints, point: Ints, task_of_run: Ints) -> None:
        weights = np.ones(len(values)) if weights is None else weights
        super().__init__(np.divide, np.array([weights * values, weights]), run, point, task_of_run)
        self.scale = float(np.abs(values).max())

    def _covariance(self, points: Units, rng: np.random.Generator, resamples: int) -> tuple[Floats, float]:
        """It has a closed form where points are drawn singly, and all weigh the same."""
        totals, weights = self._cells
        if points.block > 1 or (weights != weights[0]).any():
            return super()._covariance(points, rng, resamples)
        return np.atleast_2d(np.cov((totals / weights).T, ddof=0)) / points.size, 0.0
