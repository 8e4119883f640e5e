"""A term for each kind of sublayer (Mickus, Paperno and Constant 2022; Mickus and Vázquez 2023)."""

import dataclasses

from jaxtyping import Array, Int

from geomjax.ledger import Branch, Layout, Rescaling, Scheme, Slots, Stream, Terms


@dataclasses.dataclass(frozen=True)
class Sublayer(Scheme):
    """e = input + self_attention + cross_attention + feed_forward + bias.

    A LayerNorm subtracts a mean, which goes to the bias as in those papers. With `centred`, each term loses its own.
    """

    centred: bool = dataclasses.field(default=False, kw_only=True)

    def names(self, layout: Layout) -> tuple[str, ...]:
        return ("input", *branch_kinds(layout), "bias")

    def start(self, slots: Slots, embedding: Stream, positions: Int[Array, "B T"]) -> Terms:
        return slots.put("input", embedding)

    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        return slots.put(branch.kind, branch.output - branch.constant) + slots.put("bias", branch.constant)

    def split_norm(self, slots: Slots, terms: Terms, norm: Rescaling) -> Terms:
        if norm.mean is None or norm.offset is None:
            return terms * norm.scale
        if self.centred:
            return (terms - terms.mean(-1, keepdims=True)) * norm.scale + slots.put("bias", norm.offset)
        return (terms - slots.put("bias", norm.mean)) * norm.scale + slots.put("bias", norm.offset)


def branch_kinds(layout: Layout) -> tuple[str, ...]:
    if layout.source_length is None:
        return ("self_attention", "feed_forward")
    return ("self_attention", "cross_attention", "feed_forward")
