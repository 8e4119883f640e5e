"""The ledger: terms that travel beside the residual stream, and always sum to it.

The model computes its stream the ordinary way, and tells the ledger what each branch and norm did. A `Scheme`
decides how the terms respond. Axis letters are those of `geomjax.models`.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

__all__ = ["Branch", "Layout", "Reduction", "Rescaling", "Scheme", "Slots", "Stream", "Terms"]

INTERVENTION = "intervention"  # The term for what an intervention changed, which follows a scheme's own.

Stream = Float[Array, "B T D"]
Terms = Float[Array, "K B T D"]
Rule = Literal["secant", "tangent"]  # The slope of an activation f at x: f(x) / x, or f'(x).
Reduction = Callable[[Terms, Stream], Any]
"""Turns one layer's terms and embedding into a pytree of arrays, each with the terms on its first axis."""


@dataclasses.dataclass(frozen=True)
class Rescaling:
    """A norm turned x into `(x - mean) * scale + offset`. RMSNorm has neither mean nor offset."""

    scale: Stream
    mean: Float[Array, "B T 1"] | None = None
    offset: Float[Array, " D"] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Branch:
    """A branch turned `input` into `output`. Maps that no scheme calls cost nothing."""

    kind: str  # "self_attention", "cross_attention" or "feed_forward"
    layer: Int[Array, ""]  # From 1. Traced, because layers are scanned.
    input: Stream
    output: Stream
    constant: Float[Array, " D"]  # W_O b_V + b_O, or the feed-forward output bias.
    # Self-attention under its real weights, without biases; or the feed-forward Jacobian at `input`.
    linear: Callable[[Stream], Stream] | None = None
    # Feed-forward only: that Jacobian with the gate held fixed (the same, where there is no gate).
    linear_fixed_gate: Callable[[Stream], Stream] | None = None
    # Feed-forward only: the map with any gate held fixed, and otherwise with the slopes f(x) / x.
    linear_secant: Callable[[Stream], Stream] | None = None
    # Cross-attention only: its map of the encoder's output under its real weights, without biases.
    linear_in_source: Callable[[Float[Array, "B S D"]], Stream] | None = None
    # Feed-forward only: `output - constant`, with each neuron multiplied by a factor.
    from_neurons: Callable[[Float[Array, "... F"]], Stream] | None = None
    # Attention only: `output - constant`, split by head.
    by_head: Callable[[], Float[Array, "H B T D"]] | None = None
    # Attention only: the part of `output - constant` that came from one position; 0 where there is none.
    from_position: Callable[[Int[Array, ""]], Stream] | None = None
    # What the branch's last linear map read: the joined heads, or the activations.
    hidden: Float[Array, "B T _"] | None = None
    # A mixture of experts only: `output`, split by expert.
    by_expert: Callable[[], Float[Array, "E B T D"]] | None = None
    # The part of `output` that an intervention within the branch caused. A scheme is shown the branch without it.
    change: Stream | None = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """The sizes that a scheme may need to name its terms."""

    layers: int
    heads: int
    length: int
    source_length: int | None  # None without cross-attention.
    experts: int = 0


class Slots(struct.PyTreeNode):
    """Which of a scheme's terms this pass carries: all of them, or one chunk."""

    numbers: Int[Array, " K"]  # Indices into `names`.
    names: tuple[str, ...] = struct.field(pytree_node=False)
    layout: Layout = struct.field(pytree_node=False)

    def put(self, term: str | int | Array, value: Float[Array, "..."]) -> Terms:
        """Terms that are all zero, except that the one with this name or number is `value`."""
        number = self.names.index(term) if isinstance(term, str) else term
        return jnp.where((self.numbers == number)[:, None, None, None], value, 0)

    def put_each(self, first: int | Array, values: Float[Array, "N B T D"]) -> Terms:
        """Terms that are all zero, except that those numbered from `first` on are `values`."""
        return values.at[self.numbers - first].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class Scheme(abc.ABC):
    """Rules by which terms follow the stream. Make subclasses frozen dataclasses, so that `jit` can hash them.

    A term's response may depend on that term and on the event, but not on other terms: they may be in another
    chunk.
    """

    @abc.abstractmethod
    def names(self, layout: Layout) -> tuple[str, ...]:
        """The terms' names. One is "bias"."""

    @abc.abstractmethod
    def start(self, slots: Slots, embedding: Stream, positions: Int[Array, "B T"]) -> Terms:
        """Splits the embedding, before any norm."""

    @abc.abstractmethod
    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        """Splits `branch.output`, given terms that sum to `branch.input`."""

    @abc.abstractmethod
    def split_norm(self, slots: Slots, terms: Terms, norm: Rescaling) -> Terms:
        """Splits a norm's output, given terms that sum to its input."""


class Ledger(struct.PyTreeNode):
    """The terms of each of some schemes, as the model passes them around. `Ledger()` has none, and costs nothing."""

    schemes: tuple[Scheme, ...] = struct.field(pytree_node=False, default=())
    reduce: Any = struct.field(pytree_node=False, default=None)  # A `Reduction`.
    slots: tuple[Slots, ...] = ()
    terms: tuple[Terms, ...] = ()

    def opened(self, embedding: Stream, positions: Int[Array, "B T"]) -> "Ledger":
        pairs = zip(self.schemes, self.slots, strict=True)
        return self.replace(terms=tuple(scheme.start(slots, embedding, positions) for scheme, slots in pairs))

    def through_branch(self, branch: Branch) -> "Ledger":
        if branch.change is None:
            return self._updated(lambda scheme, slots, terms: scheme.split_branch(slots, terms, branch))
        unedited = dataclasses.replace(branch, output=branch.output - branch.change, change=None)
        return self.through_branch(unedited).with_change(branch.change)

    def through_edit(self, before: Stream, after: Stream) -> "Ledger":
        return self if after is before else self.with_change(after - before)

    def with_change(self, change: Stream) -> "Ledger":
        return self._updated(lambda _, slots, terms: terms + slots.put(INTERVENTION, change))

    def through_norm(self, norm: Rescaling) -> "Ledger":
        return self._updated(lambda scheme, slots, terms: scheme.split_norm(slots, terms, norm))

    def __add__(self, other: "Ledger") -> "Ledger":
        return self.replace(terms=jax.tree.map(jnp.add, self.terms, other.terms))

    def read(self, stream: Stream) -> tuple[Any, ...]:
        return tuple(self.reduce(terms, stream) for terms in self.terms)

    def _updated(self, rule: Callable[[Scheme, Slots, Terms], Terms]) -> "Ledger":
        return self.replace(terms=tuple(map(rule, self.schemes, self.slots, self.terms)))


def total(z: Terms) -> Stream:
    """The sum of the terms. On a CPU, adding a few one by one is many times faster than a reduction."""
    return functools.reduce(jnp.add, list(z)) if len(z) <= 8 else z.sum(0)
