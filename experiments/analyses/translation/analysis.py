"""The `measure` stage, for runs that geomjax trained."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from etils import epath

from geomjax.errors import InputError
from geomjax.models import StackConfig, TransformerConfig

from ....checkpoints.references import ModelReference, models_in_study
from ....checkpoints.study import StudyCheckpoints
from ...harness import hosts
from ...harness.files import read_parquet
from ...harness.folders import changed_flags, refuse_mixing, with_defaults
from ...harness.kinds import DIRECTIONAL, LANGUAGE_MODEL
from ...harness.manifest import read_manifest, update_manifest
from .measurement import TestSet, series_of
from .options import Measuring
from .quality import check_tokenizer, tokenizer_for
from .tables import has_measurements, measure_models, record_file

_LOG = logging.getLogger(__name__)


def measure(folder: epath.Path, settings: Measuring) -> None:
    stored, manifest = StudyCheckpoints(folder), read_manifest(folder)
    if manifest is None or not any(group.steps() for group in stored.groups()):
        raise InputError(f"{folder} holds no checkpoints. Run geomjax train first, or give --models.")
    with hosts.leader_first():
        check_settings(folder, settings)
        settings = record_settings(folder, settings)
    every, last = manifest["flags"]["checkpoint_every"], manifest["flags"]["steps"]
    saved, diverged = models_in_study(folder)
    # What was measured stays in the tables after its checkpoint is deleted.
    runs = (run for group in stored.groups() for run in group.runs)
    models = {
        ModelReference(**run._asdict(), run=run.name, step=step, location=str(folder), in_study=True)
        for run in runs
        for step in [*range(every, last, every), last]
        if step < diverged.get(run.name, last + 1) and record_file(folder, run.name, step).exists()
    }
    tasks = list(manifest["data"])
    models = sorted({*saved, *models}, key=lambda one: (tasks.index(one.task), one.variant or "", one.seed, one.step))
    test = dataclasses.replace(read_test_set(folder), is_running_text=manifest["kind"] == LANGUAGE_MODEL)
    measure_models(folder, models, test, settings, diverged)


def read_test_set(folder: epath.Path) -> TestSet:
    table = read_parquet(folder / "test.parquet")
    return TestSet(table["source"].tolist() if "source" in table else None, table["reference"].tolist())


def check_settings(folder: epath.Path, settings: Measuring) -> None:
    """Cheap, so that `study` can refuse a mistake before it trains."""
    _check_schemes(settings.scheme)
    if settings.bleu_tokenizer != "auto":
        check_tokenizer(settings.bleu_tokenizer)
    manifest = read_manifest(folder)
    if manifest and manifest.get("kind") == LANGUAGE_MODEL:
        _check_for_language_models(settings, manifest["flags"]["variants"])
    if manifest and has_measurements(folder):
        hint = "Give the same flags; or to measure afresh, remove its measurements and sentences folders."
        before = with_defaults(manifest["flags"], settings) | {"bleu_tokenizer": _stored_tokenizer(manifest)}
        open_to_any = ["bleu_tokenizer"] if settings.bleu_tokenizer == "auto" else []
        refuse_mixing(folder, changed_flags(before, dataclasses.asdict(settings), open_to_any), hint)


def record_settings(folder: epath.Path, settings: Measuring) -> Measuring:
    """Saves the settings in the manifest and returns them, with BLEU's tokenizer chosen."""
    manifest: Any = read_manifest(folder)
    test = read_test_set(folder)
    if settings.bleu_tokenizer == "auto" and test.sources is not None:
        fitting = tokenizer_for(test.references)
        chosen = _stored_tokenizer(manifest) if has_measurements(folder) else fitting
        if chosen == "13a" != fitting:
            _LOG.warning(
                f"This study's BLEU splits at spaces, which its references lack. To score it with {fitting}, remove "
                f"its measurements and sentences folders, and measure it with --bleu_tokenizer={fitting}."
            )
        settings = dataclasses.replace(settings, bleu_tokenizer=chosen)
    if hosts.is_leader():
        update_manifest(folder, flags=manifest["flags"] | dataclasses.asdict(settings))
    return settings


def _stored_tokenizer(manifest: dict[str, Any]) -> str:
    """Of a study that has scores. Those that do not record it had sacreBLEU's default."""
    return manifest["flags"].get("bleu_tokenizer", "13a")


def _check_for_language_models(settings: Measuring, variants: Sequence[str]) -> None:
    if settings.sentences:
        raise InputError("this study is measured on running text, and has no tables of sentences. Drop --sentences.")
    if set(variants) != {"none"} and set(settings.scheme) != {DIRECTIONAL}:
        raise InputError(f"terms are not defined for runs trained with suppression. Use --scheme={DIRECTIONAL}.")


def _check_schemes(schemes: Sequence[str]) -> None:
    if not schemes or len(set(schemes)) < len(schemes):
        raise InputError("--scheme needs one or more schemes, each once: --scheme=sublayer,tokenwise.")
    stack = StackConfig(vocabulary_size=1, width=1, layers=1, heads=1, head_width=1, feed_forward_width=1)
    series_of(TransformerConfig(encoder=stack, decoder=stack), schemes)
