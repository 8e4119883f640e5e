"""Tables that are too long to hold, written in parts as they come."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from ....checkpoints.storage import atomic_write
from ...store.files import PARQUET_OPTIONS

_PART_BYTES = 32 * 2**20


class TableParts:
    """A long table, with a column `sentence`, as Parquet files of bounded size that are numbered from `first`."""

    def __init__(self, folder: str, first: int) -> None:
        self._folder, self._number, self._waiting, self._bytes = folder, first, [], 0

    def add(self, rows: pa.Table, constants: Mapping[str, Any]) -> None:
        for place, (name, value) in enumerate(constants.items()):
            rows = rows.add_column(place, name, pa.repeat(value, len(rows)))
        self._waiting.append(rows)
        self._bytes += rows.nbytes

    def take(self, *, is_last: bool = False) -> Iterator[tuple[str, Callable[[epath.Path], None]]]:
        """Yields the name and the writer of the next file, if it is full or the last."""
        if self._waiting and (is_last or self._bytes >= _PART_BYTES):
            yield f"{self._folder}/part-{self._number:06d}.parquet", functools.partial(_save, self._waiting)
            self._number, self._waiting, self._bytes = self._number + 1, [], 0


def _save(tables: list[pa.Table], path: epath.Path) -> None:
    with atomic_write(path) as file:
        pq.write_table(pa.concat_tables(tables).sort_by("sentence"), file, **PARQUET_OPTIONS)
