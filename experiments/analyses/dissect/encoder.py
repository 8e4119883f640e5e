"""A model's encoder, and how it reads sentences."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import geomjax
from geomjax.errors import InputError
from geomjax.models import Batch, StackConfig, Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest, model_digest
from ...data.sentences import Sentence
from ...inference.batching import check_fits
from ...inference.loop import Inference
from ..decompose.model import ModelLike, checkpoint_of

TERMS = ("input", "self_attention", "feed_forward", "bias")


_CACHE_FORMAT = 1  # Raise it when anything that is cached would come out differently.


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    checkpoint: Checkpoint
    batch_size: int

    @classmethod
    def of(cls, model: ModelLike, batch_size: int) -> "Encoder":
        checkpoint = checkpoint_of(model)
        if checkpoint.model.config.encoder is None:
            raise InputError("this model has no encoder. Give one such as BERT, or split it with geomjax decompose.")
        return cls(checkpoint, batch_size)

    @property
    def stack(self) -> StackConfig:
        return self.checkpoint.model.config.stack("encoder")

    @property
    def is_source(self) -> bool:
        return self.checkpoint.model.config.is_encoder_decoder

    @functools.cached_property
    def added_ids(self) -> tuple[int, ...]:
        """The special tokens that frame every sentence."""
        return tuple(self.checkpoint.tokenizer.encode([""], source=self.is_source)[0])

    @functools.cached_property
    def fingerprint(self) -> str:
        return model_digest(self.checkpoint)

    def tokenize(self, sentences: Sequence[Sentence]) -> list[list[int]]:
        rows = self.checkpoint.tokenizer.encode([one.text for one in sentences], source=self.is_source)
        for one, ids in zip(sentences, rows, strict=True):
            if not ids:
                raise InputError(f"{one.where} has no tokens. Remove it.")
            check_fits(ids, self.stack, one.where)
        return rows

    @functools.cached_property
    def inference(self) -> Inference:
        return Inference(self.checkpoint)


def as_batch(model: Transformer, tokens: Tokens) -> Batch:
    """What `decompose(..., stack="encoder")` reads. A decoder is not run."""
    return Batch(tokens, tokens if model.config.is_encoder_decoder else None)


def checked_error(error: float) -> float:
    if not math.isfinite(error):
        raise InputError("the encoder's embeddings are not finite. Check its weights.")
    return error


def cache_key(*parts: Any) -> str:
    return digest(geomjax.__version__, _CACHE_FORMAT, *parts)
