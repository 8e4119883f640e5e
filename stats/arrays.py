"""Array types and small numerical helpers."""

from collections.abc import Callable, Iterator
from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.floating]
Ints: TypeAlias = NDArray[np.integer]

_BATCH_ELEMENTS = 1 << 14  # Working arrays of this size stay in the processor's cache.

# A spread this far below the size of the values is rounding error, and counts as no spread.
ROUNDING = 1e-13
FLOAT32_ROUNDING = 1e-6
COPIES_DIFFER = 1e-5  # By this share at most, when two copies of a model sum in float32 in different orders.


def batches(total: int, width: int, elements: int = _BATCH_ELEMENTS) -> Iterator[slice]:
    """Cuts `total` items of `width` elements each into slices of about `elements` elements."""
    size = max(1, elements // max(width, 1))
    for start in range(0, total, size):
        yield slice(start, min(start + size, total))


def renumber(codes: Ints | Floats) -> Ints:
    """Replaces codes by 0, 1, 2, ..., keeping their order."""
    return np.unique(codes, return_inverse=True)[1]


def segment_starts(*keys: np.ndarray) -> Ints:
    """The positions at which any of the sorted keys changes, beginning with 0."""
    is_start = np.zeros(len(keys[0]), bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_start)


def segment_means(values: Floats, codes: Ints) -> Floats:
    """The mean of the values of each code, for codes 0, 1, 2, ..."""
    return np.bincount(codes, values) / np.bincount(codes)


def root(function: Callable[[float], float], low: float, high: float, tolerance: float = 1e-15) -> float:
    """Where a function that changes sign between `low` and `high` is zero."""
    from scipy import optimize  # Slow to import, and seldom needed.

    return cast(float, optimize.brentq(function, low, high, xtol=tolerance))
