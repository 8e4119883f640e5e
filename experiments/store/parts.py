"""A table that is too long to hold, written as it comes."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from ...checkpoints.storage import atomic_write
from .files import PARQUET_OPTIONS

_PART_BYTES = 32 * 2**20


class Parts:
    """A long table, with a column `sentence`, as numbered Parquet files of bounded size."""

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
            pq.write_table(pa.concat_tables(self._waiting).sort_by("sentence"), file, **PARQUET_OPTIONS)
        self._waiting, self._bytes, self.written = [], 0, self.written + 1
