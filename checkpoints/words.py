"""The tokenizer of a user's own task: each id has a word, and spaces part the words."""

import dataclasses
import functools
import re
from collections.abc import Sequence

from geomjax.errors import InputError

from .spans import Span

_WORD = re.compile(r"\S+")


@dataclasses.dataclass(frozen=True)
class Words:
    """A `Tokenizer` that adds no special token."""

    words: tuple[str, ...]

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        try:
            return [[self._ids[word] for word in _WORD.findall(text)] for text in texts]
        except KeyError as error:
            examples = " ".join(self.words[:5])
            raise InputError(
                f"this model has no word {error}. Put spaces between its own, as in {examples!r}."
            ) from None

    def spans(self, text: str, *, source: bool = False) -> list[Span]:
        return [word.span() for word in _WORD.finditer(text)]

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        return [self.words[int(token)] for token in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self.pieces(ids))

    @functools.cached_property
    def _ids(self) -> dict[str, int]:
        return {word: token for token, word in enumerate(self.words)}
