"""Runs that lie too far from their siblings for chance: the generalised ESD test (Rosner, 1983)."""

import numpy as np
from scipy import special

from .arrays import ROUNDING, Floats


def outlying(values: Floats, alpha: float) -> list[int]:
    """The positions of up to a fifth of the values, or of one. Normal values give any with probability alpha at most.

    The furthest values are set aside in turn, so that two failed runs cannot hide each other.
    """
    most = max(1, len(values) // 5)
    left, aside, n_found = list(range(len(values))), [], 0
    while len(aside) < most and len(left) >= 3 and np.ptp(values[left]) > ROUNDING * np.abs(values).max():
        n, distances = len(left), np.abs(values[left] - values[left].mean())
        # Ties, as scores at their ceiling have, would make any other of a few values look infinitely far.
        if np.ptp(np.delete(values[left], distances.argmax())) <= ROUNDING * np.abs(values).max() and n < 10:
            break
        t = -special.stdtrit(n - 2, alpha / most / (2 * n))
        is_far = distances.max() / values[left].std(ddof=1) > (n - 1) * t / np.sqrt(n * (n - 2 + t**2))
        aside.append(left.pop(int(distances.argmax())))
        n_found = len(aside) if is_far else n_found
    return aside[:n_found]
