"""Greedy or sampled continuation by a decoder, with a cache, under an intervention."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int, UInt32

from geomjax.decoding_rules import Rules, Text
from geomjax.errors import InputError
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.cache import Cache
from geomjax.models.sites import Intervention
from geomjax.models.stack import Source


class Sampling(struct.PyTreeNode):
    """How tokens are drawn. The three settings act in this order, as in transformers."""

    keys: UInt32[Any, "B 2"]  # A token's draw depends on its text's key and on its place alone.
    temperature: float = struct.field(pytree_node=False, default=1.0)
    top_k: int | None = struct.field(pytree_node=False, default=None)
    top_p: float | None = struct.field(pytree_node=False, default=None)

    def narrowed(self, logits_BV: Array) -> Float[Array, "B V"]:
        """The logits that tokens are drawn from."""
        logits_BV = logits_BV / self.temperature
        if self.top_k is not None and self.top_k < logits_BV.shape[-1]:
            logits_BV = jnp.where(logits_BV < jax.lax.top_k(logits_BV, self.top_k)[0][:, -1:], -jnp.inf, logits_BV)
        if self.top_p is not None and self.top_p < 1:
            falling_BV = jnp.sort(logits_BV, descending=True)
            chances_BV = jax.nn.softmax(falling_BV)
            is_needed_BV = jnp.cumsum(chances_BV, -1) - chances_BV < self.top_p
            lowest_B1 = jnp.min(jnp.where(is_needed_BV, falling_BV, jnp.inf), -1, keepdims=True)
            logits_BV = jnp.where(logits_BV < lowest_B1, -jnp.inf, logits_BV)
        return logits_BV

    def draw(self, logits_BV: Array, written_B: Array) -> Int[Array, " B"]:
        keys_B = jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(self.keys, impl="threefry2x32"), written_B)
        return jax.vmap(jax.random.categorical)(keys_B, self.narrowed(logits_BV))


@functools.partial(jax.jit, static_argnames=("model", "steps", "rules"))
def continue_texts(
    model: Transformer,
    params: Any,
    prompts: Tokens,
    steps: int,
    intervention: Intervention | None = None,
    rules: Rules | None = None,
    written: Int[Array, " B"] | int = 0,
    sampling: Sampling | None = None,
    sources: Tokens | None = None,
) -> Int[Array, "B steps"]:
    """The likeliest next token, or a sampled one, `steps` times. Nothing ends a row.

    Prompts are one a row, padded on either side. The last `written` tokens of each count as the model's own. An
    encoder-decoder has `sources`, and its prompts begin with its start token.
    """
    if model.config.encoder is not None and sources is None:
        raise InputError("only a decoder-only model can continue a text.")
    apply: Any = functools.partial(model.apply, params)
    rows, length = prompts.ids.shape
    source = sources and apply(sources, intervention=intervention, method="read_source")
    run = functools.partial(apply, intervention=intervention, source=source, method="run")
    prompt = run(Batch(prompts, sources))
    prefix = Source(prompts, prompt.keys_values)
    lengths_B = prompts.mask.sum(-1)
    ids_BS = jnp.take_along_axis(jnp.asarray(prompts.ids), jnp.argsort(~prompts.mask, stable=True), -1)
    if sources:
        given = jnp.asarray(sources.ids), jnp.asarray(sources.mask)
    else:
        given = ids_BS, jnp.arange(length) < (lengths_B - written)[:, None]

    def extended(texts: Text, embedding_BD: Array) -> tuple[Text, Array]:
        logits_BV = apply(embedding_BD, method="logits")
        logits_BV = jax.vmap(rules.apply)(logits_BV, texts) if rules else logits_BV
        chosen = (sampling.draw(logits_BV, texts.written) if sampling else logits_BV.argmax(-1)).astype(jnp.int32)
        ids = texts.ids.at[jnp.arange(rows), texts.length].set(chosen)
        return texts._replace(ids=ids, length=texts.length + 1, written=texts.written + 1), chosen

    def step(carry: tuple[Text, Array, Cache], slot: Array) -> tuple[tuple[Text, Array, Cache], Array]:
        texts, previous, cache = carry
        tokens = Tokens(previous[:, None], (lengths_B + slot)[:, None], jnp.ones((rows, 1), jnp.int32))
        cache = cache._replace(filled=slot, ancestors=cache.ancestors.at[:, :, slot].set(True))
        output = run(Batch(tokens, sources), prefix=prefix, cache=cache)
        texts, chosen = extended(texts, output.embedding[:, 0])
        return (texts, chosen, output.cache), chosen

    last = jnp.max(jnp.arange(length) * prompts.mask, -1)
    texts = Text(jnp.pad(ids_BS, [(0, 0), (0, steps)]), lengths_B, jnp.broadcast_to(written, rows), *given)
    texts, first = extended(texts, prompt.embedding[jnp.arange(rows), last])
    cache = Cache.empty(model.config.stack(), rows, 1, steps, prompt.embedding.dtype)
    _, rest = jax.lax.scan(step, (texts, first, cache), jnp.arange(steps - 1, dtype=jnp.int32))
    return jnp.concatenate([first[:, None], rest.T], 1)
