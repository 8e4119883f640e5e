"""Frozen, hashable descriptions of a Transformer."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jaxtyping import Array, Int

from geomjax.errors import InputError
from geomjax.models.inputs import Tokens, same_sequence

Activation = Literal["relu", "gelu", "gelu_tanh", "swish"]
StackName = Literal["encoder", "decoder"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rotary:
    """Rotates pair i of each head's leading channels by `position * frequencies[i]`."""

    frequencies: tuple[float, ...]
    interleaved: bool = False  # Pairs are neighbours (GPT-J), not half the rotated channels apart.


@dataclasses.dataclass(frozen=True, kw_only=True)
class RelativeBias:
    """T5's learned attention bias, by bucketed distance, shared by all layers of a stack."""

    buckets: int = 32
    max_distance: int = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts:
    """A mixture of experts. Each owns an equal share of the feed-forward's units, and a router weighs a few."""

    count: int
    per_token: int
    renormalise: bool = False  # The weights of the chosen ones sum to 1, rather than those of all.


@dataclasses.dataclass(frozen=True, kw_only=True)
class StackConfig:
    """An encoder or a decoder: an embedding and a stack of blocks."""

    vocabulary_size: int
    width: int
    layers: int
    heads: int
    head_width: int
    feed_forward_width: int
    max_positions: int | None = None  # None where no length is too long.

    embedding_scale: float = 1.0
    embedding_norm: bool = False
    token_types: int = 0
    absolute_positions: Literal["sinusoidal", "learned"] | None = None
    rotary: Rotary | None = None
    relative_bias: RelativeBias | None = None

    norm: Literal["layer", "rms"] = "layer"
    norm_epsilon: float = 1e-5
    # "after" normalises the stream; "before" a branch's input; "both" a branch's input and its output.
    norm_placement: Literal["before", "after", "both"] = "after"
    final_norm: bool = False
    parallel_branches: bool = False

    key_value_heads: int | None = None  # None for one per head.
    attention_scale: float | None = None  # None for 1 / sqrt(head_width).
    query_key_value_bias: bool = True
    attention_output_bias: bool = True
    query_key_norm: bool = False
    window: int | None = None  # How many positions a windowed layer sees, its own included.
    windowed_layers: tuple[int, ...] = ()  # Numbered from 1.
    windowed_rotary: Rotary | None = None  # None where windowed layers rotate like the others.

    activation: Activation = "relu"
    gated: bool = False
    feed_forward_bias: bool = True
    experts: Experts | None = None  # `feed_forward_width` is then that of all experts together.

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise InputError(f"{self.heads} heads cannot share {self.groups} key-value heads evenly.")
        if self.parallel_branches and self.norm_placement == "after":
            raise InputError("parallel branches need their norms before them.")
        if self.absolute_positions and self.max_positions is None:
            raise InputError(f"{self.absolute_positions} positions need max_positions.")
        if self.windowed_layers and self.window is None:
            raise InputError("windowed_layers need a window.")
        if self.experts and (self.feed_forward_bias or self.feed_forward_width % self.experts.count):
            raise InputError("experts need equal shares of feed_forward_width, and no feed_forward_bias.")
        if self.experts and not 0 < self.experts.per_token <= self.experts.count:
            raise InputError(f"a token cannot go to {self.experts.per_token} of {self.experts.count} experts.")

    @property
    def groups(self) -> int:
        return self.key_value_heads or self.heads


@dataclasses.dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The map from the last layer to logits."""

    tied: bool = True  # To the token embeddings of the last stack.
    bias: bool = False
    input_scale: float = 1.0
    transform: Activation | None = None  # BERT's dense layer, activation and norm before the unembedding.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassifierConfig:
    """The map from the last layer to a logit for each label: of a sentence, or of each token."""

    labels: tuple[str, ...]
    reads: Literal["first", "last", "each"] = "first"  # Which of a sentence's tokens.
    hidden: Literal["tanh", "relu"] | None = None  # A dense layer with this activation comes first.
    bias: bool = True
    dropout: float | None = None  # Before the last layer, whenever the stack has dropout. None for the stack's rate.
    drops_input: bool = False  # Before the hidden layer too, as in RoBERTa.
    softmax: bool = True  # False where each logit stands alone: a score, or labels that may hold together.
    pad_id: int | None = None  # transformers passes over this token in looking for the last.

    def position_in(self, ids: Sequence[int]) -> int:
        """The token of one sentence that a classifier of sentences reads."""
        if self.reads == "first":
            return 0
        return max((position for position, one in enumerate(ids) if one != self.pad_id), default=0)

    def read_at(self, tokens: Tokens) -> Int[Array, "B T"]:
        """For each token, the column of the one that is read for it. Padding goes with its row's first sentence."""
        columns = jnp.arange(tokens.ids.shape[1])
        if self.reads == "each":
            return jnp.broadcast_to(columns, tokens.ids.shape)
        first = jnp.take_along_axis(tokens.sequences, tokens.mask.argmax(-1)[:, None], 1)
        own_BTT = same_sequence(tokens._replace(sequences=jnp.where(tokens.mask, tokens.sequences, first)), tokens)
        if self.reads == "first":
            return own_BTT.argmax(-1)
        ranks = columns + 2 if self.pad_id is None else jnp.where(tokens.ids == self.pad_id, 1, columns + 2)[:, None]
        return (own_BTT * ranks).argmax(-1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """An encoder, a causal decoder, or both, joined by cross-attention."""

    encoder: StackConfig | None = None
    decoder: StackConfig | None = None
    head: HeadConfig | None = None  # A language model's.
    classifier: ClassifierConfig | None = None  # In its place.

    def __post_init__(self) -> None:
        if self.encoder is None and self.decoder is None:
            raise InputError("a Transformer needs an encoder or a decoder.")
        if self.classifier and (self.head or self.is_encoder_decoder):
            raise InputError("a classifier goes on an encoder or a decoder alone, in place of its head.")

    @property
    def has_logits(self) -> bool:
        return self.head is not None or self.classifier is not None

    @property
    def has_softmax(self) -> bool:
        """Whether its logits count only against each other, so that their mean is taken from each."""
        return self.classifier is None or self.classifier.softmax

    @property
    def is_encoder_decoder(self) -> bool:
        return self.encoder is not None and self.decoder is not None

    @property
    def last_stack(self) -> StackName:
        return "encoder" if self.decoder is None else "decoder"

    def stack(self, name: str | None = None) -> StackConfig:
        """The named stack, or by default the last."""
        stack = {"encoder": self.encoder, "decoder": self.decoder}.get(name or self.last_stack)
        if stack is None:
            raise InputError(f"this model has no {name}. Leave the stack out to use its {self.last_stack}.")
        return stack

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "TransformerConfig":
        """Undoes `dataclasses.asdict`, after a trip through JSON."""
        return _restore(cls, fields)


_NESTED = {
    "encoder": StackConfig,
    "decoder": StackConfig,
    "head": HeadConfig,
    "classifier": ClassifierConfig,
    "rotary": Rotary,
    "windowed_rotary": Rotary,
    "relative_bias": RelativeBias,
    "experts": Experts,
}


def _restore(kind: type, fields: dict[str, Any]) -> Any:
    def restore(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _restore(_NESTED[name], value)
        return tuple(value) if isinstance(value, list) else value

    return kind(**{name: restore(name, value) for name, value in fields.items()})
