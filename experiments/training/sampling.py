"""The random streams of a run. Each depends on its task, its seed and the step, and on nothing else."""

import hashlib
import random
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int, UInt32

from ...checkpoints.study import Run
from ..conditions import DROPOUT_SEED, ORDER_SEED
from .settings import RunOptions

Item = TypeVar("Item")

VOCABULARY_SAMPLE = 100_000


def stream_seed(run: Run, stream: str, vary: Collection[str], order_seed: int | None = None) -> int:
    """A stream that the study does not vary is that of seed 0. No variant enters, so variants are paired."""
    condition = dict(run.condition)
    given = {"order": condition.get(ORDER_SEED, order_seed), "dropout": condition.get(DROPOUT_SEED)}
    if (fixed := (given | dict(run.streams)).get(stream)) is not None:
        return int(fixed)
    return run.seed if stream in vary else 0


def stream_key(run: Run, stream: str, vary: Collection[str], order_seed: int | None = None) -> UInt32[np.ndarray, " 2"]:
    seed = stream_seed(run, stream, vary, order_seed)
    return np.frombuffer(hashlib.sha256(f"{stream}/{seed}/{run.task}".encode()).digest()[:8], "<u4")


def stream_keys(runs: Sequence[Run], stream: str, plan: RunOptions) -> UInt32[np.ndarray, "R 2"]:
    return np.stack([stream_key(run, stream, plan.vary, plan.order_seed) for run in runs])


def typed_key(key: UInt32[Any, " 2"]) -> jax.Array:
    return jax.random.wrap_key_data(key, impl="threefry2x32")


def vocabulary_sample(items: Iterable[Item]) -> tuple[int, list[Item]]:
    """How many items there are, and a shuffled reservoir sample of them."""
    draw, sample, count = random.Random(0), [], 0
    for count, item in enumerate(items, 1):
        if count <= VOCABULARY_SAMPLE:
            sample.append(item)
        elif (place := int(draw.random() * count)) < VOCABULARY_SAMPLE:
            sample[place] = item
    draw.shuffle(sample)
    return count, sample


def file_shares(sizes: Int[np.ndarray, " files"], temperature: float) -> Float[np.ndarray, " files"]:
    weights = (sizes / sizes.max()) ** (1 / temperature)
    return weights / weights.sum()


class DataOrder:
    """An endless sequence of a task's examples, in epochs.

    An epoch is about as long as the corpus, and each file has its share of it: whole copies of the file, then
    a sample without replacement.
    """

    def __init__(self, key: UInt32[np.ndarray, " 2"], file_sizes: Sequence[int], temperature: float) -> None:
        self._key, self._sizes = key, np.array(file_sizes)
        self._quotas = np.maximum(np.round(file_shares(self._sizes, temperature) * self._sizes.sum()), 1).astype(int)
        self._length = int(self._quotas.sum())
        self._remembered: tuple[int, np.ndarray] | None = None

    def of_steps(self, steps: range, batch_size: int) -> Int[np.ndarray, "steps batch_size"]:
        """The examples of each of these steps, which are counted from 1."""
        first, end = (steps.start - 1) * batch_size, (steps.stop - 1) * batch_size
        parts = [
            self._epoch(epoch)[max(first - epoch * self._length, 0) : end - epoch * self._length]
            for epoch in range(first // self._length, (end - 1) // self._length + 1)
        ]
        return np.concatenate(parts).reshape(len(steps), batch_size)

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._remembered is None or self._remembered[0] != epoch:
            generator = np.random.default_rng([*self._key.tolist(), epoch])
            parts = []
            for first, size, quota in zip(self._sizes.cumsum() - self._sizes, self._sizes, self._quotas, strict=True):
                copies, rest = divmod(quota, size)
                parts += [first + np.arange(size)] * copies + [first + generator.choice(size, rest, replace=False)]
            self._remembered = epoch, generator.permutation(np.concatenate(parts)).astype(np.int32)
        return self._remembered[1]
