"""`geomjax compress`: checks everything, then compresses, scores and splits one model at a time."""

import dataclasses
import logging
import pathlib
from collections.abc import Collection, Sequence
from typing import Any

import pandas as pd

from geomjax.compression.methods import RoundToNearest, method_named
from geomjax.compression.weights import check_pattern
from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ...checkpoints.storage import sha256
from ..digests import digest, model_digest
from ..evaluating.likelihood import check_language_model
from ..evaluating.perplexity import Window, evenly_spaced, window_length
from ..evaluating.tasks import Data, make_tasks
from ..files import save_table
from ..folders import claiming
from ..manifest import write_manifest
from ..options import name_and_path
from ..reporting import join, write_page
from . import folder
from .calibration import Calibration, draw_calibration, read_opening
from .copies import changed_outside_blocks, open_copy
from .measuring import check_memory, simulate, window_errors
from .options import USUAL_METHODS, Options
from .report import Outcome, make_page
from .tables import DENSE, Measured, make_tables

_LOG = logging.getLogger(__name__)


def diagnose(options: Options) -> None:
    with claiming(options.out, folder.COMMAND, folder.WRITES) as (out, earlier):
        job = _Job(options)
        record = folder.open_folder(out, earlier, job.record(), options)
        write_manifest(out, flags=dataclasses.asdict(job.options), command=folder.COMMAND, **dataclasses.asdict(record))
        for name, key in {DENSE: DENSE, **record.models}.items():
            if not folder.is_measured(out, key):
                _LOG.info("Measuring %s.", name)
                folder.save_measured(out, key, job.measure(name))

        models = {name: folder.read_measured(out, key) for name, key in record.models.items()}
        width = job.dense.model.config.stack().width
        tables = make_tables(folder.read_measured(out, DENSE), models, width, options.seed)
        for name, table in tables._asdict().items():
            save_table(table, out / f"{name}.csv")
        warnings = [record.warnings[key] for key in record.models.values() if key in record.warnings]
        write_page(make_page(Outcome(job.options, tables, width, record.data, warnings)), out)
    _LOG.info("Wrote %s.", out / "report.html")


class _Job:
    """All that can be refused without running the model is refused before `measure`."""

    def __init__(self, options: Options) -> None:
        names = options.methods or (() if options.compressed else USUAL_METHODS)
        self._methods = {one.name: one for one in (method_named(name, options.group_size) for name in names)}
        calibrated = [name for name, method in self._methods.items() if not isinstance(method, RoundToNearest)]
        if calibrated and not options.calibration:
            raise InputError(f"--calibration is missing. Give running text other than --input, for {join(calibrated)}.")
        places, self._data = _places(options.compressed, [DENSE, *self._methods]), Data.read(options)
        text = read_opening(options.calibration) if calibrated else None

        self.dense = options.load().checkpoint
        check_language_model(self.dense)
        for method in self._methods.values():
            check_pattern(method, self.dense.model.config.stack())
        self._copies = {name: open_copy(place, self.dense) for name, place in places.items()}
        length = window_length(self.dense, options.window)
        self.options = dataclasses.replace(options, methods=tuple(self._methods), window=length)
        self._tasks = make_tasks(self.dense, self._data, options)
        self._windows = next(task.units for task in self._tasks if task.kind == "text")
        self._error_windows = evenly_spaced(self._windows, options.error_windows)
        self._calibration = None if text is None else self._draw_calibration(text, length)
        check_memory(self.dense, self._calibration.windows if self._calibration else [])

    def measure(self, name: str) -> Measured:
        model, found = self._model(name), {}
        for task in make_tasks(model, self._data, self.options):
            found.setdefault(task.kind, []).append(task.score().assign(task=task.name))
        if name != DENSE:
            found["errors"] = [window_errors(self.dense, model, self._error_windows, self.options.batch_size)]
        return {store: pd.DataFrame(pd.concat(tables, ignore_index=True)) for store, tables in found.items()}

    def record(self) -> folder.Record:
        options, dense = self.options, self.dense
        fixed = {name: getattr(options, name) for name in ("window", "windows", "error_windows", "questions", "seed")}
        fixed |= {"group_size": options.group_size} if self._methods else {}
        fixed["model"] = f"weights {model_digest(dense)[:12]}"
        for flag, kind in [("input", "text"), ("choice", "choice"), ("retrieval", "retrieval")]:
            fixed[flag] = _known_as("data", [(task.name, task.units) for task in self._tasks if task.kind == kind])
        data: dict[str, Any] = {"scored": _size(self._windows), "errors": _size(self._error_windows)}
        data["tasks"] = {task.name: len(task.units) for task in self._tasks if task.kind != "text"}
        inputs = dict(self._data.digests)
        if self._calibration:
            windows, lines, shared = self._calibration
            fixed["calibration_windows"], fixed["calibration"] = options.calibration_windows, _known_as("data", windows)
            left_out = {"lines_left_out": lines, "windows_left_out": shared}
            data["calibration"] = {"file": options.calibration, **_size(windows), **left_out}
            inputs[options.calibration] = sha256(options.calibration)

        models, warnings = {name: name.replace(":", "of") for name in self._methods}, {}
        for name in self._copies:
            copy = self._model(name)
            models[name] = key = f"copy-{model_digest(copy)[:16]}"
            if outside := changed_outside_blocks(dense, copy):
                warnings[key] = (
                    f"{name} also differs in {join(outside)}: that affects its quality, but no block's error."
                )
                _LOG.warning(warnings[key])
        return folder.Record(fixed_flags=fixed, models=models, data=data, warnings=warnings, inputs=inputs)

    def _model(self, name: str) -> Checkpoint:
        if name in self._copies:
            return self._copies[name].load(self.dense)
        if name in self._methods:
            calibration = self._calibration.windows if self._calibration else []
            return simulate(self.dense, self._methods[name], calibration, self.options.batch_size)
        return self.dense

    def _draw_calibration(self, text: str, length: int) -> Calibration:
        questions = [question for _, of_file in self._data.questions.values() for question in of_file]
        evaluated = [*self._data.documents, *(f"{one.context} {one.choices[one.answer]}" for one in questions)]
        count, seed = self.options.calibration_windows, self.options.seed
        return draw_calibration(self.dense, text, apart_from=evaluated, length=length, count=count, seed=seed)


def _places(copies: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """Each copy's folder, by its name in the tables."""
    places: dict[str, str] = {}
    for given in copies:
        name, place = name_and_path(given, lambda path: pathlib.Path(path).name or path)
        if name in places or name in taken:
            raise InputError(f"the name {name!r} is taken. Give this copy another: --compressed=NAME={place}.")
        places[name] = place
    return places


def _known_as(kind: str, content: Sequence[Any]) -> str:
    return f"{kind} {digest(*content)[:12]}" if content else "not given"


def _size(windows: Sequence[Window]) -> dict[str, int]:
    return {"windows": len(windows), "tokens": sum(len(window.ids) - window.start for window in windows)}
