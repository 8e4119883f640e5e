"""Named places in the forward pass, where an intervention may read a value and replace it.

An intervention is a pytree, so its scales and patches are data: a sweep over them compiles once, and derivatives
with respect to them are derivatives with respect to the site.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from geomjax.errors import InputError
from geomjax.ledger import Branch, Stream
from geomjax.models.config import StackConfig, TransformerConfig
from geomjax.models.inputs import Tokens


class Visit(NamedTuple):
    """What the pass goes on with, and any pytree of arrays to be returned beside its outputs."""

    value: Array
    reading: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """The residual stream after a block, before any final norm. Layer 0 is what block 1 reads."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Stream
    before: Stream  # The block's input. At layer 0, the token embedding without positions.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """What a branch is about to add to the stream, after any norm on its output."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Stream
    stream: Stream  # What it is added to, before any norm.
    branch: Branch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Projection:
    """Attention's queries, keys or values: after any norm of theirs, and before any rotation or scaling."""

    layer: Int[Array, ""]
    tokens: Tokens  # For cross-attention's keys and values, the source's.
    value: Float[Array, "B H T C"]  # Keys and values have an entry for each key-value head, which heads may share.
    kind: str  # "self_attention" or "cross_attention"
    part: str  # "queries", "keys" or "values"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    """Attention's weights after the softmax. What replaces them is not normalised again."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Float[Array, "B H T S"]
    visible: Bool[Array, "B T S"]  # A row may hold several sequences, so keep the weights of other keys at 0.
    key_positions: Int[Array, "B S"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heads:
    """Each head's output: its mixture of values, before the output projection."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Float[Array, "B H T C"]
    stream: Stream  # The block's input, before any norm.
    weights: Float[Array, "B H T S"]
    mix: Callable[[Float[Array, "B H T S"]], Float[Array, "B H T C"]]  # `value` is `mix(weights)`.
    project: Callable[[Float[Array, "B H T C"]], Stream]  # W_O, without its bias.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Values(Heads):
    """The heads of self-attention, in which each token has a value of its own."""

    own_value: Float[Array, "B H T C"]  # From the key-value head that serves each head.
    diagonal: Bool[Array, "B 1 T S"]  # True where the key is the token itself, with a cache or packed rows too.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Neurons:
    """What the feed-forward branch's last linear map reads: its activations, after any gate and any routing weight."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Float[Array, "B T F"]  # In a mixture, one expert's neurons follow another's.


class Intervention(struct.PyTreeNode):
    """Changes nothing and reads nothing. A subclass is a frozen dataclass, and overrides the sites that it needs.

    Readings come back in a dictionary, stacked over layers: "state" at layers 0 to L, and at layers 1 to L "weights",
    "values", "cross_weights", "cross_values", "neurons", "self_attention", "cross_attention" and "feed_forward",
    and for each projection one such as "self_attention.keys". `site.layer` is traced; names and kinds are not.

    Attributes:
        stack: "encoder" or "decoder"; by default the model's last.
    """

    stack: str | None = struct.field(pytree_node=False, default=None, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        # JAX 0.10 takes two dataclasses with like fields for one structure, so `jit` may run the other's program.
        # The class itself, as a static field, tells them apart.
        cls.__annotations__["_class"] = type
        cls._class = struct.field(pytree_node=False, default=cls, kw_only=True, repr=False)
        super().__init_subclass__(**options)

    def at_state(self, site: State) -> Visit:
        return Visit(site.value)

    def at_projection(self, site: Projection) -> Visit:
        return Visit(site.value)

    def at_weights(self, site: Weights) -> Visit:
        return Visit(site.value)

    def at_values(self, site: Values) -> Visit:
        return Visit(site.value)

    def at_cross_weights(self, site: Weights) -> Visit:
        return Visit(site.value)

    def at_cross_values(self, site: Heads) -> Visit:
        return Visit(site.value)

    def at_neurons(self, site: Neurons) -> Visit:
        return Visit(site.value)

    def at_update(self, site: Update) -> Visit:
        return Visit(site.value)

    def check_stack(self, config: StackConfig) -> None:
        """Raises `InputError` if it was made for a stack of other sizes. JAX would clamp the index of a layer."""

    def check_text(self, length: int, source_length: int | None) -> None:
        """Raises `InputError` if it cannot apply to a text of so many tokens. The methods that read text call it."""

    def while_writing(self, prompt: int, longest: int, source_length: int | None) -> "Intervention":
        """Its form for a decoder that reads `prompt` tokens at once, and then one at a time, up to `longest` in all.

        A translation has no prompt. Raises `InputError` if it would depend on what is yet to be written.
        """
        for length in (prompt or 1, longest):
            self.check_text(length, source_length)
        return self

    def within(self, name: str, config: TransformerConfig) -> "Intervention | None":
        """The part of it that acts on the named stack."""
        stack = config.stack(self.stack)
        if (self.stack or config.last_stack) != name:
            return None
        self.check_stack(stack)
        return self


def check_depth(by_layer: Any, config: StackConfig) -> None:
    """Refuses an intervention unless its arrays have an entry for each block."""
    for array in jax.tree.leaves(by_layer):
        if (depth := len(array)) != config.layers:
            raise InputError(
                f"the intervention was made for {depth} layers, but this model has {config.layers}. Make it again "
                "for this one."
            )


class Patch(Intervention):
    """Overwrites the stream at one layer, and one position of each row."""

    layer: Int[Array, ""]
    positions: Int[Array, " B"]  # Within the sequence, so padding and a cache change nothing.
    states: Float[Array, "B D"]

    def at_state(self, site: State) -> Visit:
        here_BT = (site.layer == self.layer) & (site.tokens.positions == self.positions[:, None]) & site.tokens.mask
        return Visit(jnp.where(here_BT[..., None], self.states[:, None].astype(site.value.dtype), site.value))


class Chain(Intervention):
    """Interventions in turn, each seeing what the earlier ones left. A site's reading is the last one taken there."""

    steps: tuple[Intervention, ...]

    def at_state(self, site: State) -> Visit:
        return self._visit("at_state", site)

    def at_projection(self, site: Projection) -> Visit:
        return self._visit("at_projection", site)

    def at_weights(self, site: Weights) -> Visit:
        return self._visit("at_weights", site)

    def at_values(self, site: Values) -> Visit:
        return self._visit("at_values", site)

    def at_cross_weights(self, site: Weights) -> Visit:
        return self._visit("at_cross_weights", site)

    def at_cross_values(self, site: Heads) -> Visit:
        return self._visit("at_cross_values", site)

    def at_neurons(self, site: Neurons) -> Visit:
        return self._visit("at_neurons", site)

    def at_update(self, site: Update) -> Visit:
        return self._visit("at_update", site)

    def within(self, name: str, config: TransformerConfig) -> "Chain":
        return chain(*(step.within(name, config) for step in self.steps))

    def _visit(self, method: str, site: State | Projection | Weights | Heads | Neurons | Update) -> Visit:
        value, reading = site.value, None
        for step in self.steps:
            value, taken = getattr(step, method)(dataclasses.replace(site, value=value))
            reading = reading if taken is None else taken
        return Visit(value, reading)


def chain(*steps: Intervention | None) -> Chain:
    """A `Chain` of those that are not None, such as a run's own suppression and an edit on top of it."""
    flat = (step.steps if isinstance(step, Chain) else [step] for step in steps if step is not None)
    return Chain(tuple(itertools.chain(*flat)))
