"""The tokenizer of the language models that geomjax trains."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from .spans import Span
from .vocabulary import END_ID, Vocabulary


@dataclasses.dataclass(frozen=True)
class RunningText:
    """A `Tokenizer` whose end token stands for a line break, and opens every text. Blank lines add nothing."""

    vocabulary: Vocabulary

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        return [[END_ID, *itertools.chain.from_iterable(ids for _, _, ids in self._lines(text))] for text in texts]

    def spans(self, text: str) -> list[Span]:
        spans = [(0, 0)]
        for start, line, ids in self._lines(text):
            own = [*self.vocabulary.spans(line)[:-1], (len(line), len(line) + 1)]
            spans += [(start + first, start + last) for first, last in own[: len(ids)]]
        return spans

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        return self.vocabulary.pieces(ids)

    def decode(self, ids: Sequence[int]) -> str:
        lines = itertools.groupby(ids, lambda token: token == END_ID)
        text = "".join("\n" if is_break else self.vocabulary.decode(list(line)) for is_break, line in lines)
        return text.lstrip("\n")

    def _lines(self, text: str) -> Iterator[tuple[int, str, list[int]]]:
        """Each line that is not blank: where it starts, its text, and its ids, with the break after it if any."""
        lines, start = text.split("\n"), 0
        for line, ids in zip(lines, self.vocabulary.encode(lines), strict=True):
            if line.strip():
                yield start, line, ids if start + len(line) < len(text) else ids[:-1]
            start += len(line) + 1
