"""The output folder of either command. Other results are never replaced."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from etils import epath

from ...checkpoints.storage import sha256
from ..files import save_parquet, save_table
from ..folders import changed_flags, claiming, figure_files, refuse_mixing, remove, with_defaults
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

    def save(self, tables: Mapping[str, pd.DataFrame], page: Page, **facts: Any) -> None:
        remove(self.path, _writes(self.command))
        write_manifest(self.path, flags=self.flags, inputs=self.inputs, command=self.command, **facts)
        for name in _TABLES[self.command]:
            stem, kind = name.split(".")
            if stem in tables:
                (save_table if kind == "csv" else save_parquet)(tables[stem], self.path / name)
        _LOG.info("Wrote %s.", write_page(page, self.path))


@contextlib.contextmanager
def opening(command: str, files: Mapping[str, Any], *options: Any) -> Iterator[Folder]:
    """Refuses `--out` before any work is done, if saving there would lose other results. `files` go by their flags."""
    flags = {name: value for one in options for name, value in dataclasses.asdict(one).items()} | dict(files)
    inputs = {file: sha256(file) for file in files.values() if file}
    with claiming(flags["out"], command, _writes(command)) as (out, earlier):
        if earlier and not flags["overwrite"]:
            before, digests = with_defaults(earlier["flags"], *options), earlier["inputs"]
            others = [f"another --{name}" for name in files if digests.get(before[name]) != inputs.get(flags[name])]
            refuse_mixing(out, changed_flags(before, flags, (*_INCIDENTAL, *files)) + others)
        yield Folder(out, command, flags, inputs)


def _writes(command: str) -> Sequence[str]:
    return "report.html", *_TABLES[command], *figure_files(*_FIGURES[command])
