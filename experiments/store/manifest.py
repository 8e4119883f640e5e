"""manifest.json: what made a folder of results. Loads no JAX."""

import contextlib
import importlib.metadata
import platform
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from etils import epath

import geomjax

from ...checkpoints.paths import PathLike, locate
from ...checkpoints.storage import DamagedFileError, check_format, read_json, save_json
from .upgrade import upgraded

FORMAT_VERSION = 2

_PACKAGES = (
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "numpy",
    "sentencepiece",
    "sacrebleu",
    "babel",
)
_TYPES = {
    **dict.fromkeys(["flags", "inputs", "versions", "contents", "data", "evaluations", "signatures", "models"], dict),
    "early_stopping": dict,
    **dict.fromkeys(["runs", "checksums", "settings"], dict),
    **dict.fromkeys(["files", "units", "folders", "calls", "checkpoint_steps"], list),
    **dict.fromkeys(["command", "kind"], str),
}


class _Entries(dict[str, Any]):
    """A part of a manifest. People edit those, so an entry that is needed and absent is named with its file."""

    path: PathLike = "manifest.json"

    def __missing__(self, key: str) -> NoReturn:
        raise DamagedFileError(self.path, f"it lacks the entry {key!r}")


def new_manifest(*, flags: Mapping[str, Any], inputs: Mapping[str, str], **more: Any) -> dict[str, Any]:
    """`inputs` maps each input file to its SHA-256. `more` holds `max_reconstruction_error` and the like."""
    versions = {}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # What is absent has decided nothing.
            versions[name] = importlib.metadata.version(name)
    jax = sys.modules.get("jax")  # A report uses no device.
    manifest = {
        "format_version": FORMAT_VERSION,
        "max_reconstruction_error": None,
        "flags": dict(flags),
        "inputs": dict(inputs),
        "versions": {"geomjax": geomjax.__version__, "python": platform.python_version(), **versions},
        "devices": [device.device_kind for device in jax.devices()] if jax else [],
    }
    return manifest | more


def write_manifest(folder: PathLike, **content: Any) -> None:
    save_json(new_manifest(**content), epath.Path(folder) / "manifest.json")


def update_manifest(folder: PathLike, **changes: Any) -> None:
    save_json((read_manifest(folder) or {}) | changes, epath.Path(folder) / "manifest.json")


def read_manifest(folder: PathLike) -> dict[str, Any] | None:
    """Reads it in today's format. None where the folder has none. A later format is refused."""
    path = locate(folder) / "manifest.json"
    return read_manifest_file(path) if path.exists() else None


def read_manifest_file(path: PathLike) -> dict[str, Any]:
    def entries(content: Any) -> Any:
        if not isinstance(content, dict):
            return content
        found = _Entries({key: entries(value) for key, value in content.items()})
        found.path = path
        return found

    manifest = upgraded(read_json(path), locate(path).parent)
    check_format(path, manifest, FORMAT_VERSION)
    for key, kind in _TYPES.items():
        if key in manifest and not isinstance(manifest[key], kind):
            raise DamagedFileError(path, f"its entry {key!r} cannot be {manifest[key]!r:.40}")
    return entries(manifest)
