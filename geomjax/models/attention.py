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
        self,
        x: Stream,
        keys_values: Sequence[KeysValues],
        view: View,
        layer: Int[Array, ""],
        visit: Callable[..., Array] | None = None,
    ) -> Branch:
        """`keys_values` comes in parts laid end to end, so a shared prefix is never copied or differentiated."""
        config = self.config
        weights_BHTS = self._weights(x, [part.keys for part in keys_values], view)
        values = [part.values for part in keys_values]
        mixed_BHTC = self._mix(weights_BHTS, *values)
        if visit is not None:
            mixed_BHTC = visit(
                value=mixed_BHTC,
                weights=weights_BHTS,
                diagonal=(view.visible & (behind(view) == 0))[:, None],
                mix=lambda weights_BHTS: self._mix(weights_BHTS, *values),
                project=lambda x_BHTC: self.output.linear(self._join_heads(x_BHTC)),
            )
        joined = self._join_heads(mixed_BHTC)

        value_bias_G1C = self.value.bias.reshape(config.groups, 1, config.head_width)

        def send(weights_BHTS: Array, values_BGSC: Array) -> Stream:
            return self.output.linear(self._join_heads(self._mix(weights_BHTS, values_BGSC)))

        def by_head() -> Float[Array, "H B T D"]:
            kernel_HCD = self.output.kernel.reshape(config.heads, config.head_width, config.width)
            return jnp.einsum("bhtc,hcd->hbtd", mixed_BHTC - self._value_bias(), kernel_HCD)

        def from_position(position: Int[Array, ""]) -> Stream:
            chosen_B11S = (view.key_positions == position)[:, None, None, :]
            return send(weights_BHTS * chosen_B11S, jnp.concatenate(values, 2) - value_bias_G1C)

        def linear(z: Stream) -> Stream:
            return send(weights_BHTS, self._split_heads(self.value.linear(z)))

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
        mixed_BHTC, total_BHT1, _ = jax.lax.fori_loop(jnp.int32(0), pages.count, add_page, nothing)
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

    def _weights(self, x: Stream, keys: Sequence[Array], view: View) -> Float[Array, "B H T S"]:
        queries_BHTC = self._queries(x, view)
        scores_BHTS = jnp.concatenate([self._per_group("bgtc,bgsc->bgts", queries_BHTC, part) for part in keys], -1)
        if view.score_bias is not None:
            scores_BHTS += view.score_bias
        return masked_softmax(scores_BHTS, view.visible[:, None])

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
