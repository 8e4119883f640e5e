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


class Sites(NamedTuple):
    """Each takes the fields of a site that attention knows, and returns the value to go on with."""

    weights: Callable[..., Array]
    heads: Callable[..., Array]


def behind(view: View) -> Int[Array, "B T S"]:
    """How many positions each key lies before each query."""
    return view.query_positions[:, :, None] - view.key_positions[:, None, :]


def masked_softmax(scores: Array, visible: Array) -> Array:
    """Hidden keys weigh exactly 0 however low the real scores are, also in a row that sees nothing."""
    wide = widened(scores)
    weights = jax.nn.softmax(jnp.where(visible, wide, jnp.finfo(wide.dtype).min))
    return jnp.where(visible, weights, 0).astype(scores.dtype)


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

    def project(self, x: Stream, view: View | None = None) -> KeysValues:
        """The keys and values of x."""
        keys = self._split_heads(self.key(x))
        if self.config.query_key_norm:
            keys, _ = self.key_norm(keys)
        return KeysValues(self._rotated(keys, view), self._split_heads(self.value(x)))

    def __call__(
        self, x: Stream, keys_values: Sequence[KeysValues], view: View, layer: Int[Array, ""], sites: Sites
    ) -> Branch:
        """`keys_values` comes in parts laid end to end, so a shared prefix is never copied or differentiated."""
        config, queries_BHTC = self.config, self._queries(x, view)
        keys, values = [part.keys for part in keys_values], [part.values for part in keys_values]
        weights_BHTS = self._weights(queries_BHTC, keys, view.visible, view.score_bias)

        def attend(*values_BGSC: Array) -> Float[Array, "B H T C"]:
            """In a long row this leaves the whole weights unused, and so uncomputed, unless a site reads them."""
            if x.shape[1] > LONGEST_WHOLE:
                return self._attend_in_blocks(queries_BHTC, keys, values_BGSC, view)
            return self._mix(weights_BHTS, *values_BGSC)

        def project(x_BHTC: Array) -> Stream:
            return self.output.linear(self._join_heads(x_BHTC))

        mixed_BHTC = attend(*values)
        edited_BHTS = sites.weights(value=weights_BHTS, visible=view.visible, key_positions=view.key_positions)
        edited_BHTC = sites.heads(
            value=mixed_BHTC if edited_BHTS is weights_BHTS else self._mix(edited_BHTS, *values),
            weights=edited_BHTS,
            mix=lambda weights_BHTS: self._mix(weights_BHTS, *values),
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
            by_head=by_head,
            from_position=from_position,
            hidden=joined,
            change=None if edited_BHTC is mixed_BHTC else project(edited_BHTC - mixed_BHTC),
        )

    def over_pages(self, x: Stream, pages: Pages, view: View, layer: Int[Array, ""]) -> Branch:
        """The same output, a page at a time. The softmax is rescaled as higher scores turn up, so no weights remain."""
        queries_BHTC = self._queries(x, view)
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
                kept_BHT1 * mixed_BHTC + self._mix(weights_BHTP.astype(x.dtype), values_BGPC),
                kept_BHT1 * total_BHT1 + weights_BHTP.sum(-1, keepdims=True),
                higher_BHT1,
            )

        nothing = (mixed_BHTC, mixed_BHTC[..., :1], mixed_BHTC[..., :1] + lowest)
        mixed_BHTC, total_BHT1, _ = jax.lax.fori_loop(jnp.int32(0), pages.in_use, add_page, nothing)
        # The highest score weighs 1, so only a row that sees nothing has less.
        joined = self._join_heads(mixed_BHTC / jnp.maximum(total_BHT1, 1)).astype(x.dtype)
        return Branch(kind=self.kind, layer=layer, input=x, output=self.output(joined), constant=self._constant())

    def _value_bias(self) -> Float[Array, "H 1 C"]:
        config = self.config
        return jnp.repeat(self.value.bias.reshape(config.groups, 1, -1), config.heads // config.groups, axis=0)

    def _constant(self) -> Float[Array, " D"]:
        """What the biases add to the output, since the weights sum to 1."""
        return self.output(self._value_bias().reshape(-1))

    def _queries(self, x: Stream, view: View) -> Float[Array, "B H T C"]:
        config = self.config
        queries_BHTC = self._split_heads(self.query(x))
        if config.query_key_norm:
            queries_BHTC, _ = self.query_norm(queries_BHTC)
        return self._rotated(queries_BHTC, view) * (config.attention_scale or config.head_width**-0.5)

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
        product = jnp.einsum(subscripts, per_head.reshape(rows, self.config.groups, -1, last), per_group)
        return product.reshape(rows, heads, length, -1)

    def _rotated(self, x_BHTC: Array, view: View | None) -> Array:
        if self.config.rotary is None or view is None or view.frequencies is None:
            return x_BHTC
        return rotate(x_BHTC, view.query_positions, view.frequencies, self.config.rotary.interleaved)

    def _split_heads(self, x: Array) -> Float[Array, "B H T C"]:
        return x.reshape(*x.shape[:2], -1, self.config.head_width).swapaxes(1, 2)

    def _join_heads(self, x_BHTC: Array) -> Array:
        return x_BHTC.swapaxes(1, 2).reshape(x_BHTC.shape[0], x_BHTC.shape[2], -1)
