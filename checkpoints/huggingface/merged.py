"""Tells whether whole weights that lie beside an adapter include its changes already."""

from collections.abc import Iterable

import numpy as np

_ROUNDING = 2**-7  # Of a merge in bfloat16.
_OVERLAP = 0.2  # How far a trained change may lie along the weight that it was added to, as a share of itself.
_STANDARD_ERRORS = 4


def is_base_or_merged(weight: np.ndarray, change: np.ndarray, base: np.ndarray) -> bool:
    """Whether a weight is the base model's, with or without the change, to within rounding."""
    slack = _ROUNDING * np.abs(change).max() + np.finfo(np.float16).smallest_subnormal
    return any(np.allclose(weight, x, rtol=_ROUNDING, atol=slack) for x in (base, base + change))


def includes_changes(weights_and_changes: Iterable[tuple[np.ndarray, np.ndarray]]) -> bool | None:
    """Judges without the base model, by each weight's regression on its change: 1 if merged, and otherwise about 0.

    None unless every weight fits one answer, and together they rule the other out.
    """
    sums = [(np.vdot(w, change), np.vdot(change, change), w.std()) for w, change in weights_and_changes]
    products, squares, spreads = np.array(sums, float).T
    if not (changed := squares > 0).any():
        return False
    slopes, errors = products[changed] / squares[changed], spreads[changed] / np.sqrt(squares[changed])
    pooled, pooled_error = products.sum() / squares.sum(), np.sqrt(squares @ spreads**2) / squares.sum()
    for answer in (False, True):
        fits = (np.abs(slopes - answer) <= _OVERLAP + _STANDARD_ERRORS * errors).all()
        if fits and abs(pooled - (not answer)) > _OVERLAP + _STANDARD_ERRORS * pooled_error:
            return answer
    return None
