"""The output folder keeps each model's measurements as they end, so that a command resumes, or adds a model."""

import dataclasses
from typing import Any

from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import matching
from ..files import read_parquet, save_parquet
from ..folders import changed_flags, figure_files, refuse_mixing, remove
from ..reporting import join
from .options import Options
from .tables import Measured, Tables

COMMAND = "compress"

_DERIVED = (
    "report.html",
    *(f"{name}.csv" for name in Tables._fields),
    *figure_files("direction", "tracking", "layers"),
)
WRITES = ("measurements", *_DERIVED)
_LAST = "text"  # A model's measurements are whole once this table is there.


@dataclasses.dataclass(frozen=True)
class Record:
    """What the manifest says of the measurements."""

    fixed_flags: dict[str, Any]  # What all of them share. Weights and texts are known by their content.
    models: dict[str, str]  # The folder of each compressed model.
    data: dict[str, Any]
    warnings: dict[str, str]  # By folder.
    inputs: dict[str, str]


def open_folder(out: epath.Path, manifest: dict[str, Any], asked: Record, options: Options) -> Record:
    """What the folder is to hold. Refuses to lose or to mix results, unless the flags allow it."""
    if manifest and (out / "measurements").exists():
        earlier = Record(**{field.name: manifest[field.name] for field in dataclasses.fields(Record)})
        changes = changed_flags(earlier.fixed_flags, asked.fixed_flags)
        if changes and options.overwrite:
            (out / "measurements").rmtree()
        else:
            refuse_mixing(out, changes)
            asked = _merged(out, earlier, asked, options)
    remove(out, _DERIVED)
    return asked


def is_measured(out: epath.Path, key: str) -> bool:
    return (out / "measurements" / key / f"{_LAST}.parquet").exists()


def save_measured(out: epath.Path, key: str, measured: Measured) -> None:
    for name in sorted(measured, key=_LAST.__eq__):
        save_parquet(measured[name], out / "measurements" / key / f"{name}.parquet")


def read_measured(out: epath.Path, key: str) -> Measured:
    return {file.stem: read_parquet(file) for file in matching(out / "measurements" / key, "*.parquet")}


def _merged(out: epath.Path, earlier: Record, asked: Record, options: Options) -> Record:
    done = {name: key for name, key in earlier.models.items() if is_measured(out, key)}
    replaced = [name for name, key in done.items() if asked.models.get(name, key) != key]
    dropped = [name for name in done if name not in asked.models]
    if replaced and not options.overwrite:
        raise InputError(
            f"{out} holds {join(replaced)} with other weights. Give the new copy another name, or pass --overwrite."
        )
    if dropped and not (options.extend or options.overwrite):
        raise InputError(f"{out} also holds {join(dropped)}. Pass --extend to keep that, or --overwrite to drop it.")
    fixed_flags = earlier.fixed_flags | asked.fixed_flags  # Dropped measurements stay, and may be asked for again.
    if not options.extend:
        return dataclasses.replace(asked, fixed_flags=fixed_flags)
    return Record(
        fixed_flags=fixed_flags,
        models=done | asked.models,
        data=earlier.data | asked.data,
        warnings=earlier.warnings | asked.warnings,
        inputs=earlier.inputs | asked.inputs,
    )
