"""The output folder of either command. Other results are never replaced."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ..files import save_parquet, save_table, sha256
from ..manifest import read_manifest, write_manifest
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

    @classmethod
    def claim(cls, command: str, flags: Mapping[str, Any], files: Mapping[str, Any]) -> "Folder":
        """Refuses `--out` before any work is done, if saving there would lose other results."""
        plain = {name: list(value) if isinstance(value, tuple) else value for name, value in flags.items()}
        plain |= files
        inputs = {file: sha256(file) for file in files.values() if file}
        folder = cls(epath.Path(flags["out"]).expanduser(), command, plain, inputs, tuple(files))
        folder._earlier()
        return folder

    def save(self, tables: Mapping[str, pd.DataFrame], page: Page, **facts: Any) -> None:
        """The report goes first and comes last, so a folder that has one is whole and of one run."""
        if self._earlier():
            drawn = [
                path for pattern in _FIGURES[self.command] for path in self.path.glob(f"figures/{pattern}.p[nd][gf]")
            ]
            for old in (self.path / "report.html", *(self.path / name for name in self.tables), *drawn):
                old.unlink(missing_ok=True)
        write_manifest(self.path, flags=self.flags, inputs=self.inputs, command=self.command, **facts)
        for name in self.tables:
            stem, kind = name.split(".")
            if stem in tables:
                (save_table if kind == "csv" else save_parquet)(tables[stem], self.path / name)
        _LOG.info("Wrote %s.", write_page(page, self.path))

    def _earlier(self) -> bool:
        """Whether the folder holds results that may be replaced."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out={self.path} is a file. Give a folder.")
        manifest = read_manifest(self.path)
        if manifest is None or manifest.get("command") != self.command:
            for name in ("manifest.json", "report.html", *self.tables):
                if (self.path / name).exists():
                    raise InputError(
                        f"{self.path} holds {name}, which geomjax {self.command} did not write. Choose another --out."
                    )
            return False
        before, digests = manifest.get("flags", {}), manifest.get("inputs", {})
        differences = [
            f"--{name}={before.get(name)}, not {value}"
            for name, value in self.flags.items()
            if name not in (*_INCIDENTAL, *self.file_flags) and before.get(name) != value
        ]
        differences += [
            f"another --{name}"
            for name in self.file_flags
            if digests.get(before.get(name)) != self.inputs.get(self.flags[name])
        ]
        if differences and not self.flags["overwrite"]:
            raise InputError(
                f"{self.path} holds results made with {'; '.join(differences)}. Choose another --out, or pass "
                "--overwrite to replace them."
            )
        return True
