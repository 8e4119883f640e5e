"""The tokenizer of the language models that geomjax trains."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from .spans import Span, align, spell_sentence_piece
from .vocabulary import END_ID, UNKNOWN_ID, Vocabulary

MASK = "[MASK]"
_WORD = "\U0010fffd"  # Stands for a masked word, and merges with nothing that follows it.


@dataclasses.dataclass(frozen=True)
class RunningText:
    """A `Tokenizer` whose end token stands for a line break, and opens every text. Blank lines add nothing."""

    vocabulary: Vocabulary

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        return [[END_ID, *itertools.chain.from_iterable(ids for _, _, ids in self._lines(text))] for text in texts]

    def spans(self, text: str) -> list[Span]:
        spans = [(0, 0)]
        for start, line, ids in self._lines(text):
            inner = [token for token in ids if token != END_ID]
            pieces = zip(inner, self.pieces(inner), strict=True)
            spellings = [None if token == UNKNOWN_ID else spell_sentence_piece(piece) for token, piece in pieces]
            in_line = [*align(line, spellings), (len(line), len(line) + 1)]
            spans += [(start + first, start + last) for first, last in in_line[: len(ids)]]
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
            if MASK in line and self.pieces([self.vocabulary.id_of(MASK)]) == [MASK]:
                ids = self._with_masks(line)
            if line.strip():
                yield start, line, ids if start + len(line) < len(text) else ids[:-1]
            start += len(line) + 1

    def _with_masks(self, line: str) -> list[int]:
        """The ids of a line that spells a masked model's mask token, which SentencePiece would read as letters."""
        first, *rest = (part.rstrip() for part in line.split(MASK))
        opening, word, *following = self.vocabulary.encode([first, _WORD, *(_WORD + part for part in rest)])
        ids = opening[:-1]
        for part_ids in following:
            ids += [self.vocabulary.id_of(MASK), *part_ids[len(word) - 1 : -1]]
        return [*ids, END_ID]
