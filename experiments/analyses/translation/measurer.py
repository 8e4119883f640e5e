"""The `measure` stage. It fills a study's folder in place, since hosts divide the work and training may go on."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import pandas as pd
from etils import epath
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.models import StackConfig, TransformerConfig

from ....checkpoints.references import ModelReference
from ....checkpoints.study import StudyCheckpoints
from ...estimates.frames import labelled
from ...inference import hosts
from ...store.checksums import record_checksums
from ...store.files import read_own_table, save_table
from ...store.folders import MEASURING_AFRESH, changed_flags, refuse_mixing, with_defaults
from ...store.kinds import DIRECTIONAL, FINETUNING, MAIN_SET, OWN_TASK
from ...store.manifest import read_manifest, update_manifest
from ...store.units import Saved, Unit, UnitStore
from ...store.user_code import code_of
from .analysis import Measure
from .joining import join_scores
from .measurement import series_of
from .options import MeasureOptions
from .quality import check_tokenizer, tokenizer_for
from .scheduling import in_threads, plan_for
from .sets import (
    has_measurements,
    measured_models,
    measurements_in,
    read_test_set,
    reads_running_text,
    set_folder,
    share_manifest,
    unit_name,
)


class StudyMeasurer:
    """Measures a study's checkpoints on each of its evaluation sets. Every host makes one, at the same point."""

    def __init__(self, folder: epath.Path, settings: MeasureOptions) -> None:
        with hosts.leader_first():
            check_settings(folder, settings)
            self._settings = _record_settings(folder, settings)
        self._folder, self._manifest = folder, read_manifest(folder) or {}
        self.folders = {name: set_folder(folder, name) for name in (MAIN_SET, *self._manifest.get("evaluations", ()))}
        is_running_text = reads_running_text(self._manifest)
        self._tests = {one: read_test_set(one, is_running_text=is_running_text) for one in self.folders.values()}

    def measure(
        self,
        models: Sequence[ModelReference],
        commits: Mapping[ModelReference, str | None] | None = None,
        *,
        quiet: bool = False,
    ) -> None:
        """Computes the missing units of this host's share. It waits for no other host."""
        schedule = plan_for(models, self._settings)
        for folder, test in self._tests.items():
            analysis = Measure(self._settings, test, models, self._manifest, schedule.runs, commits or {})
            _fill(measurements_in(folder), analysis, schedule.threads, quiet=quiet or not hosts.is_leader())

    def has(self, run: str, step: int) -> bool:
        return all(measurements_in(folder).has(unit_name(run, step)) for folder in self._tests)

    def gather(self) -> None:
        """Writes the tables of all that a trained study has measured, also where the weights have been deleted."""
        self.write_tables(*measured_models(self._folder, self._manifest, self.has))

    def write_tables(self, models: Sequence[ModelReference], diverged: Mapping[str, int]) -> None:
        """Rebuilds the tables from these models' units, so a stopped study neither loses a row nor doubles one."""
        for name, folder in self.folders.items():
            share_manifest(self._folder, name, self._manifest)
            analysis = Measure(self._settings, self._tests[folder], models, self._manifest, diverged=diverged)
            outcome = analysis.summarise(_ReadWhenAsked(measurements_in(folder), analysis.work()))
            outcome.files["geometry.csv"](folder / "geometry.csv")
            save_table(outcome.tables["quality"], folder / "quality.csv")
            record_checksums(folder, "geometry.csv", "quality.csv")
            join_scores(folder)
            update_manifest(folder, **outcome.facts)
        if len(self.folders) > 1:
            tables = [
                labelled(read_own_table(folder / "quality.csv", str), {"set": name})
                for name, folder in self.folders.items()
            ]
            save_table(pd.concat(tables), self._folder / "evaluations.csv")
            record_checksums(self._folder, "evaluations.csv")


def check_measurable(folder: epath.Path) -> None:
    """Refuses a folder that is no trained study of translation or of language models."""
    manifest = read_manifest(folder)
    if manifest and manifest.get("kind") == OWN_TASK:
        raise InputError(
            f"{folder} was trained by geomjax.train, and has no test text. Use runs.measure or an analysis."
        )
    if manifest and manifest.get("kind") == FINETUNING:
        raise InputError(f"{folder} is measured by geomjax finetune itself: repeat that. For terms, use decompose.")
    if manifest is None or not any(group.steps() for group in StudyCheckpoints(folder).groups()):
        raise InputError(f"{folder} holds no checkpoints. Run geomjax train first, or give --models.")


def check_settings(folder: epath.Path, settings: MeasureOptions) -> None:
    """Refuses settings that cannot be used, or mixed with the folder's. It is cheap, so `study` calls it first."""
    _check_schemes(settings.scheme)
    if settings.bleu_tokenizer != "auto":
        check_tokenizer(settings.bleu_tokenizer)
    manifest = read_manifest(folder)
    if manifest and reads_running_text(manifest):
        _check_for_language_models(settings, manifest["flags"].get("variants") or ["none"])
    if manifest and has_measurements(folder):
        before, hint = with_defaults(manifest["flags"], settings), f"Give the same flags. {MEASURING_AFRESH}"
        open_to_any = ["bleu_tokenizer"] if settings.bleu_tokenizer == "auto" else []
        refuse_mixing(folder, changed_flags(before, dataclasses.asdict(settings), open_to_any), hint)
        if open_to_any and before["bleu_tokenizer"] == "13a":
            _check_has_spaces(folder)
        if manifest.get("code") not in (None, code_of(*settings.scheme)):
            change = "the code of your --scheme, or Python's version, has changed"
            refuse_mixing(folder, [change], f"Restore it. {MEASURING_AFRESH}")


def _fill(units: UnitStore, analysis: Measure, threads: int, *, quiet: bool) -> None:
    """Each thread saves what it has measured, so writing overlaps with the next calls."""

    def measure_and_save(call: list[Unit]) -> int:
        for unit, measured in analysis.measure_all(call):
            units.save(unit, measured)
        return len(call)

    share = analysis.work()[jax.process_index() :: jax.process_count()]
    missing = list(units.missing(share))
    done = len(share) - len(missing)
    with tqdm(desc="Measuring", unit="checkpoint", total=len(share), initial=done, disable=quiet, mininterval=1) as bar:
        for count in in_threads(measure_and_save, analysis.calls(missing), threads):
            bar.update(count)


class _ReadWhenAsked(Mapping[str, Saved]):
    """Saved units by name, of which a study has too many to hold."""

    def __init__(self, units: UnitStore, work: Sequence[Unit]) -> None:
        self._units, self._work = units, work

    def __getitem__(self, name: str) -> Saved:
        return self._units.read(name, check=False)

    def __iter__(self) -> Iterator[str]:
        return (unit.name for unit in self._work)

    def __len__(self) -> int:
        return len(self._work)


def _record_settings(folder: epath.Path, settings: MeasureOptions) -> MeasureOptions:
    """Saves the settings in the manifest and returns them, with BLEU's tokenizer chosen."""
    manifest: Any = read_manifest(folder)
    test = read_test_set(folder)
    if settings.bleu_tokenizer == "auto" and test.sources is not None:
        chosen = manifest["flags"]["bleu_tokenizer"] if has_measurements(folder) else tokenizer_for(test.references)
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
