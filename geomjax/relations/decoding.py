"""From states to tokens: D(o) = unembed(final_norm(o)). N counts states, A betas and V the vocabulary."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.models import StackConfig, Transformer
from geomjax.precision import dtype_of
from geomjax.relations.streams import compiled


@functools.partial(jax.jit, static_argnums=(0, 3))
def top_tokens(
    model: Transformer, params: Any, states: Float[Array, "N D"], k: int
) -> tuple[Int[Array, "N k"], Float[Array, "N k"]]:
    """The k likeliest tokens, and their probabilities."""
    logits_NV = decode(model, params, states)
    highest_Nk, tokens_Nk = jax.lax.top_k(logits_NV, k)
    return tokens_Nk, jnp.exp(highest_Nk - jax.nn.logsumexp(logits_NV, -1, keepdims=True))


@compiled
def decode(model: Transformer, params: Any, states: Float[Array, "... D"]) -> Any:
    return model.apply(params, states, method="decode_state")


@compiled
def top_over_betas(
    model: Transformer, params: Any, u: Float[Array, "N D"], b: Float[Array, " D"], betas: Float[Array, " A"]
) -> Int[Array, "N A"]:
    """argmax D(beta u + b) for every beta, with one unembedding of u.

    (D(x) - D(0)) * spread(x) is linear in x, where spread is what the final norm divides by.
    """
    spread = functools.partial(_spread, model.config.stack())
    states = jnp.concatenate([jnp.stack([jnp.zeros_like(b), b]), u])
    logits = decode(model, params, states)
    linear = (logits - logits[0]) * spread(states)

    def likeliest(beta: Array) -> Array:
        logits_NV = (beta * linear[2:] + linear[1]) / spread(beta * u + b) + logits[0]
        return jax.lax.top_k(logits_NV, 1)[1][:, 0]  # On a CPU, faster than argmax.

    return jax.lax.map(likeliest, betas).T


@compiled
def unembedding_rows(model: Transformer, params: Any, tokens: Int[Array, " N"]) -> Float[Array, "N D"]:
    """The direction in which each token's logit grows after the final norm, whether the head is tied or not."""

    def total(x_ND: Array) -> Array:
        logits: Any = model.apply(params, x_ND, tokens, method="held_logit")
        return logits.sum()

    return jax.grad(total)(jnp.zeros((len(tokens), model.config.stack().width), dtype_of(params)))


def _spread(stack: StackConfig, x: Float[Array, "N D"]) -> Float[Array, "N 1"]:
    if not stack.final_norm:
        return jnp.ones_like(x[:, :1])
    centred = x - x.mean(-1, keepdims=True) if stack.norm == "layer" else x
    return jnp.sqrt(jnp.mean(centred**2, -1, keepdims=True) + stack.norm_epsilon)
