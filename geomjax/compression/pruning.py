"""Wanda (Sun et al., 2024): prune each output's weights by their size times the size of what they read.

N counts the groups of inputs, and J the inputs of one group.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


def wanda(kernel: Float[Array, "I O"], norms: Float[Array, " I"], *, zeros: int, group: int) -> Float[Array, "I O"]:
    """Zeroes the `zeros` lowest |W_ij| · norms_j in every `group` consecutive inputs of each output.

    `norms` are the L2 norms of the inputs over the calibration tokens. Among equal scores the earlier input goes.
    """
    scores_NJO = (jnp.abs(kernel) * norms[:, None]).reshape(-1, group, kernel.shape[1])
    return jnp.where(_lowest(scores_NJO, zeros).reshape(kernel.shape), 0, kernel)


def _lowest(scores_NJO: Array, count: int) -> Bool[Array, "N J O"]:
    """Marks the `count` lowest of each group. XLA's sort takes several times as long on a CPU.

    Floats that are not negative are in the order of their bits, so the threshold can be found a bit at a time.
    """
    keys_NJO = jax.lax.bitcast_convert_type(scores_NJO.astype(jnp.float32), jnp.int32)

    def try_bit(step: Array, threshold_N1O: Array) -> Array:
        raised = threshold_N1O | (1 << (30 - step)).astype(jnp.int32)
        return jnp.where((keys_NJO < raised).sum(1, keepdims=True) < count, raised, threshold_N1O)

    threshold_N1O = jax.lax.fori_loop(0, 31, try_bit, jnp.zeros_like(keys_NJO[:, :1]))
    below, tied = keys_NJO < threshold_N1O, keys_NJO == threshold_N1O
    return below | (tied & (below.sum(1, keepdims=True) + tied.cumsum(1) <= count))
