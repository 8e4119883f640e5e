"""The tables and vectors of single sentences, which are written as they come."""

import shutil
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import is_url
from ....checkpoints.storage import atomic_write
from .result import Result

_PART_BYTES = 32 * 2**20


def check_disk(out: epath.Path, needed: int) -> None:
    if not is_url(out) and needed > (free := shutil.disk_usage(out).free):
        raise InputError(
            f"the vectors would take {needed / 2**30:.3g} GB, but {out} has {free / 2**30:.3g} GB free. "
            "Leave out --vectors, or give fewer sentences."
        )


class Parts:
    """A long table, written as numbered Parquet files of bounded size."""

    def __init__(self, folder: epath.Path, written: int = 0) -> None:
        self._folder, self._waiting, self._bytes, self.written = folder, [], 0, written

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
        with atomic_write(self._folder / f"part-{self.written:06d}.parquet") as file:
            pq.write_table(pa.concat_tables(self._waiting).sort_by("sentence"), file, compression="zstd")
        self._waiting, self._bytes, self.written = [], 0, self.written + 1


def save_vectors(folder: epath.Path, number: int, result: Result) -> None:
    assert result.vectors is not None
    assert result.embeddings is not None
    with atomic_write(folder / f"sentence-{number:06d}.npz") as file:
        np.savez(
            file,
            vectors=result.vectors,
            embeddings=result.embeddings,
            terms=np.array(result.terms, str),
            tokens=np.array(result.tokens, str),
            source_tokens=np.array(result.source_tokens, str),
        )
