"""How batches reach the devices: the host says which examples, for many steps at a time, and the device gathers them.

R is the runs, K the steps of a dispatch, and N the examples of a step.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from ...checkpoints.study import Run
from ..inference import devices
from .sampling import DataOrder, stream_keys, typed_key
from .settings import RunOptions


class Feed(Protocol):
    shared: Any  # Host arrays that every device gets once, such as a corpus.

    def draws(self, steps: range) -> Iterator[tuple[range, Any]]:
        """Host arrays of shape (R, K, ...) for these steps, counted from 1; in several parts if their shapes differ."""
        ...

    def batch(self, shared: Any, draw: Any, step: jax.Array) -> Any:
        """One run's batch at one step. Traced."""
        ...


def stays_on_device(size: int) -> bool:
    """Whether each device should hold a corpus of this many bytes. Otherwise the host gathers, a dispatch ahead."""
    return size <= (2**24 if devices.on_cpu() else devices.device_memory() // 32)


def for_each_step(by_run: np.ndarray, steps: range) -> np.ndarray:
    return np.repeat(by_run[:, None], len(steps), axis=1)


def step_key(order_key: jax.Array, step: jax.Array) -> jax.Array:
    return jax.random.fold_in(typed_key(order_key), step)


class ArrayFeed:
    """Rows of each task's arrays, in shuffled epochs. `finish(rows, key)` makes the batch of them."""

    def __init__(
        self,
        arrays: Mapping[str, Any],
        runs: Sequence[Run],
        plan: RunOptions,
        batch_size: int,
        finish: Callable[[Any, jax.Array], Any] = lambda rows, _: rows,
    ) -> None:
        sizes = {task: len(jax.tree.leaves(examples)[0]) for task, examples in arrays.items()}
        self._keys, self._batch_size, self._finish = stream_keys(runs, "order", plan), batch_size, finish
        self._orders = [DataOrder(key, [sizes[run.task]], 1) for run, key in zip(runs, self._keys, strict=True)]
        self._arrays = [arrays[run.task] for run in runs]
        firsts = dict(zip(sizes, np.cumsum([0, *sizes.values()]), strict=False))
        self._first_R = np.array([firsts[run.task] for run in runs], np.int32)
        self.shared = None
        if stays_on_device(sum(array.nbytes for array in jax.tree.leaves(arrays))):
            self.shared = jax.tree.map(lambda *tasks: np.concatenate(tasks), *arrays.values())

    def draws(self, steps: range) -> Iterator[tuple[range, Any]]:
        rows_RKN = np.stack([order.of_steps(steps, self._batch_size) for order in self._orders])
        if self.shared is None:
            chosen = jax.tree.map(lambda *runs: np.stack(runs), *map(_rows_of, self._arrays, rows_RKN))
        else:
            chosen = rows_RKN + self._first_R[:, None, None]
        yield steps, (chosen, for_each_step(self._keys, steps))

    def batch(self, shared: Any, draw: Any, step: jax.Array) -> Any:
        chosen, key = draw
        return self._finish(chosen if shared is None else _rows_of(shared, chosen), step_key(key, step))


def _rows_of(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], arrays)
