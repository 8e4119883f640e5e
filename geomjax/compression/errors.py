"""A compressed block's error, split against the dense block's update."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.compression.blocks import first_input
from geomjax.directional.parts import split
from geomjax.ledger import Stream
from geomjax.models import Tokens, Transformer
from geomjax.models.layers import widened
from geomjax.watching import BlockPass, run_block

SITES = ("attention", "mlp", "block")
MEASURES = ("parallel", "perpendicular", "total", "alpha")
_EPSILON = 1e-12


def split_error(compressed: Float[Array, "... D"], dense: Float[Array, "... D"]) -> Float[Array, "... measures"]:
    """For e = compressed − dense: ‖e∥‖, ‖e⊥‖ and ‖e‖ over ‖dense‖, and α, which is negative where the update shrank.

    All are NaN where the dense update is zero.
    """
    error, size = widened(compressed) - widened(dense), jnp.linalg.norm(widened(dense), axis=-1)
    parts = split(error, dense, epsilon=_EPSILON)
    ratios = [jnp.linalg.norm(part, axis=-1) / size for part in (parts.parallel, parts.perpendicular, error)]
    return jnp.where(size[..., None] > 0, jnp.stack([*ratios, parts.alpha], -1), jnp.nan)


def isotropic_shares(width: int) -> dict[str, float]:
    """The mean ‖e∥‖ / ‖e‖ and ‖e⊥‖ / ‖e‖ of an error whose direction is uniformly random.

    These are E|cos| and E sin of its angle to any fixed vector: about √(2 / πD) and 1 − 1 / 2D.
    """
    below, at, above = (math.lgamma((width + step) / 2) for step in (-1, 0, 1))
    return {"parallel": math.exp(at - above) / math.sqrt(math.pi), "perpendicular": math.exp(2 * at - below - above)}


def block_errors(
    model: Transformer, dense: Any, compressed: Any, tokens: Tokens
) -> Float[Array, "L sites B T measures"]:
    """Each compressed block reads the dense model's input to it, so errors do not pile up. NaN at padding."""

    def one_layer(x: Stream, layer: Array) -> tuple[Stream, Array]:
        exact, rough = (run_block(model, params, x, tokens, layer) for params in (dense, compressed))
        return exact.output, split_error(_updates(rough), _updates(exact))

    layers = jnp.arange(1, model.config.stack().layers + 1)
    _, errors = jax.lax.scan(one_layer, first_input(model, dense, tokens), layers)
    return jnp.where(tokens.mask[..., None], errors, jnp.nan)


def _updates(block: BlockPass) -> Float[Array, "sites B T D"]:
    attention, mlp = block.branches["self_attention"].update, block.branches["feed_forward"].update
    return jnp.stack([attention, mlp, block.output - block.input])
