"""Greedy continuation by a decoder-only model, with a cache, under an intervention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from geomjax.errors import InputError
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.cache import Cache
from geomjax.models.sites import Intervention
from geomjax.models.stack import Source


@functools.partial(jax.jit, static_argnames=("model", "steps"))
def continue_greedily(
    model: Transformer, params: Any, prompts: Tokens, steps: int, intervention: Intervention | None = None
) -> Int[Array, "B steps"]:
    """The likeliest next token, `steps` times. Prompts are one a row, padded on either side; nothing ends a row."""
    if model.config.encoder is not None:
        raise InputError("only a decoder-only model can continue a text.")
    apply: Any = functools.partial(model.apply, params)
    rows, length = prompts.ids.shape
    prompt = apply(Batch(prompts), intervention=intervention, method="run")
    prefix = Source(prompts, prompt.keys_values)

    def likeliest(embedding_BD: Array) -> Array:
        return jnp.argmax(apply(embedding_BD, method="logits"), -1).astype(jnp.int32)

    def step(carry: tuple[Array, Cache], slot: Array) -> tuple[tuple[Array, Cache], Array]:
        previous, cache = carry
        tokens = Tokens(previous[:, None], (prompts.mask.sum(-1) + slot)[:, None], jnp.ones((rows, 1), jnp.int32))
        cache = cache._replace(filled=slot, ancestors=cache.ancestors.at[:, :, slot].set(True))
        output = apply(Batch(tokens), intervention=intervention, prefix=prefix, cache=cache, method="run")
        chosen = likeliest(output.embedding[:, 0])
        return (chosen, output.cache), chosen

    last = jnp.max(jnp.arange(length) * prompts.mask, -1)
    first = likeliest(prompt.embedding[jnp.arange(rows), last])
    cache = Cache.empty(model.config.stack(), rows, 1, steps, prompt.embedding.dtype)
    _, rest = jax.lax.scan(step, (first, cache), jnp.arange(steps - 1, dtype=jnp.int32))
    return jnp.concatenate([first[:, None], rest.T], 1)
