"""Each step's pairs, packed several to a row so that all runs share one shape with little padding.

The host gives each pair its row, and the device lays out the tokens. The width of a row is fixed for the study. Only
the number of rows depends on a run's neighbours, and empty rows change nothing. R is the runs, K the steps of a
dispatch, N the pairs of a step, and B the rows.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Int

from geomjax.models import Batch, Tokens
from geomjax.recipe import Examples

from ....checkpoints.study import Run
from ....checkpoints.vocabulary import PAD_ID
from ..feeds import stays_on_device
from ..sampling import DataOrder, stream_keys
from .settings import TranslationOptions
from .token_store import Side, TokenStore

_TRIAL_STEPS = [range(first, first + 8) for first in range(1, 41, 8)]  # A few at a time take less memory.


class Draw(struct.PyTreeNode):
    """A step's pairs, longest first. The axis of two is the source and the target."""

    starts: Int[Any, "*steps 2 N"]  # In the corpus, or in `ids`.
    lengths: Int[Any, "*steps 2 N"]
    row: Int[Any, "*steps N"]
    ids: Int[Any, "*steps tokens"] | None  # The pairs' own tokens, where the corpus is not on the device.
    rows: int = struct.field(pytree_node=False)


class Batches:
    """The `Feed` of translation."""

    def __init__(
        self, runs: Sequence[Run], stores: Mapping[str, TokenStore], settings: TranslationOptions, row_multiple: int = 1
    ) -> None:
        self._sides = [(stores[run.task].source, stores[run.task].target) for run in runs]
        self._orders = [
            DataOrder(key, stores[run.task].file_sizes, settings.temperature)
            for run, key in zip(runs, stream_keys(runs, "order", settings), strict=True)
        ]
        self._batch_size, self._row_multiple = settings.batch_size, row_multiple
        self.widths = row_widths(stores)
        self._ranks = _ranks_by_size(self.widths)

        parts = {task: (store.source.ids, store.target.ids) for task, store in stores.items()}
        sizes = np.array([list(map(len, sides)) for sides in parts.values()])
        firsts = dict(zip(parts, sizes.cumsum().reshape(-1, 2) - sizes, strict=True))
        self._first_R2 = np.array([firsts[run.task] for run in runs])
        self.shared = np.concatenate([*itertools.chain(*parts.values())]) if stays_on_device(4 * sizes.sum()) else None
        # Enough rows for all but the rare step, which costs one more compilation.
        self.usual_rows = max(int(self._pack(steps)[2].max()) for steps in _TRIAL_STEPS) + 1

    def draws(self, steps: range) -> Iterator[tuple[range, Draw]]:
        starts, lengths, row_RKN = self._pack(steps)
        first = 0
        for rows, alike in itertools.groupby(map(self._rows_for, row_RKN.max((0, 2)))):
            part = slice(first, first := first + len(list(alike)))
            if self.shared is None:
                new_starts, ids = self._gathered(starts[:, part], lengths[:, part], rows)
            else:
                new_starts, ids = (starts[:, part] + self._first_R2[:, None, :, None]).astype(np.int32), None
            yield steps[part], Draw(new_starts, lengths[:, part], row_RKN[:, part], ids, rows)

    def batch(self, shared: Any, draw: Draw, step: jax.Array) -> Examples:
        ids = draw.ids if shared is None else shared
        source, target = (
            _lay_out(ids, draw.starts[side], draw.lengths[side], draw.row, (draw.rows, self.widths[side]))
            for side in range(2)
        )
        shifted = jnp.where(target.positions == 0, PAD_ID, jnp.roll(target.ids, 1, -1))
        return Examples(Batch(target._replace(ids=shifted), source), target.ids)

    def _pack(self, steps: range) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Starts and lengths, both (R, K, 2, N), and rows."""
        shape = (len(self._orders), len(steps), 2, self._batch_size)
        starts, lengths = np.empty(shape, np.int64), np.empty(shape, np.int32)
        for run, (order, sides) in enumerate(zip(self._orders, self._sides, strict=True)):
            pairs_KN = order.of_steps(steps, self._batch_size).astype(np.intp)
            for number, side in enumerate(sides):
                starts[run, :, number] = first_KN = side.starts.take(pairs_KN)
                lengths[run, :, number] = side.starts[1:].take(pairs_KN) - first_KN
        ranks_RKN = self._ranks.take(lengths[:, :, 0] * self._ranks.shape[1] + lengths[:, :, 1])
        longest_first = _stable_order(ranks_RKN, self._ranks.size)[:, :, None]
        places = longest_first + np.arange(0, starts.size, shape[-1]).reshape(*shape[:-1], 1)
        starts, lengths = starts.take(places), lengths.take(places)
        return starts, lengths, first_fit(lengths.reshape(-1, *shape[2:]), self.widths).reshape(*shape[:2], -1)

    def _rows_for(self, last_row: int) -> int:
        rows = self.usual_rows
        while rows <= last_row:
            rows = math.ceil(rows * 1.25)
        return math.ceil(rows / self._row_multiple) * self._row_multiple

    def _gathered(self, starts: np.ndarray, lengths: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Copies each step's sentences end to end. Returns their new starts, and the copy."""
        runs, steps, _, pairs = starts.shape
        flat = lengths.reshape(runs, steps, 2 * pairs)
        new_starts = (flat.cumsum(-1, dtype=np.int32) - flat).reshape(starts.shape)
        ids = np.zeros((runs, steps, rows * sum(self.widths)), np.int32)
        for run, side in itertools.product(range(runs), range(2)):
            _copy(
                self._sides[run][side], starts[run, :, side], lengths[run, :, side], new_starts[run, :, side], ids[run]
            )
        return new_starts, ids


def row_widths(stores: Mapping[str, TokenStore]) -> tuple[int, int]:
    """Source and target: wide enough for any pair, and near the ratio of the task with the longest sources.

    Rounding often makes the two equal, and then the encoder and the decoder share their compiled kernels.
    """
    source, target = np.max([store.longest for store in stores.values()], axis=0)
    ratio = max(len(store.source.ids) / len(store.target.ids) for store in stores.values())
    for_source, for_target = round(target * ratio / 8), round(source / ratio / 8)
    return 8 * max(math.ceil(source / 8), for_source), 8 * max(math.ceil(target / 8), for_target)


def _ranks_by_size(widths: tuple[int, int]) -> Int[np.ndarray, "source_length target_length"]:
    """A pair's rank by the share of a row that it fills, the largest first."""
    filled = np.add.outer(*(np.arange(width + 1) / width for width in widths))
    return np.unique(-filled, return_inverse=True)[1].reshape(filled.shape).astype(np.uint32)


def _stable_order(ranks: Int[np.ndarray, "... N"], bound: int) -> Int[np.ndarray, "... N"]:
    """A stable `argsort` of numbers below `bound`. NumPy sorts values several times as fast as it sorts places."""
    bits = ranks.shape[-1].bit_length()
    kind = np.promote_types(np.min_scalar_type(bound << bits), np.uint32)
    with_place = ranks.astype(kind, copy=False) << bits | np.arange(ranks.shape[-1], dtype=kind)
    return (np.sort(with_place) & (1 << bits) - 1).astype(np.intp)


def first_fit(lengths_M2N: Int[np.ndarray, "M 2 N"], widths: tuple[int, int]) -> Int[np.ndarray, "M N"]:
    """In each of M packings at once, gives each pair in turn the first row with room on both sides."""
    packings, _, pairs = lengths_M2N.shape
    # Narrow numbers, with the packings innermost, let NumPy take many in one instruction.
    kind = np.min_scalar_type(max(*widths, pairs))
    free_2BM = np.tile(np.array(widths, kind)[:, None, None], (1, pairs, packings))
    countdown_B1 = np.arange(pairs, 0, -1, dtype=kind)[:, None]
    row_NM = np.empty((pairs, packings), np.int32)
    rows = 1  # The last of these is still empty in every packing.
    for pair, needed_21M in enumerate(np.ascontiguousarray(lengths_M2N.astype(kind).T)[:, :, None]):
        fits_2BM = free_2BM[:, :rows] >= needed_21M
        first_M = ((fits_2BM[0] & fits_2BM[1]) * countdown_B1[:rows]).max(0)
        free_2BM[:, :rows] -= (countdown_B1[:rows] == first_M) * needed_21M
        row_NM[pair] = pairs - first_M
        rows = min(max(rows, pairs - int(first_M.min()) + 2), pairs)
    return row_NM.T


def _lay_out(ids: Any, starts_N: Any, lengths_N: Any, row_N: Any, shape: tuple[int, int]) -> Tokens:
    """A row holds its sentences in their order, from the left. Sentence i gets sequence number i + 1."""
    column_N = (jnp.tril(row_N[:, None] == row_N, -1) * lengths_N).sum(-1)
    opening_BT = jnp.zeros(shape, jnp.int32).at[row_N, column_N].set(jnp.arange(1, len(row_N) + 1))
    sequence_BT = jax.lax.cummax(opening_BT, 1)
    position_BT = jnp.arange(shape[1]) - column_N[sequence_BT - 1]
    real_BT = (sequence_BT > 0) & (position_BT < lengths_N[sequence_BT - 1])
    found = jnp.asarray(ids)[starts_N[sequence_BT - 1] + position_BT], position_BT, sequence_BT
    return Tokens(*(jnp.where(real_BT, array, 0) for array in found))


def _copy(side: Side, starts_KN: np.ndarray, lengths_KN: np.ndarray, to_KN: np.ndarray, ids: np.ndarray) -> None:
    lengths = lengths_KN.ravel()
    sentence = np.repeat(np.arange(len(lengths)), lengths)  # One entry a token.
    position = np.arange(len(sentence)) - (lengths.cumsum() - lengths)[sentence]
    step = sentence // lengths_KN.shape[1]
    ids[step, to_KN.ravel()[sentence] + position] = side.ids[starts_KN.ravel()[sentence] + position]
