"""Whether runs fall into distinct kinds, or are one cloud that a clustering would cut up all the same.

For runs from one normal distribution, of any dimension and covariance, each principal coordinate is distributed like
one standardised normal sample. So the null distribution of the cleanest split along it depends only on their number.
"""

import functools
import math

import numpy as np

from .arrays import Floats, Ints, batches
from .scaling import principal_coordinates

FEWEST_RUNS = 5
_FEWEST_DISTINCT, _FEWEST_FOR_THE_PLANE = 4, 9
_FIRST_AXIS = 0.75  # Its share of the false alarms. Three kinds may overlap on it, and are sought in the plane.
_MARGIN = 0.6  # Distances between curves are not quite those of normal points, so tests run below their level.
_ANGLES = np.linspace(0, np.pi, 18, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1)
_FEWEST_DRAWS, _MOST_DRAWS = 4_000, 200_000


def kinds_of(distances: Floats, alpha: float) -> Ints:
    """Numbers the runs' kinds from 1, the commonest first. One normal cloud is split with probability alpha at most."""
    waiting, found = [np.arange(len(distances))], []
    while waiting:
        runs = waiting.pop()
        side = _split(distances[np.ix_(runs, runs)], _MARGIN * alpha * len(runs) / len(distances))
        if side is None:
            found.append(runs)
        else:
            waiting += [runs[side], runs[~side]]
    kind = np.zeros(len(distances), int)
    for number, runs in enumerate(sorted(found, key=lambda runs: (-len(runs), *runs)), 1):
        kind[runs] = number
    return kind


def is_testable(distances: Floats) -> bool:
    """Whether enough runs differ. Scores of a few discrete values tie by chance, and make a split look perfect."""
    return len(distances) >= FEWEST_RUNS and len(np.unique(distances, axis=0)) >= _FEWEST_DISTINCT


def _split(distances: Floats, alpha: float) -> np.ndarray | None:
    """A mask of one side of the split, if there is one that is too clean for chance."""
    n = len(distances)
    if not is_testable(distances):
        return None
    axes = principal_coordinates(distances)[0].T
    lengths = np.linalg.norm(axes, axis=1, keepdims=True)
    tests = [(axes[:1], alpha)]
    # A much shorter second axis may be only the bend in a line of runs, which is far from normal.
    if n >= _FEWEST_FOR_THE_PLANE and 2 * lengths[1, 0] >= lengths[0, 0]:
        tests = [(axes[:1], _FIRST_AXIS * alpha), (_DIRECTIONS @ (axes / lengths), (1 - _FIRST_AXIS) * alpha)]
    for lines, level in tests:
        shares = _explained(lines)
        null = _null(n, len(lines) > 1, int(np.clip(math.ceil(20 / level), _FEWEST_DRAWS, _MOST_DRAWS)))
        if (np.sum(null >= shares.max()) + 1) / (len(null) + 1) <= level:
            line, cut = np.unravel_index(shares.argmax(), shares.shape)
            return lines[line] <= np.sort(lines[line])[cut + 1]
    return None


def _explained(lines: Floats) -> Floats:
    """[..., cuts]: the share of a centred line's variance that lies between its two sides, each of two runs or more."""
    n = lines.shape[-1]
    below = np.arange(2, n - 1)
    sums = np.cumsum(np.sort(lines, axis=-1), axis=-1)[..., 1:-2]
    return sums**2 * n / (below * (n - below)) / np.sum(lines**2, axis=-1, keepdims=True)


@functools.lru_cache(maxsize=64)
def _null(n: int, is_in_plane: bool, draws: int) -> Floats:
    """The cleanest split of each of many normal samples."""
    rng, cleanest = np.random.default_rng(0), np.zeros(draws)
    for batch in batches(draws, n * len(_ANGLES), 1 << 17):
        samples = rng.normal(size=(len(cleanest[batch]), n, 1 + is_in_plane))
        samples -= samples.mean(axis=1, keepdims=True)
        lines = _DIRECTIONS @ np.linalg.qr(samples)[0].mT if is_in_plane else samples.mT
        cleanest[batch] = _explained(lines).max(axis=(1, 2))
    return cleanest
