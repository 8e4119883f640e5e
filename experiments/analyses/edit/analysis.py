"""`geomjax edit`, which scores a model on every task under every edit; and `geomjax evaluate`, which has no edits."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import pandas as pd
from tqdm import tqdm

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest_of
from ...inference.language_model import check_language_model
from ...store.folders import changed_flags, figure_files, refuse_mixing, with_defaults
from ...store.store import Layout, Manifest, Store
from ..base import BaseAnalysis, Outcome
from ..evaluate.options import EvaluateOptions
from ..evaluate.tasks import KINDS, TEXT, Data, make_tasks
from ..evaluate.windows import evenly_spaced
from . import geometry
from .grid import UNEDITED, Setting, group_sizes, make_grid, scale_pairs
from .options import EditOptions
from .report import make_page
from .tables import make_tables

_KEPT = (*KINDS, "parts", "audit")
_RESULTS = [
    *("edits.csv", "scores.csv", "contrasts.csv", "parts.csv", "audit.csv"),
    *figure_files("perplexity", "scales", "parts"),
]


class _Units:
    """What has been scored so far: units/NAME.parquet holds a row for each edit, task and unit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        files = {name: f"units/{name}.parquet" for name in _KEPT}
        if len(store.manifest.get("calls", ())) < 2:  # With no other call's rows in them, they can be made again.
            files = {name: file for name, file in files.items() if store.has(file)}
        self.tables = {name: rows for name, file in files.items() if (rows := store.read(file)) is not None}

    def find(self, name: str, task: str, setting: Setting) -> pd.DataFrame | None:
        rows = self.tables.get(name)
        found = None if rows is None else rows.loc[(rows["task"] == task) & (rows["edit"] == setting.edit)]
        return None if found is None or found.empty else found.drop(columns=["task", "edit"])

    def add(self, name: str, task: str, scores: Mapping[Setting, pd.DataFrame]) -> None:
        tables = [self.tables[name]] if name in self.tables else []
        tables += [rows.assign(edit=key.edit, task=task)[["edit", "task", *rows]] for key, rows in scores.items()]
        self.tables[name] = pd.DataFrame(pd.concat(tables, ignore_index=True))
        self._store.keep(f"units/{name}.parquet", self.tables[name])


class Evaluate(BaseAnalysis):
    Options = EvaluateOptions
    layout = Layout("evaluate", _RESULTS, [f"units/{name}.parquet" for name in _KEPT])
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
        self._tasks = make_tasks(checkpoint, data, options)
        self._windows = next((task.units for task in self._tasks if task.name == TEXT), [])
        self._audited = evenly_spaced(self._windows, options.audit_windows) if is_editing else []

    def files(self) -> list[str]:
        return self.data.files

    def record(self) -> Manifest:
        """Scores are reused only where their task's units have the same digest."""
        tasks = {task.name: digest_of(task.units) for task in self._tasks}
        if self._audited:
            tasks["the audit"] = digest_of(self._audited)
        return {"edits": [setting._asdict() for setting in self._grid], "tasks": tasks}

    def reconcile(self, store: Store, earlier: Manifest, asked: Manifest) -> Manifest:
        """Any earlier call may be repeated. Another needs --extend, and the same seed and data."""
        flags, ignored = asked["flags"], ["input", *self.incidental_flags(earlier)]
        calls = [with_defaults(call, self.options) for call in earlier.get("calls", [earlier["flags"]])]
        changed = min((changed_flags(call, flags, ignored) for call in calls), key=len)
        other = [name for name, units in asked["tasks"].items() if earlier["tasks"].get(name, units) != units]
        other_seed = changed_flags(earlier["flags"], {"seed": flags["seed"]})
        clashes = other_seed or [f"other data for {name}" for name in other]
        if clashes:
            refuse_mixing(store.folder, clashes if flags["extend"] else changed or clashes)
        if not flags["extend"]:
            hint = "Choose another --out, or pass --extend to add to them, or --overwrite to replace them."
            refuse_mixing(store.folder, changed, hint)
        edits = dict.fromkeys(Setting(**one) for one in [*earlier["edits"], *asked["edits"]])
        both = {name: earlier[name] | asked[name] for name in ("inputs", "tasks")}
        calls = [*calls, flags] if changed else calls
        return asked | both | {"calls": calls, "edits": [one._asdict() for one in edits]}

    def run(self, store: Store) -> Outcome:
        options, checkpoint, units = self.options, self.checkpoint, _Units(store)
        self._score(units)
        for size in self._sizes if self._windows else ():
            if units.find("parts", str(size), UNEDITED) is None:
                found = geometry.measure_windows(checkpoint, self._windows, size, options.batch_size)
                units.add("parts", str(size), {UNEDITED: found})
        waiting = [one for one in self._grid if not one.changes_nothing and units.find("audit", TEXT, one) is None]
        if self._audited and waiting:
            found = geometry.audit_windows(checkpoint, self._audited, waiting, options.seed, options.batch_size)
            units.add("audit", TEXT, found)
        tables, sums = make_tables(units.tables, [Setting(**one) for one in store.manifest["edits"]], options.seed)
        page = functools.partial(make_page, options, tables, units.tables)
        return Outcome(tables, page, sums.values, {"calls": store.manifest.get("calls", [dataclasses.asdict(options)])})

    def _score(self, units: _Units) -> None:
        """The unedited model comes first, since scales of (1, 1) add exactly nothing and so take its scores."""
        pairs = [(setting, task) for setting in [UNEDITED, *self._grid] for task in self._tasks]
        waiting = [(setting, task) for setting, task in pairs if units.find(task.kind, task.name, setting) is None]
        depth = self.checkpoint.model.config.stack().layers
        with tqdm(waiting, unit=" scores", mininterval=1, delay=1) as progress:
            for setting, task in progress:
                progress.set_description(f"{task.name}, {setting.edit}", refresh=False)
                scores = units.find(task.kind, task.name, UNEDITED) if setting.changes_nothing else None
                if scores is None:
                    scores = task.score(self.checkpoint, intervention=setting.intervention(depth, self.options.seed))
                units.add(task.kind, task.name, {setting: scores})


class Edit(Evaluate):
    Options = EditOptions
    layout = dataclasses.replace(Evaluate.layout, command="edit")
    headline = (("table", "edits"), ("metric", "perplexity_ratio"))

    @classmethod
    def read(cls, options: Any) -> Data:
        scale_pairs(options)  # Refuses a mistyped scale before the model loads.
        return super().read(options)
