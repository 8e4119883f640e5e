"""What the model reads: rows of tokens, padded on either side or packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

Integers = Int[Array | np.ndarray, "B T"]


class Tokens(NamedTuple):
    """Rows of token ids. A token sees only the tokens of its row that have its sequence number."""

    ids: Integers
    positions: Integers  # From 0 within each sequence, rising from left to right.
    sequences: Integers  # From 1; 0 marks padding.
    types: Integers | None = None  # BERT's segment ids; all 0 if absent.

    @property
    def mask(self) -> Bool[Any, "B T"]:
        """True at real tokens."""
        return self.sequences > 0

    @classmethod
    def from_mask(cls, ids: Integers, mask: Any) -> "Tokens":
        """One sequence a row, with padding wherever `mask` is 0."""
        real = (mask != 0).astype(np.int32)
        return cls(ids, (real.cumsum(-1) - 1) * real, real)

    @classmethod
    def pad(cls, rows: Sequence[Sequence[int]], shape: tuple[int, int] | None = None) -> "Tokens":
        """One sequence a row, padded on the right, and with empty rows, to `shape`."""
        ids = np.zeros(shape or (len(rows), max(map(len, rows))), np.int32)
        mask = np.zeros_like(ids)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        return cls.from_mask(ids, mask)


class Batch(NamedTuple):
    """`tokens` go to the last stack. `source` goes to the encoder of an encoder-decoder."""

    tokens: Tokens
    source: Tokens | None = None

    @classmethod
    def from_ids(cls, ids: Integers, source: Integers | None = None) -> "Batch":
        """One sequence a row, with no padding."""

        def whole(ids: Integers) -> Tokens:
            return Tokens.from_mask(ids, np.ones(ids.shape, bool))

        return cls(whole(ids), None if source is None else whole(source))

    def read_by(self, stack: str | None) -> Tokens:
        """The tokens of the named stack, or by default of the last."""
        return self.source if stack == "encoder" and self.source else self.tokens


def same_sequence(queries: Tokens, keys: Tokens) -> Bool[Array, "B T S"]:
    return (queries.sequences[:, :, None] == keys.sequences[:, None, :]) & keys.mask[:, None, :]
