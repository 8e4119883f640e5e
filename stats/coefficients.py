"""Correlation coefficients: of many series at once, and of one series under many resamples.

`values` always holds x, y and perhaps a third variable to partial out, along its first axis.
"""

import dataclasses

import numpy as np

from . import checks
from .arrays import ROUNDING, Floats, Ints, batches
from .errors import TableError

METHODS = ("spearman", "pearson")
TRANSFORMS = ("levels", "pairs", "successive")

_FEWEST_POINTS = 3
_MOST_POINTS_IN_PAIRS = 5_000
_EXPLAINED = 1e-10  # the share of variance left by partialling, below which none is left


@dataclasses.dataclass(frozen=True)
class Coefficient:
    """Which correlation to compute, and of which columns."""

    columns: tuple[str, ...]
    method: str
    transform: str

    def __post_init__(self) -> None:
        checks.one_of("method", self.method, METHODS)
        checks.one_of("transform", self.transform, TRANSFORMS)

    def of_series(self, values: Floats, starts: Ints) -> tuple[Floats, np.ndarray]:
        """The correlation of each series in `values` [variables, rows], and the reason where it has none."""
        lengths = np.diff(starts, append=values.shape[1])
        r = np.full(len(starts), np.nan)
        fewest = _FEWEST_POINTS + (self.transform == "successive") + (len(values) == 3)
        reasons = np.where(lengths < fewest, f"fewer than {fewest} points", "").astype(object)
        for length in np.unique(lengths[lengths >= fewest]).tolist():
            chosen = np.flatnonzero(lengths == length)
            block = values[:, starts[chosen, None] + np.arange(length)]
            r[chosen], reasons[chosen] = self._of_equal_series(block)
        return r, reasons

    def unit_scores(self, series: Floats) -> Floats:
        """Transforms, ranks and centres each row, and scales it to length 1, or to 0 if it is constant."""
        points = transformed(series, self.transform)
        varies = np.ptp(points, axis=-1) > ROUNDING * np.abs(series).max(axis=-1)
        scores = average_ranks(points) if self.method == "spearman" else _rescaled(points)
        scores -= scores.mean(axis=-1, keepdims=True)
        norm = np.sqrt(_dot(scores, scores))
        scores /= np.where(varies, norm, np.inf)[..., None]
        return scores

    def _of_equal_series(self, block: Floats) -> tuple[Floats, np.ndarray]:
        _, n_series, length = block.shape
        r, reasons = np.empty(n_series), np.full(n_series, "", object)
        # Many indicators meet one quality curve. Side by side, they rank its pairs only once.
        order = np.argsort(block[1].sum(axis=-1), kind="stable")
        previous: list[tuple[Floats, Floats]] = [(np.empty(0), np.empty(0))] * len(block)
        for batch in batches(n_series, length * length // 2 if self.transform == "pairs" else length):
            chosen = order[batch]
            for variable, series in enumerate(block[:, chosen]):
                if not np.array_equal(series, previous[variable][0]):
                    previous[variable] = series, self.unit_scores(series)
            scores = [unit for _, unit in previous]
            r[chosen] = from_unit_scores(scores)
            for row in np.flatnonzero(np.isnan(r[chosen])):
                reasons[chosen[row]] = self._reason(scores[0][row], scores[1][row])
        return r, reasons

    def _reason(self, x_scores: Floats, y_scores: Floats) -> str:
        for name, scores in zip(self.columns, (x_scores, y_scores), strict=False):
            if not scores.any():
                steady = " or moves in equal steps" if self.transform == "successive" else ""
                return f"{name} is constant{steady}"
        return f"{self.columns[2]} explains {self.columns[0]} or {self.columns[1]} entirely"


class ResampledCorrelation:
    """The correlation of one series as a function of how often each of its points is drawn.

    With the values sorted once, the ranks in a resample are a cumulative sum of its counts, so no resample
    needs a sort. Under `successive` the points are the changes. Under `pairs` they are the checkpoints, and
    the pair (i, j) counts c[i] * c[j] times.
    """

    def __init__(self, values: Floats, coefficient: Coefficient) -> None:
        points = transformed(values, coefficient.transform)
        self.width = points.shape[1]
        self._pairs = np.triu_indices(values.shape[1], 1) if coefficient.transform == "pairs" else None
        self._ranked = coefficient.method == "spearman"
        self._points = _rescaled(points - points.mean(axis=1, keepdims=True))
        self._sorted = [_SortedValues(variable) for variable in points] if self._ranked else []

    def __call__(self, counts: Floats) -> Floats:
        """[resamples, points] -> [resamples], with NaN where a resample is constant."""
        if self._pairs is not None:
            counts = counts.take(self._pairs[0], axis=1) * counts.take(self._pairs[1], axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):
            products = self._rank_products(counts) if self._ranked else self._value_products(counts)
            norms = [np.sqrt(products[i, i]) for i in range(len(self._points))]
            r = {(i, j): products[i, j] / (norms[i] * norms[j]) for i, j in products if i != j}
            if len(norms) == 2:
                return np.clip(r[0, 1], -1, 1)
            return _partial(r[0, 1], *(np.where(norms[2] > 0, r[i, 2], 0) for i in (0, 1)))

    def _rank_products(self, counts: Floats) -> dict[tuple[int, int], Floats]:
        whole = counts.astype(np.int64)  # Integers add up several times faster.
        ranks = [variable.centred_ranks(whole) for variable in self._sorted]
        weighted = [counts * variable for variable in ranks]
        return {(i, j): _dot(weighted[i], ranks[j]) for j in range(len(ranks)) for i in range(j + 1)}

    def _value_products(self, counts: Floats) -> dict[tuple[int, int], Floats]:
        points, total = self._points, counts.sum(axis=1)
        sums = [counts @ variable for variable in points]
        products = {}
        for j in range(len(points)):
            for i in range(j + 1):
                raw = counts @ (points[i] * points[j])
                centred = raw - sums[i] * sums[j] / total
                products[i, j] = np.where(centred > ROUNDING * raw, centred, np.nan) if i == j else centred
        return products


class _SortedValues:
    def __init__(self, values: Floats) -> None:
        self._order = np.argsort(values)
        _, self._level, sizes = np.unique(values, return_inverse=True, return_counts=True)
        self._ends = None if len(sizes) == len(values) else np.cumsum(sizes) - 1

    def centred_ranks(self, counts: Ints) -> Floats:
        """Twice (average rank - mean rank), which is the count below a value less the count above it."""
        up_to = np.cumsum(counts.take(self._order, axis=1), axis=1)
        if self._ends is not None:
            up_to = up_to.take(self._ends, axis=1)
        ranks = up_to - up_to[:, -1:]
        ranks[:, 1:] += up_to[:, :-1]
        return ranks.astype(float).take(self._level, axis=1)


def transformed(series: Floats, transform: str) -> Floats:
    """The points to correlate, from series that run along the last axis."""
    if transform == "levels":
        return series
    if transform == "successive":
        return np.diff(series)
    length = series.shape[-1]
    if length > _MOST_POINTS_IN_PAIRS:
        raise TableError(
            f"a series has {length:,} points, and transform 'pairs' takes at most {_MOST_POINTS_IN_PAIRS:,}. "
            "Keep every tenth checkpoint, say, or use another transform."
        )
    return np.concatenate([series[..., i + 1 :] - series[..., i, None] for i in range(length - 1)], axis=-1)


def average_ranks(points: Floats) -> Floats:
    """Ranks along the last axis, from 0. Tied values share the mean of theirs. `scipy.stats` is slow to import."""
    length = points.shape[-1]
    offsets = np.arange(0, points.size, length)
    order = (np.argsort(points, axis=-1).reshape(-1, length) + offsets[:, None]).ravel()
    in_order = points.ravel()[order]
    is_start = np.append(True, in_order[1:] != in_order[:-1])
    is_start[offsets] = True
    starts = np.flatnonzero(is_start)
    sizes = np.diff(starts, append=points.size)
    ranks = np.empty(points.size)
    ranks[order] = np.repeat(starts + (sizes - 1) / 2, sizes)
    return (ranks.reshape(-1, length) - offsets[:, None]).reshape(points.shape)


def from_unit_scores(scores: list[Floats]) -> Floats:
    """The correlation, or the partial one, of scores from `Coefficient.unit_scores`."""
    x, y, *third = scores
    r = np.where(_dot(x, x) * _dot(y, y) > 0, np.clip(_dot(x, y), -1, 1), np.nan)
    return _partial(r, _dot(x, third[0]), _dot(y, third[0])) if third else r


def fisher_z(r: Floats, n_points: Floats | Ints | int) -> Floats:
    """artanh r, with |r| capped at 1 - 1/m² for a series of m points, so that a perfect r stays finite."""
    cap = 1 - 1 / np.square(n_points, dtype=float)
    return np.arctanh(np.clip(r, -cap, cap))


def _partial(r_xy: Floats, r_xz: Floats, r_yz: Floats) -> Floats:
    left_of_x, left_of_y = 1 - r_xz**2, 1 - r_yz**2
    left = np.where(np.minimum(left_of_x, left_of_y) > _EXPLAINED, left_of_x * left_of_y, np.nan)
    return np.clip((r_xy - r_xz * r_yz) / np.sqrt(left), -1, 1)


def _rescaled(points: Floats) -> Floats:
    """Scaled by a power of two, which is exact, so that squares neither overflow nor vanish."""
    return np.ldexp(points, -np.frexp(np.abs(points).max(axis=-1, keepdims=True))[1])


def _dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("...i,...i->...", a, b)
