"""Measures a study's checkpoints one by one, and gathers the results into its tables.

Each checkpoint's results are saved as it is finished, in `measurements/`, and the tables are rebuilt from those.
A stopped study therefore neither loses a row nor doubles one.
"""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import pandas as pd
from etils import epath
from tqdm import tqdm

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.paths import file_name, matching
from ...checkpoints.storage import read_json, replacing, save_json
from .. import hosts
from ..averaging import Exactness
from ..files import csv_bytes, save_parquet_parts, save_table
from ..frames import labelled
from ..manifest import update_manifest
from ..scoring.joining import join_scores
from .measurement import Measurement, TestSet, measure_checkpoint
from .settings import DIRECTIONAL, Measuring

_LOG = logging.getLogger(__name__)
WRITES = ("measurements", "sentences", "geometry.csv", "quality.csv")


@dataclasses.dataclass(frozen=True)
class Unit:
    """One run at one step."""

    task: str
    run: str
    seed: int | None
    step: int
    load: Callable[[], Checkpoint]
    variant: str | None = None

    @property
    def labels(self) -> dict[str, Any]:
        variant = {"variant": self.variant} if self.variant else {}
        return {"task": self.task, "run": self.run, **variant, "seed": self.seed, "step": self.step}


def measure_units(
    folder: epath.Path, units: Sequence[Unit], test: TestSet, settings: Measuring, diverged: Mapping[str, int]
) -> None:
    """`diverged` holds the runs already known to have, whose later checkpoints are not among `units`."""
    share = units[jax.process_index() :: jax.process_count()]
    waiting = [unit for unit in share if not record_file(folder, unit.run, unit.step).exists()]
    progress = {"total": len(share), "initial": len(share) - len(waiting), "disable": not hosts.is_leader()}
    for unit in tqdm(waiting, desc="Measuring", unit="checkpoint", mininterval=1, **progress):
        try:
            measurement = measure_checkpoint(unit.load(), test, settings)
        except InputError as error:
            raise InputError(f"{unit.run} at step {unit.step}: {error}") from error
        _save(folder, unit, measurement)
    hosts.wait_for_all()
    if hosts.is_leader():
        _gather(folder, units, settings, dict(diverged))


def _save(folder: epath.Path, unit: Unit, measurement: Measurement | None) -> None:
    if measurement is None:
        save_json({"finite": False}, record_file(folder, unit.run, unit.step))
        return
    if measurement.sentences is not None:
        parts = (_labelled(part, unit) for part in measurement.sentences)
        save_parquet_parts(parts, folder / "sentences" / f"{_stem(unit.run, unit.step)}.parquet")
    geometry = measurement.geometry.to_dict("list")
    record = {
        "finite": True,
        "quality": measurement.quality,
        "signatures": measurement.signatures,
        "exactness": dataclasses.asdict(measurement.exactness),
        "geometry": geometry | {"value": [None if math.isnan(value) else value for value in geometry["value"]]},
    }
    save_json(record, record_file(folder, unit.run, unit.step), indent=None)  # Last, because it marks the unit as done.


def _gather(folder: epath.Path, units: Sequence[Unit], settings: Measuring, diverged: dict[str, int]) -> None:
    """Streams geometry.csv, which may be far larger than memory."""
    quality, exactness, signatures, at_limit = [], Exactness(), {}, {}
    broken: dict[str, int] = {}  # Runs that have not been finite since this step.
    with replacing(folder / "geometry.csv") as geometry:
        for unit in units:
            record = read_json(record_file(folder, unit.run, unit.step))
            if not record["finite"]:
                broken.setdefault(unit.run, unit.step)
                continue
            if unit.run in broken:
                _LOG.warning(f"{unit.run} is not finite at step {broken.pop(unit.run)}, which is left out.")
            geometry.write(csv_bytes(_labelled(pd.DataFrame(record["geometry"]), unit), header=not quality))
            at_limit[unit.run] = record["quality"].pop("at_length_limit", 0)
            quality.append(unit.labels | record["quality"])
            exactness.merge(Exactness(**record["exactness"]))
            signatures |= record["signatures"]
        if not quality:
            raise InputError("every run diverged before its first checkpoint. Try a lower --learning_rate.")
    save_table(pd.DataFrame(quality).astype({"seed": "Int64"}), folder / "quality.csv")
    join_scores(folder)
    facts = {"signatures": signatures, "diverged": diverged | broken, "last_translations_at_length_limit": at_limit}
    has_terms = set(settings.scheme) != {DIRECTIONAL}
    update_manifest(folder, **facts, **(dataclasses.asdict(exactness) if has_terms else {}))
    exactness.warn()
    if worst := max(at_limit.values()):
        _LOG.info(f"Up to {worst} of a run's last translations were ended by the limit that --length_factor sets.")


def _labelled(table: pd.DataFrame, unit: Unit) -> pd.DataFrame:
    return labelled(table, unit.labels).astype({"seed": "Int64"})


def has_measurements(folder: epath.Path) -> bool:
    return bool(matching(folder, "measurements/*.json"))


def record_file(folder: epath.Path, run: str, step: int) -> epath.Path:
    return folder / "measurements" / f"{_stem(run, step)}.json"


def _stem(run: str, step: int) -> str:
    return f"{file_name(run)}-{step:07}"
