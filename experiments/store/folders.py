"""The guards of a folder of results: one process at a time, one command, and one set of flags."""

import contextlib
import dataclasses
import errno
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import filelock
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import is_url, matching
from .heartbeat import Heartbeat, holder_of, is_beating, is_held_on_this_host
from .manifest import read_manifest
from .upgrade import upgrade

_LOG = logging.getLogger(__name__)
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_OF_ANY_COMMAND = ("manifest.json", "report.html", "checkpoints")
_OVERWRITE = "Choose another --out, or pass --overwrite to replace them."
MEASURING_AFRESH = (
    "To measure afresh, first move away the study's measurements/ and sentences/, and any such under evaluations/. "
    "If --keep_every has deleted weights, those checkpoints cannot be measured again."
)


@contextlib.contextmanager
def locking(folder: epath.Path) -> Iterator[None]:
    """Locks a folder and brings it up to date, and removes it again if it is new and stays empty.

    The system's lock is freed when its holder dies, but a bucket has none, and a network file system may have none
    or keep it to one host. So the holder also keeps up a heartbeat, which any host can see.
    """
    is_new = False
    if not is_url(folder):
        _refuse_file(folder)
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
    holder = folder / ".holder"
    heartbeat = Heartbeat(holder)
    lock = _system_lock(folder)
    try:
        is_known_dead = lock is not None and is_held_on_this_host(holder)
        if not is_known_dead and is_beating(holder):
            raise _in_use(folder)
        try:
            with heartbeat:
                upgrade(folder)
                yield
        finally:
            if not heartbeat.taken_by:
                holder.unlink(missing_ok=True)
    finally:
        if lock is not None:
            lock.release()
        if is_new and {path.name for path in folder.iterdir()} <= {".lock"}:
            folder.rmtree()


def own_manifest(folder: epath.Path, owner: str, writes: Iterable[str] = ()) -> dict[str, Any] | None:
    """The folder's manifest, if this command or kind of study wrote it. If not, refuses files that `writes` match."""
    _refuse_file(folder)
    manifest = read_manifest(folder)
    if manifest is not None and manifest.get("command", manifest.get("kind")) == owner:
        return manifest
    refuse_overwriting(folder, (*_OF_ANY_COMMAND, *writes))
    return None


def refuse_overwriting(folder: epath.Path, patterns: Iterable[str]) -> None:
    for path in matching(folder, *patterns):
        raise InputError(
            f"{folder} holds other results ({path.name}), which this would overwrite. "
            "Move that away, or choose another folder."
        )


def with_defaults(flags: Mapping[str, Any], *options: Any) -> dict[str, Any]:
    """Fills in a manifest's flags. One that it lacks is newer than its results, which so had the default."""
    return {field.name: field.default for one in options for field in dataclasses.fields(one)} | dict(flags)


def changed_flags(before: Mapping[str, Any], now: Mapping[str, Any], ignore: Iterable[str] = ()) -> list[str]:
    """A phrase for each flag that both have, with different values."""
    before, now = json.loads(json.dumps([before, now]))  # Tuples become lists, as they do in a manifest.
    names = [name for name in now if name not in ignore and before.get(name, now[name]) != now[name]]
    return [f"--{name} was {_as_typed(before[name])}, not {_as_typed(now[name])}" for name in names]


def refuse_mixing(folder: epath.Path, changes: list[str], hint: str = _OVERWRITE) -> None:
    if changes:
        raise InputError(f"{folder} holds results made otherwise: {'; '.join(changes)}. {hint}")


def _system_lock(folder: epath.Path) -> filelock.BaseFileLock | None:
    """Acquires the lock. None where the file system has none."""
    if not is_url(folder):
        # filelock's own stand-in is a file that a killed process would leave locked for good.
        lock = filelock.FileLock(os.fspath(folder / ".lock"), fallback_to_soft=False)
        try:
            lock.acquire(blocking=False)
            return lock
        except filelock.Timeout:
            raise _in_use(folder) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
    _LOG.info(f"{folder} has no file locks. A second process is refused, unless both start at the same moment.")
    return None


def _in_use(folder: epath.Path) -> InputError:
    return InputError(f"{folder} is in use by {holder_of(folder / '.holder')}. Wait for it, or choose another folder.")


def _refuse_file(folder: epath.Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder to write to.")


def _as_typed(value: Any) -> str:
    if value is None or value == []:
        return "its default"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
