"""How long a series remembers: the block length to resample it with, and whether it is long enough."""

import math
from collections.abc import Sequence

import numpy as np

from .arrays import Floats

_FEWEST_BLOCKS = 3
_MEMORIES_IN_A_BLOCK = 4
_FEWEST_INDEPENDENT_POINTS = 10


def block_length(series: Sequence[Floats]) -> int:
    """The longest of √n, Politis and White's length and four memories, but leaving three blocks or more.

    Their length balances the bias of the variance against its noise. Student's t pays for the noise and
    nothing pays for the bias, so on slow series it is too short: with it alone, 95% intervals cover 0.86.
    """
    n = len(series[0])
    shortest_memory = n / max(independent_points(one) for one in series)
    wanted = max(math.sqrt(n), _MEMORIES_IN_A_BLOCK * shortest_memory, *map(politis_white, series))
    return max(1, min(round(wanted), n // _FEWEST_BLOCKS))


def is_too_short(series: Sequence[Floats]) -> bool:
    """Whether even the series that forgets fastest holds too few independent points for blocks to work."""
    return max(independent_points(one) for one in series) < _FEWEST_INDEPENDENT_POINTS


def politis_white(series: Floats) -> float:
    """The circular block length of Politis and White (2004), as corrected by Patton and those two (2009)."""
    n, rho = len(series), autocorrelation(series)
    quiet_lags = max(5, math.ceil(math.log10(n)))
    longest = min(math.ceil(math.sqrt(n)) + quiet_lags, n - 1)
    is_quiet = np.abs(rho) < 2 * math.sqrt(math.log10(n) / n)
    last_loud = next((m for m in range(1, longest) if is_quiet[m + 1 : m + 1 + quiet_lags].all()), longest)
    lags = np.arange(1, min(2 * last_loud, longest) + 1)
    windowed = np.minimum(1, 2 * (1 - lags / lags[-1])) * rho[lags]
    bias, spectrum = 2 * np.sum(lags * windowed), 1 + 2 * np.sum(windowed)
    # A spectrum near zero marks changes between noisy points, which forget at once.
    return float((1.5 * n * (bias / max(spectrum, 1)) ** 2) ** (1 / 3))


def independent_points(series: Floats) -> float:
    """n over the memory 1 + 2 Σ ρ, summing autocorrelations until the first that is not positive."""
    rho = np.append(autocorrelation(series), 0)
    return len(series) / float(1 + 2 * rho[1 : np.argmax(rho <= 0)].sum())


def autocorrelation(series: Floats) -> Floats:
    """At lags 0 to n - 1. A constant series counts as having no memory."""
    n = len(series)
    covariance = np.fft.irfft(np.abs(np.fft.rfft(series - series.mean(), 2 * n)) ** 2)[:n]
    return covariance / covariance[0] if covariance[0] > 0 else np.eye(1, n)[0]
