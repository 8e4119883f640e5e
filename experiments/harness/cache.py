"""A local folder for what is slow to make and safe to delete: tokenised corpora and compiled programs."""

import hashlib
import json
import os
import pathlib
from collections.abc import Callable
from typing import Any

import filelock

from ...checkpoints.storage import atomic_folder


def cache_folder() -> pathlib.Path:
    home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
    return pathlib.Path(os.environ.get("GEOMJAX_CACHE") or pathlib.Path(home) / "geomjax")


def cached(kind: str, key: Any, fill: Callable[[pathlib.Path], None]) -> pathlib.Path:
    """The folder for `key`, which `fill` writes the first time. It appears whole or not at all."""
    folder = cache_folder() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with atomic_folder(folder) as unfinished:
                fill(unfinished)
    return folder
