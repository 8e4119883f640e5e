"""Multi-head attention, for self- and cross-attention alike."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from geomjax.ledger import Branch, Stream
from geomjax.models.config import StackConfig
from geomjax.models.layers import Linear, Norm, widened
from geomjax.models.pages import PAGE, Pages
from geomjax.models.positions import rotate

LONGEST_WHOLE = 1024  # Queries. Longer rows attend a block at a time.
QUERY_BLOCK = 128
CAUSAL_BLOCK = 256  # Queries. In a causal row, each such block leaves out the keys after it.
_FEWEST_TOKENS = 4  # With no more than these, as in a + b =, calling a matrix product costs more than its arithmetic.


class KeysValues(NamedTuple):
    keys: Float[Array, "*L B G S C"]
    values: Float[Array, "*L B G S C"]


class View(NamedTuple):
    """What the queries of one layer may see, and where it lies."""

    visible: Bool[Array, "B T S"]
    query_positions: Int[Array, "B T"]
    key_positions: Int[Array, "B S"]
    score_bias: Float[Array, "B H T S"] | None = None
    frequencies: Float[Array, " P"] | None = None  # Rotary.
    is_triangular: bool = False  # The keys are the queries' own tokens, and no query sees a later column.


class Memory(NamedTuple):
    """The keys and values that a branch attends to, as any intervention left them."""

    parts: Sequence[KeysValues]  # Laid end to end, so a shared prefix is never copied or differentiated.
    unedited: Sequence[KeysValues] | None = None  # For the ledger, where an intervention changed them.
    pages: Pages | None = None  # The same again, in a form that is quicker to read.

    @classmethod
    def in_pages(cls, pages: Pages, view: View, layer: Int[Array, ""]) -> "Memory":
        """Under `jit` the pages are put end to end only if a site needs them so."""
        return cls([KeysValues(*pages.whole(layer, view.visible.shape[-1]))], pages=pages)


class _Mixing(NamedTuple):
    weights: Float[Array, "B H T S"]
    values: list[Array]
    attend: Callable[..., Array]  # Mixes other values under those weights.
    mixed: Float[Array, "B H T C"]


class Sites(NamedTuple):
    """Each takes the fields of a site that attention knows, and returns the value to go on with."""

    queries: Callable[[Array], Array]
    weights: Callable[..., Array]
    heads: Callable[..., Array]


def behind(view: View) -> Int[Array, "B T S"]:
    """How many positions each key lies before each query."""
    return view.query_positions[:, :, None] - view.key_positions[:, None, :]


def masked_softmax(scores: Array, visible: Array) -> Array:
    """Hidden keys weigh exactly 0 however low the real scores are, also in a row that sees nothing."""
    # On a CPU, XLA would compute `visible` anew for every head in every loop that reads it, but not a root.
    return _softmax_or_zeros(widened(scores), jnp.sqrt(visible.astype(jnp.float32))).astype(scores.dtype)


@jax.custom_jvp
def _softmax_or_zeros(scores: Array, visible: Array) -> Array:
    scores = jnp.where(visible > 0.5, scores, -jnp.inf)
    highest = jnp.maximum(scores.max(-1, keepdims=True), jnp.finfo(scores.dtype).min)
    weights = jnp.exp(scores - highest)
    # The highest score weighs 1, so only a row that sees nothing has less.
    return weights * (1 / jnp.maximum(weights.sum(-1, keepdims=True), 1))


@_softmax_or_zeros.defjvp
def _softmax_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """From the weights alone, so a backward pass keeps nothing else, not even the mask."""
    weights = _softmax_or_zeros(*primals)
    weighted = weights * tangents[0]
    return weights, weighted - weights * weighted.sum(-1, keepdims=True)


class Attention(nn.Module):
    config: StackConfig
    kind: str

    def setup(self) -> None:
        config = self.config
        project = functools.partial(Linear, config, config.width, use_bias=config.query_key_value_bias)
        self.query = project(config.heads * config.head_width)
        self.key = project(config.groups * config.head_width)
        self.value = project(config.groups * config.head_width)
        self.output = Linear(config, config.heads * config.head_width, config.width, config.attention_output_bias)
        if config.query_key_norm:
            self.query_norm, self.key_norm = Norm(config), Norm(config)

    def project(self, x: Stream) -> KeysValues:
        """The keys and values of x, before any rotation."""
        keys = self._split_heads(self.key(x))
        if self.config.query_key_norm:
            keys, _ = self.key_norm(keys)
        return KeysValues(keys, self._split_heads(self.value(x)))

    def with_positions(self, keys_values: KeysValues, view: View) -> KeysValues:
        return keys_values._replace(keys=self._rotated(keys_values.keys, view))

    def __call__(self, x: Stream, memory: Memory, view: View, layer: Int[Array, ""], sites: Sites) -> Branch:
        """The ledger is shown the branch as it would be unedited, and apart from that, what the sites changed."""
        config, queries_BHTC = self.config, self._queries(x)
        edited_queries_BHTC = sites.queries(queries_BHTC)
        edited = unedited = self._mixing(edited_queries_BHTC, memory, view, layer)
        if edited_queries_BHTC is not queries_BHTC or memory.unedited:
            unedited = self._mixing(queries_BHTC, Memory(memory.unedited or memory.parts), view, layer)
        _, values, attend, mixed_BHTC = unedited

        def project(x_BHTC: Array) -> Stream:
            return self.output.linear(self._join_heads(x_BHTC))

        def mix(weights_BHTS: Array) -> Float[Array, "B H T C"]:
            return self._mix(weights_BHTS, *edited.values)

        edited_BHTS = sites.weights(value=edited.weights, visible=view.visible, key_positions=view.key_positions)
        edited_BHTC = sites.heads(
            value=edited.mixed if edited_BHTS is edited.weights else mix(edited_BHTS),
            weights=edited_BHTS,
            mix=mix,
            project=project,
        )
        joined = self._join_heads(edited_BHTC)

        def by_head() -> Float[Array, "H B T D"]:
            kernel_HCD = self.output.kernel.reshape(config.heads, config.head_width, config.width)
            return jnp.einsum("bhtc,hcd->hbtd", mixed_BHTC - self._value_bias(), kernel_HCD)

        def from_position(position: Int[Array, ""]) -> Stream:
            unbiased_BGSC = jnp.concatenate(values, 2) - self.value.bias.reshape(config.groups, 1, config.head_width)
            return project(attend(unbiased_BGSC * (view.key_positions == position)[:, None, :, None]))

        def linear(z: Stream) -> Stream:
            return project(attend(self._split_heads(self.value.linear(z))))

        return Branch(
            kind=self.kind,
            layer=layer,
            input=x,
            output=self.output(joined),
            constant=self._constant(),
            linear=linear if self.kind == "self_attention" else None,
            linear_in_source=None if self.kind == "self_attention" else linear,
            by_head=by_head,
            from_position=from_position,
            hidden=joined,
            change=None if edited_BHTC is mixed_BHTC else project(edited_BHTC - mixed_BHTC),
        )

    def _mixing(self, queries_BHTC: Array, memory: Memory, view: View, layer: Int[Array, ""]) -> _Mixing:
        scale = self.config.attention_scale or self.config.head_width**-0.5
        queries_BHTC = self._rotated(queries_BHTC, view) * scale
        keys, values = [part.keys for part in memory.parts], [part.values for part in memory.parts]
        if view.is_triangular and CAUSAL_BLOCK < queries_BHTC.shape[2] <= LONGEST_WHOLE:
            return self._causal_mixing(queries_BHTC, memory.parts[0], view)
        weights_BHTS = self._weights(queries_BHTC, keys, view.visible, view.score_bias)

        def attend(*values_BGSC: Array) -> Float[Array, "B H T C"]:
            """In a long row this leaves the whole weights unused, and so uncomputed, unless a site reads them."""
            if queries_BHTC.shape[2] > LONGEST_WHOLE:
                return self._attend_in_blocks(queries_BHTC, keys, values_BGSC, view)
            return self._mix(weights_BHTS, *values_BGSC)

        if memory.pages is None:
            return _Mixing(weights_BHTS, values, attend, attend(*values))
        # A GPU would wait for the host at every turn of a loop whose count is traced, so it reads all the pages.
        over_pages = functools.partial(self._over_pages, queries_BHTC, memory.pages, view, layer)
        mixed_BHTC = jax.lax.platform_dependent(cpu=over_pages, default=lambda: attend(*values))
        return _Mixing(weights_BHTS, values, attend, mixed_BHTC)

    def _causal_mixing(self, queries_BHTC: Array, own: KeysValues, view: View) -> _Mixing:
        """The whole weights are put together only if a site reads them."""
        length = queries_BHTC.shape[2]

        def weights_from(first: int) -> Array:
            end = first + CAUSAL_BLOCK
            seen = jax.tree.map(lambda x: x[..., first:end, :end], (view.visible, view.score_bias))
            return self._weights(queries_BHTC[:, :, first:end], [own.keys[:, :, :end]], *seen)

        blocks = list(map(weights_from, range(0, length, CAUSAL_BLOCK)))

        def attend(values_BGSC: Array) -> Float[Array, "B H T C"]:
            return jnp.concatenate([self._mix(block, values_BGSC[:, :, : block.shape[3]]) for block in blocks], 2)

        whole = [jnp.pad(block, [(0, 0)] * 3 + [(0, length - block.shape[3])]) for block in blocks]
        return _Mixing(jnp.concatenate(whole, 2), [own.values], attend, attend(own.values))

    def _over_pages(self, queries_BHTC: Array, pages: Pages, view: View, layer: Int[Array, ""]) -> Array:
        """The heads' outputs, a page at a time. The softmax is rescaled as higher scores turn up: no weights remain."""
        mixed_BHTC = jnp.zeros_like(widened(queries_BHTC))
        lowest = jnp.finfo(mixed_BHTC.dtype).min

        def add_page(number: Array, so_far: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            mixed_BHTC, total_BHT1, highest_BHT1 = so_far
            keys_BGCP, values_BGPC = pages.read(layer, number)
            of_page = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=number * PAGE, slice_size=PAGE, axis=-1
            )
            scores_BHTP = widened(self._per_group("bgtc,bgcs->bgts", queries_BHTC, keys_BGCP))
            if view.score_bias is not None:
                scores_BHTP += of_page(view.score_bias)
            scores_BHTP = jnp.where(of_page(view.visible)[:, None], scores_BHTP, -jnp.inf)
            higher_BHT1 = jnp.maximum(highest_BHT1, scores_BHTP.max(-1, keepdims=True))
            weights_BHTP, kept_BHT1 = jnp.exp(scores_BHTP - higher_BHT1), jnp.exp(highest_BHT1 - higher_BHT1)
            return (
                kept_BHT1 * mixed_BHTC + self._mix(weights_BHTP.astype(queries_BHTC.dtype), values_BGPC),
                kept_BHT1 * total_BHT1 + weights_BHTP.sum(-1, keepdims=True),
                higher_BHT1,
            )

        nothing = (mixed_BHTC, mixed_BHTC[..., :1], mixed_BHTC[..., :1] + lowest)
        mixed_BHTC, total_BHT1, _ = jax.lax.fori_loop(jnp.int32(0), pages.in_use, add_page, nothing)
        # The highest score weighs 1, so only a row that sees nothing has less.
        return (mixed_BHTC / jnp.maximum(total_BHT1, 1)).astype(queries_BHTC.dtype)

    def _value_bias(self) -> Float[Array, "H 1 C"]:
        config = self.config
        return jnp.repeat(self.value.bias.reshape(config.groups, 1, -1), config.heads // config.groups, axis=0)

    def _constant(self) -> Float[Array, " D"]:
        """What the biases add to the output, since the weights sum to 1."""
        return self.output(self._value_bias().reshape(-1))

    def _queries(self, x: Stream) -> Float[Array, "B H T C"]:
        queries_BHTC = self._split_heads(self.query(x))
        return self.query_norm(queries_BHTC)[0] if self.config.query_key_norm else queries_BHTC

    def _weights(
        self, queries_BHTC: Array, keys: Sequence[Array], visible_BTS: Array, bias_BHTS: Array | None
    ) -> Float[Array, "B H T S"]:
        scores_BHTS = jnp.concatenate([self._per_group("bgtc,bgsc->bgts", queries_BHTC, part) for part in keys], -1)
        return masked_softmax(scores_BHTS if bias_BHTS is None else scores_BHTS + bias_BHTS, visible_BTS[:, None])

    def _attend_in_blocks(
        self, queries_BHTC: Array, keys: Sequence[Array], values: Sequence[Array], view: View
    ) -> Float[Array, "B H T C"]:
        def add_block(number: Array, mixed_BHTC: Array) -> Array:
            # JAX moves a slice back to fit, so the last block overlaps the one before.
            first = number * QUERY_BLOCK
            block = jax.tree.map(
                lambda x: jax.lax.dynamic_slice_in_dim(x, first, QUERY_BLOCK, x.ndim - 2),
                (queries_BHTC, view.visible, view.score_bias),
            )
            mixed = self._mix(self._weights(block[0], keys, *block[1:]), *values)
            return jax.lax.dynamic_update_slice_in_dim(mixed_BHTC, mixed, first, 2)

        blocks = -(-queries_BHTC.shape[2] // QUERY_BLOCK)
        return jax.lax.fori_loop(0, blocks, add_block, jnp.zeros_like(queries_BHTC))

    def _mix(self, weights_BHTS: Array, *values_BGSC: Array) -> Float[Array, "B H T C"]:
        ends = list(itertools.accumulate(part.shape[2] for part in values_BGSC))
        shares = jnp.split(weights_BHTS, ends[:-1], -1) if len(ends) > 1 else [weights_BHTS]
        mix_part = functools.partial(self._per_group, "bgts,bgsc->bgtc")
        return functools.reduce(operator.add, map(mix_part, shares, values_BGSC))

    def _per_group(self, subscripts: str, per_head: Array, per_group: Array) -> Array:
        """Head h meets key-value head h // R: the R heads of a group pass as R times as many queries."""
        rows, heads, length, last = per_head.shape
        per_group = jnp.broadcast_to(per_group, (rows, *per_group.shape[1:]))
        grouped = per_head.reshape(rows, self.config.groups, -1, last)
        if max(length, per_group.shape[subscripts.split(",")[1].index("s")]) > _FEWEST_TOKENS:
            return jnp.einsum(subscripts, grouped, per_group).reshape(rows, heads, length, -1)
        if subscripts == "bgtc,bgsc->bgts":
            product = (widened(grouped)[:, :, :, None] * per_group[:, :, None]).sum(-1)
        else:
            product = (widened(grouped)[..., None] * per_group[:, :, None]).sum(-2)
        return product.astype(jnp.result_type(grouped, per_group)).reshape(rows, heads, length, -1)

    def _rotated(self, x_BHTC: Array, view: View) -> Array:
        if self.config.rotary is None or view.frequencies is None:
            return x_BHTC
        return rotate(x_BHTC, view.query_positions, view.frequencies, self.config.rotary.interleaved)

    def _split_heads(self, x: Array) -> Float[Array, "B H T C"]:
        return x.reshape(*x.shape[:2], -1, self.config.head_width).swapaxes(1, 2)

    def _join_heads(self, x_BHTC: Array) -> Array:
        return x_BHTC.swapaxes(1, 2).reshape(x_BHTC.shape[0], x_BHTC.shape[2], -1)
