"""Simpler maps from subjects' states s to objects' states o, as operators."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from geomjax.relations.operator import Operator

_STEPS, _RATE, _DECAY, _START = 100, 0.05, 0.02, 0.1  # The paper's.


def translation(s: Float[Array | np.ndarray, "N D"], o: Float[Array | np.ndarray, "N D"]) -> Operator:
    """s + mean (o_i - s_i)."""
    return Operator(weight=jnp.eye(s.shape[-1], dtype=s.dtype), bias=jnp.mean(o - s, 0))


@jax.jit
def regression(s: Float[Array, "N D"], o: Float[Array, "N D"], key: Array) -> Operator:
    """A s + c, fitted by mean squared error. The decay is added to the gradient, as in PyTorch's Adam."""
    optimiser = optax.chain(optax.add_decayed_weights(_DECAY), optax.adam(_RATE))

    def loss(params: Any) -> Array:
        return jnp.mean((Operator(*params)(s) - o) ** 2)

    def step(_: int, carry: Any) -> Any:
        params, state = carry
        updates, state = optimiser.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    start = regression_start(s.shape[-1], key, s.dtype)
    fitted, _ = jax.lax.fori_loop(0, _STEPS, step, (start, optimiser.init(start)))
    return Operator(*fitted)


def regression_start(width: int, key: Array, dtype: Any) -> tuple[Float[Array, "D D"], Float[Array, " D"]]:
    drawn = jax.random.uniform(key, (width + 1, width), dtype, -_START, _START)
    return drawn[1:], drawn[0]
