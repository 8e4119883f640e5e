"""How linear a feed-forward layer is: the r² of a regression from its inputs to its outputs."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from geomjax.ledger import Branch, Layout, Rescaling, Slots, Terms
from geomjax.schemes import Sublayer

Rows = Float[np.ndarray, "N D"]

# A LayerNorm's outputs fill only D − 1 dimensions. The last holds rounding, whose variance is far below this share.
_LEAST_VARIANCE = 1e-10


@dataclasses.dataclass(frozen=True)
class WatchingFeedForward(Sublayer):
    """The `sublayer` terms, then two slots outside their sum: the latest feed-forward input and output."""

    def names(self, layout: Layout) -> tuple[str, ...]:
        return (*super().names(layout), "feed_forward_input", "feed_forward_output")

    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        update = super().split_branch(slots, terms, branch)
        if branch.kind != "feed_forward":
            return update
        # The update is added to the slots, so it takes back what they held.
        return jnp.concatenate([update[:-2], jnp.stack([branch.input, branch.output]) - terms[-2:]])

    def split_norm(self, slots: Slots, terms: Terms, norm: Rescaling) -> Terms:
        return jnp.concatenate([super().split_norm(slots, terms, norm)[:-2], terms[-2:]])


class LinearFit(NamedTuple):
    """y ≈ y_mean + (x − x_mean) slope. Errors are measured in standard deviations of each output."""

    x_mean: Float[np.ndarray, " D"]
    y_mean: Float[np.ndarray, " D"]
    y_weight: Float[np.ndarray, " D"]  # 1 / variance; 0 for a constant output.
    slope: Float[np.ndarray, "D D"]
    r2: float  # On the rows that were fitted.

    def squares(self, x: Rows, y: Rows) -> tuple[Float[np.ndarray, " N"], Float[np.ndarray, " N"]]:
        """Each row's explained and total squares. Over any rows, r² = Σ explained / Σ total."""
        centred = y - self.y_mean
        total = centred**2 @ self.y_weight
        return total - (centred - (x - self.x_mean) @ self.slope) ** 2 @ self.y_weight, total


class Regression:
    """Least squares from running sums in float64, so that no token is kept."""

    def __init__(self, width: int) -> None:
        self._count = 0
        self._x, self._y, self._yy = np.zeros((3, width))
        self._xx, self._xy = np.zeros((2, width, width))

    def add(self, x: Rows, y: Rows) -> None:
        x, y = x.astype(np.float64), y.astype(np.float64)
        self._count += len(x)
        self._x += x.sum(0)
        self._y += y.sum(0)
        self._yy += np.einsum("nd,nd->d", y, y)
        self._xx += x.T @ x
        self._xy += x.T @ y

    def fit(self) -> LinearFit:
        x_mean, y_mean = self._x / self._count, self._y / self._count
        xx = self._xx / self._count - np.outer(x_mean, x_mean)
        xy = self._xy / self._count - np.outer(x_mean, y_mean)
        x_scale = np.sqrt(_inverse(np.diag(xx), x_mean))
        y_weight = _inverse(self._yy / self._count - y_mean**2, y_mean)
        standardising = np.outer(x_scale, x_scale)
        slope = (np.linalg.pinv(xx * standardising, _LEAST_VARIANCE, hermitian=True) * standardising) @ xy
        varying = np.count_nonzero(y_weight)
        r2 = float(np.sum(slope * xy, 0) @ y_weight / varying) if varying else np.nan
        return LinearFit(x_mean, y_mean, y_weight, slope, r2)


def _inverse(variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.divide(1, variance, out=np.zeros_like(variance), where=variance > _LEAST_VARIANCE * mean**2)
