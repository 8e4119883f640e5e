"""What a study's folder already holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from geomjax.errors import InputError

from ..manifest import read_manifest

_RESULTS = ("checkpoints", "measurements", "sentences", "geometry.csv", "quality.csv", "report.html")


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
