"""Each step's windows of running text. R is the runs, B the rows and T the tokens of a window."""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

from geomjax.models import Batch, Tokens
from geomjax.training import Examples

from ....checkpoints.study import Run
from ..sampling import DataOrder, stream_key
from .settings import Suppressing


def window_count(tokens: int, context: int) -> int:
    """Windows lie end to end, and each needs one more token to predict. A shorter rest goes unused."""
    return (tokens - 1) // context


class Windows:
    def __init__(
        self, ids: Int[np.ndarray, " tokens"], settings: Suppressing, runs: Sequence[Run], row_multiple: int = 1
    ) -> None:
        self._ids, self._context, self._batch_size = ids, settings.context, settings.batch_size
        self._rows = math.ceil(settings.batch_size / row_multiple) * row_multiple
        windows = window_count(len(ids), settings.context)
        self._orders = [DataOrder(stream_key(run, "order", settings.vary), [windows], 1) for run in runs]

    def at(self, step: int) -> Examples:
        """Arrays of shape (R, B, T) for a step, counted from 1. Rows beyond the batch size are padding."""
        windows_RB = np.stack([order.examples(step, self._batch_size) for order in self._orders]).astype(np.int64)
        spans_RBT = self._ids[windows_RB[..., None] * self._context + np.arange(self._context + 1)]
        padding = [(0, 0), (0, self._rows - self._batch_size), (0, 0)]
        ids, real = np.pad(spans_RBT, padding), np.pad(np.ones_like(spans_RBT), padding)
        return Examples(Batch(Tokens.from_mask(ids[..., :-1], real[..., :-1])), ids[..., 1:])
