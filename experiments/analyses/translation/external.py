"""The `measure` stage, for checkpoints trained elsewhere: Pythia's steps, MultiBERTs' seeds, your own Marian runs."""

import collections
import dataclasses
import functools
import os
import pathlib
from typing import Any, NamedTuple

import pandas as pd
from etils import epath

from geomjax.errors import InputError
from geomjax.precision import computing_in

from ...checkpoints import Checkpoint, load_pretrained
from ...checkpoints.storage import sha256
from ...stats import read_table
from .. import hosts
from ..files import save_parquet
from ..folders import own_manifest
from ..manifest import read_manifest, update_manifest, write_manifest
from ..text import read_lines
from ..translation.corpus import CorpusFile
from ..translation.splitting import read_test
from .measuring_stage import check_settings, read_test_set, record_settings
from .settings import External, Measuring
from .tables import WRITES, Unit, has_measurements, measure_units, record_file

_KIND = "external study"
_REQUIRED = ("task", "run", "step", "model")


class _Row(NamedTuple):
    task: str
    run: str
    seed: int | None
    step: int
    model: str
    revision: str | None

    def load(self, dtype: str, translates: bool | None = None) -> Checkpoint:
        with computing_in(dtype):
            checkpoint = load_pretrained(self.model, revision=self.revision, dtype=dtype)
        if translates not in (None, checkpoint.model.config.is_encoder_decoder):
            raise InputError("the table mixes translation models with language models. Study them apart.")
        return checkpoint

    def identity(self) -> list[Any]:
        """A folder is known by its files, so that it may move but not change."""
        kinds = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer*", "vocab*", "*.spm")
        files = sorted({file for kind in kinds for file in pathlib.Path(self.model).glob(kind)})
        return [self.task, *(map(sha256, files) if files else (self.model, self.revision))]


def measure_external(folder: epath.Path, external: External, settings: Measuring) -> None:
    if not external.models or not external.test:
        raise InputError("--models and --test go together: a table of models, and the text to measure them on.")
    measured = (read_manifest(folder) or {}).get("models", {})
    rows = _read_rows(
        external.models, {(task, name.rpartition(" at step ")[0]) for name, (task, *_) in measured.items()}
    )
    test_file = CorpusFile.parse(external.test)
    hashes = test_file.hashes()
    models = {f"{row.run} at step {row.step}": row.identity() for row in rows}
    with hosts.leader_first():
        manifest = own_manifest(folder, _KIND, WRITES)
        check_settings(folder, settings)
        if manifest is not None and has_measurements(folder):
            _check_same_study(folder, manifest, models, hashes)
            if hosts.is_leader():
                update_manifest(folder, models=models)
        elif hosts.is_leader():
            test = _test_table(test_file, rows[0].load(settings.dtype).model.config.is_encoder_decoder)
            write_manifest(folder, flags=dataclasses.asdict(external), inputs=hashes, kind=_KIND, models=models)
            save_parquet(test, folder / "test.parquet")
        settings = record_settings(folder, settings)
    test_set = read_test_set(folder)
    translates = test_set.sources is not None
    units = [Unit(*row[:4], functools.partial(row.load, settings.dtype, translates)) for row in rows]
    measure_units(folder, units, test_set, settings, {})


def _check_same_study(
    folder: epath.Path, manifest: dict[str, Any], models: dict[str, Any], hashes: dict[str, str]
) -> None:
    if list(hashes.values()) != list(manifest["inputs"].values()):
        raise InputError(f"--test differs from the text that {folder} was measured on. Choose another --study.")
    for name, identity in manifest["models"].items():
        run, _, step = name.rpartition(" at step ")
        if record_file(folder, run, int(step)).exists() and models.get(name) != identity:
            raise InputError(
                f"{folder} has measured {name}, which the table now lacks or gives other weights. Rows may be "
                "added; for any other change, choose another --study."
            )


def _test_table(file: CorpusFile, translates: bool) -> pd.DataFrame:
    if translates:
        pairs = read_test(file, collections.Counter())
        table = pd.DataFrame([pair[:2] for pair in pairs], columns=["source", "reference"])
    else:
        if len(file.paths) > 1:
            raise InputError("--test names two files, but a language model reads one: a sentence a line.")
        table = pd.DataFrame({"reference": [line.strip() for _, line in read_lines(str(file)) if line.strip()]})
        if table.empty:
            raise InputError(f"{file} is empty. Give a sentence a line.")
    return table.reset_index(names="sentence")


def _read_rows(path: str, named_before: set[tuple[str, str]]) -> list[_Row]:
    table = read_table(path, text=("task", "run", "model", "revision"))
    if missing := [name for name in _REQUIRED if name not in table]:
        raise InputError(f"{path} lacks the column {', '.join(missing)}. It has {', '.join(table.columns)}.")
    rows = [_row(cells, path, number) for number, cells in enumerate(table.to_dict("records"), 1)]
    if not rows:
        raise InputError(f"{path} lists no models.")
    # Runs numbered afresh in each task are different runs, and get its name, unless they are known without it.
    clash = len({row.run for row in rows}) < len({row[:2] for row in rows})
    rows = [row._replace(run=f"{row.task}-{row.run}") if clash and row[:2] not in named_before else row for row in rows]
    (run, step), times = collections.Counter((row.run, row.step) for row in rows).most_common(1)[0]
    if times > 1:
        raise InputError(f"{path} lists {run} at step {step} {times} times. Keep one row for each run and step.")
    return sorted(rows, key=lambda row: (row.task, row.run, row.step))


def _row(cells: dict[Any, Any], path: str, number: int) -> _Row:
    def text(name: str) -> str | None:
        value = cells.get(name)
        if value is None or pd.isna(value):
            if name in _REQUIRED:
                raise InputError(f"{path}, row {number}: {name} is empty.")
            return None
        return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()

    def whole(name: str) -> int | None:
        value = text(name)
        if value is not None and not value.isdecimal():
            raise InputError(f"{path}, row {number}: {name} is {value!r}, not a whole number.")
        return None if value is None else int(value)

    model = str(text("model"))
    beside_table = pathlib.Path(os.path.expanduser(path)).parent / pathlib.Path(os.path.expanduser(model))
    model = str(beside_table) if beside_table.is_dir() else model
    return _Row(str(text("task")), str(text("run")), whole("seed"), whole("step") or 0, model, text("revision"))
