"""Running a study again from its manifest."""

import importlib.metadata
import logging
from typing import Any

from geomjax.errors import InputError

from ...checkpoints.paths import locate
from ..store.folders import changed_flags, with_defaults
from ..store.kinds import FINETUNING, LANGUAGE_MODEL, PRETRAINING, TRANSLATION
from ..store.manifest import read_manifest_file
from .design import Design

_LOG = logging.getLogger(__name__)
_COMMANDS = {TRANSLATION: "study", LANGUAGE_MODEL: "suppress", PRETRAINING: "pretrain", FINETUNING: "finetune"}


def read_original(name: str, kind: str, *, to_fork: bool = False) -> dict[str, Any]:
    """A manifest, or the one in a folder, which must be of this kind of study."""
    path = locate(name) / "manifest.json" if locate(name).is_dir() else locate(name)
    manifest = read_manifest_file(path)
    if to_fork and manifest.get("kind") not in _COMMANDS:
        raise InputError(f"{name} is not of a built-in task. Fork it in Python: geomjax.train(geomjax.load_runs(...)).")
    if manifest.get("kind") not in _COMMANDS:
        raise InputError(f"{path} is not of a built-in task. Only {', '.join(_COMMANDS.values())} can be run from one.")
    if manifest["kind"] != kind:
        command = _COMMANDS[manifest["kind"]]
        raise InputError(
            f"{path} is of another kind of study. Run geomjax {command} --{'fork' if to_fork else 'manifest'}={name}."
        )
    if not to_fork and "step" in manifest.get("start", {}):
        parents = f"--fork={manifest['start']['name']} --fork_step={manifest['start']['step']}"
        raise InputError(
            f"{path} is of forks, which begin at other runs' weights. Give {parents} in place of --manifest."
        )
    return manifest


def check_same_inputs(original: dict[str, Any], design: Design) -> None:
    """Refuses a file that has changed under its name. One that a flag has replaced is meant to differ."""
    before = with_defaults(original["flags"], design.settings)
    for name, files in design.changed_inputs(original).items():
        if not changed_flags(before, {name: getattr(design.settings, name)}):
            raise InputError(
                f"{files} differs from the file that the manifest's study read, so this would be another study. "
                "Restore it, or give the flags without --manifest."
            )
    versions = {name: version for name, version in original["versions"].items() if name not in ("python", "geomjax")}
    others = [f"{name} {version}" for name, version in versions.items() if importlib.metadata.version(name) != version]
    if others:
        _LOG.warning(f"That study had other versions ({', '.join(others)}), so its results may not be met exactly.")
