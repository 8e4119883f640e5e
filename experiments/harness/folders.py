"""The guards of a folder of results: one process at a time, one command, and one set of flags."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import is_url, matching
from .manifest import read_manifest

_OF_ANY_COMMAND = ("manifest.json", "report.html", "checkpoints")
_OVERWRITE = "Choose another --out, or pass --overwrite to replace them."


@contextlib.contextmanager
def locking(folder: epath.Path) -> Iterator[None]:
    """Locks a folder, and removes it again if it is new and stays empty.

    The system frees the lock when its holder dies. Buckets have no locks.
    """
    if is_url(folder):
        yield
        return
    _refuse_file(folder)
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


def own_manifest(folder: epath.Path, owner: str, writes: Iterable[str] = ()) -> dict[str, Any] | None:
    """Of the earlier results of a command, or of a kind of study. Refuses a folder where `writes` match any others."""
    _refuse_file(folder)
    manifest = read_manifest(folder)
    if manifest is not None and manifest.get("command", manifest.get("kind")) == owner:
        return manifest
    refuse_overwriting(folder, (*_OF_ANY_COMMAND, *writes))
    return None


def refuse_overwriting(folder: epath.Path, patterns: Iterable[str]) -> None:
    for path in matching(folder, *patterns):
        raise InputError(
            f"{folder} holds other results ({path.name}), which this would overwrite. Choose another folder."
        )


def figure_files(*stems: str) -> list[str]:
    return [f"figures/{stem}.{kind}" for stem in stems for kind in ("png", "pdf")]


def with_defaults(flags: Mapping[str, Any], *options: Any) -> dict[str, Any]:
    """A flag of these options that a manifest lacks is newer than its results, which so had the default."""
    return {field.name: field.default for one in options for field in dataclasses.fields(one)} | dict(flags)


def changed_flags(before: Mapping[str, Any], now: Mapping[str, Any], ignore: Iterable[str] = ()) -> list[str]:
    """A phrase for each flag that both have, with different values."""
    before, now = json.loads(json.dumps([before, now]))  # Tuples become lists, as they do in a manifest.
    names = [name for name in now if name not in ignore and before.get(name, now[name]) != now[name]]
    return [f"--{name} was {_as_typed(before[name])}, not {_as_typed(now[name])}" for name in names]


def refuse_mixing(folder: epath.Path, changes: list[str], hint: str = _OVERWRITE) -> None:
    if changes:
        raise InputError(f"{folder} holds results made otherwise: {'; '.join(changes)}. {hint}")


def _refuse_file(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to write to.")


def _as_typed(value: Any) -> str:
    if value is None or value == []:
        return "its default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
