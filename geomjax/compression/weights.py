"""Compresses every linear map of a decoder's blocks, in order. Embeddings, norms, biases and the head stay."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from geomjax.compression.blocks import blocks_of, first_input, with_blocks
from geomjax.compression.methods import Awq, Method, RoundToNearest, Wanda
from geomjax.errors import InputError
from geomjax.ledger import Stream
from geomjax.models import StackConfig, Tokens, Transformer
from geomjax.watching import run_block

# By branch and by what they read. Maps that read the same are compressed side by side, and so share AWQ's scales.
_MAPS = {
    ("self_attention", "input"): ("query", "key", "value"),
    ("self_attention", "hidden"): ("output",),
    ("feed_forward", "input"): ("gate", "up"),
    ("feed_forward", "hidden"): ("down",),
}


def compress_weights(
    model: Transformer,
    params: Any,
    method: Method,
    calibration: Sequence[Tokens] = (),
    *,
    after_block: Callable[[], object] = lambda: None,
) -> Any:
    """New `params`. `calibration` holds batches of tokens, which round-to-nearest does not read.

    Wanda passes each pruned block's output on to the next; AWQ passes the dense block's.
    """
    check_pattern(method, model.config.stack())
    if isinstance(method, RoundToNearest):
        calibration = ()
    elif not calibration:
        raise InputError(f"{method.name} needs a calibration text. Give one.")
    streams = [_first_input(model, params, tokens) for tokens in calibration]
    params = with_blocks(params, jax.tree.map(jnp.array, blocks_of(params)))  # A copy, to overwrite in place.

    for layer in np.arange(1, model.config.stack().layers + 1, dtype=np.int32):
        sums = dict.fromkeys(_MAPS)
        for batch, tokens in enumerate(calibration):
            more, output = _measure(model, method, params, streams[batch], tokens, layer)
            sums = jax.tree.map(jnp.add, sums, more) if batch else more
            if isinstance(method, Awq):
                streams[batch] = output
        params = with_blocks(params, _compress_block(method, blocks_of(params), layer, sums))
        if isinstance(method, Wanda):
            for batch, tokens in enumerate(calibration):
                streams[batch] = _advance(model, params, streams[batch], tokens, layer)
        jax.block_until_ready(params)
        after_block()
    return params


def check_pattern(method: Method, stack: StackConfig) -> None:
    """Refuses a pattern that does not tile the inputs of every map."""
    if isinstance(method, Wanda) and method.group:
        for inputs in (stack.width, stack.heads * stack.head_width, stack.feed_forward_width):
            if inputs % method.group:
                raise InputError(
                    f"{method.name} prunes in groups of {method.group}, but this model has weights with {inputs} "
                    "inputs. Choose a group that divides that."
                )


_first_input = jax.jit(first_input, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure(
    model: Transformer, method: Wanda | Awq, params: Any, x: Stream, tokens: Tokens, layer: Array
) -> tuple[Any, Stream | None]:
    block, real = run_block(model, params, x, tokens, layer), tokens.mask.reshape(-1, 1)

    def sums(branch: str, read: str) -> Any:
        inputs = getattr(block.branches[branch], read).reshape(len(real), -1)
        return method.sums(jnp.where(real, inputs, 0), real.sum())

    return {key: sums(*key) for key in _MAPS}, block.output if isinstance(method, Awq) else None


@functools.partial(jax.jit, static_argnums=0)
def _advance(model: Transformer, params: Any, x: Stream, tokens: Tokens, layer: Array) -> Stream:
    return run_block(model, params, x, tokens, layer).output


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _compress_block(method: Method, blocks: Any, layer: Array, sums: Any) -> Any:
    blocks = jax.tree.map(lambda x: x, blocks)  # New dictionaries.
    for (branch, read), names in _MAPS.items():
        maps = [blocks[branch][name] for name in names if name in blocks[branch]]
        compressed = method.compress(jnp.hstack([one["kernel"][layer - 1] for one in maps]), sums[branch, read])
        ends = list(itertools.accumulate(one["kernel"].shape[-1] for one in maps))
        for one, kernel in zip(maps, jnp.split(compressed, ends[:-1], axis=1), strict=True):
            one["kernel"] = one["kernel"].at[layer - 1].set(kernel)
    return blocks
