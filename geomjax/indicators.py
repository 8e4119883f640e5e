"""Numbers that say how a term z lies against its embedding e. NaN means undefined."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.ledger import Stream, Terms

__all__ = ["INDICATORS", "Indicator", "cosine", "distance", "importance", "indicators", "norm_ratio"]

PerToken = Float[Array, "K B T"]
Indicator = Callable[[Terms, Stream], PerToken]


def cosine(z: Terms, e: Stream) -> PerToken:
    """z·e / (‖z‖ ‖e‖)."""
    return ratio(_dot(z, e), length(z) * length(e))


def norm_ratio(z: Terms, e: Stream) -> PerToken:
    """‖z‖ / ‖e‖."""
    return ratio(length(z), length(e))


def importance(z: Terms, e: Stream) -> PerToken:
    """z·e / ‖e‖², which sums to 1 over the terms."""
    return ratio(_dot(z, e), _dot(e, e))


def distance(z: Terms, e: Stream) -> PerToken:
    """‖z − e‖."""
    return length(z - e)


INDICATORS: dict[str, Indicator] = {
    "cosine": cosine,
    "norm_ratio": norm_ratio,
    "importance": importance,
    "distance": distance,
}


def indicators(z: Terms, e: Stream) -> dict[str, PerToken]:
    """All four, by name: the default reduction of `decompose`."""
    return {name: indicator(z, e) for name, indicator in INDICATORS.items()}


def length(x: Array) -> Array:
    """The Euclidean norm over the last axis, with gradient 0 rather than NaN at 0."""
    square = _dot(x, x)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def _dot(x: Array, y: Array) -> Array:
    return jnp.sum(x * y, -1)


def ratio(above: Array, below: Array) -> Array:
    return jnp.where(below == 0, jnp.nan, above / jnp.where(below == 0, 1, below))
