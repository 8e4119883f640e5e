"""The random streams of a run. Each depends on its task, its seed and the step, and on nothing else."""

import hashlib
import random
from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float, Int, UInt32

from ...checkpoints.study import Run

Item = TypeVar("Item")

VOCABULARY_SAMPLE = 100_000


def stream_key(run: Run, stream: str, vary: Collection[str]) -> UInt32[np.ndarray, " 2"]:
    """A stream that the study does not vary is that of seed 0. The variant never enters, so variants are paired."""
    seed = run.seed if stream in vary else 0
    return np.frombuffer(hashlib.sha256(f"{stream}/{seed}/{run.task}".encode()).digest()[:8], "<u4")


def vocabulary_sample(items: Iterable[Item]) -> tuple[int, list[Item]]:
    """How many items there are, and a shuffled reservoir sample of them."""
    draw, kept, count = random.Random(0), [], 0
    for count, item in enumerate(items, 1):
        if count <= VOCABULARY_SAMPLE:
            kept.append(item)
        elif (place := int(draw.random() * count)) < VOCABULARY_SAMPLE:
            kept[place] = item
    draw.shuffle(kept)
    return count, kept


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
        self._remembered: tuple[int, np.ndarray] | None = None

    def examples(self, step: int, batch_size: int) -> Int[np.ndarray, " batch_size"]:
        """The examples of a step, counted from 1."""
        epochs, places = np.divmod(np.arange((step - 1) * batch_size, step * batch_size), self._quotas.sum())
        return np.concatenate(
            [self._epoch(epoch)[places[epochs == epoch]] for epoch in range(epochs[0], epochs[-1] + 1)]
        )

    def _epoch(self, epoch: int) -> np.ndarray:
        if self._remembered is None or self._remembered[0] != epoch:
            generator = np.random.default_rng([*self._key.tolist(), epoch])
            parts = []
            for first, size, quota in zip(self._sizes.cumsum() - self._sizes, self._sizes, self._quotas, strict=True):
                copies, rest = divmod(quota, size)
                parts += [first + np.arange(size)] * copies + [first + generator.choice(size, rest, replace=False)]
            self._remembered = epoch, generator.permutation(np.concatenate(parts)).astype(np.int32)
        return self._remembered[1]
