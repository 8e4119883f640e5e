"""A term for each branch of each layer, under the `sublayer` rules."""

import dataclasses

from geomjax.errors import InputError
from geomjax.ledger import Branch, Layout, Slots, Terms
from geomjax.schemes.sublayer import Sublayer, branch_kinds


@dataclasses.dataclass(frozen=True, kw_only=True)
class Components(Sublayer):
    """e = input + self_attention.1 + feed_forward.1 + ... + bias. Summing by kind gives `Sublayer`.

    With `per_head`, `self_attention.3.0` is the first head of layer 3. With `per_expert`, `feed_forward.3.0` is
    its first expert.
    """

    per_head: bool = False
    per_expert: bool = False

    def names(self, layout: Layout) -> tuple[str, ...]:
        if self.per_expert and not layout.experts:
            raise InputError("this model is no mixture of experts. Choose the scheme components or heads.")
        layers = range(1, layout.layers + 1)
        return ("input", *[name for layer in layers for name in self._names_in(layer, layout)], "bias")

    def split_branch(self, slots: Slots, terms: Terms, branch: Branch) -> Terms:
        in_first_layer = self._names_in(1, slots.layout)
        place = next(index for index, name in enumerate(in_first_layer) if name.startswith(branch.kind))
        number = 1 + (branch.layer - 1) * len(in_first_layer) + place
        by_part = (self.per_head and branch.by_head) or (self.per_expert and branch.by_expert)
        if by_part:
            return slots.put_each(number, by_part()) + slots.put("bias", branch.constant)
        return slots.put(number, branch.output - branch.constant) + slots.put("bias", branch.constant)

    def _names_in(self, layer: int, layout: Layout) -> list[str]:
        heads = [f".{head}" for head in range(layout.heads)] if self.per_head else [""]
        experts = [f".{expert}" for expert in range(layout.experts)] if self.per_expert else [""]
        return [
            f"{kind}.{layer}{part}"
            for kind in branch_kinds(layout)
            for part in (experts if kind == "feed_forward" else heads)
        ]
