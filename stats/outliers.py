"""Runs that lie too far from their siblings for chance: the generalised ESD test (Rosner, 1983)."""

import numpy as np
from scipy import special

from .arrays import COPIES_DIFFER, ROUNDING, Floats
from .scaling import inner_products

_FEWEST_FOR_RADII = 5
_FEWEST_WITH_TIES = 10


def outlying(values: Floats, alpha: float) -> list[int]:
    """The positions of outlying values. Normal values give any with probability alpha at most.

    The furthest are set aside in turn, so that they cannot hide each other: up to a fifth, and two among seven or more.
    """
    most = _most_outliers(len(values))
    left, aside, n_found = list(range(len(values))), [], 0
    while len(aside) < most and len(left) >= 3 and np.ptp(values[left]) > COPIES_DIFFER * np.abs(values).max():
        n, distances = len(left), np.abs(values[left] - values[left].mean())
        # Ties, as scores at their ceiling have, would make any other of a few values look infinitely far.
        if n < _FEWEST_WITH_TIES and odd_one_out(values[left]) is not None:
            break
        t = -special.stdtrit(n - 2, alpha / most / (2 * n))
        is_far = distances.max() / values[left].std(ddof=1) > (n - 1) * t / np.sqrt(n * (n - 2 + t**2))
        aside.append(left.pop(int(distances.argmax())))
        n_found = len(aside) if is_far else n_found
    return aside[:n_found]


def odd_one_out(values: Floats) -> int | None:
    """The position of the one value that differs, where two or more others all tie."""
    rounding, place = ROUNDING * np.abs(values).max(), int(np.abs(values - values.mean()).argmax())
    differs = np.ptp(values) > COPIES_DIFFER * np.abs(values).max()
    return place if len(values) >= 3 and differs and np.ptp(np.delete(values, place)) <= rounding else None


def outlying_points(distances: Floats, alpha: float) -> list[int]:
    """`outlying` for points of any dimension, such as whole curves, given their distances."""
    most = _most_outliers(len(distances))
    left, aside, n_found = list(range(len(distances))), [], 0
    while len(aside) < most and len(left) >= 3 and (among := distances[np.ix_(left, left)]).any():
        if len(left) < _FEWEST_WITH_TIES and odd_point_out(among) is not None:
            break
        radii = np.diag(inner_products(among))  # Squared, from the centre.
        furthest = int(radii.argmax())
        p = _p_against_spread(among, furthest)
        if len(left) >= _FEWEST_FOR_RADII:
            # The second test gets less than its half, since it is only approximate.
            p = min(2 * p, 6 * _p_against_radii(radii, furthest))
        is_far = p * len(left) < alpha / most
        aside.append(left.pop(furthest))
        n_found = len(aside) if is_far else n_found
    return aside[:n_found]


def odd_point_out(distances: Floats) -> int | None:
    """The position of the one point that differs, where two or more others all coincide."""
    place = int(distances.sum(axis=0).argmax())
    return place if len(distances) >= 3 and distances.any() and not _without(distances, place).any() else None


def _most_outliers(n: int) -> int:
    return max(2 if n >= 7 else 1, n // 5)


def _without(distances: Floats, point: int) -> Floats:
    return np.delete(np.delete(distances, point, axis=0), point, axis=1)


def _p_against_spread(distances: Floats, point: int) -> float:
    """An F-test of the squared distance from the others' centre. In one dimension it is Rosner's t-test.

    The dimension is taken as the total variance over that of the longest axis, which errs on the safe side.
    """
    products, m = inner_products(_without(distances, point)), len(distances) - 1
    spread = np.trace(products)
    if not spread > 0:
        return 0.0
    dimension = max(1.0, spread / np.linalg.eigvalsh(products)[-1])
    from_centre = max(0.0, (np.sum(distances[point] ** 2) - spread) / m)
    return float(special.fdtrc(dimension, dimension * (m - 1), from_centre * m / (m + 1) / (spread / (m - 1))))


def _p_against_radii(radii: Floats, point: int) -> float:
    """A one-sided t-test of one squared radius against the others', whose cube roots are near normal.

    In many dimensions all runs lie about equally far from the centre, so one that is only a little further stands out.
    """
    roots = np.cbrt(np.maximum(radii, 0))
    others = np.delete(roots, point)
    if np.ptp(others) <= 1e-6 * roots.max():
        return 1.0
    t = (roots[point] - others.mean()) / (others.std(ddof=1) * np.sqrt(1 + 1 / len(others)))
    return float(special.stdtr(len(others) - 1, -t))
