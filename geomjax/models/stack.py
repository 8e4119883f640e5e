"""An encoder or a decoder: an embedding, then blocks scanned over a layer axis."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from geomjax.errors import InputError
from geomjax.ledger import Ledger, Stream

from .attention import KeysValues, View
from .block import Block, Surroundings, normalise
from .cache import Cache
from .config import StackConfig
from .inputs import Tokens, same_sequence
from .layers import Norm, dropout, weight_initializer, widened
from .positions import relative_buckets, sinusoids

# A scan keeps compile time flat in depth, but on a CPU it copies what the backward pass needs.
_DEEPEST_UNROLLED = 2


class Source(NamedTuple):
    """An encoded source, as each of the decoder's layers reads it."""

    tokens: Tokens
    offered: KeysValues


class StackOutput(NamedTuple):
    embedding: Stream  # The last layer.
    layers: Any  # What the ledger read at layers 0 to L, stacked.
    cache: Cache | None


class Stack(nn.Module):
    config: StackConfig
    causal: bool
    attends_to_source: bool = False
    dropout_rate: float = 0.0

    def setup(self) -> None:
        config, initial = self.config, weight_initializer(self.config)
        self.token_embedding = self.param("token_embedding", initial, (config.vocabulary_size, config.width))
        if config.absolute_positions == "learned":
            shape = (config.max_positions, config.width)
            self.position_embedding = self.param("position_embedding", initial, shape)
        if config.token_types:
            self.type_embedding = self.param("type_embedding", initial, (config.token_types, config.width))
        if config.relative_bias:
            shape = (config.relative_bias.buckets, config.heads)
            self.relative_bias = self.param("relative_bias", initial, shape)
        self.embedding_norm, self.final_norm = Norm(config), Norm(config)
        # Only `init` runs the initialiser: Flax would trace it again at every call, to check shapes.
        known = self.has_variable("params", "blocks")
        self.blocks = self.get_variable("params", "blocks") if known else self.param("blocks", self._init_blocks)

    def __call__(
        self,
        tokens: Tokens,
        ledger: Ledger,
        source: Source | None = None,
        cache: Cache | None = None,
        dropout_key: Array | None = None,
    ) -> StackOutput:
        config, block = self.config, self._block()
        if ledger.scheme is not None and (dropout_key is not None or cache is not None):
            raise InputError("terms are defined only for whole sequences, without dropout.")

        def key_of(layer: Array | int) -> Array | None:
            return None if dropout_key is None else jax.random.fold_in(dropout_key, layer)

        x = self._embed(tokens)
        ledger = ledger.opened(x, jnp.asarray(tokens.positions))
        if config.embedding_norm:
            x, ledger = normalise(self.embedding_norm, x, ledger)
        x = dropout(x, self.dropout_rate, key_of(0))
        first = ledger.read(x)

        cache = cache and cache.with_positions(jnp.asarray(tokens.positions))
        view = self._view(tokens, cache)
        source_view = source and View(same_sequence(tokens, source.tokens), *_positions(tokens, source.tokens))

        def run_block(carry: tuple[Stream, Ledger, Cache | None], this_layer: Any) -> tuple[Any, Any]:
            layer, params, offered = this_layer
            seen = source_view and (offered, source_view)
            around = Surroundings(layer, self._narrow(view, layer, x.dtype), seen, key_of(layer))
            result: Any = block.apply({"params": params}, *carry, around)
            return result, result[1].read(result[0])

        per_layer = (jnp.arange(1, config.layers + 1), self.blocks, source and source.offered)
        unroll = config.layers <= _DEEPEST_UNROLLED
        (x, ledger, cache), layers = jax.lax.scan(run_block, (x, ledger, cache), per_layer, unroll=unroll)
        if config.final_norm:
            x, ledger = normalise(self.final_norm, x, ledger)
            layers = jax.tree.map(lambda rest, last: rest.at[-1].set(last), layers, ledger.read(x))
        layers = jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), first, layers)
        return StackOutput(x, layers, cache)

    def read_source(self, tokens: Tokens, encoded: Stream) -> Source:
        def project(params: Any) -> Any:
            return self._block().apply({"params": params}, encoded, method=Block.project_source)

        unroll = self.config.layers <= _DEEPEST_UNROLLED
        _, offered = jax.lax.scan(lambda _, params: (None, project(params)), None, self.blocks, unroll=unroll)
        return Source(tokens, offered)

    def _embed(self, tokens: Tokens) -> Stream:
        config = self.config
        # `take` gives NaN for an id or a position beyond its table, where indexing would quietly clamp it.
        x = jnp.take(self.token_embedding, tokens.ids * tokens.mask, axis=0) * config.embedding_scale
        if config.absolute_positions == "learned":
            x += jnp.take(self.position_embedding, tokens.positions, axis=0)
        elif config.absolute_positions == "sinusoidal" and config.max_positions:
            table = jnp.asarray(sinusoids(config.max_positions, config.width), x.dtype)
            x += jnp.take(table, tokens.positions, axis=0)
        if config.token_types:
            types = jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            x += jnp.take(self.type_embedding, types, axis=0)
        return x.astype(jax.tree.leaves(self.blocks)[0].dtype)

    def _view(self, tokens: Tokens, cache: Cache | None) -> View:
        """What self-attention sees in a layer without a window."""
        if cache is None:
            view = View(same_sequence(tokens, tokens), *_positions(tokens, tokens))
        else:
            view = View(cache.ancestors, jnp.asarray(tokens.positions), cache.positions)
        if self.causal:
            view = view._replace(visible=view.visible & (_behind(view) >= 0))
        if self.config.relative_bias:
            buckets = relative_buckets(_behind(view), self.config.relative_bias, self.causal)
            view = view._replace(score_bias=jnp.take(self.relative_bias, buckets, axis=0).transpose(0, 3, 1, 2))
        return view

    def _narrow(self, view: View, layer: Int[Array, ""], dtype: Any) -> View:
        """Adds what may differ by layer: the window and the rotary frequencies."""
        config = self.config
        windowed = jnp.isin(layer, np.array(config.windowed_layers, int))
        if config.windowed_layers and config.window:
            view = view._replace(visible=view.visible & ~(windowed & (abs(_behind(view)) >= config.window)))
        if config.rotary:
            wide = widened(jnp.zeros((), dtype)).dtype
            near, far = (config.windowed_rotary or config.rotary).frequencies, config.rotary.frequencies
            view = view._replace(frequencies=jnp.where(windowed, jnp.array(near, wide), jnp.array(far, wide)))
        return view

    def _block(self) -> Block:
        return Block(self.config, self.attends_to_source, self.dropout_rate, parent=None)

    def _init_blocks(self, key: Array) -> Any:
        x, zero = jnp.zeros((1, 1, self.config.width)), jnp.zeros((1, 1), int)
        view = View(jnp.ones((1, 1, 1), bool), zero, zero)

        def touch_every_weight(block: Block) -> None:
            source = (block.project_source(x), view) if self.attends_to_source else None
            block(x, Ledger(), None, Surroundings(jnp.int32(1), view, source))

        def init(key: Array) -> Any:
            return self._block().init(key, method=touch_every_weight)["params"]

        return jax.vmap(init)(jax.random.split(key, self.config.layers))


def _positions(queries: Tokens, keys: Tokens) -> tuple[Array, Array]:
    return jnp.asarray(queries.positions), jnp.asarray(keys.positions)


def _behind(view: View) -> Int[Array, "B T S"]:
    """How many positions each key lies before each query."""
    return view.query_positions[:, :, None] - view.key_positions[:, None, :]
