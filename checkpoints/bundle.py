"""Weights with all that is needed to use them, wherever they came from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

import numpy as np

from geomjax.beam_search import Search
from geomjax.directional.suppression import carrying
from geomjax.errors import InputError
from geomjax.models import Transformer
from geomjax.models.layers import widened_weights
from geomjax.models.sites import Intervention
from geomjax.models.trained_under import carried_edit
from geomjax.precision import computing_type

from .huggingface.settings import Settings


class Tokenizer(Protocol):
    """`source` selects the encoder's side of an encoder-decoder. Otherwise the side is the last stack's."""

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        """Ids with the special tokens that the model expects, never cut.

        An encoder-decoder's target ends with its end token, and has no start token.
        """
        ...

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        """A readable label for each id."""
        ...

    def decode(self, ids: Sequence[int]) -> str:
        """The text of generated ids, without special tokens."""
        ...


def added_tokens(tokenizer: Tokenizer, *, source: bool = False) -> tuple[list[int], list[int]]:
    """The special tokens that the tokenizer puts before every text, and those that it puts after."""
    (added,) = tokenizer.encode([""], source=source)
    if not added:
        return [], []
    (ids,) = tokenizer.encode(["a"], source=source)
    opening = next((n for n, special in enumerate(added) if ids[n] != special), len(added))
    return added[:opening], added[opening:]


def token_spans(tokenizer: Tokenizer, text: str, *, source: bool = False) -> list[tuple[int, int]]:
    """For each id of `tokenizer.encode([text])`, its (start, end) in `text`. Added special tokens have (0, 0).

    A span leaves out the white space around its token. Every built-in tokenizer has the method `spans` that this
    calls. In a user's own it is optional, and needed only where words must be found among tokens.
    """
    spans = getattr(tokenizer, "spans", None)
    if spans is None:
        raise InputError(
            f"{type(tokenizer).__name__} cannot say where its tokens stand in a text. "
            "Give it a method spans(text) that returns a (start, end) for each token."
        )
    return spans(text, source=True) if source else spans(text)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """The fields of a `geomjax.Model`, without its methods on text. `model.apply(params, batch)` runs it."""

    model: Transformer
    params: Any = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    search: Search | None = None  # An encoder-decoder's start and end tokens, and how it translates.
    mask_id: int | None = None  # The token that hides a word from a masked language model.
    # The suppression that a run was trained with. `params` carry it, so the model applies it unasked.
    intervention: Intervention | None = dataclasses.field(default=None, repr=False)
    name: str = ""  # What `geomjax.load` was given.
    untrained: tuple[str, ...] = ()  # The layers that `with_labels` drew, such as "classifier/output".
    # For training, by paths such as params/encoder/token_embedding: weights that are another's array, and fixed ones.
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    constants: tuple[str, ...] = dataclasses.field(default=(), repr=False)
    # The rest is known only of Hugging Face models.
    origin: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Commits and languages, for a manifest.
    start_id: int | None = None  # What stands before a text that has no context.
    end_ids: tuple[int, ...] = ()  # What ends a text that the model writes. The tokenizer's own comes first.
    generation: Settings | None = dataclasses.field(default=None, repr=False)
    settings: Settings | None = dataclasses.field(default=None, repr=False)  # Its config.json.
    pooler: Any = dataclasses.field(default=None, repr=False)  # BERT's, which a new classifier starts from.

    def __post_init__(self) -> None:
        # So a copy that is given other weights, by `dataclasses.replace`, still has its edit.
        object.__setattr__(self, "params", carrying(self.params, self.intervention))
        object.__setattr__(self, "intervention", carried_edit(self.params))

    @property
    def transformer(self) -> Transformer:
        """The Flax module, which is also the field `model`."""
        return self.model

    @property
    def dtype(self) -> np.dtype:
        """The type that it computes in."""
        return computing_type(self.model, self.params)

    @property
    def labels(self) -> tuple[str, ...] | None:
        """A classifier's labels, in the order of its logits. None for any other model."""
        classifier = self.model.config.classifier
        return classifier.labels if classifier else None

    def logit_names(self, ids: Sequence[int]) -> list[str]:
        """What these columns of the logits stand for: labels, or else tokens."""
        return [self.labels[number] for number in ids] if self.labels else self.tokenizer.pieces(ids)

    def widened(self) -> Self:
        """The same model with its weights in the type that it computes in, for code that reads them itself."""
        if not self.model.widens:
            return self
        return dataclasses.replace(self, model=self.model.clone(widens=False), params=widened_weights(self.params))


def encode_pairs(
    checkpoint: Checkpoint, firsts: Sequence[str], seconds: Sequence[str]
) -> list[tuple[list[int], list[int]]]:
    """Each pair of texts as one row of ids, with its tokens' types. Those are 0 where the model has no others."""
    encode = getattr(checkpoint.tokenizer, "encode_pairs", None)
    if encode is None:
        raise InputError("this model's tokenizer has no form for a pair of texts. Join them into one.")
    has_types = checkpoint.model.config.stack().token_types > 1
    return [(ids, types if has_types else [0] * len(ids)) for ids, types in encode(firsts, seconds)]


def refuse_suppressed(checkpoint: Checkpoint, action: str) -> None:
    """Refuses a run that was trained with suppression, for an action that cannot allow for it."""
    if checkpoint.intervention is not None:
        raise InputError(
            f"this run was trained with suppression, which {action} cannot apply. Use a run of the variant none, "
            "or evaluate this one with geomjax edit."
        )
