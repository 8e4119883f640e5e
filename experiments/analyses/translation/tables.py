"""Measures a study's checkpoints, and gathers the results into its tables.

Each checkpoint's results are saved as it is finished, in `measurements/`, and the tables are rebuilt from those.
A stopped study therefore neither loses a row nor doubles one.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath
from tqdm import tqdm

from geomjax.errors import InputError

from ....checkpoints.digests import model_digest
from ....checkpoints.paths import matching
from ....checkpoints.references import ModelReference
from ....checkpoints.storage import atomic_write
from ....stats.failures import RECORD
from ...estimates.frames import labelled
from ...inference import hosts
from ...inference.averaging import Exactness
from ...store.checksums import record_checksums
from ...store.diverged import labels_of, with_empty_rows
from ...store.files import csv_bytes, save_parquet_parts, save_table
from ...store.kinds import DIRECTIONAL
from ...store.manifest import update_manifest
from .joining import join_scores
from .measurement import Measurement, TestSet, compute, tabulate
from .options import MeasureOptions
from .records import is_measured, read_record, save_record, sentence_file
from .scheduling import Group, in_groups

_LOG = logging.getLogger(__name__)
_LOADING = threading.Lock()  # Or each thread would trace the model, to learn the shapes of its weights.
WRITES = ("measurements", "sentences", "geometry.csv", "quality.csv")


def measure_models(
    folder: epath.Path,
    models: Sequence[ModelReference],
    test: TestSet,
    settings: MeasureOptions,
    diverged: Mapping[str, int],
    commits: Mapping[ModelReference, str | None] | None = None,
) -> None:
    """Measures those that the folder lacks, and writes the tables of all.

    `diverged` holds the runs already known to have, whose later checkpoints are not among `models`. `commits` holds
    the models on the Hub, whose weights are recorded since their names may move.
    """
    measure_share(folder, models, test, settings, commits)
    hosts.wait_for_all()
    if hosts.is_leader():
        gather(folder, models, settings, diverged)


def measure_share(
    folder: epath.Path,
    models: Sequence[ModelReference],
    test: TestSet,
    settings: MeasureOptions,
    commits: Mapping[ModelReference, str | None] | None = None,
    *,
    quiet: bool = False,
) -> None:
    """Saves a record for each model of this host's share that has no whole one. It waits for no other host."""
    share = models[jax.process_index() :: jax.process_count()]
    waiting = [model for model in share if not is_measured(folder, model.run, model.step)]
    progress = {"total": len(share), "initial": len(share) - len(waiting), "disable": quiet or not hosts.is_leader()}
    with tqdm(desc="Measuring", unit="checkpoint", mininterval=1, **progress) as bar:
        work = functools.partial(_measure_together, folder, test, settings, commits or {})
        for count in in_groups(work, waiting, settings):
            bar.update(count)


def _measure_together(
    folder: epath.Path,
    test: TestSet,
    settings: MeasureOptions,
    commits: Mapping[ModelReference, str | None],
    group: Group,
) -> int:
    """Returns how many it measured."""
    checkpoints = []
    for model in group.models:
        with _naming(model), _LOADING:
            checkpoints.append(model.load(settings.dtype))
    padded = [*checkpoints, *[checkpoints[0]] * (group.size - len(checkpoints))]
    with _naming(group.models[0]):
        outputs = compute(padded, test, settings)
    for model, checkpoint, own in zip(group.models, checkpoints, outputs, strict=False):
        origin = {"commit": commits[model], "weights": model_digest(checkpoint)} if model in commits else {}
        with _naming(model):
            _save(folder, model, tabulate(checkpoint, own, test, settings), origin)
    return len(checkpoints)


@contextlib.contextmanager
def _naming(model: ModelReference) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{model}: {error}") from error


def _save(folder: epath.Path, model: ModelReference, measurement: Measurement | None, origin: dict[str, Any]) -> None:
    if measurement is None:
        save_record({"finite": False, **origin}, folder, model.run, model.step)
        return
    if measurement.sentences:
        tables = [table._replace(series=_labelled(table.series, model)) for table in measurement.sentences]
        parts = (part for table in tables for part in table.parts())
        save_parquet_parts(parts, sentence_file(folder, model.run, model.step))
    geometry = measurement.geometry.to_dict("list")
    record = {
        "finite": True,
        **origin,
        "quality": measurement.quality,
        "signatures": measurement.signatures,
        "exactness": dataclasses.asdict(measurement.exactness),
        "geometry": geometry | {"value": [None if math.isnan(value) else value for value in geometry["value"]]},
    }
    save_record(record, folder, model.run, model.step)  # Last, since it marks the work as done.


def gather(
    folder: epath.Path, models: Sequence[ModelReference], settings: MeasureOptions, diverged: Mapping[str, int]
) -> None:
    """Streams geometry.csv, which may be far larger than memory."""
    quality, exactness, signatures, at_limit = [], Exactness(), {}, {}
    not_finite = []
    broken: dict[str, int] = {}  # Runs that have not been finite since this step.
    with atomic_write(folder / "geometry.csv") as geometry:
        for model in models:
            record = read_record(folder, model.run, model.step)
            if not record["finite"]:
                broken.setdefault(model.run, model.step)
                not_finite.append(_labels(model))
                continue
            if model.run in broken:
                _LOG.warning(f"{model.run} is not finite at step {broken.pop(model.run)}, which has empty scores.")
            geometry.write(csv_bytes(_labelled(pd.DataFrame(record["geometry"]), model), header=not quality))
            at_limit[model.run] = record["quality"].pop("at_length_limit", 0)
            quality.append(_labels(model) | record["quality"])
            exactness.merge(Exactness(**record["exactness"]))
            signatures |= record["signatures"]
        if not quality:
            raise InputError("every run diverged before its first checkpoint. Try a lower --learning_rate.")
    diverged = {**diverged, **broken}
    save_table(_with_failed_runs(pd.DataFrame([*quality, *not_finite]), diverged, models[0]), folder / "quality.csv")
    record_checksums(folder, "geometry.csv", "quality.csv")
    join_scores(folder)
    facts = {
        "signatures": signatures,
        "diverged": diverged,
        "last_translations_at_length_limit": at_limit,
    }
    has_terms = set(settings.scheme) != {DIRECTIONAL}
    update_manifest(folder, **facts, **(dataclasses.asdict(exactness) if has_terms else {}))
    exactness.warn()
    if worst := max(at_limit.values()):
        _LOG.info(f"Up to {worst} of a run's last translations were ended by the limit that --length_factor sets.")


def _with_failed_runs(quality: pd.DataFrame, diverged: Mapping[str, int], any_model: ModelReference) -> pd.DataFrame:
    """A diverged run has rows with no scores, so that whatever reads the table sees it fail."""
    table = with_empty_rows(quality, labels_of(diverged, quality, any_model.location), diverged).drop(columns=RECORD)
    order = pd.factorize(table["run"])[0]
    return table.iloc[np.lexsort([table["step"], order])].astype({"seed": "Int64"})


def _labels(model: ModelReference) -> dict[str, Any]:
    """In the order of a study's columns."""
    return {name: model.labels[name] for name in ("task", "run", "variant", "seed", "step") if name in model.labels}


def _labelled(table: pd.DataFrame, model: ModelReference) -> pd.DataFrame:
    return labelled(table, _labels(model)).astype({"seed": "Int64"})


def has_measurements(folder: epath.Path) -> bool:
    """On any of its evaluation sets, which all share the study's flags."""
    return bool(matching(folder, "measurements/*.json", "evaluations/*/measurements/*.json"))
