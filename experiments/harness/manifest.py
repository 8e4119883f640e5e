"""manifest.json: what made a folder of results. Loads no JAX."""

import importlib.metadata
import platform
import sys
from collections.abc import Mapping
from typing import Any

from etils import epath

import geomjax

from ...checkpoints.paths import PathLike, locate
from ...checkpoints.storage import check_format, read_json, save_json

FORMAT_VERSION = 1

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


def new_manifest(*, flags: Mapping[str, Any], inputs: Mapping[str, str], **more: Any) -> dict[str, Any]:
    """`inputs` maps each input file to its SHA-256. `more` holds `max_reconstruction_error` and the like."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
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
    """None where the folder has none. A format that this version does not know is refused."""
    path = locate(folder) / "manifest.json"
    if not path.exists():
        return None
    manifest = read_json(path)
    check_format(path, manifest, FORMAT_VERSION)
    return manifest
