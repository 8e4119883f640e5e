"""Measures each checkpoint in a second thread while the next one trains."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Protocol

from etils import epath

from ...checkpoints.references import ModelReference, model_of_run
from ...checkpoints.study import Group, StudyCheckpoints
from ..inference import hosts
from ..store.files import read_own_table
from ..store.manifest import read_manifest
from .curves import Curves
from .groups import drop_weights

_LOG = logging.getLogger(__name__)

SECONDS_BETWEEN_TABLES = 60.0
_RUNS_BETWEEN_STOPS = 12  # Ctrl-C waits for no more than these.


class Measurer(Protocol):
    """Stores a unit for each checkpoint on each set, and gathers them into each set's quality.csv."""

    folders: dict[str, epath.Path]  # Of each set, by name.

    def measure(self, models: Sequence[ModelReference], *, quiet: bool = False) -> None: ...

    def has(self, run: str, step: int) -> bool: ...

    def gather(self) -> None: ...


class MeasuringAlongside:
    """Whatever it has not reached when training ends, or fails at, is left to the `measure` stage."""

    def __init__(self, folder: epath.Path, measurer: Callable[[], Measurer], curves: Curves | None) -> None:
        self._folder, self._measurer, self._curves = folder, measurer, curves
        self._saved: queue.SimpleQueue[tuple[Group, int] | None] = queue.SimpleQueue()
        self._stop, self._thread = threading.Event(), None

    def saved(self, group: Group, step: int) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, args=[self._measurer()])
            self._thread.start()
        self._saved.put((group, step))

    def __enter__(self) -> "MeasuringAlongside":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stop.set()
        self._saved.put(None)
        if self._thread:
            self._thread.join()

    def _work(self, measurer: Measurer) -> None:
        next_tables = time.monotonic() + SECONDS_BETWEEN_TABLES
        try:
            while (saved := self._saved.get()) and self._measure(measurer, *saved):
                if not hosts.is_leader():
                    continue
                drop_measured_weights(self._folder, measurer)
                if (start := time.monotonic()) >= next_tables and _is_measured(measurer, *saved):
                    measurer.gather()
                    add_quality(self._curves, measurer)
                    # The tables are written whole, which must stay a small share of a long study.
                    next_tables = time.monotonic() + max(SECONDS_BETWEEN_TABLES, 20 * (time.monotonic() - start))
        except Exception as error:  # Such as a device with no room for both. Training must go on.
            _LOG.warning(f"\nMeasuring will wait until training ends, since it failed beside it: {error}")

    def _measure(self, measurer: Measurer, group: Group, step: int) -> bool:
        """Measures a group's checkpoint once it is whole. Returns False if it was stopped."""
        while step not in group.steps():
            if self._stop.wait(0.2):
                return False
        models = [model_of_run(self._folder, run, step) for run in group.finite_runs(step)]
        for first in range(0, len(models), _RUNS_BETWEEN_STOPS):
            if self._stop.is_set():
                return False
            measurer.measure(models[first : first + _RUNS_BETWEEN_STOPS], quiet=True)
        return True


def drop_measured_weights(folder: epath.Path, measurer: Measurer) -> None:
    flags = (read_manifest(folder) or {})["flags"]
    for group in StudyCheckpoints(folder).groups():
        drop_weights(
            group, flags.get("keep_every"), flags["steps"], lambda step, g=group: _is_measured(measurer, g, step)
        )


def add_quality(curves: Curves | None, measurer: Measurer) -> None:
    if curves and hosts.is_leader():
        for name, folder in measurer.folders.items():
            curves.add(read_own_table(folder / "quality.csv"), name)


def _is_measured(measurer: Measurer, group: Group, step: int) -> bool:
    return all(measurer.has(run.name, step) for run in group.finite_runs(step))
