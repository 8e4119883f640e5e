"""A local folder for what is slow to make and safe to delete: tokenised corpora and compiled programs."""

import hashlib
import json
import logging
import os
import pathlib
import shutil
from collections.abc import Callable
from typing import Any

import filelock

from geomjax.errors import InputError

from ...checkpoints.storage import atomic_folder, read_json, save_json
from .checksums import checksums_of

_LOG = logging.getLogger(__name__)
_CHECKSUMS = "checksums.json"


def cache_folder() -> pathlib.Path:
    home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(os.environ.get("GEOMJAX_CACHE") or pathlib.Path(home) / "geomjax")


def cached(kind: str, key: Any, fill: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """The folder for `key`, which `fill` writes the first time, and again if a file in it has changed."""
    folder = cache_folder() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    if _is_whole(folder):  # Without the lock, so that many jobs can check one large corpus at once.
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if _is_whole(folder):
            return folder
        if (folder / _CHECKSUMS).exists():
            _LOG.warning(f"The cache in {folder} is damaged, and is made again.")
        shutil.rmtree(folder, ignore_errors=True)
        with atomic_folder(folder) as unfinished:
            fill(unfinished)
            save_json(_checksums(unfinished), unfinished / _CHECKSUMS)
    return folder


def _checksums(folder: pathlib.Path) -> dict[str, str]:
    return checksums_of(folder, sorted(path.name for path in folder.iterdir() if path.name != _CHECKSUMS))


def _is_whole(folder: pathlib.Path) -> bool:
    try:
        return read_json(folder / _CHECKSUMS) == _checksums(folder)
    except (OSError, InputError):
        return False
