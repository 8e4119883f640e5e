"""How alike two models' vectors are, for the same tokens. Every measure is blind to the order of their axes.

N counts tokens, D and E are the two models' widths, and V is their vocabulary. All is computed in NumPy.

>>> x = np.random.default_rng(0).normal(size=(40, 6))
>>> round(cka(x, 3 * x[:, ::-1]), 6), round(procrustes(x, 3 * x[:, ::-1]), 6)
(1.0, 1.0)
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, sparse

__all__ = [
    "Centred",
    "agreement",
    "cka",
    "divergence",
    "in_context",
    "nearest_neighbours",
    "procrustes",
    "shared_neighbours",
]

Vectors = Float[np.ndarray, "N D"]
NEIGHBOURS = 10
_ROUNDING = 1e-5  # Vectors that vary by less than this share of their length differ only by float32's rounding.
_TIE = 1e-6


class Centred(NamedTuple):
    """One model's vectors, prepared once for comparison with many others."""

    rows: Vectors  # Centred, and of unit Frobenius norm.
    squares: Float[np.ndarray, " N"]  # Of the rows' lengths.
    own_hsic: float  # NaN if the vectors do not vary.

    @classmethod
    def of(cls, x: Vectors, *, norm: float | None = None) -> "Centred":
        """`norm` is that of the vectors which x was computed from, and says how much of x is rounding."""
        x = np.asarray(x, np.float64)
        rows = x - x.mean(0)
        spread = float(np.linalg.norm(rows))
        if len(x) < 4 or not spread > _ROUNDING * (np.linalg.norm(x) if norm is None else norm):
            return cls(rows, np.zeros(len(x)), math.nan)
        rows /= spread
        if len(rows) < rows.shape[1]:  # A rotation changes no measure, and this one leaves only N axes in use.
            rows = np.transpose(np.linalg.qr(rows.T, "r"))
        squares = np.einsum("nd,nd->n", rows, rows)
        own = _hsic(rows.T @ rows, squares, squares)
        return cls(rows, squares, own if own > 1e-12 else math.nan)


def cka(x: Vectors | Centred, y: Vectors | Centred) -> float:
    """Debiased linear centred kernel alignment: h(X, Y) / √(h(X, X) h(Y, Y)), where h is the unbiased HSIC.

    Independent vectors score about 0, whatever their width. It is NaN if either's vectors do not vary.
    """
    x, y = _centred(x), _centred(y)
    return _cka(x, y, x.rows.T @ y.rows)


def procrustes(x: Vectors | Centred, y: Vectors | Centred) -> float:
    """The nuclear norm of XᵀY, with both centred and of unit norm: their cosine after the best rotation."""
    return cka_and_procrustes(_centred(x), _centred(y))[1]


def cka_and_procrustes(x: Centred, y: Centred) -> tuple[float, float]:
    """Both measures, from one product."""
    if math.isnan(x.own_hsic * y.own_hsic):
        return math.nan, math.nan
    cross_DE = x.rows.T @ y.rows
    return _cka(x, y, cross_DE), float(np.sum(linalg.svdvals(cross_DE)))


def in_context(x: Vectors, types: Int[np.ndarray, " N"]) -> Centred:
    """The vectors less the mean of each one's type, which leaves what the context adds."""
    _, types, counts = np.unique(types, return_inverse=True, return_counts=True)
    x = np.asarray(x, np.float64)
    means = sparse.csr_array((1 / counts[types], (types, np.arange(len(x))))) @ x
    return Centred.of(x - means[types], norm=float(np.linalg.norm(x)))


def nearest_neighbours(x: Vectors, types: Int[np.ndarray, " N"], count: int = NEIGHBOURS) -> Int[np.ndarray, "N K"]:
    """Each row's nearest rows by cosine among those of other types. There are fewer if some row lacks so many.

    Of rows that are equally near but for rounding, the earlier wins, so that every model breaks ties alike. There are
    no neighbours if most rows point the same way as all of theirs, as where the vectors lie on one line.
    """
    x, is_same_NN = np.asarray(x, np.float64), types[:, None] == types
    count = min(count, len(x) - int(is_same_NN.sum(1).max()))
    x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), np.finfo(float).tiny)
    distances_NN = np.where(is_same_NN, 3, np.sqrt(np.maximum(2 - 2 * x @ x.T, 0)))  # Chords, which are at most 2.
    furthest_N1 = np.partition(distances_NN, count - 1, axis=1)[:, count - 1, None]
    if count == 0 or np.median(furthest_N1) < _ROUNDING:
        return np.zeros((len(x), 0), int)
    distances_NN -= furthest_N1
    is_nearer_NN, is_tied_NN = distances_NN < -_TIE, abs(distances_NN) <= _TIE
    is_chosen_NN = is_nearer_NN | (is_tied_NN & (is_tied_NN.cumsum(1) <= count - is_nearer_NN.sum(1, keepdims=True)))
    return is_chosen_NN.nonzero()[1].reshape(len(x), count)


def shared_neighbours(first: Int[np.ndarray, "N K"], second: Int[np.ndarray, "N K"]) -> float:
    """The mean share of a token's `nearest_neighbours` that two models have in common."""
    return float((first[:, :, None] == second[:, None]).any(2).mean()) if first.size and second.size else math.nan


def agreement(first: Int[np.ndarray, " N"], second: Int[np.ndarray, " N"]) -> float:
    """The share of equal predictions."""
    return float(np.mean(first == second))


def divergence(p: Float[np.ndarray, "N V"], q: Float[np.ndarray, "N V"]) -> float:
    """The mean Jensen–Shannon divergence between rows of probabilities, in bits: 0 if equal, and 1 if disjoint."""

    def entropy(rows: np.ndarray) -> float:
        return -float(np.sum(rows * np.log2(np.maximum(rows, 1e-30)), dtype=np.float64)) / len(rows)

    return max(0.0, entropy((p + q) / 2) - (entropy(p) + entropy(q)) / 2)


def _centred(x: Vectors | Centred) -> Centred:
    return x if isinstance(x, Centred) else Centred.of(x)


def _cka(x: Centred, y: Centred, cross_DE: np.ndarray) -> float:
    if math.isnan(own := x.own_hsic * y.own_hsic):
        return math.nan
    return _hsic(cross_DE, x.squares, y.squares) / math.sqrt(own)


def _hsic(cross_DE: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    """The unbiased HSIC times n (n − 3). Centred rows sum to 0, so a Gram matrix's row sums off its diagonal are −a."""
    n = len(a)
    return float(np.vdot(cross_DE, cross_DE) - a @ b * n / (n - 2) + a.sum() * b.sum() / ((n - 1) * (n - 2)))
