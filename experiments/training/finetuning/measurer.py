"""Scores each checkpoint of a fine-tuning on each set, as units of the study's store, and gathers their tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath
from tqdm import tqdm

from geomjax.errors import InputError

from ....checkpoints.references import ModelReference
from ....stats.failures import RECORD
from ...analyses.translation.sets import measured_models, measurements_in, set_folder, share_manifest, unit_name
from ...estimates.frames import labelled, stacked
from ...inference import hosts
from ...store.checksums import record_checksums, record_files
from ...store.diverged import RUN_LABELS, labels_of, with_empty_rows
from ...store.files import read_parquet, save_parquet_parts, save_table
from ...store.manifest import read_manifest, update_manifest
from ...store.units import Unit, UnitStore
from .predictions import Predictions, predict
from .task import Task

_START = Unit("start")  # The model before any training, if it has a head.


class FinetuningMeasurer:
    """A unit needs no key beyond its name, since the study's manifest fixes the weights, the examples and the flags."""

    def __init__(self, folder: epath.Path, task: Task) -> None:
        self._folder, self._task = folder, task
        self.folders = {name: set_folder(folder, name) for name in task.sets}
        self._stores = {name: measurements_in(one) for name, one in self.folders.items()}

    def measure(self, models: Sequence[ModelReference], *, quiet: bool = False) -> None:
        """Computes the missing units of this host's share."""
        share = [Unit(unit_name(model.run, model.step), model) for model in models]
        share = [*share, _START][: len(share) + (not self._task.model.untrained)]
        work = [
            (unit, sets)
            for unit in share[jax.process_index() :: jax.process_count()]
            if (sets := [name for name, store in self._stores.items() if store.find(unit) is None])
        ]
        is_quiet = quiet or not work or not hosts.is_leader()
        for unit, sets in tqdm(work, desc="Measuring", unit="checkpoint", disable=is_quiet, mininterval=1):
            model = self._task.model if unit is _START else unit.piece.load()
            for name in sets:
                self._stores[name].save(unit, _as_stored(unit, predict(model, self._task, self._task.sets[name])))

    def has(self, run: str, step: int) -> bool:
        return all(store.has(unit_name(run, step)) for store in self._stores.values())

    def gather(self) -> None:
        """Writes the tables of all that has been measured, also where the weights have been deleted."""
        manifest = read_manifest(self._folder) or {}
        models, diverged = measured_models(self._folder, manifest, self.has)
        tables = {}
        for name, folder in self.folders.items():
            share_manifest(self._folder, name, manifest)
            tables[name] = _gather(folder, self._stores[name], models, diverged)
        if len(tables) > 1:
            save_table(stacked(tables, "set"), self._folder / "evaluations.csv")
            record_checksums(self._folder, "evaluations.csv")


def _gather(
    folder: epath.Path, store: UnitStore, models: Sequence[ModelReference], diverged: Mapping[str, int]
) -> pd.DataFrame:
    """Writes one set's quality.csv, which it returns, and each run's last predictions."""
    rows, last, diverged, signatures = [], {}, dict(diverged), {}
    for model in models:
        saved = store.read(unit_name(model.run, model.step), check=False)
        if saved["finite"]:
            rows.append(_labels(model) | saved["quality"])
            last[model.run], signatures = model, saved["signatures"]
        else:  # Its last update broke it, which only the next step would have shown.
            diverged[model.run] = min(model.step, diverged.get(model.run, model.step))
    if not rows:
        raise InputError("every run diverged before its first checkpoint. Try a lower --learning_rate.")
    quality = pd.DataFrame(rows)
    quality = with_empty_rows(quality, labels_of(diverged, quality, models[0].location), diverged).drop(columns=RECORD)
    quality = quality.iloc[np.lexsort([quality["step"], pd.factorize(quality["run"])[0]])]
    save_table(quality, folder / "quality.csv")
    if parts := [folder / _file_of(model) for model in last.values() if (folder / _file_of(model)).exists()]:
        save_parquet_parts(map(read_parquet, parts), folder / "predictions.parquet")
    record_checksums(folder, "quality.csv", *["predictions.parquet"] * bool(parts))
    record_files(folder, store.checksums())
    before = store.read(_START.name).get("quality") if store.has(_START.name) else None
    update_manifest(folder, diverged=diverged, signatures=signatures, before=before)
    return quality


def _as_stored(unit: Unit, found: Predictions | None) -> Iterator[tuple[str, Any]]:
    yield "finite", found is not None
    if found is not None:
        yield from {"quality": found.quality, "signatures": found.signatures}.items()
        if unit.piece:
            yield _file_of(unit.piece), labelled(found.rows, _labels(unit.piece))


def _file_of(model: ModelReference) -> str:
    return f"predictions/{unit_name(model.run, model.step)}.parquet"


def _labels(model: ModelReference) -> dict[str, Any]:
    return {name: model.labels[name] for name in (*RUN_LABELS, "step") if name in model.labels}
