"""An encoder or a decoder: an embedding, then blocks scanned over a layer axis."""

from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geomjax.errors import InputError
from geomjax.ledger import Ledger, Stream
from geomjax.models.attention import KeysValues, View, behind
from geomjax.models.block import Block, BlockContext, BlockOutput, normalise
from geomjax.models.cache import Cache
from geomjax.models.config import StackConfig
from geomjax.models.inputs import Tokens, same_sequence
from geomjax.models.layers import Norm, dropout, dropout_masks, weight_initializer, widened
from geomjax.models.pages import PagedCache, Pages
from geomjax.models.positions import relative_buckets, sinusoids
from geomjax.models.sites import Intervention, State
from geomjax.precision import dtype_of

# A scan keeps compile time flat in depth, but on a CPU it copies what the backward pass needs.
_DEEPEST_UNROLLED = 2

# Within `with rematerialising(True)`, a gradient keeps only each block's input, and computes the rest again.
rematerialising = jax.make_user_context(default_value=False)


class Source(NamedTuple):
    """Tokens already read, with each layer's keys and values: an encoded source, or a prefix of the same stack."""

    tokens: Tokens
    keys_values: KeysValues


class PagedSource(NamedTuple):
    """An encoded source, as beam search holds it."""

    tokens: Tokens
    pages: Pages


class Context(NamedTuple):
    """All that a stack reads besides its tokens."""

    source: Source | PagedSource | None = None
    prefix: Source | None = None
    cache: Cache | PagedCache | None = None
    intervention: Intervention | None = None
    dropout_key: Array | None = None


class StackOutput(NamedTuple):
    """What a stack gives. Under `jit`, the fields that go unused cost nothing."""

    embedding: Stream  # The last layer, after any final norm.
    layers: Any  # For each of the ledger's schemes, what it read at layers 0 to L, stacked.
    cache: Cache | PagedCache | None
    state: Stream  # The last layer, before any final norm.
    readings: dict[str, Any]  # What the intervention read, by site.
    keys_values: KeysValues


class Stack(nn.Module):
    config: StackConfig
    causal: bool
    attends_to_source: bool = False
    dropout_rate: float = 0.0
    always_scan: bool = False
    widens: bool = False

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

    def __call__(self, tokens: Tokens, ledger: Ledger, context: Context) -> StackOutput:
        if ledger.schemes and any(x is not None for x in (context.dropout_key, context.cache, context.prefix)):
            raise InputError(
                "terms are defined only for whole sequences, without dropout. Take them in a call without dropout_key."
            )
        token_embedding = self._embed(tokens)
        x = self._with_positions(token_embedding, tokens)
        ledger = ledger.opened(x, jnp.asarray(tokens.positions))
        if self.config.embedding_norm:
            x, ledger = normalise(self.embedding_norm, x, ledger)
        first = State(layer=jnp.int32(0), tokens=tokens, value=x, before=token_embedding.astype(x.dtype))
        edited, first_reading = (context.intervention or Intervention()).at_state(first)
        x, ledger = edited, ledger.through_edit(x, edited)
        x = dropout(x, self.dropout_rate, *dropout_masks(self.dropout_rate, context.dropout_key, x.shape, 1))
        output = self.through(x, tokens, ledger, context)
        readings = output.readings | {"state": _prepend(first_reading, output.readings["state"])}
        return output._replace(layers=_prepend(ledger.read(x), output.layers), readings=readings)

    def through(
        self, x: Stream, tokens: Tokens, ledger: Ledger, context: Context, layers: Int[Array, " N"] | None = None
    ) -> StackOutput:
        """Passes x through the blocks with these numbers, by default all."""
        block, source, prefix = self._block(), context.source, context.prefix
        cache = context.cache and context.cache.with_positions(jnp.asarray(tokens.positions))
        view = self._view(tokens, cache, prefix)
        source_view = source and View(same_sequence(tokens, source.tokens), *_positions(tokens, source.tokens))
        intervention = context.intervention or Intervention()

        def run_block(carry: tuple[Stream, Ledger, Cache | PagedCache | None], this_layer: Any) -> tuple[Any, Any]:
            layer, params, from_source, from_prefix = this_layer
            if isinstance(source, PagedSource):
                from_source = source.pages  # Whole: taking one layer's out would copy them.
            seen = source and source_view and (from_source, source_view, source.tokens)
            narrowed = self._narrow(view, layer, x.dtype)
            around = BlockContext(layer, tokens, narrowed, seen, from_prefix, intervention, _key_of(context, layer))
            out = cast(BlockOutput, block.apply({"params": self._used(params)}, *carry, around))
            return (out.stream, out.ledger, out.cache), (out.ledger.read(out.stream), out.readings, out.keys_values)

        numbers = jnp.arange(1, self.config.layers + 1)
        of_source = source.keys_values if isinstance(source, Source) else None
        per_layer = (numbers, self.blocks, of_source, prefix and prefix.keys_values)
        if layers is not None:
            per_layer = jax.tree.map(lambda every: jnp.asarray(every)[layers - 1], per_layer)
        unroll = len(per_layer[0]) <= _DEEPEST_UNROLLED and not self.always_scan
        each: Any = run_block
        if rematerialising.value:  # In a loop, the compiler cannot merge the second pass with the first.
            each, unroll = jax.checkpoint(run_block, prevent_cse=False), False
        carry, (read, readings, keys_values) = jax.lax.scan(each, (x, ledger, cache), per_layer, unroll=unroll)
        state, ledger, cache = carry
        embedding = state
        if self.config.final_norm:
            embedding, ledger = normalise(self.final_norm, state, ledger)
            read = jax.tree.map(lambda rest, last: rest.at[-1].set(last), read, ledger.read(embedding))
        return StackOutput(embedding, read, cache, state, readings, keys_values)

    def finish(self, state: Float[Array, "... D"]) -> Float[Array, "... D"]:
        return self.final_norm(state)[0] if self.config.final_norm else state

    def project_source(self, encoded: Stream) -> KeysValues:
        """Every layer's keys and values for cross-attention."""

        def project(params: Any) -> Any:
            return self._block().apply({"params": self._used(params)}, encoded, method=Block.project_source)

        unroll = self.config.layers <= _DEEPEST_UNROLLED and not self.always_scan
        _, keys_values = jax.lax.scan(lambda _, params: (None, project(params)), None, self.blocks, unroll=unroll)
        return keys_values

    def _embed(self, tokens: Tokens) -> Stream:
        # `take` gives NaN for an id or a position beyond its table, where indexing would quietly clamp it.
        x = jnp.take(self.token_embedding, tokens.ids * tokens.mask, axis=0)
        return self._used(x) * self.config.embedding_scale

    def _with_positions(self, x: Stream, tokens: Tokens) -> Stream:
        config = self.config
        if config.absolute_positions == "learned":
            x += jnp.take(self.position_embedding, tokens.positions, axis=0)
        elif config.absolute_positions == "sinusoidal" and config.max_positions:
            table = jnp.asarray(sinusoids(config.max_positions, config.width), x.dtype)
            x += jnp.take(table, tokens.positions, axis=0)
        if config.token_types:
            types = jnp.zeros_like(tokens.ids) if tokens.types is None else tokens.types
            x += jnp.take(self.type_embedding, types, axis=0)
        return x if self.widens else x.astype(dtype_of(self.blocks))

    def _used(self, weights: Any) -> Any:
        """The weights in the type that the model computes in. Inside the scan, that widens one layer at a time."""
        return jax.tree.map(widened, weights) if self.widens else weights

    def _view(self, tokens: Tokens, cache: Cache | PagedCache | None, prefix: Source | None) -> View:
        """What self-attention sees in a layer without a window."""
        if cache is None:
            view = View(same_sequence(tokens, tokens), *_positions(tokens, tokens))
        else:
            view = View(cache.ancestors, jnp.asarray(tokens.positions), cache.positions)
        if prefix is not None:
            view = _after_prefix(view, prefix.tokens)
        if self.causal and cache is None and prefix is None:
            view = view._replace(visible=jnp.tril(view.visible), is_triangular=True)
        elif self.causal:
            view = view._replace(visible=view.visible & (behind(view) >= 0))
        if self.config.relative_bias:
            buckets = relative_buckets(behind(view), self.config.relative_bias, self.causal)
            view = view._replace(score_bias=jnp.take(self.relative_bias, buckets, axis=0).transpose(0, 3, 1, 2))
        return view

    def _narrow(self, view: View, layer: Int[Array, ""], dtype: Any) -> View:
        """Adds what may differ by layer: the window and the rotary frequencies."""
        config = self.config
        windowed = jnp.isin(layer, np.array(config.windowed_layers, int))
        if config.windowed_layers and config.window:
            view = view._replace(visible=view.visible & ~(windowed & (abs(behind(view)) >= config.window)))
        if config.rotary:
            wide = widened(jnp.zeros((), dtype)).dtype
            near, far = (config.windowed_rotary or config.rotary).frequencies, config.rotary.frequencies
            view = view._replace(frequencies=jnp.where(windowed, jnp.array(near, wide), jnp.array(far, wide)))
        return view

    def _block(self) -> Block:
        return Block(self.config, self.attends_to_source, self.dropout_rate, parent=None)

    def _init_blocks(self, key: Array) -> Any:
        x, zero = jnp.zeros((1, 1, self.config.width)), jnp.zeros((1, 1), int)
        view, tokens = View(jnp.ones((1, 1, 1), bool), zero, zero), Tokens(zero, zero, zero)

        def touch_every_weight(block: Block) -> None:
            source = (block.project_source(x), view, tokens) if self.attends_to_source else None
            block(x, Ledger(), None, BlockContext(jnp.int32(1), tokens, view, source))

        def init(key: Array) -> Any:
            return self._block().init(key, method=touch_every_weight)["params"]

        return jax.vmap(init)(jax.random.split(key, self.config.layers))


def _positions(queries: Tokens, keys: Tokens) -> tuple[Array, Array]:
    return jnp.asarray(queries.positions), jnp.asarray(keys.positions)


def _after_prefix(view: View, prefix: Tokens) -> View:
    """Every token also sees the real tokens of the prefix, which has one row for all, or one for each."""
    rows, length = view.query_positions.shape
    visible = jnp.broadcast_to(prefix.mask[:, None], (rows, length, prefix.ids.shape[1]))
    positions = jnp.broadcast_to(prefix.positions, (rows, prefix.ids.shape[1]))
    return view._replace(
        visible=jnp.concatenate([visible, view.visible], -1),
        key_positions=jnp.concatenate([positions, view.key_positions], -1),
    )


def _key_of(context: Context, layer: Array) -> Array | None:
    """Layers count from 1. The embedding's mask has the number 0."""
    return None if context.dropout_key is None else jax.random.fold_in(context.dropout_key, layer)


def _prepend(first: Any, rest: Any) -> Any:
    return jax.tree.map(lambda first, rest: jnp.concatenate([first[None], rest]), first, rest)
