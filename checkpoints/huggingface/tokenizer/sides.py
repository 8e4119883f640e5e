"""The `Tokenizer` that every kind of vocabulary file is read into."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from geomjax.errors import InputError

from ...bundle import added_tokens
from ...spans import Span, Spelling, align


class Side(Protocol):
    """The vocabulary of one stack."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def piece(self, number: int) -> str | None: ...

    def spelling(self, number: int) -> Spelling: ...

    def decode(self, ids: Sequence[int]) -> str: ...


@dataclasses.dataclass(frozen=True)
class SidedTokenizer:
    source: Side
    target: Side
    source_size: int  # Rows of the embedding table, which may be more or fewer than the tokens.
    target_size: int

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        if isinstance(texts, str):
            raise InputError("encode takes a list of texts. Put the text in a list.")
        side, size = (self.source, self.source_size) if source else (self.target, self.target_size)
        rows = side.encode(texts)
        highest = max((max(row, default=0) for row in rows), default=0)
        if highest >= size:
            raise InputError(
                f"the token {side.piece(highest)!r} has id {highest}, but the model embeds only {size}. "
                "Check that the tokenizer belongs to the model."
            )
        return rows

    def spans(self, text: str, *, source: bool = False) -> list[Span]:
        """For each id of `encode([text])`, its (start, end) in `text`. Added special tokens have (0, 0)."""
        (ids,) = self.encode([text], source=source)
        before, after = map(len, added_tokens(self, source=source))
        side = self.source if source else self.target
        inner = align(text, [side.spelling(number) for number in ids[before : len(ids) - after]])
        return [(0, 0)] * before + inner + [(0, 0)] * after

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        side = self.source if source else self.target
        return [side.piece(int(number)) or f"<unused {number}>" for number in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.target.decode([int(number) for number in ids])
