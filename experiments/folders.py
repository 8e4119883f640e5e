"""Keeps a folder of results whole: one process at a time, one command, and one set of flags."""

import contextlib
import json
import os
import socket
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from geomjax.errors import InputError

from ..checkpoints.paths import is_url
from .manifest import read_manifest

_OF_ANY_COMMAND = ("manifest.json", "report.html", "checkpoints")


@contextlib.contextmanager
def holding(folder: epath.Path) -> Iterator[None]:
    """The system frees the lock when its holder dies. Buckets have no locks."""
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


def own_manifest(out: epath.Path, command: str, writes: Iterable[str]) -> dict[str, Any] | None:
    """Of this command's earlier results, if any. Refuses a folder where `writes`, as patterns, match anything else."""
    _refuse_file(out)
    manifest = read_manifest(out)
    if manifest is not None and manifest.get("command") == command:
        return manifest
    for path in (path for pattern in (*_OF_ANY_COMMAND, *writes) for path in out.glob(pattern)):
        raise InputError(f"{out} holds {path.name}, which geomjax {command} did not write. Choose another --out.")
    return None


def changed_flags(before: Mapping[str, Any], now: Mapping[str, Any], ignore: Iterable[str] = ()) -> list[str]:
    """A phrase for each flag of `now` that had another value."""
    before, now = json.loads(json.dumps([before, now]))  # Tuples become lists, as they do in a manifest.
    names = [name for name in now if name not in ignore and before.get(name) != now[name]]
    return [f"--{name} was {_as_typed(before.get(name))}, not {_as_typed(now[name])}" for name in names]


def refuse_mixing(folder: epath.Path, changes: list[str], mend: str) -> None:
    if changes:
        raise InputError(f"{folder} holds results made otherwise: {'; '.join(changes)}. {mend}")


def refuse_changes(folder: epath.Path, before: Mapping[str, Any], now: Mapping[str, Any], mend: str) -> None:
    """Unless nothing came before, every flag is compared."""
    refuse_mixing(folder, changed_flags(before, now) if before else [], mend)


def _refuse_file(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to write to.")


def _as_typed(value: Any) -> str:
    if value is None or value == []:
        return "its default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
