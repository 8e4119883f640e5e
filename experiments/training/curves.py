"""A study's tables as curves in TensorBoard, with a folder for each run."""

import importlib
import io
import threading
import time
import uuid
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import file_name, is_url, matching

_LABELS = ("task", "run", "variant", "seed", "step")


def event_files(study: epath.Path) -> list[epath.Path]:
    return matching(study, "tensorboard/*/events.out.tfevents.*")


class Curves:
    def __init__(self, study: epath.Path) -> None:
        try:
            self._events, self._records, self._loading = (
                importlib.import_module(f"tensorboard.{name}")
                for name in (
                    "compat.proto.event_pb2",
                    "summary.writer.record_writer",
                    "backend.event_processing.event_file_loader",
                )
            )
        except ImportError as error:
            raise InputError("--tensorboard needs TensorBoard. Install geomjax with its tensorboard extra.") from error
        self._folder, self._lock = study / "tensorboard", threading.Lock()
        # TensorBoard reads a run's files in the order of their names.
        self._name = f"events.out.tfevents.{time.time_ns()}.{uuid.uuid4().hex[:8]}"
        self._last: dict[str, dict[str, int]] = {}  # Of each run and curve, the last step written.

    def add(self, table: pd.DataFrame, title: str) -> None:
        """Writes the points that TensorBoard lacks. Every column of numbers is a curve, named TITLE/COLUMN."""
        with self._lock:
            for run, rows in table.groupby("run", sort=False):
                if events := self._new_events(str(run), rows, title):
                    folder = self._folder / file_name(str(run))
                    folder.mkdir(parents=True, exist_ok=True)
                    self._append(events, folder / self._name)

    def _append(self, events: list[Any], path: epath.Path) -> None:
        records = io.BytesIO()
        for event in events:
            self._records.RecordWriter(records).write(event.SerializeToString())
        if is_url(path):  # A bucket cannot append, and gcsfs would overwrite the file instead.
            path.write_bytes((path.read_bytes() if path.exists() else b"") + records.getvalue())
        else:
            with path.open("ab") as file:
                file.write(records.getvalue())

    def _new_events(self, run: str, rows: pd.DataFrame, title: str) -> list[Any]:
        if run not in self._last:
            self._last[run] = self._written(self._folder / file_name(run))
        last, events = self._last[run], []
        for column in (name for name in rows if name not in _LABELS):
            tag = f"{title}/{column}"
            new = rows.loc[rows["step"] > last.get(tag, -1), ["step", column]].astype({column: float}).dropna()
            for step, value in new.itertuples(index=False):
                events.append(self._events.Event(wall_time=time.time(), step=step))
                events[-1].summary.value.add(tag=tag, simple_value=value)
                last[tag] = step
        return events

    def _written(self, folder: epath.Path) -> dict[str, int]:
        files = sorted(folder.iterdir()) if folder.exists() else []
        events = (event for file in files for event in self._loading.LegacyEventFileLoader(str(file)).Load())
        return {value.tag: event.step for event in events for value in event.summary.value}
