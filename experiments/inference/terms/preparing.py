"""From text to ids: tokenizes, refuses what cannot be split, and translates where there is no target."""

import logging
import math
from collections.abc import Sequence

from geomjax.beam_search import Search
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint, encode_pairs
from ..batching import check_fits
from ..loop import Inference
from ..translate import length_limit, translate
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
        if one.second is not None:
            ((joined, types),) = encode_pairs(checkpoint, [one.text], [one.second])
            ids, one = tuple(joined), one.replace(types=tuple(types))
        if (one.text and not ids) or source_ids == ():
            raise InputError(f"{one.where} has no tokens. Remove it.")
        if source_ids is not None:
            check_fits(source_ids, config.stack("encoder"), f"{one.where}: the source")
        check_fits(ids, config.stack(request.stack), f"{one.where}: the target" if one.source else one.where)
        tokenized.append(one.replace(ids=ids, source_ids=source_ids))
    return tokenized


class Translator:
    """Beam search, with a count of the translations that never ended."""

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
        self.search: Search = search.with_beam(beam_size)
        self.cut = 0
        self._checkpoint, self._budget, self._factor = checkpoint, budget, length_factor

    def limit(self, sentence: Sentence, *, longest: bool = False) -> int:
        """The most tokens that its translation has on the first try; or else the most that the model allows."""
        factor = None if longest else self._factor
        return length_limit(self._checkpoint, self.search, factor, len(sentence.source_ids or ()))

    def rows(self, sentence: Sentence, *, longest: bool = False) -> int:
        """How many sentences like this one fit at a time. Refuses it if none does."""
        return self._budget.beam_rows(sentence, self.limit(sentence, longest=longest), self.search.beam_size)

    def translate(self, sentences: Sequence[Sentence]) -> list[Sentence]:
        """Translates each. One that reaches the limit is tried again up to the model's, and only then is cut."""
        found = self._search(sentences, longest=False)
        cut = [n for n, one in enumerate(found) if len(one.ids) >= self.limit(one)]
        self.cut += len(cut)
        again = [n for n in cut if self.limit(found[n]) < self.limit(found[n], longest=True)]
        for n, one in zip(again, self._search([sentences[n] for n in again], longest=True), strict=True):
            if len(one.ids) < self.limit(one, longest=True):
                found[n] = one
                self.cut -= 1
        return found

    def warn(self) -> str | None:
        if not self.cut:
            return None
        message = (
            f"{self.cut:,} of the translations had not ended after the model's limit of {self.search.max_length} "
            f"tokens. Each is cut at {self._factor:g} tokens per source token, plus 8."
        )
        _LOG.warning(message)
        return message

    def _search(self, sentences: Sequence[Sentence], *, longest: bool) -> list[Sentence]:
        if not sentences:
            return []
        sources, factor = [one.source_ids or () for one in sentences], None if longest else self._factor
        rows = self.rows(max(sentences, key=lambda one: one.longer_side), longest=longest)
        found = translate(self._inference, sources, self.search, length_factor=factor, max_rows=rows)
        return [
            one.replace(ids=tuple(ids), text=self._checkpoint.tokenizer.decode(ids))
            for one, ids in zip(sentences, found, strict=True)
        ]
