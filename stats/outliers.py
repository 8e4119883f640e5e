"""Runs that lie too far from their siblings for chance: the generalised ESD test (Rosner, 1983)."""

import numpy as np
from scipy import special

from .arrays import ROUNDING, Floats


def outlying(values: Floats, alpha: float) -> list[int]:
    """The positions of outlying values. Normal values give any with probability alpha at most.

    The furthest are set aside in turn, so that they cannot hide each other: up to a fifth, and two among seven or more.
    """
    most = max(2 if len(values) >= 7 else 1, len(values) // 5)
    left, aside, n_found = list(range(len(values))), [], 0
    while len(aside) < most and len(left) >= 3 and np.ptp(values[left]) > ROUNDING * np.abs(values).max():
        n, distances = len(left), np.abs(values[left] - values[left].mean())
        # Ties, as scores at their ceiling have, would make any other of a few values look infinitely far.
        if n < 10 and odd_one_out(values[left]) is not None:
            break
        t = -special.stdtrit(n - 2, alpha / most / (2 * n))
        is_far = distances.max() / values[left].std(ddof=1) > (n - 1) * t / np.sqrt(n * (n - 2 + t**2))
        aside.append(left.pop(int(distances.argmax())))
        n_found = len(aside) if is_far else n_found
    return aside[:n_found]


def odd_one_out(values: Floats) -> int | None:
    """The position of the one value that differs, where two or more others all tie."""
    rounding, place = ROUNDING * np.abs(values).max(), int(np.abs(values - values.mean()).argmax())
    return place if len(values) >= 3 and np.ptp(np.delete(values, place)) <= rounding < np.ptp(values) else None
