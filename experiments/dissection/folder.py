"""The output folder of either command. Other results are never replaced."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from ...checkpoints.paths import locate
from ...checkpoints.storage import sha256
from ..files import save_parquet, save_table
from ..folders import changed_flags, own_manifest, refuse_mixing
from ..manifest import write_manifest
from ..reporting import Page, write_page

_LOG = logging.getLogger(__name__)
_TABLES = {
    "dissect": ("importance.csv", "linearity.csv", "rank.csv", "anisotropy.csv", "differences.csv"),
    "probe": ("scores.csv", "differences.csv", "tuning.csv", "predictions.parquet"),
}
_FIGURES = {
    "dissect": ("importance*", "linearity-and-rank*", "anisotropy*", "difference-in-*"),
    "probe": ("head", "learned", "neighbours"),
}
_INCIDENTAL = ("out", "overwrite", "batch_size", "memory_gb")  # These change no table, except by rounding.


@dataclasses.dataclass(frozen=True)
class Folder:
    path: epath.Path
    command: str
    flags: dict[str, Any]
    inputs: dict[str, str]  # Each file's SHA-256.
    file_flags: tuple[str, ...]

    @property
    def tables(self) -> Sequence[str]:
        return _TABLES[self.command]

    @property
    def _writes(self) -> Sequence[str]:
        return "report.html", *self.tables, *(f"figures/{pattern}.p[nd][gf]" for pattern in _FIGURES[self.command])

    @classmethod
    def claim(cls, command: str, flags: Mapping[str, Any], files: Mapping[str, Any]) -> "Folder":
        """Refuses `--out` before any work is done, if saving there would lose other results."""
        inputs = {file: sha256(file) for file in files.values() if file}
        folder = cls(locate(flags["out"]), command, {**flags, **files}, inputs, tuple(files))
        folder._earlier()
        return folder

    def save(self, tables: Mapping[str, pd.DataFrame], page: Page, **facts: Any) -> None:
        """The report goes first and comes last, so a folder that has one is whole and of one run."""
        if self._earlier():
            for old in [path for pattern in self._writes for path in self.path.glob(pattern)]:
                old.unlink()
        write_manifest(self.path, flags=self.flags, inputs=self.inputs, command=self.command, **facts)
        for name in self.tables:
            stem, kind = name.split(".")
            if stem in tables:
                (save_table if kind == "csv" else save_parquet)(tables[stem], self.path / name)
        _LOG.info("Wrote %s.", write_page(page, self.path))

    def _earlier(self) -> bool:
        """Whether the folder holds results that may be replaced."""
        manifest = own_manifest(self.path, self.command, self._writes)
        if manifest is None:
            return False
        before, digests = manifest.get("flags", {}), manifest.get("inputs", {})
        differences = changed_flags(before, self.flags, (*_INCIDENTAL, *self.file_flags))
        differences += [
            f"another --{name}"
            for name in self.file_flags
            if digests.get(before.get(name)) != self.inputs.get(self.flags[name])
        ]
        if not self.flags["overwrite"]:
            refuse_mixing(self.path, differences, "Choose another --out, or pass --overwrite to replace them.")
        return True
