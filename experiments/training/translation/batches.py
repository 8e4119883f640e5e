"""Each step's pairs, packed several to a row so that all runs share one shape with little padding.

The width of a row is fixed for the study. Only the number of rows depends on a run's neighbours, and empty
rows change nothing. R is the runs, N the pairs of a step, and B the rows.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from geomjax.models import Batch, Tokens
from geomjax.training import Examples

from ....checkpoints.study import Run
from ....checkpoints.vocabulary import PAD_ID
from ...harness.packing import first_fit, place
from ..sampling import DataOrder, stream_key
from .settings import Training
from .token_store import Side, TokenStore

_TRIAL_STEPS = 40


class Batches:
    def __init__(
        self, runs: Sequence[Run], stores: Mapping[str, TokenStore], settings: Training, row_multiple: int = 1
    ) -> None:
        self._stores = [stores[run.task] for run in runs]
        self._orders = [
            DataOrder(stream_key(run, "order", settings.vary), store.file_sizes, settings.temperature)
            for run, store in zip(runs, self._stores, strict=True)
        ]
        self._batch_size, self._row_multiple = settings.batch_size, row_multiple
        self.widths = row_widths(stores)
        # Enough rows for all but the rare step, which costs one more compilation.
        self.usual_rows = max(int(self._plan(step)[2].max()) + 1 for step in range(1, _TRIAL_STEPS + 1))

    def at(self, step: int) -> Examples:
        """Arrays of shape (R, B, width) for a step, counted from 1."""
        pairs_RN, lengths_2RN, row_RN, column_2RN = self._plan(step)
        rows = self.usual_rows
        while rows <= row_RN.max():
            rows = math.ceil(rows * 1.25)
        rows = math.ceil(rows / self._row_multiple) * self._row_multiple
        sides = [store.source for store in self._stores], [store.target for store in self._stores]
        source, target = (
            _fill(sides[side], pairs_RN, lengths_2RN[side], row_RN, column_2RN[side], (rows, self.widths[side]))
            for side in range(2)
        )
        shifted = np.where(target.positions == 0, PAD_ID, np.roll(target.ids, 1, -1))
        return Examples(Batch(target._replace(ids=shifted), source), target.ids)

    def _plan(self, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        pairs_RN = np.stack([order.examples(step, self._batch_size) for order in self._orders])
        of_run = zip(self._stores, pairs_RN, strict=True)
        lengths_2RN = np.stack(
            [[store.source.lengths(pairs), store.target.lengths(pairs)] for store, pairs in of_run], 1
        )
        return pairs_RN, lengths_2RN, *first_fit(lengths_2RN, self.widths)


def row_widths(stores: Mapping[str, TokenStore]) -> tuple[int, int]:
    """Source and target: wide enough for any pair, and in the ratio of the task with the longest sources."""
    source, target = np.max([store.longest for store in stores.values()], axis=0)
    ratio = max(len(store.source.ids) / len(store.target.ids) for store in stores.values())
    return 8 * math.ceil(max(source, target * ratio) / 8), 8 * math.ceil(max(target, source / ratio) / 8)


def _fill(
    sides: Sequence[Side],
    pairs_RN: np.ndarray,
    lengths_RN: np.ndarray,
    row_RN: np.ndarray,
    column_RN: np.ndarray,
    shape: tuple[int, int],
) -> Tokens:
    runs = [
        place(side.ids, side.starts[pairs], lengths, row, column, shape)[:3]
        for side, pairs, lengths, row, column in zip(sides, pairs_RN, lengths_RN, row_RN, column_RN, strict=True)
    ]
    return Tokens(*np.stack(runs, 1))
