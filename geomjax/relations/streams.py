"""The few tokens that follow a prefix: their residual streams, forwards and backwards through chosen blocks.

The prefix's keys and values are constants here, since no earlier token depends on the subject. Blocks are taken one
at a time, so that one compiled program serves every layer. C counts the rows of a Jacobian that are taken together.
"""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.ledger import Stream
from geomjax.models import Tokens, Transformer
from geomjax.models.stack import Source
from geomjax.watching import run_block, watch_blocks


class Streams(NamedTuple):
    states: Float[Array, "L+1 B T D"]  # Layer 0 is the token embedding, and layer L precedes the final norm.
    first_input: Stream  # What block 1 reads: layer 0, plus any positions.

    def leaving(self, layer: int) -> Stream:
        """What the block after this layer reads."""
        return self.states[layer] if layer else self.first_input


compiled: Any = functools.partial(jax.jit, static_argnums=0)  # For a function of a model and arrays.


@compiled
def read_prefix(model: Transformer, params: Any, tokens: Tokens) -> Any:
    return model.apply(params, tokens, method="read_prefix")


@compiled
def read(model: Transformer, params: Any, prefix: Source | None, tokens: Tokens) -> Streams:
    embedding, blocks = watch_blocks(model, params, tokens, prefix=prefix)
    return Streams(jnp.concatenate([embedding[None], blocks.output]), blocks.input[0])


@compiled
def finish(model: Transformer, params: Any, prefix: Source, tokens: Tokens, x: Stream, layer: int) -> Stream:
    """The last block's output, if x is what leaves `layer`."""
    block = functools.partial(_block, model, params, prefix, tokens)
    return jax.lax.fori_loop(layer + 1, model.config.stack().layers + 1, block, x)


def jacobians(
    model: Transformer,
    params: Any,
    prefix: Source,
    tokens: Tokens,
    streams: Streams,
    layers: Collection[int],
    chunk: int,
) -> dict[int, Float[Array, "D D"]]:
    """J = do/ds at each of `layers`, in one reverse pass that stops at the lowest.

    `tokens` are one row without padding, from the subject's last token to the prompt's last. s is the state of the
    first of them, and o the last block's output at the last. `chunk` rows of J are carried at a time.
    """
    last, (_, _, length, width) = model.config.stack().layers, streams.states.shape
    rows: dict[int, list[Array]] = {layer: [] for layer in layers}
    for first in range(0, width, chunk):
        outputs_CD = jnp.eye(chunk, width, first, streams.states.dtype)
        gradients_C1TD = jnp.zeros((chunk, 1, length, width), outputs_CD.dtype).at[:, 0, -1].set(outputs_CD)
        for layer in range(last, min(layers) - 1, -1):
            if layer < last:
                gradients_C1TD = _back(model, params, prefix, tokens, streams.leaving(layer), layer + 1, gradients_C1TD)
            if layer in rows:
                rows[layer].append(gradients_C1TD[:, 0, 0])
        gradients_C1TD.block_until_ready()  # Or every chunk's memory might be claimed at once.
    return {layer: jnp.concatenate(rows.pop(layer))[:width] for layer in list(rows)}


@compiled
def _back(
    model: Transformer, params: Any, prefix: Source, tokens: Tokens, x: Stream, block: int, gradients: Array
) -> Float[Array, "C B T D"]:
    """From gradients at a block's output to those at its input x."""
    _, pull_back = jax.vjp(functools.partial(_block, model, params, prefix, tokens, block), x)
    return jax.vmap(pull_back)(gradients)[0]


def _block(model: Transformer, params: Any, prefix: Source, tokens: Tokens, number: Any, x: Stream) -> Stream:
    return run_block(model, params, x, tokens, number, prefix=prefix).output
