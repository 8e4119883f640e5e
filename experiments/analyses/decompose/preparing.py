"""From text to ids: tokenizes, refuses what cannot be split, and translates where there is no target."""

import dataclasses
import logging
import math
from collections.abc import Sequence

from geomjax.beam_search import Search
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ...harness.batching import check_fits
from ...harness.inference import Inference
from ...harness.translate import length_limit, translate
from .budget import Budget
from .request import Request, Sentence

_LOG = logging.getLogger(__name__)


def tokenize(checkpoint: Checkpoint, request: Request, sentences: Sequence[Sentence]) -> list[Sentence]:
    """A decoder's sentence that has a source and no text is left to be translated."""
    encode, config = checkpoint.tokenizer.encode, request.config
    texts = iter(encode([one.text for one in sentences if one.text], source=request.is_source))
    sources = iter(encode([one.source for one in sentences if one.source], source=True) if request.has_source else ())
    tokenized = []
    for one in sentences:
        ids, source_ids = tuple(next(texts)) if one.text else (), tuple(next(sources)) if one.source else None
        if (one.text and not ids) or source_ids == ():
            raise InputError(f"{one.where} has no tokens. Remove it.")
        if source_ids is not None:
            check_fits(source_ids, config.stack("encoder"), f"{one.where}: the source")
        check_fits(ids, config.stack(request.stack), f"{one.where}: the target" if one.source else one.where)
        tokenized.append(one.replace(ids=ids, source_ids=source_ids))
    return tokenized


class Translator:
    """Beam search, with a count of the translations that it had to cut."""

    def __init__(self, inference: Inference, budget: Budget, beam_size: int | None, length_factor: float) -> None:
        checkpoint, self._inference = inference.checkpoint, inference
        search, prefix = checkpoint.search, budget.option_prefix
        if search is None:
            raise InputError("only an encoder-decoder can translate.")
        vocabulary_size = checkpoint.model.config.stack().vocabulary_size
        if beam_size is not None and not 1 <= beam_size <= vocabulary_size:
            raise InputError(f"{prefix}beam_size must be from 1 to {vocabulary_size}, not {beam_size}.")
        if not 0 <= length_factor < math.inf:
            raise InputError(f"{prefix}length_factor must be 0 or more, not {length_factor}.")
        self.search: Search = dataclasses.replace(search, beam_size=beam_size or search.beam_size)
        self.cut = 0
        self._checkpoint, self._budget, self._factor = checkpoint, budget, length_factor

    def limit(self, sentence: Sentence) -> int:
        """The most tokens that its translation may have."""
        return length_limit(self._checkpoint, self.search, self._factor, len(sentence.source_ids or ()))

    def rows(self, sentence: Sentence) -> int:
        """How many sentences like this one fit at a time. Refuses it if none does."""
        return self._budget.beam_rows(sentence, self.limit(sentence), self.search.beam_size)

    def translate(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        checkpoint, sources = self._checkpoint, [one.source_ids or () for one in sentences]
        rows = self.rows(max(sentences, key=lambda one: one.longer_side))
        found = translate(self._inference, sources, self.search, length_factor=self._factor, max_rows=rows)
        self.cut += sum(len(ids) >= self.limit(one) for one, ids in zip(sentences, found, strict=True))
        return [
            one.replace(ids=tuple(ids), text=checkpoint.tokenizer.decode(ids))
            for one, ids in zip(sentences, found, strict=True)
        ]

    def warn(self, option: str) -> str | None:
        if not self.cut:
            return None
        message = (
            f"{self.cut:,} of the translations reached the length limit, and were ended there. Raise "
            f"{option} to allow more, up to the model's {self.search.max_length} tokens."
        )
        _LOG.warning(message)
        return message
