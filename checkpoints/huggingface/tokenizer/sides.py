"""The `Tokenizer` that every kind of vocabulary file is read into."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from geomjax.errors import InputError

from ...spans import Span, Spelling, align
from .chat import ChatTemplate, Verbatim


class Side(Protocol):
    """The vocabulary of one stack."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def piece(self, number: int) -> str | None: ...

    def spelling(self, number: int) -> Spelling: ...

    def decode(self, ids: Sequence[int]) -> str: ...


@dataclasses.dataclass(frozen=True)
class SidedTokenizer:
    """A text may spell the tokens that would be put around it, as a chat template does. It does not get them twice."""

    source: Side
    target: Side
    source_size: int  # Rows of the embedding table, which may be more or fewer than the tokens.
    target_size: int
    chat: ChatTemplate | None = dataclasses.field(default=None, compare=False)
    # By name, a function that finds each file which it can be read from again. A study keeps copies of them.
    files: Mapping[str, Callable[[], Any]] = dataclasses.field(default_factory=dict, compare=False, kw_only=True)

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        if isinstance(texts, str):
            raise InputError("encode takes a list of texts. Put the text in a list.")
        side, size = (self.source, self.source_size) if source else (self.target, self.target_size)
        rows = [ids[self._kept(text, ids, source)] for text, ids in zip(texts, side.encode(texts), strict=True)]
        highest = max((max(row, default=0) for row in rows), default=0)
        if highest >= size:
            raise InputError(
                f"the token {side.piece(highest)!r} has id {highest}, but the model embeds only {size}. "
                "Check that the tokenizer belongs to the model."
            )
        return rows

    def encode_pairs(self, firsts: Sequence[str], seconds: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        """The ids of each pair in the tokenizer's own form for pairs, and their types."""
        encode = getattr(self.target, "encode_pairs", None)
        if encode is None:
            raise InputError("only a tokenizer.json says how to join a pair of texts. Save one with save_pretrained.")
        self.encode([*firsts, *seconds])  # Refuses ids that the model lacks.
        return encode(firsts, seconds)

    def spans(self, text: str, *, source: bool = False) -> list[Span]:
        """For each id of `encode([text])`, its (start, end) in `text`. Added special tokens have (0, 0)."""
        side = self.source if source else self.target
        (ids,), (before, after) = side.encode([text]), map(len, self._added[source])
        inner = align(text, [side.spelling(number) for number in ids[before : len(ids) - after]])
        return ([(0, 0)] * before + inner + [(0, 0)] * after)[self._kept(text, ids, source)]

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        side = self.source if source else self.target
        return [side.piece(int(number)) or f"<unused {number}>" for number in ids]

    def decode(self, ids: Sequence[int]) -> str:
        return self.target.decode([int(number) for number in ids])

    def _kept(self, text: str, ids: list[int], source: bool) -> slice:
        """Leaves out the added tokens that the text has itself, and all of them for a chat."""
        before, after = self._added[source]
        if isinstance(text, Verbatim):
            return slice(len(before), len(ids) - len(after))
        inner = ids[len(before) : len(ids) - len(after)]
        start = len(before) if inner[: len(before)] == before else 0
        end = len(after) if inner[start:][-len(after) :] == after else 0
        return slice(start, len(ids) - end)

    @functools.cached_property
    def _added(self) -> dict[bool, tuple[list[int], list[int]]]:
        return {True: _added_by(self.source), False: _added_by(self.target)}


def _added_by(side: Side) -> tuple[list[int], list[int]]:
    """The tokens that it puts before every text, and those that it puts after."""
    added, ids = side.encode(["", "a"])
    opening = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(added, ids, strict=False))))
    return added[:opening], added[opening:]
