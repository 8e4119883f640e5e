"""`measure` as an analysis. A unit is one checkpoint on one evaluation set, and several share a call."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest, model_digest
from ....checkpoints.references import ModelReference
from ....checkpoints.storage import atomic_write
from ....stats.failures import RECORD
from ...estimates.frames import labelled
from ...inference.averaging import Exactness
from ...reports.kit import Page
from ...store.diverged import labels_of, with_empty_rows
from ...store.files import csv_bytes, save_parquet_parts
from ...store.folders import MEASURING_AFRESH
from ...store.kinds import DIRECTIONAL
from ...store.upgrade import searching_as_begun
from ..base import Analysis, Measured, Outcome, Saved, Unit
from .measurement import Outputs, compute, tabulate
from .options import MeasureOptions
from .sets import TestSet, sentence_file, unit_name

_LOG = logging.getLogger(__name__)
_LOADING = threading.Lock()  # Or each thread would trace the model, to learn the shapes of its weights.


@dataclasses.dataclass(frozen=True)
class Measure(Analysis):
    """The geometry and quality of a study's checkpoints. It loads only those that it is asked to measure.

    Attributes:
        manifest: The study's, by which an older one's models go on searching as they began.
        runs_a_call: A call with fewer checkpoints is filled up, so that one shape compiles.
        commits: Of the models on the Hub, whose weights are recorded since their names may move.
        diverged: The runs that diverged in training, whose later checkpoints are not among `models`.
    """

    name, Options = "measure", MeasureOptions

    options: MeasureOptions
    test: TestSet
    models: Sequence[ModelReference]
    manifest: Mapping[str, Any]
    runs_a_call: int = 1
    commits: Mapping[ModelReference, str | None] = dataclasses.field(default_factory=dict)
    diverged: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def work(self) -> list[Unit]:
        """A unit needs no key beyond its name, since the study's manifest fixes the weights, text and flags."""
        return [Unit(unit_name(model.run, model.step), model) for model in self.models]

    def calls(self, units: Iterable[Unit]) -> Iterator[list[Unit]]:
        """Groups the units that can be computed together. Each variant is another program."""
        for _, alike in itertools.groupby(units, lambda unit: unit.piece.variant):
            while call := list(itertools.islice(alike, self.runs_a_call)):
                yield call

    def measure_all(self, units: Iterable[Unit]) -> Iterator[tuple[Unit, Measured]]:
        for call in self.calls(units):
            checkpoints = []
            for unit in call:
                with _naming(unit.piece), _LOADING:
                    checkpoints.append(self._load(unit.piece))
            padding = [checkpoints[0]] * (self.runs_a_call - len(call))
            with _naming(call[0].piece):
                outputs = compute([*checkpoints, *padding], self.test, self.options)
            for unit, checkpoint, output in zip(call, checkpoints, outputs, strict=False):
                with _naming(unit.piece):
                    measured = self._origin(unit.piece, checkpoint, output) | self._results(unit, checkpoint, output)
                yield unit, measured

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        """Holds one unit at a time, since geometry.csv may be far larger than memory."""
        finite, quality, not_finite, exactness = [], [], [], Exactness()
        signatures, at_limit, tokenizers, stopping = {}, {}, {}, {}
        broken: dict[str, int] = {}  # Runs that have not been finite since this step.
        for unit in self.work():
            model, record = unit.piece, saved[unit.name]
            if not record["finite"]:
                broken.setdefault(model.run, model.step)
                not_finite.append(_labels(model))
                continue
            if model.run in broken:
                _LOG.warning(f"{model.run} is not finite at step {broken.pop(model.run)}, which has empty scores.")
            tokenizer = record.get("tokenizer")
            if tokenizer and tokenizers.setdefault(model.run, tokenizer) != tokenizer:
                raise InputError(
                    f"{model} has another tokenizer than the run's earlier steps, so their losses and indicators make "
                    "no curve. Give it a run of its own, in another --study."
                )
            finite.append(unit)
            quality.append(_labels(model) | record["quality"])
            at_limit[model.run] = quality[-1].pop("at_length_limit", 0)
            signatures |= record["signatures"]
            stopping[model.run] = record.get("early_stopping", False)
            exactness.merge(Exactness(**record["exactness"]))
            self._require_digits(exactness, str(model))
        if not finite:
            raise InputError("every run diverged before its first checkpoint. Try a lower --learning_rate.")
        exactness.warn(dtype=self.options.dtype)
        if worst := max(at_limit.values()):
            _LOG.info(f"Up to {worst} of a run's last translations were ended by the limit that --length_factor sets.")

        diverged = {**self.diverged, **broken}
        facts = {"signatures": signatures, "diverged": diverged, "last_translations_at_length_limit": at_limit}
        if "bleu" in signatures:
            facts["early_stopping"] = stopping
        if tokenizers:
            facts["tokenizers"] = {run: tokenizers.get(run) for run in at_limit}
        if set(self.options.scheme) != {DIRECTIONAL}:
            facts |= dataclasses.asdict(exactness)
        return Outcome(
            tables={"quality": _with_failed_runs(pd.DataFrame([*quality, *not_finite]), diverged, self.models[0])},
            files={"geometry.csv": functools.partial(_write_geometry, finite, saved)},
            facts=facts,
            page=lambda: Page(self.name),  # The study's report is a later stage, which reads only these tables.
            sums=tuple,
        )

    def _load(self, model: ModelReference) -> Checkpoint:
        return searching_as_begun(self.manifest, model.load(self.options.dtype))

    def _origin(self, model: ModelReference, checkpoint: Checkpoint, outputs: Outputs) -> dict[str, Any]:
        """What tells a model that was trained elsewhere from another. A tokenizer is known by the test's tokens."""
        origin = {} if model.in_study else {"tokenizer": digest(outputs.texts["forced"].targets)}
        if model in self.commits:
            origin |= {"commit": self.commits[model], "weights": model_digest(checkpoint)}
        return origin

    def _results(self, unit: Unit, checkpoint: Checkpoint, outputs: Outputs) -> dict[str, Any]:
        measurement = tabulate(checkpoint, outputs, self.test, self.options)
        if measurement is None:
            return {"finite": False}
        self._require_digits(measurement.exactness, "it")
        geometry = measurement.geometry.to_dict("list")
        results = {
            "finite": True,
            "quality": measurement.quality,
            "signatures": measurement.signatures,
            "exactness": dataclasses.asdict(measurement.exactness),
            "geometry": geometry | {"value": [None if math.isnan(value) else value for value in geometry["value"]]},
        }
        if checkpoint.search and checkpoint.search.early_stopping:
            results["early_stopping"] = checkpoint.search.early_stopping
        if tables := [one._replace(series=_labelled(one.series, unit.piece)) for one in measurement.sentences]:
            parts = (part for table in tables for part in table.parts())
            results[sentence_file(unit.name)] = functools.partial(save_parquet_parts, parts)
        return results

    def _require_digits(self, exactness: Exactness, where: str) -> None:
        remedy = f"--dtype=float64, or another --scheme. {MEASURING_AFRESH.removesuffix('.')}"
        exactness.require_digits(where, remedy, self.options.dtype)


@contextlib.contextmanager
def _naming(model: ModelReference) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{model}: {error}") from error


def _write_geometry(units: Sequence[Unit], saved: Mapping[str, Saved], path: epath.Path) -> None:
    with atomic_write(path) as file:
        for unit in units:
            rows = _labelled(pd.DataFrame(saved[unit.name]["geometry"]), unit.piece)
            file.write(csv_bytes(rows, header=unit is units[0]))


def _with_failed_runs(quality: pd.DataFrame, diverged: Mapping[str, int], any_model: ModelReference) -> pd.DataFrame:
    """A diverged run has rows with no scores, so that whatever reads the table sees it fail."""
    table = with_empty_rows(quality, labels_of(diverged, quality, any_model.location), diverged).drop(columns=RECORD)
    order = pd.factorize(table["run"])[0]
    return table.iloc[np.lexsort([table["step"], order])].astype({"seed": "Int64"})


def _labels(model: ModelReference) -> dict[str, Any]:
    """The model's labels, in the order of a study's columns."""
    return {name: model.labels[name] for name in ("task", "run", "variant", "seed", "step") if name in model.labels}


def _labelled(table: pd.DataFrame, model: ModelReference) -> pd.DataFrame:
    return labelled(table, _labels(model)).astype({"seed": "Int64"})
