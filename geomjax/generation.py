"""Greedy continuation by a decoder-only model, with a cache, under an intervention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from geomjax.decoding_rules import Rules, Text
from geomjax.errors import InputError
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.cache import Cache
from geomjax.models.sites import Intervention
from geomjax.models.stack import Source


@functools.partial(jax.jit, static_argnames=("model", "steps", "rules"))
def continue_greedily(
    model: Transformer,
    params: Any,
    prompts: Tokens,
    steps: int,
    intervention: Intervention | None = None,
    rules: Rules | None = None,
    written: Int[Array, " B"] | int = 0,
) -> Int[Array, "B steps"]:
    """The likeliest next token, `steps` times. Prompts are one a row, padded on either side; nothing ends a row.

    `rules` count the last `written` tokens of each prompt as the model's own.
    """
    if model.config.encoder is not None:
        raise InputError("only a decoder-only model can continue a text.")
    apply: Any = functools.partial(model.apply, params)
    rows, length = prompts.ids.shape
    prompt = apply(Batch(prompts), intervention=intervention, method="run")
    prefix = Source(prompts, prompt.keys_values)
    lengths_B = prompts.mask.sum(-1)
    ids_BS = jnp.take_along_axis(jnp.asarray(prompts.ids), jnp.argsort(~prompts.mask, stable=True), -1)
    given_BS = jnp.arange(length) < (lengths_B - written)[:, None]

    def extended(texts: Text, embedding_BD: Array) -> tuple[Text, Array]:
        logits_BV = apply(embedding_BD, method="logits")
        chosen = jnp.argmax(jax.vmap(rules.apply)(logits_BV, texts) if rules else logits_BV, -1).astype(jnp.int32)
        ids = texts.ids.at[jnp.arange(rows), texts.length].set(chosen)
        return texts._replace(ids=ids, length=texts.length + 1, written=texts.written + 1), chosen

    def step(carry: tuple[Text, Array, Cache], slot: Array) -> tuple[tuple[Text, Array, Cache], Array]:
        texts, previous, cache = carry
        tokens = Tokens(previous[:, None], (lengths_B + slot)[:, None], jnp.ones((rows, 1), jnp.int32))
        cache = cache._replace(filled=slot, ancestors=cache.ancestors.at[:, :, slot].set(True))
        output = apply(Batch(tokens), intervention=intervention, prefix=prefix, cache=cache, method="run")
        texts, chosen = extended(texts, output.embedding[:, 0])
        return (texts, chosen, output.cache), chosen

    last = jnp.max(jnp.arange(length) * prompts.mask, -1)
    texts = Text(jnp.pad(ids_BS, [(0, 0), (0, steps)]), lengths_B, jnp.broadcast_to(written, rows), ids_BS, given_BS)
    texts, first = extended(texts, prompt.embedding[jnp.arange(rows), last])
    cache = Cache.empty(model.config.stack(), rows, 1, steps, prompt.embedding.dtype)
    _, rest = jax.lax.scan(step, (texts, first, cache), jnp.arange(steps - 1, dtype=jnp.int32))
    return jnp.concatenate([first[:, None], rest.T], 1)
