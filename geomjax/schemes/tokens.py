"""A term for each input position, under the `tokenwise` rules."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from geomjax.ledger import Branch, Layout, Slots, Stream, Terms
from geomjax.schemes.tokenwise import Tokenwise


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerToken(Tokenwise):
    """e = target.0 + target.1 + ... + source.0 + ... + bias. Summing by side gives `Tokenwise`."""

    def names(self, layout: Layout) -> tuple[str, ...]:
        targets = [f"target.{position}" for position in range(layout.length)]
        sources = [f"source.{position}" for position in range(layout.source_length or 0)]
        return (*targets, *sources, "bias")

    def start(self, slots: Slots, embedding: Stream, positions: Int[Array, "B T"]) -> Terms:
        return jnp.where((slots.numbers[:, None, None] == positions)[..., None], embedding, 0)

    def _split_source(self, slots: Slots, branch: Branch) -> Terms:
        assert branch.from_position is not None
        return jax.vmap(branch.from_position)(slots.numbers - slots.layout.length)


class PerTokenSecant(PerToken):
    """The same terms, with f(x) / x as an activation's slope, and any gate held fixed (Modarressi et al. 2023)."""

    rule = "secant"
