"""`geomjax edit`, which scores a model on every task under every edit; and `geomjax evaluate`, which has no edits."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd
from tqdm import tqdm

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest, digest_of
from ...estimates.frames import labelled
from ...inference.language_model import check_language_model
from ...store.files import save_parquet
from ..base import Analysis, Outcome, Saved, Unit
from ..evaluate.options import EvaluateOptions
from ..evaluate.tasks import AUDIT, TEXT, Data, make_tasks
from ..evaluate.windows import evenly_spaced
from . import geometry
from .grid import UNEDITED, Setting, group_sizes, make_grid, scale_pairs
from .options import EditOptions
from .report import make_page
from .tables import make_tables


class _Piece(NamedTuple):
    kind: str  # A kind of task, "parts" or "audit".
    task: str  # For parts, the heads in a group.
    setting: Setting

    def record(self, rows: pd.DataFrame) -> dict[str, Any]:
        """What is stored, which names the piece so that a later call can tabulate it too."""
        return {"kind": self.kind, "task": self.task, "setting": self.setting._asdict(), "rows": rows}


class Evaluate(Analysis):
    """A unit of work is one task, or one measurement of the text, under one edit."""

    name = "evaluate"
    subject = "A language model's scores"
    Options = EvaluateOptions
    headline = (("table", "scores"),)

    @classmethod
    def read(cls, options: Any) -> Data:
        return Data.read(options)

    def __init__(self, options: Any, data: Data, checkpoint: Checkpoint) -> None:
        super().__init__(options, data, checkpoint)
        check_language_model(checkpoint)
        stack, is_editing = checkpoint.model.config.stack(), isinstance(options, EditOptions)
        self._grid = make_grid(options, stack) if is_editing else []
        self._sizes = group_sizes(options, stack) if is_editing else [1]
        self._tasks = {task.name: task for task in make_tasks(checkpoint, data, options)}
        self._windows = self._tasks[TEXT].units if TEXT in self._tasks else []
        self._audited = evenly_spaced(self._windows, options.audit_windows) if is_editing else []
        self._digests = {name: digest_of(task.units) for name, task in self._tasks.items()}
        if self._audited:
            self._digests[AUDIT] = digest_of(self._audited)

    def files(self) -> list[str]:
        return self.data.files

    def shared_settings(self) -> dict[str, Any]:
        return {"seed": self.options.seed} | {f"data for {name}": data for name, data in self._digests.items()}

    def work(self) -> Iterator[Unit]:
        for setting in [UNEDITED, *self._grid]:
            yield from (self._unit(_Piece(task.kind, task.name, setting)) for task in self._tasks.values())
        if self._windows:
            yield from (self._unit(_Piece("parts", str(size), UNEDITED)) for size in self._sizes)
        if self._audited:
            yield from (self._unit(_Piece("audit", TEXT, one)) for one in self._grid if not one.changes_nothing)

    def measure(self, piece: _Piece) -> dict[str, Any]:
        model, options, setting = self.checkpoint, self.options, piece.setting
        if piece.kind == "parts":
            return piece.record(geometry.measure_windows(model, self._windows, int(piece.task), options.batch_size))
        if setting != UNEDITED and setting.changes_nothing:  # Scales of (1, 1) add exactly nothing.
            return piece.record(self.fetch(self._unit(piece._replace(setting=UNEDITED)))["rows"])
        intervention = setting.intervention(model.model.config.stack().layers, options.seed)
        return piece.record(self._tasks[piece.task].score(model, intervention=intervention))

    def measure_all(self, units: Iterable[Unit]) -> Iterator[tuple[Unit, dict[str, Any]]]:
        """Leaves the audits to the end, where they share one pass of the unedited model."""
        audits = {}
        for unit in tqdm(list(units), unit=" scores", mininterval=1, delay=1):
            if unit.piece.kind == "audit":
                audits[unit.piece.setting] = unit
            else:
                yield unit, self.measure(unit.piece)
        if audits:
            seed, batch_size = self.options.seed, self.options.batch_size
            found = geometry.audit_windows(self.checkpoint, self._audited, list(audits), seed, batch_size)
            yield from ((unit, unit.piece.record(found[setting])) for setting, unit in audits.items())

    def summarise(self, saved: Mapping[str, Saved]) -> Outcome:
        by_kind: dict[str, list[pd.DataFrame]] = {}
        for one in saved.values():
            labels = {"edit": one["setting"]["edit"], "task": one["task"]}
            by_kind.setdefault(one["kind"], []).append(labelled(one["rows"], labels))
        units = {kind: pd.concat(tables, ignore_index=True) for kind, tables in by_kind.items()}
        settings = dict.fromkeys(Setting(**one["setting"]) for one in saved.values())
        edits = [setting for setting in settings if setting != UNEDITED]
        tables, sums = make_tables(units, edits, self.options.seed)
        page = functools.partial(make_page, self.options, tables, units)
        files = {f"units/{kind}.parquet": functools.partial(save_parquet, rows) for kind, rows in units.items()}
        return Outcome(tables, page, sums.values, facts={"edits": [one._asdict() for one in edits]}, files=files)

    def _unit(self, piece: _Piece) -> Unit:
        data = self._digests[{"parts": TEXT, "audit": AUDIT}.get(piece.kind, piece.task)]
        name = f"{piece.kind}-{digest(piece.task, piece.setting.edit)[:16]}"  # A label may be too long for a path.
        return Unit(name, piece, {"data": data, "seed": self.options.seed})


class Edit(Evaluate):
    name = "edit"
    subject = "Directional edits"
    Options = EditOptions
    headline = (("table", "edits"), ("metric", "perplexity_ratio"))

    @classmethod
    def read(cls, options: Any) -> Data:
        scale_pairs(options)  # Refuses a mistyped scale before the model loads.
        return super().read(options)
