"""Units of work, each stored under a key. To resume, extend or repair is to compute those that are missing.

A unit is some files and a record, which holds its key and their checksums. The record is written last, and nothing
else is written, so several threads and hosts can save units in one folder. Loads no JAX.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from etils import epath

from ...checkpoints.paths import files_in, inside
from ...checkpoints.storage import DamagedFileError, atomic_write, read_json, save_json, with_checksum
from .checksums import changed_files, checksums_of
from .files import read_parquet, save_parquet

_LOG = logging.getLogger(__name__)
UNITS = "units"

Measured = pd.DataFrame | Mapping[str, Any] | Iterable[tuple[str, Any]]


class Unit(NamedTuple):
    """A piece of work.

    Attributes:
        name: Tells it from the folder's other units, and is part of its path.
        piece: What is needed to measure it.
        key: The data and the options that decide it, as JSON values. It is measured again if they change.
    """

    name: str
    piece: Any = None
    key: Any = None


class Saved(Mapping[str, Any]):
    """What a unit measured, by name. Tables and arrays are read each time that they are asked for."""

    def __init__(self, folder: epath.Path, record: Mapping[str, Any]) -> None:
        self._folder = folder
        self.key, self.files, self._tables = record["key"], record["files"], record.get("tables", {})
        self._values = {name: value for name, value in record.items() if name not in ("key", "files", "tables")}

    def __getitem__(self, name: str) -> Any:
        if name in self._tables:
            path = self._folder / self._tables[name]
            if path.suffix == ".parquet":
                return read_parquet(path)
            with path.open("rb") as file:
                return np.load(file)
        return self._folder / name if name in self.files else self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values or name in self._tables or name in self.files

    def __iter__(self) -> Iterator[str]:
        others = (name for name in self.files if name not in self._tables.values())
        return itertools.chain(self._values, self._tables, others)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class UnitStore:
    """The units of a folder, whose records are in its subfolder `within`. `base` is a part of every key."""

    def __init__(
        self, folder: epath.Path, *, within: str = UNITS, base: Any = None, files_may_be_removed: bool = False
    ) -> None:
        self._folder, self._within, self._base = folder, within, base
        self._files_may_be_removed = files_may_be_removed

    def record_file(self, name: str) -> epath.Path:
        return self._folder / self._within / f"{name}.json"

    def has(self, name: str) -> bool:
        """Whether it has a record, which is not read."""
        return self.record_file(name).exists()

    def read(self, name: str, *, check: bool = True) -> Saved:
        """A unit under any key. Refuses one that is absent or damaged; without `check`, by its record alone."""
        path = self.record_file(name)
        if not path.exists():
            raise DamagedFileError(path, "it is missing")
        record = read_json(path)
        if not isinstance(record, dict) or not {"key", "files"} <= set(record):
            raise DamagedFileError(path, "it lacks its key or its list of files")
        for file in changed_files(self._folder, record["files"]) if check else ():
            if (self._folder / file).exists():
                raise DamagedFileError(self._folder / file, "it does not match its checksum")
            if not self._files_may_be_removed:
                raise DamagedFileError(self._folder / file, "it is missing")
        return Saved(self._folder, record)

    def find(self, unit: Unit) -> Saved | None:
        """The unit, if it is there, whole, and under this key."""
        if not self.has(unit.name):
            return None
        try:
            saved = self.read(unit.name)
        except DamagedFileError as error:
            warn_of_damage(error.path)
            return None
        return saved if saved.key == self._key(unit) else None

    def missing(self, units: Iterable[Unit]) -> Iterator[Unit]:
        return (unit for unit in units if self.find(unit) is None)

    def save(self, unit: Unit, measured: Measured) -> Saved:
        """Writes each named value as it comes. A table alone is named "sums".

        A table or an array gets a file beside the record, unless its name is a path that ends in .parquet. A function
        is given the path of its name, and writes that file. Any other value goes into the record, as JSON.
        """
        if isinstance(measured, pd.DataFrame):
            measured = {"sums": measured}
        values, tables, files = {}, {}, []
        pairs: Any = measured.items() if isinstance(measured, Mapping) else measured
        for name, value in pairs:
            if isinstance(value, pd.DataFrame):
                tables[name] = name if name.endswith(".parquet") else f"{self._within}/{unit.name}/{name}.parquet"
                save_parquet(value, self._folder / tables[name])
            elif isinstance(value, np.ndarray):
                tables[name] = f"{self._within}/{unit.name}/{name}.npy"
                with atomic_write(self._folder / tables[name]) as file:
                    np.save(file, value, allow_pickle=False)
            elif callable(value):
                files.append(name)
                value(self._folder / name)
            else:
                values[name] = value
        listing = {"key": self._key(unit), "files": checksums_of(self._folder, [*tables.values(), *files])}
        # Through JSON, so that a call which resumes sees the same values as one which does not.
        record = json.loads(json.dumps(values | listing | {"tables": tables}))
        save_json(with_checksum(record), self.record_file(unit.name), indent=None)
        return Saved(self._folder, record)

    def checksums(self, *, without: Container[str] = ()) -> dict[str, str]:
        """Of the records and their files, for the manifest. Damaged records, and those in `without`, are left out."""
        found = {}
        for file in files_in(self._folder / self._within):
            if not file.endswith(".json") or f"{self._within}/{file}" in without:
                continue
            try:
                files = self.read(file.removesuffix(".json"), check=False).files
            except DamagedFileError:
                continue
            found |= {name: files[name] for name in inside(files)}
            found |= checksums_of(self._folder, [f"{self._within}/{file}"])
        return found

    def _key(self, unit: Unit) -> str:
        return hashlib.sha256(json.dumps([self._base, unit.key], sort_keys=True).encode()).hexdigest()


def key_base(manifest: Mapping[str, Any]) -> list[Any]:
    """What decides every unit of an analysis: the weights, the languages and the code."""
    return [manifest.get(name) for name in ("weights", "languages", "analysis_version", "code")]


def warn_of_damage(path: object) -> None:
    _LOG.warning(f"{path} is damaged, and is made again.")
