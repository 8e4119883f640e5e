"""Named places in the forward pass, where an intervention may read a value and replace it.

An intervention is a pytree, so its scales and patches are data: a sweep over them compiles once, and derivatives
with respect to them are derivatives with respect to the site.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from geomjax.ledger import Branch, Stream
from geomjax.models.inputs import Tokens


class Visit(NamedTuple):
    """What the pass goes on with, and any pytree of arrays to be returned beside its outputs."""

    value: Array
    reading: Any = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class State:
    """The residual stream after a block, before any final norm. Layer 0 is the token embedding, without positions."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Stream
    before: Stream  # The block's input; zero at layer 0.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """What a branch is about to add to the stream, after any norm on its output."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Stream
    stream: Stream  # What it is added to, before any norm.
    branch: Branch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Values:
    """Self-attention's mixture of values in each head, before the output projection."""

    layer: Int[Array, ""]
    tokens: Tokens
    value: Float[Array, "B H T C"]
    stream: Stream  # The block's input, before any norm.
    own_value: Float[Array, "B H T C"]  # The token's own, from the key-value head that serves each head.
    weights: Float[Array, "B H T S"]
    diagonal: Bool[Array, "B 1 T S"]  # True where the key is the token itself, with a cache or packed rows too.
    mix: Callable[[Float[Array, "B H T S"]], Float[Array, "B H T C"]]  # `value` is `mix(weights)`.
    project: Callable[[Float[Array, "B H T C"]], Stream]  # W_O, without its bias.


class Intervention(struct.PyTreeNode):
    """Changes nothing and reads nothing. Subclasses override the sites that they need.

    Readings come back in a dictionary, stacked over layers: "state" at layers 0 to L, and "values", "self_attention",
    "cross_attention" and "feed_forward" at layers 1 to L. `site.layer` is traced; `site.branch.kind` is not.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        # JAX 0.10 takes two dataclasses with like fields for one structure, so `jit` may run the other's program.
        # The class itself, as a static field, tells them apart.
        cls.__annotations__["_class"] = type
        cls._class = struct.field(pytree_node=False, default=cls, kw_only=True, repr=False)
        super().__init_subclass__(**options)

    def at_state(self, site: State) -> Visit:
        return Visit(site.value)

    def at_values(self, site: Values) -> Visit:
        return Visit(site.value)

    def at_update(self, site: Update) -> Visit:
        return Visit(site.value)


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

    def at_values(self, site: Values) -> Visit:
        return self._visit("at_values", site)

    def at_update(self, site: Update) -> Visit:
        return self._visit("at_update", site)

    def _visit(self, method: str, site: State | Values | Update) -> Visit:
        value, reading = site.value, None
        for step in self.steps:
            value, taken = getattr(step, method)(dataclasses.replace(site, value=value))
            reading = reading if taken is None else taken
        return Visit(value, reading)


def chain(*steps: Intervention | None) -> Chain:
    """A `Chain` of those that are not None, such as a run's own suppression and an edit on top of it."""
    return Chain(tuple(step for step in steps if step is not None))
