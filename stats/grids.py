"""One grid of steps for curves that were logged at different ones."""

import functools
from collections.abc import Sequence

import numpy as np

from .arrays import Floats


def common_span(curves: Sequence[Floats]) -> tuple[float, float]:
    """The span from the latest start to the earliest end. Each curve is given by its steps, in order."""
    return max(steps[0] for steps in curves), min(steps[-1] for steps in curves)


def spacing(curves: Sequence[Floats]) -> float:
    """The usual distance between the steps of the sparsest curve."""
    return max((float(np.median(np.diff(steps))) for steps in curves if len(steps) > 1), default=0.0)


def common_grid(curves: Sequence[Floats]) -> Floats:
    """Steps at which every curve has a value, or a value on either side. It is empty if they do not overlap.

    Those are the steps that all have, if these span the overlap. Otherwise they are those of the sparsest curve.
    """
    start, end = common_span(curves)
    if start >= end:
        return np.array([start] if start == end else [])
    shared, gap = functools.reduce(np.intersect1d, curves), spacing(curves)
    sparsest = min(
        (steps[(start <= steps) & (steps <= end)] for steps in curves), key=lambda inside: (len(inside), *inside)
    )
    if len(shared) >= max(2, len(sparsest) / 2) and end - shared[-1] < gap:
        return shared
    # A step that all but repeats an end would count it twice.
    margin = spacing([sparsest]) / 4
    return np.array([start, *sparsest[(start + margin < sparsest) & (sparsest < end - margin)], end])


def whole_grid(curves: Sequence[Floats]) -> Floats:
    """`common_grid`, continued on either side by the steps of the curves that reach furthest."""
    grid = common_grid(curves)
    if len(grid) == 0 or all(np.isin(grid, steps).all() for steps in curves):
        return np.unique(np.concatenate(curves))
    earliest, latest = min(curves, key=tuple), max(curves, key=lambda steps: tuple(steps[::-1]))
    margin = spacing(curves) / 4
    return np.concatenate([earliest[earliest < grid[0] - margin], grid, latest[latest > grid[-1] + margin]])
