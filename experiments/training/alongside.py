"""Measures each checkpoint in a second thread while the next one trains."""

import logging
import queue
import threading
import time
from types import TracebackType

from etils import epath

from ...checkpoints.references import model_of_run
from ...checkpoints.study import Group, StudyCheckpoints
from ..analyses.translation.measurer import StudyMeasurer
from ..analyses.translation.options import MeasureOptions
from ..inference import hosts
from ..store.files import read_own_table
from ..store.manifest import read_manifest
from .curves import Curves
from .groups import drop_weights

_LOG = logging.getLogger(__name__)

SECONDS_BETWEEN_TABLES = 60.0
_RUNS_BETWEEN_STOPS = 12  # Ctrl-C waits for no more than these.


class MeasuringAlongside:
    """Whatever it has not reached when training ends, or fails at, is left to the `measure` stage."""

    def __init__(self, folder: epath.Path, settings: MeasureOptions, curves: Curves | None) -> None:
        self._folder, self._settings, self._curves = folder, settings, curves
        self._saved: queue.SimpleQueue[tuple[Group, int] | None] = queue.SimpleQueue()
        self._stop, self._thread = threading.Event(), None

    def saved(self, group: Group, step: int) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, args=[StudyMeasurer(self._folder, self._settings)])
            self._thread.start()
        self._saved.put((group, step))

    def __enter__(self) -> "MeasuringAlongside":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stop.set()
        self._saved.put(None)
        if self._thread:
            self._thread.join()

    def _work(self, measurer: StudyMeasurer) -> None:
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

    def _measure(self, measurer: StudyMeasurer, group: Group, step: int) -> bool:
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


def drop_measured_weights(folder: epath.Path, measurer: StudyMeasurer) -> None:
    flags = (read_manifest(folder) or {})["flags"]
    for group in StudyCheckpoints(folder).groups():
        drop_weights(
            group, flags.get("keep_every"), flags["steps"], lambda step, g=group: _is_measured(measurer, g, step)
        )


def add_quality(curves: Curves | None, measurer: StudyMeasurer) -> None:
    if curves and hosts.is_leader():
        for name, folder in measurer.folders.items():
            curves.add(read_own_table(folder / "quality.csv"), name)


def _is_measured(measurer: StudyMeasurer, group: Group, step: int) -> bool:
    return all(measurer.has(run.name, step) for run in group.finite_runs(step))
