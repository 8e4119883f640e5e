"""The `measure` stage, for runs that geomjax trained."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError
from geomjax.models import StackConfig, TransformerConfig

from ....checkpoints.references import ModelReference, model_of_run, models_in_study
from ....checkpoints.study import StudyCheckpoints
from ...estimates.frames import labelled
from ...inference import hosts
from ...store.checksums import record_checksums
from ...store.files import read_own_table, save_table
from ...store.folders import MEASURING_AFRESH, changed_flags, refuse_mixing, with_defaults
from ...store.kinds import DIRECTIONAL, MAIN_SET, OWN_TASK
from ...store.manifest import read_manifest, update_manifest
from ...store.user_code import code_of
from .measurement import series_of
from .options import MeasureOptions
from .quality import check_tokenizer, tokenizer_for
from .records import record_file
from .sets import checkpoint_steps, read_test_set, reads_running_text, set_folder, set_names
from .tables import gather, has_measurements, measure_share


class StudyMeasurer:
    """Measures a study's checkpoints on each of its evaluation sets. Every host makes one, at the same point."""

    def __init__(self, folder: epath.Path, settings: MeasureOptions) -> None:
        with hosts.leader_first():
            check_settings(folder, settings)
            self._settings = record_settings(folder, settings)
        self._folder, self._manifest = folder, read_manifest(folder) or {}
        self.folders = {name: set_folder(folder, name) for name in set_names(self._manifest)}
        is_running_text = reads_running_text(self._manifest)
        self._tests = {own: read_test_set(own, is_running_text=is_running_text) for own in self.folders.values()}

    def measure(self, models: Sequence[ModelReference], *, quiet: bool = False) -> None:
        """This host's share of them. It waits for no other host."""
        for folder, test in self._tests.items():
            measure_share(folder, models, test, self._settings, quiet=quiet)

    def has(self, run: str, step: int) -> bool:
        return all(record_file(folder, run, step).exists() for folder in self._tests)

    def gather(self) -> None:
        """Writes the tables of all that is measured, also where the checkpoint has since been deleted."""
        tasks, diverged = list(self._manifest["data"]), models_in_study(self._folder)[1]
        models = [
            model_of_run(self._folder, run, step)
            for run in sorted(StudyCheckpoints(self._folder).runs(), key=lambda run: tasks.index(run.task))
            for step in checkpoint_steps(self._manifest)
            if step < diverged.get(run.name, math.inf) and self.has(run.name, step)
        ]
        for name, folder in self.folders.items():
            if name != MAIN_SET:
                own = {key: value for key, value in self._manifest.items() if key != "evaluations"}
                update_manifest(folder, **own | {"test": self._manifest["evaluations"][name]})
            gather(folder, models, self._settings, diverged)
        if len(self.folders) > 1:
            tables = [
                labelled(read_own_table(folder / "quality.csv", str), {"set": name})
                for name, folder in self.folders.items()
            ]
            save_table(pd.concat(tables), self._folder / "evaluations.csv")
            record_checksums(self._folder, "evaluations.csv")


def measure(folder: epath.Path, settings: MeasureOptions) -> StudyMeasurer:
    manifest = read_manifest(folder)
    if manifest and manifest.get("kind") == OWN_TASK:
        raise InputError(
            f"{folder} was trained by geomjax.train, and has no test text. Use runs.measure or an analysis."
        )
    if manifest is None or not any(group.steps() for group in StudyCheckpoints(folder).groups()):
        raise InputError(f"{folder} holds no checkpoints. Run geomjax train first, or give --models.")
    measurer = StudyMeasurer(folder, settings)
    measurer.measure(models_in_study(folder)[0])
    hosts.wait_for_all()
    if hosts.is_leader():
        measurer.gather()
    return measurer


def check_settings(folder: epath.Path, settings: MeasureOptions) -> None:
    """Cheap, so that `study` can refuse a mistake before it trains."""
    _check_schemes(settings.scheme)
    if settings.bleu_tokenizer != "auto":
        check_tokenizer(settings.bleu_tokenizer)
    manifest = read_manifest(folder)
    if manifest and reads_running_text(manifest):
        _check_for_language_models(settings, manifest["flags"].get("variants") or ["none"])
    if manifest and has_measurements(folder):
        hint = f"Give the same flags. {MEASURING_AFRESH}"
        before = with_defaults(manifest["flags"], settings) | {"bleu_tokenizer": _stored_tokenizer(manifest)}
        open_to_any = ["bleu_tokenizer"] if settings.bleu_tokenizer == "auto" else []
        refuse_mixing(folder, changed_flags(before, dataclasses.asdict(settings), open_to_any), hint)
        if open_to_any and before["bleu_tokenizer"] == "13a":
            _check_has_spaces(folder)
        if manifest.get("code") not in (None, code_of(*settings.scheme)):
            change = "the code of your --scheme, or Python's version, has changed"
            refuse_mixing(folder, [change], f"Restore it. {MEASURING_AFRESH}")


def record_settings(folder: epath.Path, settings: MeasureOptions) -> MeasureOptions:
    """Saves the settings in the manifest and returns them, with BLEU's tokenizer chosen."""
    manifest: Any = read_manifest(folder)
    test = read_test_set(folder)
    if settings.bleu_tokenizer == "auto" and test.sources is not None:
        chosen = _stored_tokenizer(manifest) if has_measurements(folder) else tokenizer_for(test.references)
        settings = dataclasses.replace(settings, bleu_tokenizer=chosen)
    if hosts.is_leader():
        update_manifest(folder, flags=manifest["flags"] | dataclasses.asdict(settings), code=code_of(*settings.scheme))
    return settings


def _check_has_spaces(folder: epath.Path) -> None:
    test = read_test_set(folder)
    if test.sources is not None and (fitting := tokenizer_for(test.references)) != "13a":
        raise InputError(
            f"the BLEU of {folder} splits words at spaces, which its references lack. To score it with {fitting}: "
            f"{MEASURING_AFRESH} To go on as it began, pass --bleu_tokenizer=13a."
        )


def _stored_tokenizer(manifest: dict[str, Any]) -> str:
    """Of a study that has scores. Those that do not record it had sacreBLEU's default."""
    return manifest["flags"].get("bleu_tokenizer", "13a")


def _check_for_language_models(settings: MeasureOptions, variants: Sequence[str]) -> None:
    if settings.sentences:
        raise InputError("this study is measured on running text, and has no tables of sentences. Drop --sentences.")
    if set(variants) != {"none"} and set(settings.scheme) != {DIRECTIONAL}:
        raise InputError(f"terms are not defined for runs trained with suppression. Use --scheme={DIRECTIONAL}.")


def _check_schemes(schemes: Sequence[str]) -> None:
    if not schemes or len(set(schemes)) < len(schemes):
        raise InputError("--scheme needs one or more schemes, each once: --scheme=sublayer,tokenwise.")
    stack = StackConfig(vocabulary_size=1, width=1, layers=1, heads=1, head_width=1, feed_forward_width=1)
    series_of(TransformerConfig(encoder=stack, decoder=stack), schemes)
