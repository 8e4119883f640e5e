"""The `measure` stage, for checkpoints trained elsewhere: Pythia's steps, MultiBERTs' seeds, your own Marian runs."""

import collections
import dataclasses
import logging
import pathlib
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.digests import model_digest
from ....checkpoints.huggingface.files import hub_commit
from ....checkpoints.marian.files import files_read, is_marian_file
from ....checkpoints.references import ModelReference, models_in_table
from ....checkpoints.storage import DamagedFileError, sha256
from ....checkpoints.twins import refuse_twins
from ...data.corpus import CorpusFile, formats_of
from ...data.direction import languages_in_order
from ...data.test_pairs import read_test
from ...inference import hosts
from ...store.checksums import record_checksums
from ...store.files import save_parquet
from ...store.folders import own_manifest
from ...store.manifest import read_manifest, update_manifest, write_manifest
from ...store.upgrade import name_columns, refuse_older_translations
from .measurer import StudyMeasurer, check_settings
from .options import ExternalOptions, MeasureOptions
from .sets import WRITES, has_measurements, measurements_in, unit_name

_LOG = logging.getLogger(__name__)

_KIND = "external study"


def measure_external(folder: epath.Path, external: ExternalOptions, settings: MeasureOptions) -> None:
    if not external.models or not external.test:
        raise InputError("--models and --test go together: a table of models, and the text to measure them on.")
    measured = (read_manifest(folder) or {}).get("models", {})
    named = [(task, name.rpartition(" at step ")[0]) for name, (task, *_) in measured.items()]
    models = models_in_table(external.models, named)
    test_file = CorpusFile.parse(external.test)
    hashes, identities = test_file.hashes(), {str(model): _identity(model) for model in models}
    models, commits = _at_commits(models)
    refuse_twins(models)
    with hosts.leader_first():
        manifest = own_manifest(folder, _KIND, WRITES)
        check_settings(folder, settings)
        if manifest is not None and has_measurements(folder):
            _check_same_text(folder, manifest, hashes)
            _check_same_models(folder, manifest["models"], identities, commits, settings.dtype)
            refuse_older_translations(folder, manifest, lambda: models[0].load(settings.dtype))
            if hosts.is_leader():
                update_manifest(folder, models=identities)
        elif hosts.is_leader():
            test = _test_table(test_file, models[0].load(settings.dtype).model.config.is_encoder_decoder)
            about = {"kind": _KIND, "models": identities, "decoding_rules": True, "stops_as_marian": True}
            write_manifest(folder, flags=dataclasses.asdict(external), inputs=hashes, **about)
            save_parquet(test, folder / "test.parquet")
            record_checksums(folder, "test.parquet")
    measurer = StudyMeasurer(folder, settings)
    measurer.measure(models, commits)
    hosts.wait_for_all()
    if hosts.is_leader():
        measurer.write_tables(models, {})


def _at_commits(models: list[ModelReference]) -> tuple[list[ModelReference], dict[ModelReference, str | None]]:
    """Fixes each model on the Hub at its commit of now, so that what is recorded is what is loaded hours later."""
    fixed, commits = [], {}
    for model in models:
        if not _files_of(model):
            commit = hub_commit(model.location, model.revision)
            model = dataclasses.replace(model, revision=commit or model.revision)
            commits[model] = commit
        elif (pathlib.Path(model.location) / "adapter_config.json").exists():
            commits[model] = None  # Its base is not among its files, so only the merged weights can tell.
        fixed.append(model)
    return fixed, commits


def _files_of(model: ModelReference) -> list[pathlib.Path]:
    """The files that make up a local model. One on the Hub has none."""
    if is_marian_file(model.location):
        return files_read(model.location)
    kinds = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "vocab*", "*.spm")
    return sorted({file for kind in kinds for file in pathlib.Path(model.location).glob(kind)})


def _identity(model: ModelReference) -> list[Any]:
    """A folder is known by its files, so that it may move but not change."""
    files = _files_of(model)
    known_by = map(sha256, files) if files else [model.location, model.revision]
    return [model.task, *known_by, *model.languages.values()]


def _check_same_text(folder: epath.Path, manifest: dict[str, Any], hashes: dict[str, str]) -> None:
    name_columns(manifest, hashes, languages_in_order)
    before = manifest["inputs"]
    if list(hashes.values()) != list(before.values()) or formats_of(hashes) != formats_of(before):
        raise InputError(f"--test differs from the text that {folder} was measured on. Choose another --study.")


def _check_same_models(
    folder: epath.Path,
    earlier: dict[str, list[Any]],
    identities: dict[str, list[Any]],
    commits: dict[ModelReference, str | None],
    dtype: str,
) -> None:
    """A name on the Hub may have moved since it was measured. Unless its commit is the same, the weights decide."""
    units, movable = measurements_in(folder), {str(model): model for model in commits}
    for name, identity in earlier.items():
        run, _, step = name.rpartition(" at step ")
        unit = unit_name(run, int(step))
        try:
            saved = units.read(unit, check=False)
        except DamagedFileError:  # It is still to be measured.
            continue
        commit = saved.get("commit")
        if identities.get(name) not in (identity, [*identity[:2], commit, *identity[3:]]):
            raise InputError(
                f"{folder} has measured {name}, which the table now lacks or gives other weights. Rows may be added; "
                "for any other change, choose another --study."
            )
        model = movable.get(name)
        # The table itself may have named the commit, as its revision.
        if model is None or (commits[model] is not None and commits[model] in (commit, identity[2])):
            continue
        if model_digest(model.load(dtype)) != saved.get("weights"):
            raise InputError(
                f"{folder} has measured {name}, but {model.location} now has other weights than "
                f"{f'at commit {commit}' if commit else 'are on record'}. Give the earlier commit as its revision; or "
                f"move {units.record_file(unit)} away, to have it measured again."
            )


def _test_table(file: CorpusFile, translates: bool) -> pd.DataFrame:
    if translates:
        pairs = read_test(file, dropped := collections.Counter())
        if empty := dropped["empty_side"]:
            _LOG.warning(f"{empty} test pairs have an empty side, and are left out.")
        table = pd.DataFrame([pair[:2] for pair in pairs], columns=["source", "reference"])
    else:
        table = pd.DataFrame({"reference": [line.strip() for _, line in file.texts() if line.strip()]})
        if table.empty:
            raise InputError(f"{file} is empty. Give a sentence a line.")
    return table.reset_index(names="sentence")
