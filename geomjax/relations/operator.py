"""The linear relational embedding of Hernandez et al. (2024, arXiv 2308.09124).

D is the width. s is a subject's state, and o the state that predicts its object.
"""

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.errors import InputError

_EXACT = jax.lax.Precision.HIGHEST


class Operator(flax.struct.PyTreeNode):
    """LRE(s) = beta * W s + b. A pytree of `weight`, `bias` and `beta`; `replace` gives a changed copy.

    >>> Operator(weight=jnp.eye(2), bias=jnp.ones(2), beta=2.0, layer=0)(jnp.array([1.0, 2.0])).tolist()
    [3.0, 5.0]

    Attributes:
        weight: W. Rows index outputs.
        bias: b.
        beta: Scales W, and never b.
        layer: Where s is read: 0 is the token embedding, and l the output of block l.
        rank: The rank of edits, where one was chosen. Applying the operator always uses all of W.
        relation: The name of its relation, for the record.
        model: The name of its model.
        weights_checksum: Of that model's weights. It is refused on others.
    """

    weight: Float[Array, "D D"]
    bias: Float[Array, " D"]
    beta: Float[Array, ""] | float = 1.0
    layer: int = flax.struct.field(pytree_node=False, default=0)
    rank: int | None = flax.struct.field(pytree_node=False, default=None)
    relation: str = flax.struct.field(pytree_node=False, default="")
    model: str = flax.struct.field(pytree_node=False, default="")
    weights_checksum: str = flax.struct.field(pytree_node=False, default="")

    def __call__(self, s: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.beta * self.linear(s) + self.bias

    def linear(self, s: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """W s."""
        return jnp.matmul(s, self.weight.T, precision=_EXACT)

    def inverse(self, rank: int | None = None) -> Float[Array, "D D"]:
        """V[:, :r] diag(1 / S[:r]) U[:, :r]^T, for W = U S V^T. Negligible singular values are never inverted."""
        return self.edit(jnp.zeros_like(self.bias), jnp.eye(len(self.bias), dtype=self.bias.dtype), rank).T

    def edit(
        self, s: Float[Array, "... D"], change: Float[Array, "... D"], rank: int | None = None
    ) -> Float[Array, "... D"]:
        """s + pinv_r (o' - o), given `change` = o' - o. Neither beta nor the bias enters."""
        rank = self.rank if rank is None else rank
        if rank is None or not 0 <= rank <= len(self.bias):
            raise InputError(f"give a rank from 0 to {len(self.bias)}, not {rank}.")
        return s + low_rank_solutions(self.weight, change, jnp.array([rank]))[0]


def tangent(jacobian: Float[Array, "D D"], s: Float[Array, " D"], o: Float[Array, " D"], layer: int) -> Operator:
    """One example's first-order approximation: W = J and b = o - J s. The estimate is the mean of these."""
    return Operator(weight=jacobian, bias=o - jnp.matmul(jacobian, s, precision=_EXACT), layer=layer)


@jax.jit
def low_rank_solutions(
    weight: Float[Array, "D D"], change: Float[Array, "... D"], ranks: Int[Array, " R"]
) -> Float[Array, "R ... D"]:
    """pinv_r `change` for each of several ranks r, from one singular value decomposition."""
    u_DK, singular_K, vt_KD = jnp.linalg.svd(weight)
    # Below this, a singular value is rounding error: a norm's centring alone makes one of them zero.
    real_K = singular_K > singular_K[0] * len(singular_K) * jnp.finfo(weight.dtype).eps
    is_used_RK = real_K & (jnp.arange(len(singular_K)) < ranks[:, None])
    inverted_RK = jnp.where(is_used_RK, 1 / jnp.where(real_K, singular_K, 1), 0)
    coordinates = jnp.einsum(
        "...k,rk->r...k", jnp.matmul(change, u_DK, precision=_EXACT), inverted_RK, precision=_EXACT
    )
    return jnp.matmul(coordinates, vt_KD, precision=_EXACT)
