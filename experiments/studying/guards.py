"""Keeps a study's folder whole: one process at a time, and one set of flags."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from geomjax.errors import InputError

from ..manifest import read_manifest

_RESULTS = ("checkpoints", "measurements", "sentences", "geometry.csv", "quality.csv", "report.html")


@contextlib.contextmanager
def holding(folder: epath.Path) -> Iterator[None]:
    """The system frees the lock when its holder dies. Buckets have no locks."""
    if "://" in str(folder):
        yield
        return
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock, holder = filelock.FileLock(os.fspath(folder / ".lock")), folder / ".holder"
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        name = holder.read_text() if holder.exists() else "another process"
        raise InputError(f"{folder} is in use by {name}. Wait for it, or choose another folder.") from None
    try:
        holder.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        holder.unlink(missing_ok=True)
        lock.release()
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            folder.rmtree()


def existing_study(folder: epath.Path, kind: str) -> dict[str, Any] | None:
    """The manifest of a study of this kind; None for a folder that is free to hold one."""
    manifest = read_manifest(folder)
    if manifest is None and not any((folder / name).exists() for name in _RESULTS):
        return None
    if manifest is None or manifest.get("kind") != kind:
        raise InputError(f"{folder} holds other results, which this would overwrite. Choose another folder.")
    return manifest


def flags_begun_with(manifest: Mapping[str, Any], settings: Any) -> dict[str, Any]:
    """A flag of these settings that the manifest lacks is newer than the study, which so had its default."""
    return {field.name: field.default for field in dataclasses.fields(settings)} | manifest["flags"]


def refuse_changes(folder: epath.Path, before: Mapping[str, Any], now: Mapping[str, Any], mend: str) -> None:
    """Unless nothing came before, every flag is compared: `flags_begun_with` fills in those of an old manifest."""
    before, now = json.loads(json.dumps([before, now]))  # Tuples become lists, as they do in a manifest.
    changes = [
        f"--{name} was {_as_typed(before.get(name))}, not {_as_typed(value)}"
        for name, value in now.items()
        if before and before.get(name) != value
    ]
    if changes:
        raise InputError(f"{folder} holds a study with other flags: {'; '.join(changes)}. {mend}")


def _as_typed(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
