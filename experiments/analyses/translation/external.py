"""The `measure` stage, for checkpoints trained elsewhere: Pythia's steps, MultiBERTs' seeds, your own Marian runs."""

import collections
import dataclasses
import logging
import pathlib
import re
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.digests import decoding_rules, model_digest
from ....checkpoints.huggingface.files import hub_commit
from ....checkpoints.marian.files import files_read, is_marian_file
from ....checkpoints.references import ModelReference, models_in_table
from ....checkpoints.storage import sha256
from ....checkpoints.twins import refuse_twins
from ...data.corpus import CorpusFile, formats_of
from ...data.test_pairs import read_test
from ...inference import hosts
from ...store.files import save_parquet
from ...store.folders import own_manifest
from ...store.manifest import read_manifest, update_manifest, write_manifest
from .analysis import check_settings, record_settings
from .options import ExternalOptions, MeasureOptions
from .records import is_measured, read_record, record_file
from .sets import read_test_set
from .tables import WRITES, has_measurements, measure_models

_LOG = logging.getLogger(__name__)

_KIND = "external study"
_CHOOSE_ANOTHER = "Rows may be added; for any other change, choose another --study."


def measure_external(folder: epath.Path, external: ExternalOptions, settings: MeasureOptions) -> None:
    if not external.models or not external.test:
        raise InputError("--models and --test go together: a table of models, and the text to measure them on.")
    measured = (read_manifest(folder) or {}).get("models", {})
    named = [(task, name.rpartition(" at step ")[0]) for name, (task, *_) in measured.items()]
    models = models_in_table(external.models, named)
    test_file = CorpusFile.parse(external.test)
    hashes, identities = test_file.hashes(), {str(model): _identity(model) for model in models}
    pinned = {model.revision for model in models if re.fullmatch("[0-9a-f]{40}", model.revision or "")}
    models, commits = _at_commits(models)
    refuse_twins(models)
    with hosts.leader_first():
        manifest = own_manifest(folder, _KIND, WRITES)
        check_settings(folder, settings)
        if manifest is not None and has_measurements(folder):
            _check_same_study(folder, manifest, identities, hashes)
            _check_hub_models(folder, commits, pinned, settings.dtype)
            if "decoding_rules" not in manifest and decoding_rules(models[0].load(settings.dtype)):
                raise InputError(
                    f"{folder} was translated without the model's generation settings, which now apply. Choose "
                    "another --study."
                )
            if hosts.is_leader():
                update_manifest(folder, models=identities)
        elif hosts.is_leader():
            test = _test_table(test_file, models[0].load(settings.dtype).model.config.is_encoder_decoder)
            about = {"kind": _KIND, "models": identities, "decoding_rules": True}
            write_manifest(folder, flags=dataclasses.asdict(external), inputs=hashes, **about)
            save_parquet(test, folder / "test.parquet")
        settings = record_settings(folder, settings)
    measure_models(folder, models, read_test_set(folder), settings, {}, commits)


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
    """None, for a model on the Hub."""
    if is_marian_file(model.location):
        return files_read(model.location)
    kinds = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "vocab*", "*.spm")
    return sorted({file for kind in kinds for file in pathlib.Path(model.location).glob(kind)})


def _identity(model: ModelReference) -> list[Any]:
    """A folder is known by its files, so that it may move but not change."""
    files = _files_of(model)
    known_by = map(sha256, files) if files else [model.location, model.revision]
    return [model.task, *known_by, *model.languages.values()]


def _check_hub_models(
    folder: epath.Path, commits: dict[ModelReference, str | None], pinned: set[str | None], dtype: str
) -> None:
    """A name may have moved since it was measured. Unless its commit is the same, the weights decide.

    `pinned` holds the commits that the table itself names, which cannot have moved.
    """
    unknown = []
    for model, commit in commits.items():
        record = read_record(folder, model.run, model.step) if is_measured(folder, model.run, model.step) else None
        if record is None or (commit is not None and record.get("commit") == commit):
            continue
        if "weights" not in record:
            unknown += [] if commit in pinned else [record_file(folder, model.run, model.step)]
        elif model_digest(model.load(dtype)) != record["weights"]:
            then = f" than at commit {record['commit']}" if record["commit"] else ""
            raise InputError(
                f"{folder} has measured {model}, but {model.location} now has other weights{then}. {_CHOOSE_ANOTHER}"
            )
    if unknown:
        raise InputError(
            f"{len(unknown)} of the measurements, such as {unknown[0]}, do not record their weights, and their models' "
            "names may have moved since. Move those files away to have them measured again."
        )


def _check_same_study(
    folder: epath.Path, manifest: dict[str, Any], models: dict[str, Any], hashes: dict[str, str]
) -> None:
    before = manifest["inputs"]
    if list(hashes.values()) != list(before.values()) or formats_of(hashes) != formats_of(before):
        raise InputError(f"--test differs from the text that {folder} was measured on. Choose another --study.")
    for name, identity in manifest["models"].items():
        run, _, step = name.rpartition(" at step ")
        if record_file(folder, run, int(step)).exists() and models.get(name) != identity:
            raise InputError(
                f"{folder} has measured {name}, which the table now lacks or gives other weights. {_CHOOSE_ANOTHER}"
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
