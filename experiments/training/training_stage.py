"""The `train` stage: from corpora to a study folder with checkpoints."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.orbax_store import check_writable
from ...checkpoints.storage import save_bytes, save_json
from ...checkpoints.study import Run, StudyCheckpoints, describe
from ..analyses.translation.tables import WRITES
from ..harness import devices, hosts
from ..harness.files import read_own_table, save_parquet, save_table
from ..harness.folders import changed_flags, own_manifest, refuse_mixing, with_defaults
from ..harness.hardware import Hardware
from ..harness.manifest import update_manifest, write_manifest
from .design import Design, TrainingData
from .settings import Learning
from .trainer import recipe_of, runs_that_fit, train_group

_LOG = logging.getLogger(__name__)

_GROWING = ("seeds", "variants")  # Flags that add runs, and leave the others as they are.


def train(folder: epath.Path, design: Design, hardware: Hardware) -> None:
    settings = design.settings
    if settings.train_dtype == "auto":
        settings = dataclasses.replace(settings, train_dtype="float32" if devices.on_cpu() else "bfloat16")
    stored = StudyCheckpoints(folder)
    check_writable(folder)
    with hosts.leader_first():
        manifest = own_manifest(folder, design.kind, WRITES)
        if manifest:
            _check_same_study(folder, manifest, settings, design)
        data = design.prepare(stored)
        at_once = runs_that_fit(data, settings, hardware)
        if hosts.is_leader():
            _record(folder, manifest, settings, design, data)
            if not stored.model_file.exists():
                save_parquet(data.test.reset_index(names="sentence"), folder / "test.parquet")
                for task, vocabulary in data.vocabularies.items():
                    save_bytes(vocabulary.serialised, stored.vocabulary_file(task))
                save_json(describe(data.config, data.search), stored.model_file)
            _form_groups(stored, data.runs, at_once)
            if settings.warmup_steps >= settings.steps:
                _LOG.warning(f"Training ends within its {settings.warmup_steps:,} warm-up steps. Lower --warmup_steps?")
            for warning in data.warnings:
                _LOG.warning(warning)
    for group in stored.groups():
        if hardware.runs_at_once and len(group.runs) > at_once and settings.steps not in group.steps():
            _LOG.warning(f"{len(group.runs)} runs began together, and go on together whatever --runs_at_once says.")
        train_group(group, data, settings, hardware)
    if hosts.is_leader():
        _save_training_log(folder / "training.csv", stored, settings)


def _check_same_study(folder: epath.Path, manifest: dict[str, Any], settings: Learning, design: Design) -> None:
    hint = "Give the same flags to resume it, or another --out."
    before, now = with_defaults(manifest["flags"], settings), dataclasses.asdict(settings)
    refuse_mixing(folder, changed_flags(before, now, (*design.contents, "data_dir", *_GROWING)), hint)
    if settings.seeds < before["seeds"]:
        raise InputError(f"{folder} holds a study with --seeds={before['seeds']}, which may rise but not fall.")
    if not set(before.get("variants", ())) <= set(now.get("variants", ())):
        listed = ",".join(before["variants"])
        raise InputError(f"{folder} holds a study with --variants={listed}, which may be added to but not dropped.")
    for name, contents in design.contents.items():
        if contents != manifest["contents"][name]:
            refuse_mixing(folder, changed_flags(before, {name: now[name]}), hint)
            changed = [path for path, digest in design.hashes.items() if digest not in manifest["inputs"].values()]
            raise InputError(
                f"{', '.join(changed) or 'a file of --' + name} differs from what the study in {folder} began with. "
                "Restore it, or choose another --out."
            )


def _record(
    folder: epath.Path, manifest: dict[str, Any] | None, settings: Learning, design: Design, data: TrainingData
) -> None:
    flags = dataclasses.asdict(settings)
    if manifest:
        if data.counts != manifest["data"]:
            raise InputError(
                f"the corpora now give other training examples than the study in {folder} began with. Resume it with "
                "the versions in its manifest.json."
            )
        update_manifest(folder, flags=manifest["flags"] | {name: flags[name] for name in _GROWING if name in flags})
        return
    write_manifest(
        folder,
        flags={**flags, **design.measuring},
        inputs=design.hashes,
        kind=design.kind,
        contents=design.contents,
        data=data.counts,
        test=data.test_counts,
    )


def _form_groups(stored: StudyCheckpoints, runs: Sequence[Run], at_once: int) -> None:
    """Groups that have saved nothing are formed afresh, since they may not have fitted in memory.

    A group has one variant, because each variant is another compiled step.
    """
    groups = stored.groups()
    while groups and not groups[-1].steps():
        groups.pop().folder.rmtree()
    new = [run for run in runs if not any(run in group.runs for group in groups)]
    numbers = itertools.count(len(groups))
    for variant in dict.fromkeys(run.variant for run in new):
        alike = [run for run in new if run.variant == variant]
        for first in range(0, len(alike), at_once):
            members = [run.stored for run in alike[first : first + at_once]]
            save_json(members, stored.group_folder(next(numbers)) / "runs.json")


def _save_training_log(path: epath.Path, stored: StudyCheckpoints, settings: Learning) -> None:
    """From the checkpoints, and for those that have been deleted, from the log as it was."""
    rows = [
        (run.task, run.name, run.variant, run.seed, step, float(loss), float(recipe_of(settings).rate(step)))
        for group in stored.groups()
        for step in group.steps()
        for run, loss, diverged_at in zip(group.runs, *group.record(step), strict=True)
        if not diverged_at
    ]
    table = pd.DataFrame(rows, columns=["task", "run", "variant", "seed", "step", "loss", "learning_rate"])
    if path.exists():
        table = pd.concat([table, read_own_table(path, str)]).drop_duplicates(["run", "step"])
    table = table.sort_values(["task", "variant", "seed", "step"])
    save_table(table if stored.groups()[0].variant else table.drop(columns="variant"), path)
