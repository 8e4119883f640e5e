"""A term for each side of the input (Oh and Schuler 2023, as adapted by Mickus and Vázquez 2023)."""

import dataclasses
from typing import ClassVar

import jax
from jaxtyping import Array, Int

from geomjax.ledger import Branch, Layout, Rescaling, Rule, Scheme, Slots, Stream, Terms


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokenwise(Scheme):
    """e = target + source + bias. Each term passes through every branch, linearised at the real input."""

    fixed_gate: bool = False  # In a gated feed-forward, hold the gate fixed instead of taking the tangent.
    rule: ClassVar[Rule] = "tangent"

    def names(self, layout: Layout) -> tuple[str, ...]:
        return ("target", "bias") if layout.source_length is None else ("target", "source", "bias")

    def start(self, slots: Slots, embedding: Stream, positions: Int[Array, "B T"]) -> Terms:
        return slots.put("target", embedding)

    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        if branch.kind == "cross_attention":
            return self._split_source(slots, branch) + slots.put("bias", branch.constant)
        if branch.kind == "self_attention":
            assert branch.linear is not None
            return jax.vmap(branch.linear)(terms) + slots.put("bias", branch.constant)
        jacobian = branch.linear_fixed_gate if self.fixed_gate else branch.linear
        jacobian = branch.linear_secant if self.rule == "secant" else jacobian
        assert jacobian is not None
        # Each term gains J z, and the bias FF(x) - J x as well; J is linear, so one product serves for both.
        return jax.vmap(jacobian)(terms - slots.put("bias", branch.input)) + slots.put("bias", branch.output)

    def split_norm(self, slots: Slots, terms: Terms, norm: Rescaling) -> Terms:
        if norm.offset is None:
            return terms * norm.scale
        return (terms - terms.mean(-1, keepdims=True)) * norm.scale + slots.put("bias", norm.offset)

    def _split_source(self, slots: Slots, branch: Branch) -> Terms:
        return slots.put("source", branch.output - branch.constant)
