"""Beam search over any number of sentences."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from geomjax.beam_search import Hypotheses, Search, beam_search
from geomjax.errors import InputError
from geomjax.models import Tokens, Transformer

from ...checkpoints.bundle import Checkpoint
from .batching import Ids, by_length, power_of_two_from
from .inference import Inference

_TOKENS_A_BATCH = 1024


def translate(
    inference: Inference,
    sources: Sequence[Ids],
    search: Search | None = None,
    *,
    length_factor: float | None = None,
    max_rows: int = 64,
) -> list[list[int]]:
    """Each source's best translation, with its end token, which is forced at its `length_limit`."""
    checkpoint = inference.checkpoint
    search = search or checkpoint.search
    if search is None:
        raise InputError("only an encoder-decoder can translate.")
    limit = functools.partial(length_limit, checkpoint, search, length_factor)
    lengths = [len(source) for source in sources]
    own_limits = np.array(list(map(limit, lengths)))
    translations: list[list[int]] = [[] for _ in sources]
    max_rows = min(max_rows, power_of_two_from(len(sources)))
    for members, rows, length in by_length(lengths, tokens=_TOKENS_A_BATCH, max_rows=max_rows):
        tokens = Tokens.pad([sources[index] for index in members], (rows, length))
        row_limits = np.resize(own_limits[members], rows).astype(np.int32)
        static = (dataclasses.replace(search, max_length=limit(length)),)
        found = inference.run(_search, tokens, row_limits, static=static)
        for row, index in enumerate(members):
            translations[index] = found.ids[row, : found.lengths[row]].tolist()
    if not all(translations):
        raise InputError("beam search found no translation: the model's scores are not finite.")
    return translations


def length_limit(checkpoint: Checkpoint, search: Search, factor: float | None, source_length: int) -> int:
    """The factor stops an untrained model from babbling for long. The 8 leaves room for the shortest sources."""
    longest = min(search.max_length, checkpoint.model.config.stack().max_positions or search.max_length)
    return longest if factor is None else min(longest, int(factor * source_length) + 8)


def _search(model: Transformer, search: Search, params: Any, tokens: Tokens, limits: Any) -> Hypotheses:
    return beam_search(model, params, tokens, search, limits)
