"""A model's encoder, run over packed sentences."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import geomjax
from geomjax.errors import InputError
from geomjax.mapping import map_rows, replicate
from geomjax.models import Batch, StackConfig, Tokens, Transformer
from geomjax.precision import computing_in, dtype_of

from ...checkpoints.bundle import Checkpoint
from ..batching import Ids, check_fits, power_of_two_from
from ..decomposing.model import ModelLike, checkpoint_of
from ..digests import digest, model_digest
from ..packing import fill_batches, row_width, tokens_a_device
from .corpora import Sentence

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

    def apply(self, function: Callable[..., Any], static: tuple[Any, ...], *by_row: Any) -> Any:
        """`function(model, *static, params, *by_row)`, compiled, in the type of the weights."""
        with computing_in(dtype_of(self.checkpoint.params)):
            return map_rows(function, (self.checkpoint.model, *static), self._params, *by_row)

    def batches(self, ids: Sequence[Ids], shape: tuple[int, int]) -> Iterator[Tokens]:
        """Rows packed from the left, in which sentence i has the sequence number i + 1."""
        lengths = [len(row) for row in ids]
        for placement in fill_batches(np.array([lengths, lengths]), lambda _: shape, most=self.batch_size):
            tokens = placement.lay_out([ids[member] for member in placement.members])
            yield tokens._replace(sequences=np.append(0, placement.members + 1).astype(np.int32)[tokens.sequences])

    def shape_for(self, ids: Sequence[Ids]) -> tuple[int, int]:
        """One shape for all of these sentences, and likely for others of their kind."""
        lengths = [len(row) for row in ids]
        width, needed = row_width(max(lengths)), power_of_two_from(math.ceil(self.batch_size * np.mean(lengths)))
        return max(min(needed, tokens_a_device() * jax.local_device_count()) // width, 1), width

    @functools.cached_property
    def _params(self) -> Any:
        with computing_in(dtype_of(self.checkpoint.params)):
            return replicate(self.checkpoint.params)


def as_batch(model: Transformer, tokens: Tokens) -> Batch:
    """What `decompose(..., stack="encoder")` reads. A decoder is not run."""
    return Batch(tokens, tokens if model.config.is_encoder_decoder else None)


def checked_error(error: float) -> float:
    if not math.isfinite(error):
        raise InputError("the encoder's embeddings are not finite. Check its weights.")
    return error


def cache_key(*parts: Any) -> str:
    return digest(geomjax.__version__, _CACHE_FORMAT, *parts)
