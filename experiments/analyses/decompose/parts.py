"""The output folder. Results gather in a hidden folder, and take their place only once they are whole."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import is_url, matching
from ...checkpoints.storage import replacing
from ..folders import changed_flags, figure_files, refuse_mixing, remove, with_defaults
from .options import Options
from .result import Result

_OURS = (
    "sentences/part-*.parquet",
    "tokens/part-*.parquet",
    "logits/part-*.parquet",
    "vectors/sentence-*.npz",
    *figure_files("shares", "indicators", "parts", "sentence-*"),
    "shares.csv",
    "geometry.csv",
    "report.html",  # Last, so that a folder with a report is complete.
)
_FOLDERS = ("sentences", "tokens", "logits", "vectors")
WRITES = (*_FOLDERS, *_OURS, "quality.csv", "training.csv")
_PART_BYTES = 32 * 2**20


@contextlib.contextmanager
def staging(out: epath.Path) -> Iterator[epath.Path]:
    """An empty folder inside `out`. What is left in it afterwards is removed."""
    unfinished = out / ".unfinished-decomposition"
    unfinished.rmtree(missing_ok=True)
    unfinished.mkdir(parents=True)
    try:
        yield unfinished
    finally:
        unfinished.rmtree(missing_ok=True)


def check_same(out: epath.Path, earlier: Mapping[str, Any], flags: Mapping[str, Any], digest: str) -> None:
    """Repeating a command is harmless. Anything else would lose the earlier results."""
    differences = changed_flags(with_defaults(earlier.get("flags", {}), Options), flags)
    differences += ["another input"] * (digest not in earlier.get("inputs", {}).values())
    refuse_mixing(out, differences)


def check_disk(out: epath.Path, needed: int) -> None:
    if not is_url(out) and needed > (free := shutil.disk_usage(out).free):
        raise InputError(
            f"the vectors would take {needed / 2**30:.3g} GB, but {out} has {free / 2**30:.3g} GB free. "
            "Leave out --vectors, or give fewer sentences."
        )


def publish(unfinished: epath.Path, out: epath.Path) -> None:
    """Old results go before new ones come, so that the folder never holds a mixture."""
    remove(out, reversed(_OURS))
    for emptied in (out / name for name in _FOLDERS):
        if emptied.is_dir() and not any(emptied.iterdir()):
            emptied.rmdir()
    for pattern in ("manifest.json", *_OURS):
        folder = (out / pattern).parent
        for path in matching(unfinished, pattern):
            folder.mkdir(exist_ok=True)
            path.replace(folder / path.name)


class Parts:
    """A long table, written as numbered Parquet files of bounded size."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._waiting, self._bytes, self._written = folder, [], 0, 0

    def add(self, rows: pa.Table, constants: Mapping[str, Any]) -> None:
        for place, (name, value) in enumerate(constants.items()):
            rows = rows.add_column(place, name, pa.repeat(value, len(rows)))
        self._waiting.append(rows)
        self._bytes += rows.nbytes
        if self._bytes >= _PART_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        with replacing(self._folder / f"part-{self._written:06d}.parquet") as file:
            pq.write_table(pa.concat_tables(self._waiting).sort_by("sentence"), file, compression="zstd")
        self._waiting, self._bytes, self._written = [], 0, self._written + 1


def save_vectors(folder: epath.Path, number: int, result: Result) -> None:
    assert result.vectors is not None
    assert result.embeddings is not None
    with replacing(folder / f"sentence-{number:06d}.npz") as file:
        np.savez(
            file,
            vectors=result.vectors,
            embeddings=result.embeddings,
            terms=np.array(result.terms, str),
            tokens=np.array(result.tokens, str),
            source_tokens=np.array(result.source_tokens, str),
        )
