"""A vector's parts parallel and perpendicular to a reference."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.errors import InputError
from geomjax.models.layers import widened

EPSILON = 1e-6

Scale = Array | float  # The share of a part that is kept.


class Parts(NamedTuple):
    """A vector's parts along and across a reference, in float32 at least."""

    parallel: Float[Array, "... D"]
    perpendicular: Float[Array, "... D"]
    alpha: Float[Array, "..."]  # `parallel` is alpha times the reference.


def split(y: Float[Array, "... D"], reference: Float[Array, "... D"], *, epsilon: float = EPSILON) -> Parts:
    """α = y·r / max(‖r‖², ε); the parallel part is α r, and the perpendicular part is the rest of y.

    >>> parts = split(jnp.array([3.0, 4.0]), jnp.array([2.0, 0.0]))
    >>> parts.parallel.tolist(), parts.perpendicular.tolist(), parts.alpha.item()
    ([3.0, 0.0], [0.0, 4.0], 1.5)
    """
    y, r = widened(y), widened(reference)
    alpha = jnp.sum(y * r, -1) / jnp.maximum(jnp.sum(r * r, -1), epsilon)
    parallel = alpha[..., None] * r
    return Parts(parallel, y - parallel, alpha)


def change_of(
    y: Float[Array, "... D"], reference: Float[Array, "... D"], parallel: Scale, perpendicular: Scale
) -> Float[Array, "... D"]:
    """What to add to y to keep these shares of its parts. At (1, 1) it is exactly zero."""
    parts = split(y, reference)
    return (parallel - 1) * parts.parallel + (perpendicular - 1) * parts.perpendicular


def group_size(heads: int, heads_per_group: int | None) -> int:
    """How many heads a group has. None makes one group of all the heads."""
    size = heads if heads_per_group is None else heads_per_group
    if size < 1 or heads % size:
        sizes = ", ".join(str(n) for n in range(1, heads + 1) if heads % n == 0)
        raise InputError(f"{heads} heads do not fall into groups of {size}. Choose from {sizes}.")
    return size


def join_heads(x: Float[Array, "B H T C"], heads_per_group: int | None) -> Float[Array, "B G T N"]:
    """Lays each group of adjacent heads end to end, so that it is split as one vector."""
    rows, heads, length, _ = x.shape
    size = group_size(heads, heads_per_group)
    return x.reshape(rows, heads // size, size, length, -1).swapaxes(2, 3).reshape(rows, heads // size, length, -1)


def part_heads(x: Float[Array, "B G T N"], heads: int) -> Float[Array, "B H T C"]:
    """Undoes `join_heads`."""
    rows, groups, length, _ = x.shape
    return x.reshape(rows, groups, length, heads // groups, -1).swapaxes(2, 3).reshape(rows, heads, length, -1)
