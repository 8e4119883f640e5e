"""How few directions vectors use: their mean cosine, and the rank of the `bias` term."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from geomjax.indicators import length
from geomjax.ledger import Stream, Terms
from geomjax.models import StackConfig

RANK_TOLERANCE = 1e-6
"""Singular values under this share of the largest are taken for float32's rounding."""


def vector_names(terms: tuple[str, ...]) -> tuple[str, ...]:
    return ("embedding", *terms, *(f"without_{term}" for term in terms))


def direction_sums(
    z: Terms, e: Stream, members: Bool[Array, "B M T"]
) -> tuple[Float[Array, "V B M D"], Float[Array, "V B M"]]:
    """For each of `vector_names`, the sum u of the unit vectors in each of a row's M sentences, and their count n.

    The mean cosine between the tokens of two sentences is u₁·u₂ / (n₁ n₂). Zero vectors are left out.
    """
    others = [sum(z[other] for other in range(len(z)) if other != term) for term in range(len(z))]
    vectors = jnp.stack([e, *z, *others])
    lengths = length(vectors)
    counted = members & (lengths > 0)[:, :, None]
    weights = jnp.where(counted, 1 / lengths[:, :, None], 0)
    return jnp.einsum("vbmt,vbtd->vbmd", weights, vectors), counted.sum(-1)


def ranks(gram: Float[np.ndarray, "D D"]) -> tuple[int, int]:
    """Of vectors X, given XᵀX: their rank, and how many directions hold 99% of their squared length."""
    squares = np.linalg.eigvalsh(gram)[::-1]
    if squares[0] <= 0:
        return 0, 0
    rank = np.sum(squares > RANK_TOLERANCE**2 * squares[0])
    return int(rank), int(np.sum(squares.cumsum() < 0.99 * squares.sum())) + 1


def bias_rank_bound(stack: StackConfig, layer: int) -> int | None:
    """The most directions that a post-norm encoder's `bias` can take. None for other stacks.

    A norm brings two: its mean shift, and its offset, with which the next branch's constant is rescaled from then
    on. With no norm before the first block, that block's first constant is one more.
    """
    if stack.norm_placement != "after" or stack.final_norm:
        return None
    first = 2 if stack.embedding_norm else min(layer, 1)
    return min(first + 4 * layer, stack.width)
