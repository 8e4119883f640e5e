"""Each step's examples, packed several to a row.

All steps must share one shape, so the heaviest would set the padding of the rest. The examples of sixteen steps are
therefore dealt out again, until each step has about as many tokens as the next.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from geomjax.models import Batch
from geomjax.recipe import Examples

from ....checkpoints.study import Run
from ...inference.packing import Placement, fill_batches
from ..sampling import DataOrder, stream_keys
from .encoding import UNSCORED, Encoded, Encoder
from .settings import FinetuneOptions

_DEALT_TOGETHER = 16  # Steps. It decides a seed's batches, and so may never change.
_TRIALS, _WIDTHS_TRIED = 24, 8


class Packer:
    """The shape of a study's steps, and the examples of each."""

    def __init__(self, encoded: Sequence[Encoded], batch_size: int) -> None:
        self.encoded, self._batch_size = encoded, batch_size
        self._lengths_2N = np.array([one.lengths for one in encoded]).T
        order = self.order(np.zeros(2, np.uint32))
        trials = [max(self.dealt(order, n), key=lambda step: self._lengths_2N[:, step].sum()) for n in range(_TRIALS)]
        narrowest = 8 * math.ceil(self._lengths_2N.max() / 8)
        shapes = [
            (max(self.place(step, width).shape[0] for step in trials), width)
            for width in range(narrowest, narrowest + 8 * _WIDTHS_TRIED, 8)
        ]
        self.rows, self.width = min(shapes, key=math.prod)

    def order(self, key: np.ndarray) -> DataOrder:
        return DataOrder(key, [len(self.encoded)], 1)

    def dealt(self, order: DataOrder, number: int) -> Int[np.ndarray, "steps batch_size"]:
        """The examples of these sixteen steps. In each round, the longest one left goes to the lightest step."""
        first = number * _DEALT_TOGETHER + 1
        drawn = order.of_steps(range(first, first + _DEALT_TOGETHER), self._batch_size).ravel()
        rounds = drawn[np.argsort(-self._lengths_2N[:, drawn].sum(0), kind="stable")].reshape(self._batch_size, -1)
        steps, tokens = np.empty_like(rounds), np.zeros(_DEALT_TOGETHER, int)
        for hand, examples in zip(steps, rounds, strict=True):
            hand[np.argsort(tokens, kind="stable")] = examples
            tokens += self._lengths_2N[:, hand].sum(0)
        return steps.T

    def place(self, examples: Int[np.ndarray, " N"], width: int) -> Placement:
        """In as few rows as it finds. Its members are numbered among all the examples."""
        (placed,) = fill_batches(self._lengths_2N[:, examples], lambda _: (len(examples), width))
        return placed._replace(members=examples[placed.members], shape=(int(placed.rows.max()) + 1, width))


class PackedFeed:
    """The `Feed` of fine-tuning. The host lays out every token: a pretrained model's step takes far longer."""

    shared = None

    def __init__(
        self, packer: Packer, encoder: Encoder, settings: FinetuneOptions, runs: Sequence[Run], row_multiple: int = 1
    ) -> None:
        self._packer, self._encoder, self._row_multiple = packer, encoder, row_multiple
        self._keys = stream_keys(runs, "order", settings)
        self._dealt = [functools.lru_cache(2)(functools.partial(packer.dealt, packer.order(key))) for key in self._keys]

    def draws(self, steps: range) -> Iterator[tuple[range, Examples]]:
        placed = {step: [self._placed(run, step) for run in range(len(self._keys))] for step in steps}
        for rows, alike in itertools.groupby(steps, lambda step: self._rows_for(placed[step])):
            part = list(alike)
            by_step = [[self._batch(run, step, one, rows) for run, one in enumerate(placed[step])] for step in part]
            yield range(part[0], part[-1] + 1), stacked_batches([stacked_batches(runs, 0) for runs in by_step], 1)

    def batch(self, shared: Any, draw: Examples, step: jax.Array) -> Examples:
        return draw

    def _placed(self, run: int, step: int) -> Placement:
        number, place = divmod(step - 1, _DEALT_TOGETHER)
        return self._packer.place(self._dealt[run](number)[place], self._packer.width)

    def _rows_for(self, placed: Sequence[Placement]) -> int:
        """A rare step needs more than the usual rows, which costs one more compilation."""
        rows = self._packer.rows
        while rows < max(one.shape[0] for one in placed):
            rows = math.ceil(rows * 1.25)
        return math.ceil(rows / self._row_multiple) * self._row_multiple

    def _batch(self, run: int, step: int, placed: Placement, rows: int) -> Examples:
        generator = np.random.default_rng([*self._keys[run].tolist(), step, 1])  # The 1 parts it from the epochs'.
        members = [self._encoder.hidden(self._packer.encoded[number], generator) for number in placed.members]
        return lay_out(members, placed._replace(shape=(rows, self._packer.width)))


def lay_out(members: Sequence[Encoded], placed: Placement) -> Examples:
    ids, labels, types, sources, _ = zip(*members, strict=True)
    tokens, labels_BT = placed.lay_out(ids), placed.lay_out(labels).ids
    if types[0] is not None:
        tokens = tokens._replace(types=placed.lay_out(types).ids)
    source = None if sources[0] is None else placed.lay_out(sources, source=True)
    return Examples(Batch(tokens, source), np.maximum(labels_BT, 0), tokens.mask & (labels_BT != UNSCORED))


def stacked_batches(batches: Sequence[Examples], axis: int) -> Examples:
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis), *batches)
