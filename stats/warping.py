"""Dynamic time warping, for all pairs of some series at once."""

from collections.abc import Sequence

import numpy as np

from .arrays import Floats, Ints, batches


def pairwise_distances(series: Sequence[Floats]) -> Floats:
    """The distance of each pair i < j, in the order of `np.triu_indices`.

    D[i, j] = |a[i] - b[j]| + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1]), with no window.
    """
    lengths = np.array([len(one) for one in series])
    padded = np.zeros((lengths.max(), len(series)))
    for column, one in enumerate(series):
        padded[: len(one), column] = one
    first, second = np.triu_indices(len(series), 1)
    distances = np.empty(len(first))
    for batch in batches(len(first), len(padded)):
        a, b = first[batch], second[batch]
        distances[batch] = _warp(padded.take(a, axis=1), padded.take(b, axis=1), lengths[a], lengths[b])
    return distances


def _warp(a: Floats, b: Floats, a_lengths: Ints, b_lengths: Ints) -> Floats:
    """[points, pairs] each -> [pairs]. Cells with the same i + j do not depend on one another.

    Padding comes after a series, so it cannot reach the cell at which that pair's distance is read.
    """
    n, n_pairs = a.shape
    reversed_b = np.ascontiguousarray(b[::-1])
    ending_at: dict[int, list[int]] = {}
    for pair, diagonal in enumerate((a_lengths + b_lengths - 2).tolist()):
        ending_at.setdefault(diagonal, []).append(pair)

    # Row i + 1 of a diagonal holds D[i, diagonal - i]; row 0 is the border.
    before, last, current = np.full((3, n + 1, n_pairs), np.inf)
    last[1] = distances = np.abs(a[0] - b[0])
    for diagonal in range(1, max(ending_at) + 1):
        start, stop = max(0, diagonal - n + 1), min(diagonal, n - 1) + 1
        cells = current[start + 1 : stop + 1]
        np.minimum(last[start:stop], last[start + 1 : stop + 1], out=cells)
        np.minimum(cells, before[start:stop], out=cells)
        cost = a[start:stop] - reversed_b[n - 1 - diagonal + start : n - 1 - diagonal + stop]
        cells += np.abs(cost, out=cost)
        if pairs := ending_at.get(diagonal):
            distances[pairs] = current[a_lengths[pairs], pairs]
        before, last, current = last, current, before
    return distances
