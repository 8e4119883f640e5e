"""Gathers tokens into words, each of which is a run of them."""

import os
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....checkpoints.bundle import Tokenizer, added_tokens, token_spans
from ....checkpoints.spans import Span
from ...data.writing_systems import unspaced_script

_SPECIAL = re.compile(r"<(?!0x).+>|\[.+\]")  # Such as <unk> or [SEP], but not a byte.


class Words(NamedTuple):
    """Words, or single tokens."""

    labels: list[str]
    starts: list[int]  # The first token of each.
    length: int  # In tokens.

    @classmethod
    def of_tokens(cls, labels: Sequence[str]) -> "Words":
        return cls(list(labels), list(range(len(labels))), len(labels))

    def followed_by(self, other: "Words") -> "Words":
        starts = [self.length + start for start in other.starts]
        return Words(self.labels + other.labels, self.starts + starts, self.length + other.length)

    def without_last_token(self) -> "Words":
        count = len(self.starts) - (self.starts[-1] == self.length - 1)
        return Words(self.labels[:count], self.starts[:count], self.length - 1)

    def summed(self, by_token: np.ndarray, axis: int = 0) -> np.ndarray:
        return np.add.reduceat(by_token, np.array(self.starts, int), axis)


def find_words(tokenizer: Tokenizer, ids: Sequence[int], text: str, *, source: bool = False) -> Words:
    """Punctuation and special tokens stand alone, and so does each token of a script without spaces."""
    if source or (hasattr(tokenizer, "spans") and text and tokenizer.encode([text])[0][: len(ids)] == list(ids)):
        spans = token_spans(tokenizer, text, source=source)[: len(ids)]
    else:  # A pair, or what the model wrote, which the tokenizer may not split in the same way.
        text, spans = _decoded(tokenizer, ids)
    pieces, inside = tokenizer.pieces(ids, source=source), _inside_words(text)
    added = {token for side in added_tokens(tokenizer, source=source) for token in side}
    starts: list[int] = []
    extents: list[Span | None] = []  # None for a special token, and for a word that has no letters yet.
    is_open = False  # A space, or part of a character, belongs to the token after it.
    for number, (start, end) in enumerate(spans):
        is_blank = not text[start:end].strip(" ")
        is_special = is_blank and (ids[number] in added or bool(_SPECIAL.fullmatch(pieces[number])))
        if is_special or not is_open:
            starts.append(number)
            extents.append(None)
        is_open = is_blank and not is_special
        if is_blank:
            continue
        before = extents[-2] if len(extents) > 1 else None
        if before and (start < before[1] or (start == before[1] and start in inside)):
            del starts[-1], extents[-1]
            start = before[0]
        extents[-1] = (start, end)
    labels = [(extent and text[slice(*extent)].strip()) or pieces[n] for n, extent in zip(starts, extents, strict=True)]
    return Words(labels, starts, len(ids))


def _decoded(tokenizer: Tokenizer, ids: Sequence[int]) -> tuple[str, list[Span]]:
    """The text of the ids, and the part of it that each one completes."""
    text, spans, end = tokenizer.decode(ids), [], 0
    for count in range(1, len(ids) + 1):
        shared = os.path.commonprefix([text, tokenizer.decode(ids[:count])])  # noqa: RUF071
        start, end = end, max(end, len(shared))
        spans.append((end - len(text[start:end].lstrip(" ")), end))
    return text, spans


def _inside_words(text: str) -> set[int]:
    """The places between two characters of one word. An apostrophe between letters is part of it."""

    def kind(character: str) -> str:
        if character in "'’":
            return "'"
        return "w" if unicodedata.category(character)[0] in "LMN" and not unspaced_script(character) else " "

    words = re.finditer("w+(?:'w+)*", "".join(map(kind, text)))
    return {place for word in words for place in range(word.start() + 1, word.end())}
