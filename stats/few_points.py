"""The spread of a correlation of few independent points, on Fisher's z scale.

A bootstrap is too wide here: some resamples hold so few distinct points that they correlate almost perfectly.
"""

import math

import numpy as np

from .arrays import ROUNDING, Floats, Ints, segment_means
from .coefficients import Coefficient
from .intervals import Spread

FEW = 30


def spread_of_z(values: Floats, task: Ints, r: float, coefficient: Coefficient) -> Spread | None:
    """For `values` [variables, points], centred within each task. None where neither method applies."""
    if coefficient.method == "pearson":
        return _jackknife(values, task, r, coefficient)
    has_ties = any(len(np.unique(variable)) < len(variable) for variable in values)
    return None if has_ties else _bonett_wright(values, task, r)


def centred(values: Floats, task: Ints) -> Floats:
    """Less the mean of each task. Values that then differ only by rounding are made to tie, as 1.2 - 1.1 and 0.1 do."""
    if task.max() == 0:
        return values
    result = np.array([variable - segment_means(variable, task)[task] for variable in values])
    for variable, scale in zip(result, np.abs(values).max(axis=1), strict=True):
        order = np.argsort(variable)
        is_new = np.diff(variable[order], prepend=-np.inf) > ROUNDING * scale
        variable[order] = variable[order][is_new][np.cumsum(is_new) - 1]
    return result


def _jackknife(values: Floats, task: Ints, r: float, coefficient: Coefficient) -> Spread | None:
    """Σ (m - 1) / m · (r without a point - their mean)², for a task of m points, times (dz/dr)².

    Each task is centred afresh once the point is gone. Otherwise its mates would still carry that point.
    """
    n, sizes = len(task), np.bincount(task)
    without = [centred(np.delete(values, point, axis=1), np.delete(task, point)) for point in range(n)]
    each, _ = coefficient.of_series(np.concatenate(without, axis=1), np.arange(n) * (n - 1))
    variance = float(np.sum((1 - 1 / sizes[task]) * (each - each.mean()) ** 2))
    return Spread(variance / (1 - r**2) ** 2, n - len(sizes)) if variance > ROUNDING**2 else None


def _bonett_wright(values: Floats, task: Ints, r: float) -> Spread:
    """(1 + r² / 2) / (n - 3), with a normal quantile (Bonett and Wright, 2000).

    Each further task's mean, and a variable that is partialled out, costs one more point.
    """
    n = len(task) - int(task.max()) - (len(values) - 2)
    return Spread((1 + r**2 / 2) / (n - 3), math.inf)
