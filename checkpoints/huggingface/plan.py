"""What a family says about a model: its config, and where each of our weights is stored."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

import numpy as np

from geomjax.models import TransformerConfig

Shape = tuple[int, ...]
_SUFFIXES = {"kernel": "weight", "gain": "weight", "offset": "bias", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class Stored:
    """How transformers stores one of our weights, or the weights of one of our modules."""

    name: str  # Without the base model's prefix. `{}` stands for the layer.
    _: dataclasses.KW_ONLY
    copies: tuple[str, ...] = ()  # Other names of a tied tensor. Any one of them will do.
    transposed: bool = True  # Kernels are outputs by inputs, as in torch.nn.Linear.
    third: int | None = None  # Which of the query, key and value, where they are fused.
    fused_groups: int = 1  # The fused outputs run query, key, value this many times over.
    skipped_rows: int = 0
    as_row: bool = False
    plus: float = 0.0
    over_layer_number: bool = False
    added_row: float | None = None  # Ours has one more row, which is filled with this.
    # Ours is so many stored tensors end to end along this axis, and a second `{}` stands for the expert.
    experts: int = 1
    expert_axis: int = 0

    @property
    def is_copy(self) -> bool:
        """Whether ours holds the stored values themselves, and so fits in their type."""
        return not self.plus and not self.over_layer_number

    def shape(self, ours: Shape) -> Shape:
        if self.third is not None:
            ours = (*ours[:-1], 3 * ours[-1])
        rows = ours[0] if self.added_row is None else ours[0] - 1
        ours = (rows + self.skipped_rows, *ours[1:])
        theirs = ours[::-1] if self.transposed else ours
        return (1, *theirs) if self.as_row else theirs

    def convert(self, x: np.ndarray, layer: int) -> np.ndarray:
        x = x[0] if self.as_row else x
        x = (x.T if self.transposed else x)[self.skipped_rows :]
        if self.third is not None:
            x = x.reshape(*x.shape[:-1], self.fused_groups, 3, -1)[..., self.third, :].reshape(*x.shape[:-1], -1)
        if self.over_layer_number:
            x = x / (layer + 1)
        if self.added_row is not None:
            x = np.concatenate([x, np.full_like(x[:1], self.added_row)])
        return x + self.plus if self.plus else x


Table = dict[str, Stored | str]
"""By our path, of a weight or of a module. Entries that the config has no use for are never looked up."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conversion:
    config: TransformerConfig
    table: Table
    redundant: tuple[str, ...] = ()  # Patterns of tensors that hold nothing learned, such as masks.
    set_aside: tuple[str, ...] = ()  # Patterns of task heads.
    fixed: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # If stored, they must be these.
    computed: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)  # By our path: never stored.
    first_layer: int = 0  # The number of the first block, in the stored names.
    described_by: str = "config.json"

    def stored(self, path: str) -> Stored:
        """The entry of one weight, such as `decoder/blocks/feed_forward/up/kernel`."""
        module, _, leaf = path.rpartition("/")
        entry = self.table[path if path in self.table else module]
        entry = Stored(entry) if isinstance(entry, str) else entry
        name = entry.name if path in self.table else f"{entry.name}.{_SUFFIXES[leaf]}"
        return dataclasses.replace(entry, name=name, transposed=entry.transposed and leaf == "kernel")


class Contents(NamedTuple):
    """What a folder holds."""

    names: Collection[str]  # Of its tensors, without the base model's prefix.
    saved_as: Literal["language_model", "base", "task"]

    def has_head(self, needed: str | None) -> bool:
        """A base model has a language-model head if the tensor that it needs is there, or it needs none."""
        if self.saved_as == "base":
            return needed is None or needed in self.names
        return self.saved_as == "language_model"


def under(ours: str, theirs: str, table: Table) -> Table:
    """The table with a prefix before the names on each side."""

    def prefixed(entry: Stored | str) -> Stored | str:
        if isinstance(entry, str):
            return theirs + entry
        return dataclasses.replace(entry, name=theirs + entry.name)

    return {ours + path: prefixed(entry) for path, entry in table.items()}


def attention(kind: str, theirs: str, *projections: str) -> Table:
    """Entries for the query, key, value and output projections, named in that order."""
    return under(f"{kind}/", theirs, dict(zip(["query", "key", "value", "output"], projections, strict=True)))


def embeddings(stack: str, name: str, head: str, tied: bool) -> Table:
    """Entries for the last stack's token embedding and for the unembedding."""
    return {
        f"{stack}/token_embedding": Stored(name, copies=(head,) if tied else ()),
        "head/unembedding": head,
    }
