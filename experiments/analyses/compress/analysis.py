"""`geomjax compress`: checks everything, then compresses, scores and splits one model at a time."""

import dataclasses
import functools
import logging
import pathlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import pandas as pd

from geomjax.compression.methods import Method, RoundToNearest, method_named
from geomjax.compression.weights import check_pattern
from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import Listing, digest_of, model_digest
from ...inference.language_model import check_language_model
from ...options import name_and_path
from ...reports.kit import join
from ...store.folders import changed_flags, figure_files, refuse_mixing
from ...store.store import Layout, Manifest, Store
from ..base import BaseAnalysis, Outcome
from ..evaluate.tasks import KINDS, Data, make_tasks
from ..evaluate.windows import Window, evenly_spaced, window_length
from .calibration import Calibration, draw_calibration, read_opening
from .copies import changed_outside_blocks, open_copy
from .measuring import check_memory, simulate, window_errors
from .options import USUAL_METHODS, CompressOptions
from .report import Summary, make_page
from .tables import DENSE, Measured, Tables, make_tables

_LOG = logging.getLogger(__name__)


class _Inputs(NamedTuple):
    scored: Data
    methods: dict[str, Method]
    places: dict[str, str]  # Each compressed copy's folder, by its name in the tables.
    calibration: str | None  # The text, if any method needs it.


class Compress(BaseAnalysis):
    """Each model's measurements are kept as they end, so that a command resumes, or adds a model."""

    Options = CompressOptions
    layout = Layout(
        "compress",
        results=[*(f"{name}.csv" for name in Tables._fields), *figure_files("direction", "tracking", "layers")],
        kept=["measurements/*/*.parquet"],
    )
    headline = (("table", "compression"), ("metric", "perplexity_ratio"))

    @classmethod
    def read(cls, options: Any) -> _Inputs:
        names = options.methods or (() if options.compressed else USUAL_METHODS)
        methods = {one.name: one for one in (method_named(name, options.group_size) for name in names)}
        calibrated = [name for name, method in methods.items() if not isinstance(method, RoundToNearest)]
        if calibrated and not options.calibration:
            raise InputError(f"--calibration is missing. Give running text other than --input, for {join(calibrated)}.")
        places = _places(options.compressed, [DENSE, *methods])
        return _Inputs(Data.read(options), methods, places, read_opening(options.calibration) if calibrated else None)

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

    def files(self) -> list[str]:
        return [*self.data.scored.files, self.options.calibration] if self._calibration else self.data.scored.files

    def record(self) -> Manifest:
        """fixed_flags holds what all measurements share, and `models` the folder of each compressed model."""
        options, dense, weights = self.options, self.checkpoint, model_digest(self.checkpoint)
        fixed = {name: getattr(options, name) for name in ("window", "windows", "error_windows", "questions", "seed")}
        fixed |= {"group_size": options.group_size} if self._methods else {}
        fixed["model"] = f"weights {weights[:12]}"
        for flag, kind in [("input", "text"), ("choice", "choice"), ("retrieval", "retrieval")]:
            fixed[flag] = _known_as([Listing(task.name, task.units) for task in self._tasks if task.kind == kind])
        data: dict[str, Any] = {"scored": _size(self._windows), "errors": _size(self._error_windows)}
        data["tasks"] = {task.name: len(task.units) for task in self._tasks if task.kind != "text"}
        if self._calibration:
            windows, lines, shared = self._calibration
            fixed["calibration"] = _known_as(windows)  # Which settles --calibration_windows too.
            left_out = {"lines_left_out": lines, "windows_left_out": shared}
            data["calibration"] = {"file": options.calibration, **_size(windows), **left_out}

        models, warnings = {name: name.replace(":", "of") for name in self._methods}, {}
        for name in self._copies:
            copy = self._model(name)
            models[name] = key = f"copy-{model_digest(copy)[:16]}"
            if outside := changed_outside_blocks(dense, copy):
                warnings[key] = (
                    f"{name} also differs in {join(outside)}: that affects its quality, but no block's error."
                )
                _LOG.warning(warnings[key])
        return {"weights": weights, "fixed_flags": fixed, "models": models, "data": data, "warnings": warnings}

    def reconcile(self, store: Store, earlier: Manifest, asked: Manifest) -> Manifest:
        """Models are added under --extend. None is replaced or dropped."""
        out = store.folder
        if not (out / "measurements").exists():
            return asked
        refuse_mixing(out, changed_flags(earlier["fixed_flags"], asked["fixed_flags"]))
        done = {name: key for name, key in earlier["models"].items() if (out / _file(key, "text")).exists()}
        if replaced := [name for name, key in done.items() if asked["models"].get(name, key) != key]:
            raise InputError(
                f"{out} holds {join(replaced)} with other weights. Give the new copy another name, or pass --overwrite."
            )
        if (dropped := [name for name in done if name not in asked["models"]]) and not self.options.extend:
            raise InputError(
                f"{out} also holds {join(dropped)}. Pass --extend to keep that, or --overwrite to drop it."
            )
        models = {name: key for name, key in earlier["models"].items() if name in done or name in asked["models"]}
        both = {name: earlier[name] | asked[name] for name in ("fixed_flags", "data", "warnings", "inputs")}
        return asked | both | {"models": models | asked["models"]}

    def run(self, store: Store) -> Outcome:
        keys, record = store.manifest["models"], store.manifest
        dense = self._measured(store, DENSE, DENSE)
        models = {name: self._measured(store, name, key) for name, key in keys.items()}
        width = self.checkpoint.model.config.stack().width
        tables, sums = make_tables(dense, models, width, self.options.seed)
        warnings = [record["warnings"][key] for key in keys.values() if key in record["warnings"]]
        page = functools.partial(make_page, Summary(self.options, tables, width, record["data"], warnings))
        return Outcome(tables._asdict(), page, lambda: sums)

    def _measured(self, store: Store, name: str, key: str) -> Measured:
        is_alike = store.earlier and not changed_flags(store.earlier["fixed_flags"], store.manifest["fixed_flags"])
        if is_alike and (store.folder / _file(key, "text")).exists():  # Even --overwrite need not measure it again.
            store.carry_over(_file(key, table) for table in ("errors", *reversed(KINDS)))
        files = [_file(key, kind) for kind in sorted({task.kind for task in self._tasks})]
        if name != DENSE:
            files.append(_file(key, "errors"))
        if name not in (DENSE, *self._methods, *self._copies):  # An earlier call's, which this one cannot make again.
            for file in files:
                if not (store.work / file).exists():
                    hint = f"Ask for {name} again, or pass --overwrite to drop it."
                    raise InputError(f"{store.work / file} is missing. {hint}")
        elif not all(map(store.has, files)):
            _LOG.info("Measuring %s.", name)
            model, found = self._model(name), {}
            for task in self._tasks:
                found.setdefault(task.kind, []).append(task.score(model).assign(task=task.name))
            if name != DENSE:
                found["errors"] = [window_errors(self.checkpoint, model, self._error_windows, self.options.batch_size)]
            found["text"] = found.pop("text")  # Written last, since it marks the model as measured.
            for table, pieces in found.items():
                store.keep(_file(key, table), pd.concat(pieces, ignore_index=True))
        return {table: rows for table in (*KINDS, "errors") if (rows := store.read(_file(key, table))) is not None}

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


def _file(key: str, table: str) -> str:
    return f"measurements/{key}/{table}.parquet"


def _known_as(content: Sequence[Any]) -> str:
    return f"data {digest_of(content)[:12]}" if content else "not given"


def _size(windows: Sequence[Window]) -> dict[str, int]:
    return {"windows": len(windows), "tokens": sum(len(window.ids) - window.start for window in windows)}
