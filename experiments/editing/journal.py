"""What a sweep has scored so far. It is saved after every edit, so that a sweep resumes, and can be extended."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pandas as pd
from etils import epath

from ...checkpoints.bundle import Checkpoint
from ..digests import model_digest
from ..evaluating.options import Evaluation
from ..files import read_parquet, save_parquet
from ..folders import changed_flags, figure_files, refuse_mixing, remove, with_defaults
from ..manifest import write_manifest
from .grid import Setting

_STORES = ("text", "choice", "retrieval", "parts", "audit")
_TABLES = ("edits", "scores", "contrasts", "parts", "audit")
_DERIVED = ("report.html", *[f"{name}.csv" for name in _TABLES], *figure_files("perplexity", "scales", "parts"))
WRITES = (*_DERIVED, *[f"units/{name}.parquet" for name in _STORES])
# These change no score, except by rounding. Files and weights are known by their content.
_INCIDENTAL = ("model", "input", "out", "batch_size", "extend", "overwrite")


class Journal:
    """units/STORE.parquet holds a row for each edit, task and unit."""

    def __init__(self, out: epath.Path) -> None:
        self._out = out
        paths = {store: out / "units" / f"{store}.parquet" for store in _STORES}
        self.stores = {store: read_parquet(path) for store, path in paths.items() if path.exists()}

    def find(self, store: str, task: str, setting: Setting) -> pd.DataFrame | None:
        rows = self.stores.get(store)
        found = None if rows is None else rows.loc[(rows["task"] == task) & (rows["edit"] == setting.edit)]
        return None if found is None or found.empty else found.drop(columns=["task", "edit"])

    def add(self, store: str, task: str, scores: Mapping[Setting, pd.DataFrame]) -> None:
        tables = [self.stores[store]] if store in self.stores else []
        tables += [rows.assign(edit=key.edit, task=task)[["edit", "task", *rows]] for key, rows in scores.items()]
        self.stores[store] = pd.DataFrame(pd.concat(tables, ignore_index=True))
        save_parquet(self.stores[store], self._out / "units" / f"{store}.parquet")


def open_journal(
    out: epath.Path,
    manifest: dict[str, Any],
    command: str,
    options: Evaluation,
    checkpoint: Checkpoint,
    *,
    grid: list[Setting],
    tasks: Mapping[str, str],
    inputs: Mapping[str, str],
) -> tuple[Journal, list[Setting]]:
    """Records the call in the manifest. Returns the scores that stand, and all the folder's edits.

    `tasks` maps each task's name to a fingerprint of its units: scores are reused only where it is the same.
    """
    flags = dataclasses.asdict(options)
    weights, resumes = model_digest(checkpoint), bool(manifest) and not options.overwrite
    earlier: dict[str, Any] = dict(manifest) if resumes else {"calls": [], "edits": [], "tasks": {}, "inputs": {}}
    earlier["calls"] = [with_defaults(call, options) for call in earlier["calls"]]
    if resumes and (differences := _differences(earlier, flags, weights, tasks)):
        extends = not _differences(earlier, flags | {"extend": True}, weights, tasks)
        ways = f"{'--extend to add to them, or ' * extends}--overwrite to replace them"
        refuse_mixing(out, differences, f"Choose another --out, or pass {ways}.")
    remove(out, _DERIVED if resumes else WRITES)
    settings = list(dict.fromkeys([*(Setting(**one) for one in earlier["edits"]), *grid]))
    known = any(not changed_flags(call, flags, _INCIDENTAL) for call in earlier["calls"])
    write_manifest(
        out,
        flags=flags,
        inputs=earlier["inputs"] | dict(inputs),
        command=command,
        calls=earlier["calls"] + [flags] * (not known),
        edits=[setting._asdict() for setting in settings],
        weights=weights,
        tasks=earlier["tasks"] | dict(tasks),
    )
    return Journal(out), settings


def _differences(earlier: dict[str, Any], flags: dict[str, Any], weights: str, tasks: Mapping[str, str]) -> list[str]:
    if earlier["weights"] != weights:
        return [f"other weights, those of {earlier['flags']['model']}"]
    changed = min((changed_flags(call, flags, _INCIDENTAL) for call in earlier["calls"]), key=len)
    if flags["extend"]:
        changed = changed_flags(earlier["flags"], {"seed": flags["seed"]})
    other = [name for name, units in tasks.items() if earlier["tasks"].get(name, units) != units]
    return changed or [f"other data for {name}" for name in other]
