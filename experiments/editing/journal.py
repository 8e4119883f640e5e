"""What a sweep has scored so far. It is saved after every edit, so that a sweep resumes, and can be extended."""

import dataclasses
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath

from geomjax.directional.edits import Edit
from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from ..evaluating.likelihood import as_trained
from ..evaluating.options import Evaluation
from ..files import read_parquet, save_parquet
from ..manifest import read_manifest, write_manifest
from .grid import Setting

_STORES = ("text", "choice", "retrieval", "parts", "audit")
_TABLES = ("edits", "scores", "contrasts", "parts", "audit")
_FIGURES = ("perplexity", "scales", "parts")
_DERIVED = (
    "report.html",
    *[f"{name}.csv" for name in _TABLES],
    *[f"figures/{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf")],
)
_OURS = (*_DERIVED, *[f"units/{name}.parquet" for name in _STORES])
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


def check_folder(out: epath.Path, command: str) -> dict[str, Any] | None:
    """The manifest of this command's earlier results in `out`, if any. A folder of other results is refused."""
    manifest = read_manifest(out)
    if manifest is None or manifest.get("command") != command:
        for name in ("manifest.json", "checkpoints", *_OURS):
            if (out / name).exists():
                raise InputError(f"{out} holds {name}, which geomjax {command} did not write. Choose another --out.")
    return manifest


def open_journal(
    out: epath.Path,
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
    flags = {name: list(x) if isinstance(x, tuple) else x for name, x in dataclasses.asdict(options).items()}
    found, weights = check_folder(out, command), _fingerprint(checkpoint)
    earlier = None if options.overwrite else found
    if earlier is not None and (differences := _differences(earlier, flags, weights, tasks)):
        extends = not _differences(earlier, flags | {"extend": True}, weights, tasks)
        raise InputError(
            f"{out} holds results made with {'; '.join(differences)}. Choose another --out, or pass "
            f"{'--extend to add to them, or ' * extends}--overwrite to replace them."
        )
    for name in _OURS if earlier is None else _DERIVED:
        (out / name).unlink(missing_ok=True)
    earlier = earlier or {"calls": [], "edits": [], "tasks": {}, "inputs": {}}
    settings = list(dict.fromkeys([*(Setting(**one) for one in earlier["edits"]), *grid]))
    known = any(not _changed_flags(call, flags) for call in earlier["calls"])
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
    changed = min((_changed_flags(call, flags) for call in earlier["calls"]), key=len)
    if flags["extend"]:
        changed = _changed_flags(earlier["flags"], {"seed": flags["seed"]})
    other = [name for name, units in tasks.items() if earlier["tasks"].get(name, units) != units]
    return changed or [f"other data for {name}" for name in other]


def _changed_flags(before: Mapping[str, Any], flags: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "its default" if value in (None, []) else ",".join(value) if isinstance(value, list) else str(value)

    names = [name for name in flags if name not in _INCIDENTAL and before.get(name) != flags[name]]
    return [f"--{name} at {shown(before.get(name))}, not {shown(flags[name])}" for name in names]


def _fingerprint(checkpoint: Checkpoint) -> str:
    """A checksum of the weights and any suppression: a folder or a name may come to hold other weights."""
    own = as_trained(checkpoint)
    sites = [step.site for step in own.steps if isinstance(step, Edit)]
    checksum = zlib.crc32(repr(sites).encode())
    for leaf in jax.tree.leaves((checkpoint.params, own)):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return f"{checksum:08x}"
