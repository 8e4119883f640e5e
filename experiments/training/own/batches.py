"""Knows a Python `data` function by every batch that it gave, since it has no program to trace.

Each group of runs keeps, for each checkpoint, one digest of all its batches until then.
"""

from collections.abc import Collection, Iterator
from typing import Any

import jax
from tqdm import tqdm

from ....checkpoints.digests import digest
from ....checkpoints.storage import read_json, save_json, with_checksum
from ....checkpoints.study import Group
from ...inference import hosts
from ..feeds import Feed
from ..trainer import STEPS_A_DISPATCH

_FILE = "batches.json"


class RecordedFeed:
    """A feed that saves its digests as it goes, before the checkpoints that they belong to."""

    def __init__(self, feed: Feed, group: Group, checkpoints: Collection[int], first_step: int) -> None:
        self.shared, self.batch = feed.shared, feed.batch
        self._feed, self._path, self._checkpoints = feed, group.folder / _FILE, checkpoints
        self._first, self._done = first_step + 1, max(group.steps(), default=0)
        self._latest, self._last_step = "", 0
        self._by_step: dict[str, str] = {}

    def catch_up(self) -> range | None:
        """Draws again the batches that the runs have trained on. Returns the first stretch that was otherwise then."""
        recorded = read_json(self._path) if self._path.exists() else {}
        with tqdm(desc="Checking the data", total=self._done, unit="step", delay=3, leave=False) as bar:
            for first in range(self._first, self._done + 1, STEPS_A_DISPATCH):
                for steps, draws in self._feed.draws(range(first, min(first + STEPS_A_DISPATCH, self._done + 1))):
                    self._add(steps, draws)
                    bar.update(len(steps))
        first = self._first
        for step, now in self._by_step.items():
            if recorded.get(step, now) != now:
                return range(first, int(step) + 1)
            first = int(step) + 1
        return None

    def save(self) -> None:
        if hosts.is_leader():
            save_json(with_checksum(self._by_step), self._path)

    def draws(self, steps: range) -> Iterator[tuple[range, Any]]:
        for part, draws in self._feed.draws(steps):
            self._add(part, draws)
            if part[-1] in self._checkpoints:
                self.save()
            yield part, draws

    def _add(self, steps: range, draws: Any) -> None:
        arrays = [(jax.tree_util.keystr(path), array) for path, array in jax.tree.leaves_with_path(draws)]
        for place, step in enumerate(steps):
            if step <= self._last_step:  # The trainer looks at its first batch ahead of time.
                continue
            self._last_step = step
            self._latest = digest(self._latest, *(part for name, array in arrays for part in (name, array[:, place])))
            if step in self._checkpoints:
                self._by_step[str(step)] = self._latest
