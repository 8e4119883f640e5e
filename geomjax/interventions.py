"""Ready-made interventions: read a site, and ablate or patch it by layer, head or neuron, and position.

| site                                          | one token's value                   | layers |
| stream                                        | [D], after the embedding or a block | 0 to L |
| self_attention, cross_attention, feed_forward | [D], what the branch adds           | 1 to L |
| heads, cross_heads                            | [C] for each head, before W_O       | 1 to L |
| queries, cross_queries                        | [C] for each head, before rotation  | 1 to L |
| keys, values, cross_keys, cross_values        | [C] for each key-value head         | 1 to L |
| weights, cross_weights                        | [S] for each head, after the softmax | 1 to L |
| neurons                                       | [F], what W_down reads              | 1 to L |

Heads, neurons and positions count from 0. The positions of cross_keys and cross_values are the source's. N is the
chosen positions, and X stands for D, C, S or F.
"""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from geomjax.errors import InputError
from geomjax.models import Batch, StackConfig, Tokens, Transformer, TransformerConfig
from geomjax.models.sites import Heads, Intervention, Neurons, Projection, State, Update, Values, Visit, Weights, chain

__all__ = ["Replace", "chain", "read"]

Numbers = int | Iterable[int] | None  # None chooses all.
PLACES = FIRST, INSIDE, END = range(3)  # Of a token in its sequence. Each has a mean of its own.


class _Site(NamedTuple):
    reading: str  # Its key among a pass's readings.
    first_layer: int = 1
    has_heads: bool = False

    @property
    def is_shared(self) -> bool:
        """Whether its heads are key-value heads."""
        return self.reading.endswith((".keys", ".values"))

    @property
    def is_of_source(self) -> bool:
        return self.is_shared and self.reading.startswith("cross")

    def heads(self, sizes: StackConfig) -> int:
        return sizes.groups if self.is_shared else sizes.heads if self.has_heads else 1


SITES = {
    "stream": _Site("state", first_layer=0),
    "self_attention": _Site("self_attention"),
    "cross_attention": _Site("cross_attention"),
    "feed_forward": _Site("feed_forward"),
    "heads": _Site("values", has_heads=True),
    "cross_heads": _Site("cross_values", has_heads=True),
    "weights": _Site("weights", has_heads=True),
    "cross_weights": _Site("cross_weights", has_heads=True),
    "neurons": _Site("neurons"),
} | {
    prefix + part: _Site(f"{kind}.{part}", has_heads=True)
    for prefix, kind in [("", "self_attention"), ("cross_", "cross_attention")]
    for part in ("queries", "keys", "values")
}


class AtSite(Intervention):
    """Visits one of `SITES`, and passes the others by."""

    site: str = struct.field(pytree_node=False)

    def visit(self, site: Any) -> Visit:
        return Visit(site.value, site.value)

    def within(self, name: str, config: TransformerConfig) -> Intervention | None:
        check_site(self.site, config, self.stack)
        return super().within(name, config)

    def at_state(self, site: State) -> Visit:
        return self._if("stream", site)

    def at_projection(self, site: Projection) -> Visit:
        return self._if(site.part if site.kind == "self_attention" else f"cross_{site.part}", site)

    def at_weights(self, site: Weights) -> Visit:
        return self._if("weights", site)

    def at_values(self, site: Values) -> Visit:
        return self._if("heads", site)

    def at_cross_weights(self, site: Weights) -> Visit:
        return self._if("cross_weights", site)

    def at_cross_values(self, site: Heads) -> Visit:
        return self._if("cross_heads", site)

    def at_neurons(self, site: Neurons) -> Visit:
        return self._if("neurons", site)

    def at_update(self, site: Update) -> Visit:
        return self._if(site.branch.kind, site)

    def _if(self, name: str, site: Any) -> Visit:
        return self.visit(site) if name == self.site else Visit(site.value)


def read(
    model: Transformer,
    params: Any,
    batch: Batch,
    site: str,
    *,
    stack: str | None = None,
    intervention: Intervention | None = None,
) -> Float[Array, "layers B *H T X"]:
    """The values at a site, as any intervention left them. The first is of layer 0 for the stream, else of layer 1."""
    reading = chain(intervention, AtSite(site, stack=stack))
    output: Any = model.without_head().apply(params, batch, stack=stack, intervention=reading)
    return output.readings[SITES[site].reading]


class Replace(AtSite):
    """Puts other values at a site. All choices are arrays, so a scan over layers, heads or positions compiles once."""

    chosen: Bool[Any, "layers H"]  # H is 1 at a site without heads.
    positions: Int[Any, " N"] | None  # Within each sequence; negative ones count from its end.
    values: Float[Any, "layers H N X"]  # N is 1 where all positions get the same.
    channels: Bool[Any, " X"]  # The chosen neurons. X is 1 at the other sites.

    @classmethod
    def of(
        cls,
        site: str,
        config: TransformerConfig,
        values: Any = None,
        *,
        layers: Numbers = None,
        heads: Numbers = None,
        neurons: Numbers = None,
        positions: Numbers = None,
        stack: str | None = None,
    ) -> "Replace":
        """Replaces every combination of the chosen layers, heads or neurons, and positions, by default all.

        Args:
            site: One of those in this module's table.
            config: The model's.
            values: None for zero ablation. Values [layers, *H, X] go to every position, as in mean ablation. Values
                [layers, *H, T, X], one row of what `read` gives for another input, are patched position by position.
            layers: From 1; or from 0 for the stream.
            heads: From 0. At keys and values, these are the key-value heads.
            neurons: From 0. In a mixture, one expert's follow another's.
            positions: From 0, or from -1 backwards, in both inputs.
            stack: "encoder" or "decoder"; by default the last.
        """
        check_site(site, config, stack)
        sizes, (_, first, has_heads) = config.stack(stack), SITES[site]
        if heads is not None and not has_heads:
            raise InputError(f"the site {site} has no heads. Choose the site heads, or leave them out.")
        if neurons is not None and site != "neurons":
            raise InputError(f"the site {site} has no neurons. Choose the site neurons, or leave them out.")
        channels = _among("neuron", neurons, range(sizes.feed_forward_width if site == "neurons" else 1))
        chosen = np.outer(
            _among("layer", layers, range(first, sizes.layers + 1)),
            _among(_head_noun(site, sizes), heads, range(SITES[site].heads(sizes))),
        )
        wanted = None if positions is None else np.array(_listed("position", positions), np.int32)
        if values is None:
            return cls(site, chosen, wanted, np.zeros((*chosen.shape, 1, 1), np.float32), channels, stack=stack)

        values = values if isinstance(values, jax.Array) else np.asarray(values)  # So that `jax.grad` can pass.
        given, values = values.shape, values if has_heads else values[:, None]
        width = values.shape[-1] if site.endswith("weights") else _width(site, sizes)
        if values.ndim not in (3, 4) or (*values.shape[:2], values.shape[-1]) != (*chosen.shape, width):
            leading = ", ".join(map(str, chosen.shape if has_heads else chosen.shape[:1]))
            raise InputError(
                f"values for {site} have shape ({leading}, {width}) or ({leading}, T, {width}), not {given}."
            )
        if values.ndim == 3:
            return cls(site, chosen, wanted, values[:, :, None], channels, stack=stack)
        if wanted is None:
            return _PatchAll(site, chosen, None, values, channels, stack=stack)
        _check_positions(wanted, values.shape[2], "the input to patch from")
        return cls(site, chosen, wanted, values[:, :, wanted], channels, stack=stack)

    def check_stack(self, config: StackConfig) -> None:
        _, first, has_heads = SITES[self.site]
        layers, heads = self.chosen.shape
        if layers != config.layers + 1 - first or heads != SITES[self.site].heads(config):
            made = f"{layers + first - 1} layers" + (f" of {heads} heads" if has_heads else "")
            count = SITES[self.site].heads(config) if has_heads else config.heads
            raise InputError(
                f"the intervention was made for {made}, but this model has {config.layers} layers of {count} "
                f"{_head_noun(self.site, config)}s. Make it again for this one."
            )
        if self.site == "neurons" and len(self.channels) != config.feed_forward_width:
            raise InputError(
                f"the intervention was made for {len(self.channels)} neurons a layer, but this model has "
                f"{config.feed_forward_width}. Make it again for this one."
            )

    def check_text(self, length: int, source_length: int | None) -> None:
        if self.positions is not None:
            _check_positions(np.asarray(self.positions), *self._text(length, source_length))
        keys = {"weights": length, "cross_weights": source_length}.get(self.site)
        if keys is not None and self.values.shape[-1] not in (1, keys):
            raise InputError(f"the weights to patch are over {self.values.shape[-1]} tokens, but these over {keys}.")

    def while_writing(self, prompt: int, longest: int, source_length: int | None) -> Intervention:
        """Negative positions count from the prompt's end. A step could not tell that its token is not the last."""
        if SITES[self.site].is_of_source:
            self.check_text(longest, source_length)
            return self
        if self.site == "weights" and self.values.shape[-1] > 1:
            if not prompt or self.positions is None:
                raise InputError("these weights do not cover the tokens that are to be written. Patch the site heads.")
            longest = prompt
        self.check_text(longest, source_length)
        positions = np.asarray(() if self.positions is None else self.positions)
        if not (positions < 0).any():
            return self
        if not prompt:
            raise InputError("a translation's end is not known while it is written. Count the positions from 0.")
        _check_positions(positions[positions < 0], prompt, "the prompt")
        return self.replace(positions=np.where(positions < 0, positions + prompt, positions))

    def _text(self, length: int, source_length: int | None) -> tuple[int, str]:
        """The length and the name of the text that its positions refer to."""
        return (source_length or 0, "the source") if SITES[self.site].is_of_source else (length, "the text")

    def visit(self, site: Any) -> Visit:
        _, first, has_heads = SITES[self.site]
        chosen_H, values_HNX = (jnp.asarray(every)[site.layer - first] for every in (self.chosen, self.values))
        here_BT, which_BT = self._choose(site.tokens)
        # `take` gives NaN beyond the input that is patched from.
        new_BHTX = jnp.take(values_HNX, which_BT, axis=1).swapaxes(0, 1)
        if isinstance(site, Weights) and new_BHTX.shape[-1] > 1:
            by_key = jnp.take_along_axis(new_BHTX, site.key_positions[:, None, None], -1)
            new_BHTX = jnp.where(site.visible[:, None], by_key, 0)
        old_BHTX = site.value if has_heads else site.value[:, None]
        is_replaced = chosen_H[:, None, None] & here_BT[:, None, :, None] & self.channels
        value = jnp.where(is_replaced, new_BHTX.astype(old_BHTX.dtype), old_BHTX)
        return Visit(value if has_heads else value[:, 0])

    def _choose(self, tokens: Tokens) -> tuple[Bool[Array, "B T"], Int[Array, "B T"]]:
        """Whether each token is chosen, and which of the N values it gets."""
        if self.positions is None:
            return tokens.mask, jnp.zeros_like(tokens.positions)
        wanted_N = jnp.asarray(self.positions)
        match_BTN = (tokens.positions[..., None] == wanted_N) | (_from_end(tokens)[..., None] == wanted_N)
        return match_BTN.any(-1) & tokens.mask, jnp.minimum(match_BTN.argmax(-1), self.values.shape[2] - 1)


class _PatchAll(Replace):
    """Each position gets the value of the same position in another input."""

    def check_text(self, length: int, source_length: int | None) -> None:
        own, name = self._text(length, source_length)
        if own != self.values.shape[2]:
            raise InputError(
                f"{name} has {own} tokens, but the one to patch from has {self.values.shape[2]}. Choose texts of "
                "one length, or give positions."
            )
        super().check_text(length, source_length)

    def while_writing(self, prompt: int, longest: int, source_length: int | None) -> Intervention:
        """The prompt is patched, and what follows it is not."""
        if not SITES[self.site].is_of_source and not prompt:
            raise InputError("a translation's length is not known while it is written. Give the patch positions.")
        self.check_text(prompt, source_length)
        positions = np.arange(self.values.shape[2], dtype=np.int32)
        return Replace(self.site, self.chosen, positions, self.values, self.channels, stack=self.stack)

    def _choose(self, tokens: Tokens) -> tuple[Bool[Array, "B T"], Int[Array, "B T"]]:
        return tokens.mask, jnp.asarray(tokens.positions)


class ReplaceByMean(Replace):
    """Mean ablation, in which the tokens that would swamp a shared mean have means of their own.

    Models park attention on a few tokens, whose values can be hundreds of times as long as the others: the first, an
    encoder's end token, and sometimes a full stop. N is the three `PLACES`; a mean is NaN where no token was seen.
    """

    limit: Float[Any, " layers"]  # Inside a sequence, a value that is longer than this is an outlier.
    outliers: Float[Any, "layers H X"]  # Their mean.
    has_end: bool = struct.field(pytree_node=False)

    def check_text(self, length: int, source_length: int | None) -> None:
        super().check_text(length, source_length)
        if not isinstance(self.values, np.ndarray):  # The means are being traced.
            return
        places_T = places_in(self._text(length, source_length)[0], self.has_end)
        if np.isnan(self.values[:, :, places_T if self.positions is None else places_T[self.positions]]).any():
            raise InputError(
                "the texts of the mean have only first or end tokens at the chosen positions, but this text has "
                "another there. Take the mean over longer texts."
            )

    def visit(self, site: Any) -> Visit:
        value = super().visit(site).value
        if SITES[self.site].has_heads:
            return Visit(value)
        layer = site.layer - SITES[self.site].first_layer
        chosen_1, limit, mean_1X = (jnp.asarray(every)[layer] for every in (self.chosen, self.limit, self.outliers))
        here_BT, places_BT = self._choose(site.tokens)
        is_outlier_BT = chosen_1 & here_BT & (places_BT == INSIDE) & (jnp.linalg.norm(site.value, axis=-1) > limit)
        return Visit(jnp.where(is_outlier_BT[..., None] & self.channels, mean_1X.astype(value.dtype), value))

    def _choose(self, tokens: Tokens) -> tuple[Bool[Array, "B T"], Int[Array, "B T"]]:
        return super()._choose(tokens)[0], places(tokens, self.has_end)


def places(tokens: Tokens, has_end: bool) -> Int[Array, "B T"]:
    """Whether each token is the `FIRST` of its sequence, its `END` token, or `INSIDE` it."""
    return jnp.where(tokens.positions == 0, FIRST, jnp.where(has_end & (_from_end(tokens) == -1), END, INSIDE))


def places_in(length: int, has_end: bool) -> Int[np.ndarray, " T"]:
    """The `places` of one text. JAX would compile for each length."""
    return np.array([FIRST, *[INSIDE] * (length - 2), END if has_end else INSIDE][:length])


def check_site(site: str, config: TransformerConfig, stack: str | None) -> None:
    if site not in SITES:
        raise InputError(f"there is no site {site!r}. Choose from {', '.join(SITES)}.")
    if site.startswith("cross") and (stack == "encoder" or not config.is_encoder_decoder):
        raise InputError(f"only the decoder of an encoder-decoder has the site {site}.")


def _head_noun(site: str, sizes: StackConfig) -> str:
    return "key-value head" if SITES[site].is_shared and sizes.groups < sizes.heads else "head"


def _width(site: str, sizes: StackConfig) -> int:
    if site == "neurons":
        return sizes.feed_forward_width
    return sizes.head_width if SITES[site].has_heads else sizes.width


def _from_end(tokens: Tokens) -> Int[Array, "B T"]:
    """-1 at the last token of each sequence, whose tokens lie together in their row."""
    sequences, column_T = jnp.asarray(tokens.sequences), jnp.arange(tokens.ids.shape[1])
    is_last_BT = sequences != jnp.pad(sequences[:, 1:], [(0, 0), (0, 1)], constant_values=-1)
    return column_T - 1 - jax.lax.cummin(jnp.where(is_last_BT, column_T, len(column_T)), 1, reverse=True)


def _listed(name: str, numbers: Any) -> list[Any]:
    listed = list(numbers) if np.iterable(numbers) else [numbers]
    if not listed or not all(isinstance(number, Integral) for number in listed):
        raise InputError(f"{name}s are a whole number or a list of them, not {numbers!r}.")
    return listed


def _among(name: str, numbers: Numbers, every: range) -> Bool[np.ndarray, " n"]:
    listed = every if numbers is None else _listed(name, numbers)
    for number in listed:
        if number not in every:
            raise InputError(f"there is no {name} {number}: they run from {every[0]} to {every[-1]}.")
    return np.isin(every, listed)


def _check_positions(positions: np.ndarray, length: int, where: str) -> None:
    for position in positions:
        if not -length <= position < length:
            raise InputError(f"there is no position {position}: {where} has {length} tokens.")
