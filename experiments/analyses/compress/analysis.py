"""`geomjax compress`: checks everything, then compresses, scores and splits one model at a time."""

import dataclasses
import functools
import logging
import pathlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from geomjax.compression.methods import Method, RoundToNearest, method_named
from geomjax.compression.weights import check_pattern
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import Listing, digest, digest_of, model_digest
from ...inference.language_model import check_language_model
from ...options import name_and_path
from ...reports.kit import join
from ..base import Analysis, Outcome, Saved, Unit
from ..evaluate.perplexity import independent_units
from ..evaluate.tasks import KINDS, Data, make_tasks
from ..evaluate.windows import Window, evenly_spaced, window_length
from .calibration import Calibration, draw_calibration, read_opening
from .copies import changed_outside_blocks, open_copy
from .measuring import check_memory, simulate, window_errors
from .options import USUAL_METHODS, CompressOptions
from .report import Summary, make_page
from .tables import DENSE, Measurements, make_tables

_LOG = logging.getLogger(__name__)
_SCORING_FLAGS = ("window", "windows", "error_windows", "questions", "seed")


class _Inputs(NamedTuple):
    scored: Data
    methods: dict[str, Method]
    places: dict[str, str]  # Each compressed copy's folder, by its name in the tables.
    calibrated: list[str]  # The methods that need a calibration text.
    calibration: str | None  # That text.


class Compress(Analysis):
    """A unit of work is one model: the dense one, a method's, or a user's copy."""

    name = "compress"
    subject = "Compression"
    Options = CompressOptions
    headline = (("table", "compression"), ("metric", "perplexity_ratio"))

    @classmethod
    def read(cls, options: Any) -> _Inputs:
        names = options.methods or (() if options.compressed else USUAL_METHODS)
        methods = {one.name: one for one in (method_named(name, options.group_size) for name in names)}
        calibrated = [name for name, method in methods.items() if not isinstance(method, RoundToNearest)]
        if calibrated and not options.calibration:
            raise InputError(f"--calibration is missing. Give running text other than --input, for {join(calibrated)}.")
        places = _places(options.compressed, [DENSE, *methods])
        scored = Data.read(options)
        return _Inputs(scored, methods, places, calibrated, read_opening(options.calibration) if calibrated else None)

    def __init__(self, options: Any, data: _Inputs, checkpoint: Checkpoint) -> None:
        check_language_model(checkpoint)
        self._methods, length = data.methods, window_length(checkpoint, options.window)
        super().__init__(dataclasses.replace(options, methods=tuple(data.methods), window=length), data, checkpoint)
        for method in self._methods.values():
            check_pattern(method, checkpoint.model.config.stack())
        self._copies = {name: open_copy(place, checkpoint) for name, place in data.places.items()}
        self._tasks = make_tasks(checkpoint, data.scored, options)
        self._windows = next(task.units for task in self._tasks if task.kind == "text")
        self._error_windows = evenly_spaced(self._windows, options.error_windows)
        self._calibration = None if data.calibration is None else self._draw_calibration(data.calibration, length)
        check_memory(checkpoint, self._calibration.windows if self._calibration else [])

        self._folders = {name: name.replace(":", "of") for name in [DENSE, *self._methods]}
        self._folders |= {name: f"copy-{model_digest(self._model(name))[:16]}" for name in self._copies}
        self._scoring = {name: getattr(self.options, name) for name in _SCORING_FLAGS}
        for flag, kind in [("--input", "text"), ("--choice", "choice"), ("--retrieval", "retrieval")]:
            self._scoring[flag] = _known_as([Listing(one.name, one.units) for one in self._tasks if one.kind == kind])

    def files(self) -> list[str]:
        return [*self.data.scored.files, self.options.calibration] if self._calibration else self.data.scored.files

    def shared_settings(self) -> dict[str, Any]:
        """What all the models in a folder share, and which weights each name stands for."""
        settings = {f"weights for {name}": folder for name, folder in self._folders.items()}
        for name in self._folders:
            settings |= self._settings(name)
        return settings

    def work(self) -> Iterator[Unit]:
        for name, folder in self._folders.items():
            yield Unit(f"model-{digest(name)[:16]}", name, self._settings(name) | {"folder": folder})

    def measure(self, piece: str) -> dict[str, Any]:
        """Scores the model of this name, and splits its errors."""
        _LOG.info("Measuring %s.", piece)
        model, folder, found = self._model(piece), self._folders[piece], {}
        for task in self._tasks:
            found.setdefault(task.kind, []).append(task.score(model).assign(task=task.name))
        if piece != DENSE:
            found["errors"] = [window_errors(self.checkpoint, model, self._error_windows, self.options.batch_size)]
        record: dict[str, Any] = {"method": piece, "folder": folder, "warning": "", "calibration": None}
        if piece in self._copies and (outside := changed_outside_blocks(self.checkpoint, model)):
            record["warning"] = (
                f"{piece} also differs in {join(outside)}: that affects its quality, but no block's error."
            )
        if self._calibration and piece in self.data.calibrated:
            windows, lines, shared = self._calibration
            left_out = {"lines_left_out": lines, "windows_left_out": shared}
            record["calibration"] = {"file": self.options.calibration, **_size(windows), **left_out}
        return record | {_file(folder, table): pd.concat(rows, ignore_index=True) for table, rows in found.items()}

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        records = {one["method"]: one for one in saved.values()}
        models = {name: _measurements(record) for name, record in records.items()}
        width = self.checkpoint.model.config.stack().width
        tables, sums = make_tables(models.pop(DENSE), models, width, self.options.seed)

        data: dict[str, Any] = {"scored": _size(self._windows), "errors": _size(self._error_windows)}
        data["tasks"] = {task.name: len(task.units) for task in self._tasks if task.kind != "text"}
        if calibrations := [one["calibration"] for one in records.values() if one["calibration"]]:
            data["calibration"] = calibrations[-1]
        warnings = {one["folder"]: one["warning"] for one in records.values() if one["warning"]}
        for warning in warnings.values():
            _LOG.warning(warning)
        units = len(set(independent_units(next(iter(models.values()))["errors"])))
        page = functools.partial(make_page, Summary(self.options, tables, width, data, list(warnings.values()), units))
        facts = {"models": {name: records[name]["folder"] for name in models}, "data": data, "warnings": warnings}
        return Outcome(tables._asdict(), page, lambda: sums, facts=facts)

    def _settings(self, name: str) -> dict[str, Any]:
        """What decides one model's measurements, beside weights."""
        settings = dict(self._scoring)
        if name in self._methods:
            settings["group_size"] = self.options.group_size
        if self._calibration and name in self.data.calibrated:
            settings["--calibration"] = _known_as(self._calibration.windows)  # Which settles their number too.
        return settings

    def _model(self, name: str) -> Checkpoint:
        if name in self._copies:
            return self._copies[name].load(self.checkpoint)
        if name == DENSE:
            return self.checkpoint
        calibration = self._calibration.windows if self._calibration else []
        return simulate(self.checkpoint, self._methods[name], calibration, self.options.batch_size)

    def _draw_calibration(self, text: str, length: int) -> Calibration:
        questions = [question for _, of_file in self.data.scored.questions.values() for question in of_file]
        evaluated = [self.data.scored.documents, [one.completed(one.answer) for one in questions]]
        count, seed = self.options.calibration_windows, self.options.seed
        drawn = draw_calibration(self.checkpoint, text, apart_from=evaluated, length=length, count=count, seed=seed)
        if (found := len(drawn.windows)) < count:
            raise InputError(
                f"{self.options.calibration} gives only {found} of the {count} calibration windows asked for, and "
                f"Wanda and AWQ do worse on less. Give more text, or pass --calibration_windows={found}."
            )
        return drawn


def _places(copies: Sequence[str], taken: Collection[str]) -> dict[str, str]:
    """Each copy's folder, by its name in the tables."""
    places: dict[str, str] = {}
    for given in copies:
        name, place = name_and_path(given, lambda path: pathlib.Path(path).name or path)
        if name in places or name in taken:
            raise InputError(f"the name {name!r} is taken. Give this copy another: --compressed=NAME={place}.")
        places[name] = place
    return places


def _file(folder: str, table: str) -> str:
    return f"measurements/{folder}/{table}.parquet"


def _measurements(record: Saved) -> Measurements:
    files = {table: _file(record["folder"], table) for table in (*KINDS, "errors")}
    return {table: record[file] for table, file in files.items() if file in record}


def _known_as(content: Sequence[Any]) -> str:
    return f"data {digest_of(content)[:12]}" if content else "not given"


def _size(windows: Sequence[Window]) -> dict[str, int]:
    return {"windows": len(windows), "tokens": sum(len(window.ids) - window.start for window in windows)}
