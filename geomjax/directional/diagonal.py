"""The diagonal of attention: the weight A_tt that a token gives itself, and the edits that amount to changing it."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float

from geomjax.directional.parts import Scale, split
from geomjax.models.config import StackConfig
from geomjax.models.layers import widened
from geomjax.models.sites import Intervention, Values, Visit, check_depth

_LEAST_ROW_SUM = 1e-12
_LEAST_DENOMINATOR = 1e-8


def self_message(site: Values) -> Float[Array, "B H T C"]:
    """d_t = A_tt v_t."""
    return jnp.sum(jnp.where(site.diagonal, widened(site.weights), 0), -1, keepdims=True) * widened(site.own_value)


def without_diagonal(site: Values, *, renormalise: bool = False) -> Float[Array, "B H T S"]:
    """The attention weights with A_tt = 0; if renormalised, divided by what is left of each row's sum."""
    weights = jnp.where(site.diagonal, 0, widened(site.weights))
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), _LEAST_ROW_SUM) if renormalise else weights


def remixed(site: Values, weights: Float[Array, "B H T S"]) -> Float[Array, "B H T C"]:
    """The mixture under other weights, keeping whatever an earlier intervention did to it."""
    return site.mix(weights.astype(site.weights.dtype)) + (site.value - site.mix(site.weights))


class RemoveDiagonal(Intervention):
    """Sets A_tt to 0 after the softmax, except at a sequence's first token, which has nothing else to attend to."""

    chosen: Bool[Array, " L"]  # Entry l - 1 says whether block l is edited.
    renormalise: bool = struct.field(pytree_node=False, default=False)

    def check_stack(self, config: StackConfig) -> None:
        check_depth(self.chosen, config)

    def at_values(self, site: Values) -> Visit:
        edited_BT = jnp.asarray(self.chosen)[site.layer - 1] & (site.tokens.positions > 0)
        removed = remixed(site, without_diagonal(site, renormalise=self.renormalise))
        return Visit(jnp.where(edited_BT[:, None, :, None], removed, site.value))


def value_shift(y: Float[Array, "... C"], own_value: Float[Array, "... C"], parallel: Scale) -> Float[Array, "..."]:
    """δ = (s_par − 1) y·v_t / ‖v_t‖²: added to A_tt, it scales the parallel part of y exactly.

    y is the mixture o_t for the full edit, and c_t = o_t − d_t for the exclude-self edit.
    """
    return (parallel - 1) * split(y, own_value).alpha


def residual_shift(
    y: Float[Array, "... D"], stream: Float[Array, "... D"], own_output: Float[Array, "... D"], parallel: Scale
) -> Float[Array, "..."]:
    """δ = (s_par − 1) y·x / (W_O v_t)·x: added to every head's A_tt, it matches a residual edit, along x alone.

    y is attention's output, x the stream, and `own_output` is W_O applied to the token's own values.
    """
    x = widened(stream)
    below = jnp.sum(widened(own_output) * x, -1)
    below = jnp.where(below < 0, -1, 1) * jnp.maximum(abs(below), _LEAST_DENOMINATOR)
    return (parallel - 1) * jnp.sum(widened(y) * x, -1) / below
