"""A term for each kind of sublayer (Mickus, Paperno and Constant 2022; Mickus and Vázquez 2023)."""

import dataclasses

from jaxtyping import Array, Int

from geomjax.ledger import Branch, Layout, Rescaling, Scheme, Slots, Stream, Terms


@dataclasses.dataclass(frozen=True)
class Sublayer(Scheme):
    """e = input + self_attention + cross_attention + feed_forward + bias."""

    def names(self, layout: Layout) -> tuple[str, ...]:
        return ("input", *branch_kinds(layout), "bias")

    def start(self, slots: Slots, embedding: Stream, positions: Int[Array, "B T"]) -> Terms:
        return slots.put("input", embedding)

    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        return slots.put(branch.kind, branch.output - branch.constant) + slots.put("bias", branch.constant)

    def split_norm(self, slots: Slots, terms: Terms, norm: Rescaling) -> Terms:
        if norm.mean is None or norm.offset is None:
            return terms * norm.scale
        # The whole mean shift goes to the bias: other terms are not centred.
        return (terms - slots.put("bias", norm.mean)) * norm.scale + slots.put("bias", norm.offset)


def branch_kinds(layout: Layout) -> tuple[str, ...]:
    if layout.source_length is None:
        return ("self_attention", "feed_forward")
    return ("self_attention", "cross_attention", "feed_forward")
