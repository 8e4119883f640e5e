"""Packs sentences several to a row, which leaves little padding and needs few compiled shapes. N counts sentences."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from geomjax.models import Tokens

from .batching import Ids, padded_length, power_of_two_from

_NARROWEST_ROW = 64
_WINDOW = 2048  # Sentences packed at a time: the search for one that fits is quadratic.


class Placement(NamedTuple):
    """Where some sentences lie in one batch. Sequence number i + 1 is sentence `members[i]`."""

    members: Int[np.ndarray, " N"]
    rows: Int[np.ndarray, " N"]
    columns: Int[np.ndarray, "2 N"]  # Of the first token of the source, and of the target.
    shape: tuple[int, int]

    def lay_out(self, sentences: Sequence[Ids], *, source: bool = False) -> Tokens:
        """`sentences` are the members', in their order."""
        lengths = np.array(list(map(len, sentences)))
        columns = self.columns[0 if source else 1]
        packed = np.zeros((3, *self.shape), np.int32)
        sentence = np.repeat(np.arange(len(sentences)), lengths)  # One entry a token.
        position = np.arange(len(sentence)) - (lengths.cumsum() - lengths)[sentence]
        packed[:, self.rows[sentence], columns[sentence] + position] = np.concatenate(sentences), position, sentence + 1
        return Tokens(*packed)


def row_width(longest: int) -> int:
    """A row's width: one of few, and enough for several short sentences."""
    return max(_NARROWEST_ROW, power_of_two_from(longest)) if longest <= 512 else padded_length(longest)


def tokens_a_device() -> int:
    """How many tokens a device reads at a time. On a CPU, larger batches only fall out of the processor's cache."""
    return 512 if jax.default_backend() == "cpu" else 8192


def fill_batches(
    lengths_2N: Int[np.ndarray, "2 N"],
    shape_for: Callable[[Int[np.ndarray, " N"]], tuple[int, int]],
    *,
    most: float = math.inf,
    alone: bool = False,
) -> Iterator[Placement]:
    """Fills each row with the longest sentence left that still fits, so that only the last batch has gaps.

    Args:
        lengths_2N: Of each source and target. Without sources, the targets' twice.
        shape_for: The next batch's rows and width, from the longer sides of the sentences left, longest first.
        most: Sentences in a batch.
        alone: One sentence a row.
    """
    for first in range(0, lengths_2N.shape[1], _WINDOW):
        left = first + np.argsort(-lengths_2N[:, first : first + _WINDOW].max(0), kind="stable")
        while left.size:
            shape = shape_for(lengths_2N[:, left].max(0))
            taken, rows, columns = zip(*_fill(lengths_2N[:, left], shape, most, alone), strict=True)
            yield Placement(left[list(taken)], np.array(rows), np.array(columns).T, shape)
            left = np.delete(left, taken)


def _fill(lengths_2N: np.ndarray, shape: tuple[int, int], most: float, alone: bool) -> Iterator[tuple[int, int, Ids]]:
    waiting, count = np.ones(lengths_2N.shape[1], bool), 0
    for row in range(shape[0]):
        used_2 = np.zeros(2, int)
        while count < most and (fits := waiting & (used_2[:, None] + lengths_2N <= shape[1]).all(0)).any():
            chosen = int(fits.argmax())
            yield chosen, row, used_2.tolist()
            waiting[chosen], count, used_2 = False, count + 1, used_2 + lengths_2N[:, chosen]
            if alone:
                break
