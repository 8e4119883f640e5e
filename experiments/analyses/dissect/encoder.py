"""How sentences are given to a model's encoder."""

import math
from collections.abc import Sequence

from geomjax.errors import InputError
from geomjax.models import Batch, StackConfig, Tokens, Transformer

from ....checkpoints.bundle import Checkpoint
from ...data.sentences import Sentence
from ...inference.batching import check_fits

TERMS = ("input", "self_attention", "feed_forward", "bias")


def encoder_of(checkpoint: Checkpoint) -> StackConfig:
    if (encoder := checkpoint.model.config.encoder) is None:
        raise InputError("this model has no encoder. Give one such as BERT, or split it with geomjax decompose.")
    return encoder


def added_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The special tokens that frame every sentence."""
    return tuple(checkpoint.tokenizer.encode([""], source=checkpoint.model.config.is_encoder_decoder)[0])


def tokenize(checkpoint: Checkpoint, sentences: Sequence[Sentence]) -> list[list[int]]:
    """Each sentence's ids. Refuses one that has none, or too many for the encoder."""
    encoder, texts = encoder_of(checkpoint), [one.text for one in sentences]
    rows = checkpoint.tokenizer.encode(texts, source=checkpoint.model.config.is_encoder_decoder)
    for one, ids in zip(sentences, rows, strict=True):
        if not ids:
            raise InputError(f"{one.where} has no tokens. Remove it.")
        check_fits(ids, encoder, one.where)
    return rows


def as_batch(model: Transformer, tokens: Tokens) -> Batch:
    """What `decompose(..., stack="encoder")` reads. A decoder is not run."""
    return Batch(tokens, tokens if model.config.is_encoder_decoder else None)


def checked_error(error: float) -> float:
    if not math.isfinite(error):
        raise InputError("the encoder's embeddings are not finite. Check its weights.")
    return error
