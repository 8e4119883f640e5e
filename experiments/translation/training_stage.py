"""The `train` stage: from corpora to a study folder with checkpoints."""

import dataclasses
import logging
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.study import Run, StudyCheckpoints, describe
from .. import devices
from ..batching import check_fits
from ..files import save_bytes, save_json, save_parquet, save_table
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
    with devices.leader_first("prepared"):
        manifest = existing_study(folder, KIND)
        inputs = Inputs.find(settings)
        if manifest:
            _check_same_study(folder, manifest, settings, inputs)
        prepared = prepare(inputs, settings, stored)
        target = next(iter(prepared.tokenizers.values())).target
        config, search = marian(settings, len(target))
        at_once = runs_that_fit(config, prepared.stores, settings, hardware)
        test = _test_that_fits(prepared, config, is_given=inputs.test is not None)
        if devices.is_leader():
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
            _add_groups(stored, [Run(task, seed) for seed in range(settings.seeds) for task in inputs.tasks], at_once)
    for group in stored.groups():
        train_group(group, config, prepared.stores, settings, hardware)
    if devices.is_leader():
        save_table(_training_log(stored, settings), folder / "training.csv")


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
    if manifest:
        update_manifest(folder, flags=manifest["flags"] | {"seeds": settings.seeds})
        return
    write_manifest(
        folder,
        flags=flags,
        inputs=inputs.hashes,
        kind=KIND,
        contents=inputs.contents(),
        data={task: store.counts for task, store in prepared.stores.items()},
        test={"pairs": test_pairs, "too_long": len(prepared.test) - test_pairs, **prepared.test_dropped},
    )


def _add_groups(stored: StudyCheckpoints, runs: list[Run], at_once: int) -> None:
    groups = stored.groups()
    new = [run for run in runs if not any(run in group.runs for group in groups)]
    for number, first in enumerate(range(0, len(new), at_once), len(groups)):
        members = [run._asdict() for run in new[first : first + at_once]]
        save_json(members, stored.group_folder(number) / "runs.json")


def _training_log(stored: StudyCheckpoints, settings: Training) -> pd.DataFrame:
    rows = [
        (run.task, run.name, run.seed, step, float(loss), float(recipe_of(settings).rate(step)))
        for group in stored.groups()
        for step in group.steps()
        for run, loss, diverged_at in zip(group.runs, *group.record(step), strict=True)
        if not diverged_at
    ]
    table = pd.DataFrame(rows, columns=["task", "run", "seed", "step", "loss", "learning_rate"])
    return table.sort_values(["task", "seed", "step"])
