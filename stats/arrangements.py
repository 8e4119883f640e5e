"""The rearrangements of the own-run test: orders of each task's runs, or signs of its blocks of steps."""

import dataclasses
import functools
import math

import numpy as np

from . import permutation
from .arrays import Ints


@dataclasses.dataclass(frozen=True)
class Arrangements:
    """What there is to rearrange in each task: its runs' labels, or else its blocks.

    Tasks of one stream share their runs, and are rearranged alike.
    """

    streams: tuple[int, ...]
    units: tuple[tuple[int, ...], ...]
    flips: bool

    def count(self) -> int:
        sizes = [len(units) for units in self.by_stream().values()]
        return 2 ** sum(sizes) if self.flips else math.prod(map(math.factorial, sizes))

    def by_stream(self) -> dict[int, list[int]]:
        found: dict[int, set[int]] = {}
        for stream, units in zip(self.streams, self.units, strict=True):
            found.setdefault(stream, set()).update(units)
        return {stream: sorted(units) for stream, units in found.items()}


class Draws:
    """Arrangements, the observed one first. All groups get the same, which keeps the dependence between them."""

    def __init__(self, seed: int, resamples: int, *, may_list_all: bool) -> None:
        self._seed, self._resamples, self._may_list_all = seed, resamples, may_list_all
        self.of = functools.lru_cache(maxsize=8)(self._of)

    def _of(self, layout: Arrangements) -> list[Ints]:
        """For each task, [arrangements, units]: the signs of its blocks, or an order of its runs."""
        members = layout.by_stream()
        places = [(stream, unit) for stream, units in members.items() for unit in units]
        if self._may_list_all and layout.count() <= min(self._resamples + 1, permutation.MOST_EXACT):
            strata = np.array([number for number, units in enumerate(members.values()) for _ in units])
            keys = permutation.all_signs(len(places)) if layout.flips else permutation.all_orders_within(strata)
        else:
            keys = np.hstack([self._random(stream, units, layout.flips) for stream, units in members.items()])
        column = {place: number for number, place in enumerate(places)}
        of_tasks = [
            keys[:, [column[stream, unit] for unit in units]]
            for stream, units in zip(layout.streams, layout.units, strict=True)
        ]
        return of_tasks if layout.flips else [np.argsort(keys, axis=1) for keys in of_tasks]

    def _random(self, stream: int, units: list[int], flips: bool) -> np.ndarray:
        """A number is drawn for each unit, so a group that lacks some runs still reorders the others alike."""
        drawn = np.random.default_rng([self._seed, stream]).random((units[-1] + 1, self._resamples))[units].T
        if flips:
            return np.vstack([np.ones(len(units), int), np.where(drawn < 0.5, -1, 1)])
        return np.vstack([units, drawn])
