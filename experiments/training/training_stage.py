"""The `train` stage: from a task to a study folder with checkpoints."""

import dataclasses
import logging
from typing import Any

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.orbax_store import check_writable
from ...checkpoints.paths import matching
from ...checkpoints.references import models_in_study
from ...checkpoints.study import StudyCheckpoints
from ..analyses.translation.sets import WRITES
from ..conditions import parse_conditions
from ..inference import devices, hosts
from ..inference.hardware import Hardware
from ..options import flags_with
from ..reports.kit.publishing import mark_out_of_date
from ..store.checksums import record_files
from ..store.folders import changed_flags, own_manifest, refuse_mixing, with_defaults
from ..store.manifest import read_manifest_file, update_manifest, write_manifest
from .barriers import save_barriers
from .curves import Curves
from .design import Design, TrainingData
from .forks import check_optimisers
from .groups import Saved, check_disk, fitted, form_groups, runs_that_fit, train_group
from .log import TrainingLog
from .settings import LearningOptions, RunOptions

_LOG = logging.getLogger(__name__)

_GROWING = ("seeds", "variants", "condition", "steps")  # Flags that add to a study, and leave the rest as it is.
_HINT = "Give the same flags to resume it, or another --out."


def train(folder: epath.Path, design: Design, hardware: Hardware, saved: Saved, curves: Curves | None = None) -> None:
    settings = design.settings
    if isinstance(settings, LearningOptions):
        settings = dataclasses.replace(settings, train_dtype=devices.training_type(settings.train_dtype))
    stored = StudyCheckpoints(folder)
    check_writable(folder)
    with hosts.leader_first():
        manifest = own_manifest(folder, design.kind, (*WRITES, "training.csv"))
        if manifest:
            _check_same_study(folder, manifest, settings, design)
            if not stored.model_file.exists() and any(group.steps() for group in stored.groups()):
                # Vocabularies that were trained afresh might not be those of the weights.
                raise InputError(f"{stored.model_file} is missing. Restore it from a copy, or choose another --out.")
        data = design.prepare(stored, settings)
        if manifest:
            furthest = max((step for group in stored.groups() for step in group.steps()), default=0)
            try:
                _check_same_start(manifest.get("start", {}), data.facts.get("start", {}))
                data.check_resumed(manifest, furthest)
            except InputError as error:
                raise InputError(f"{folder} cannot go on: {error}") from None
        if data.parents:
            begun = {run for group in stored.groups() if group.steps() for run in group.runs}
            check_optimisers(data, [run for run in data.runs if run not in begun])
        hardware = fitted(hardware, data)
        at_once = runs_that_fit(data, hardware)
        # An earlier last step stays a checkpoint, so that runs which are added later have it too.
        checkpoints = {*settings.checkpoint_steps, *(manifest["checkpoint_steps"] if manifest else ())}
        first = [data.first_step] if settings.checkpoint_start else []
        checkpoints = first + sorted(step for step in checkpoints if step > data.first_step)
        if hosts.is_leader():
            check_disk(stored, data, settings, checkpoints)
            if manifest and _grows(manifest, settings, data):
                _mark_reports(folder)
            _record(folder, manifest, settings, design, data, checkpoints)
            if not stored.model_file.exists():
                data.save(folder)
                stored.save_description(data.description)
            form_groups(stored, data.runs, at_once)
            for warning in data.warnings:
                _LOG.warning(warning)
    log = TrainingLog(folder, data.columns, curves)
    for group in stored.groups():
        if hardware.runs_at_once and len(group.runs) > at_once and settings.steps not in group.steps():
            _LOG.warning(f"{len(group.runs)} runs began together, and go on together whatever --runs_at_once says.")
        train_group(group, data, settings, checkpoints, hardware, log, saved)
        data = dataclasses.replace(data, is_untried=False)
    hosts.wait_for_all()
    if hosts.is_leader() and (diverged := models_in_study(folder)[1]):
        update_manifest(folder, diverged=diverged)
    if hosts.is_leader() and data.parents:
        save_barriers(folder, data, settings.steps)


def _check_same_start(before: dict[str, Any], now: dict[str, Any]) -> None:
    """Weights are known by their digests, so they may move. Forks may gain parents."""

    def described(start: dict[str, Any]) -> str:
        if "step" in start:
            return f"forks of {start['name']} at step {start['step']}"
        return f"the weights of {start['name'] or 'a loaded model'}" if start else "random weights"

    if bool(before) != bool(now) or before.get("step") != now.get("step"):
        raise InputError(f"it began as {described(before)}, not as {described(now)}. Give that, or another --out.")
    for name, weights in before.get("weights", {}).items():
        if now["weights"].get(name) != weights:
            what = "has other weights, or another tokenizer" if name in now["weights"] else "is not among those given"
            raise InputError(
                f"it began as {described(before)}, and {name} now {what}. Restore it, or choose another --out."
            )


def _grows(manifest: dict[str, Any], settings: RunOptions, data: TrainingData) -> bool:
    return settings.steps > manifest["flags"]["steps"] or len(data.runs) > manifest["n_runs"]


def _mark_reports(folder: epath.Path) -> None:
    """Marks the pages of the study, and of its analyses over runs, as out of date. Later, a kill might prevent it."""
    analyses = [path.parent for path in matching(folder, "*/manifest.json") if "runs" in read_manifest_file(path)]
    for one in [folder, *matching(folder, "evaluations/*"), *analyses]:
        mark_out_of_date(one)


def _free_flags(settings: RunOptions) -> list[str]:
    return [*_GROWING, *flags_with(settings, "decides", False)]


def _check_same_study(folder: epath.Path, manifest: dict[str, Any], settings: RunOptions, design: Design) -> None:
    before, now = with_defaults(manifest["flags"], settings), dataclasses.asdict(settings)
    refuse_mixing(folder, changed_flags(before, now, (*design.contents, "data_dir", *_free_flags(settings))), _HINT)
    for name in ("seeds", "steps"):
        if now[name] < before[name]:
            raise InputError(f"{folder} holds a study with --{name}={before[name]}, which may rise but not fall.")
    if not set(before.get("variants", ())) <= set(now.get("variants", ())):
        listed = ",".join(before["variants"])
        raise InputError(f"{folder} holds a study with --variants={listed}, which may be added to but not dropped.")
    grid = parse_conditions(before["condition"])
    if list(grid) != list(settings.grid) or any(set(grid[name]) - set(settings.grid[name]) for name in grid):
        raise InputError(
            f"{folder} holds a study whose --condition was {' and '.join(before['condition']) or 'not given'}. Values "
            "may be added, but the names, their order and the other values must stay."
        )
    for name, files in design.changed_inputs(manifest).items():
        refuse_mixing(folder, changed_flags(before, {name: now[name]}), _HINT)
        raise InputError(
            f"{files} differs from what the study in {folder} began with. Restore it, or choose another --out."
        )


def _record(
    folder: epath.Path,
    manifest: dict[str, Any] | None,
    settings: RunOptions,
    design: Design,
    data: TrainingData,
    checkpoints: list[int],
) -> None:
    flags, facts = (
        dataclasses.asdict(settings),
        data.facts | {"checkpoint_steps": checkpoints, "n_runs": len(data.runs)},
    )
    if manifest:
        free = {name: flags[name] for name in _free_flags(settings) if name in flags}
        update_manifest(folder, flags=manifest["flags"] | free, **facts)
    else:
        flags |= design.measuring
        write_manifest(folder, flags=flags, inputs=design.hashes, kind=design.kind, contents=design.contents, **facts)
    record_files(folder, {"training.csv": None})  # It changes at every checkpoint, and so has no checksum.
