"""The `train` stage: from corpora to a study folder with checkpoints."""

import dataclasses
import logging
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.study import Run, StudyCheckpoints, describe
from ...checkpoints.vocabulary import UNKNOWN_ID
from .. import devices, hosts
from ..batching import check_fits
from ..files import read_own_table, save_bytes, save_json, save_parquet, save_table
from ..manifest import update_manifest, write_manifest
from .guards import existing_study, refuse_changes
from .preparation import Inputs, Prepared, prepare
from .settings import Hardware, Training
from .splitting import TestPair
from .trainer import marian, recipe_of, runs_that_fit, train_group

_LOG = logging.getLogger(__name__)

KIND = "trained study"


def train(folder: epath.Path, settings: Training, hardware: Hardware) -> None:
    if settings.train_dtype == "auto":
        settings = dataclasses.replace(settings, train_dtype="float32" if devices.on_cpu() else "bfloat16")
    stored = StudyCheckpoints(folder)
    with hosts.leader_first():
        manifest = existing_study(folder, KIND)
        inputs = Inputs.find(settings)
        if manifest:
            _check_same_study(folder, manifest, settings, inputs)
        prepared = prepare(inputs, settings, stored)
        target = next(iter(prepared.tokenizers.values())).target
        config, search = marian(settings, len(target))
        at_once = runs_that_fit(config, prepared.stores, settings, hardware)
        test = _test_that_fits(prepared, config, is_given=inputs.test is not None)
        if hosts.is_leader():
            _record(folder, manifest, settings, inputs, prepared, len(test))
            if not stored.model_file.exists():
                sentences = [(number, pair.source, pair.reference) for number, pair in enumerate(test)]
                save_parquet(
                    pd.DataFrame(sentences, columns=["sentence", "source", "reference"]),
                    folder / "test.parquet",
                )
                save_bytes(target.serialised, stored.vocabulary_file(None))
                for task, tokenizer in prepared.tokenizers.items():
                    save_bytes(tokenizer.source.serialised, stored.vocabulary_file(task))
                save_json(describe(config, search), stored.model_file)
            runs = [Run(task, seed) for seed in range(settings.seeds) for task in inputs.tasks]
            _form_groups(stored, runs, at_once)
            _warn(settings, inputs, prepared)
    for group in stored.groups():
        if hardware.runs_at_once and len(group.runs) > at_once and settings.steps not in group.steps():
            _LOG.warning(f"{len(group.runs)} runs began together, and go on together whatever --runs_at_once says.")
        train_group(group, config, prepared.stores, settings, hardware)
    if hosts.is_leader():
        _save_training_log(folder / "training.csv", stored, settings)


def _check_same_study(folder: epath.Path, manifest: dict[str, Any], settings: Training, inputs: Inputs) -> None:
    mend = "Give the same flags to resume it, or another --out."
    before, now = manifest["flags"], dataclasses.asdict(settings)
    free = {"task", "test", "data_dir", "seeds"}
    refuse_changes(folder, before, {name: value for name, value in now.items() if name not in free}, mend)
    if settings.seeds < before["seeds"]:
        raise InputError(f"{folder} holds a study with --seeds={before['seeds']}, which may rise but not fall.")
    for name, contents in inputs.contents().items():
        if contents != manifest["contents"][name]:
            refuse_changes(folder, before, {name: now[name]}, mend)
            changed = [path for path, digest in inputs.hashes.items() if digest not in manifest["inputs"].values()]
            raise InputError(
                f"{', '.join(changed) or 'a file of --' + name} differs from what the study in {folder} began with. "
                "Restore it, or choose another --out."
            )


def _test_that_fits(prepared: Prepared, config: Any, *, is_given: bool) -> list[TestPair]:
    """A pair too long for the model is refused if the user chose it, and dropped if it was only held out."""
    kept = []
    for pair in prepared.test:
        try:
            for tokenizer in prepared.tokenizers.values():
                check_fits(tokenizer.source.encode([pair.source])[0], config.encoder, pair.origin)
                check_fits(tokenizer.target.encode([pair.reference])[0], config.decoder, pair.origin)
            kept.append(pair)
        except InputError:
            if is_given or (not kept and pair is prepared.test[-1]):
                raise
            _LOG.warning(f"{pair.origin} is too long for the model, and is left out of the test pairs.")
    if empty := prepared.test_dropped.get("empty_side"):
        _LOG.warning(f"{empty} test pairs have an empty side, and are left out.")
    return kept


def _record(
    folder: epath.Path,
    manifest: dict[str, Any] | None,
    settings: Training,
    inputs: Inputs,
    prepared: Prepared,
    test_pairs: int,
) -> None:
    flags = dataclasses.asdict(settings)
    counts = {task: store.counts for task, store in prepared.stores.items()}
    if manifest:
        if counts != manifest["data"]:
            raise InputError(
                f"the corpora now give other training pairs than the study in {folder} began with. Resume it with "
                "the versions in its manifest.json."
            )
        update_manifest(folder, flags=manifest["flags"] | {"seeds": settings.seeds})
        return
    write_manifest(
        folder,
        flags=flags,
        inputs=inputs.hashes,
        kind=KIND,
        contents=inputs.contents(),
        data=counts,
        test={"pairs": test_pairs, "too_long": len(prepared.test) - test_pairs, **prepared.test_dropped},
    )


def _warn(settings: Training, inputs: Inputs, prepared: Prepared) -> None:
    if settings.warmup_steps >= settings.steps:
        _LOG.warning(f"Training ends within its {settings.warmup_steps:,} warm-up steps. Lower --warmup_steps?")
    first = next(iter(inputs.tasks))
    for task, tokenizer in prepared.tokenizers.items():
        ids = np.concatenate(tokenizer.source.encode([pair.source for pair in prepared.test]))
        unknown = np.mean(ids == UNKNOWN_ID)
        if unknown > 0.05:
            _LOG.warning(f"{task} knows no piece for {unknown:.0%} of the test's source. Is it in another language?")
        elif inputs.test is None and not set(inputs.tasks[task]) & set(inputs.tasks[first]):
            _LOG.warning(f"{task} is scored on pairs held out from {first}, though they share no file.")


def _form_groups(stored: StudyCheckpoints, runs: list[Run], at_once: int) -> None:
    """Groups that have saved nothing are formed afresh, since they may not have fitted in memory."""
    groups = stored.groups()
    while groups and not groups[-1].steps():
        groups.pop().folder.rmtree()
    new = [run for run in runs if not any(run in group.runs for group in groups)]
    for number, first in enumerate(range(0, len(new), at_once), len(groups)):
        members = [run._asdict() for run in new[first : first + at_once]]
        save_json(members, stored.group_folder(number) / "runs.json")


def _save_training_log(path: epath.Path, stored: StudyCheckpoints, settings: Training) -> None:
    """From the checkpoints, and for those that have been deleted, from the log as it was."""
    rows = [
        (run.task, run.name, run.seed, step, float(loss), float(recipe_of(settings).rate(step)))
        for group in stored.groups()
        for step in group.steps()
        for run, loss, diverged_at in zip(group.runs, *group.record(step), strict=True)
        if not diverged_at
    ]
    table = pd.DataFrame(rows, columns=["task", "run", "seed", "step", "loss", "learning_rate"])
    if path.exists():
        table = pd.concat([table, read_own_table(path, str)]).drop_duplicates(["run", "step"])
    save_table(table.sort_values(["task", "seed", "step"]), path)
