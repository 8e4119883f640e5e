"""Tables in and out, as CSV and Parquet."""

import collections
import contextlib
import io
import itertools
import json
import tempfile
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from ...checkpoints.paths import PathLike, is_url
from ...checkpoints.storage import DamagedFileError, atomic_write, save_bytes
from ...stats import read_table
from ...stats.writing import csv_text, unmarked
from .checksums import check_table, is_own_table
from .kinds import BARRIERS

_OF_BARRIERS = ("parent", "first", "second", "data")
PARQUET_OPTIONS: dict[str, Any] = {"compression": "zstd", "write_page_checksum": True}


def save_table(table: pd.DataFrame, path: PathLike) -> None:
    """Saves a table as UTF-8 CSV, without its index and at full precision."""
    save_bytes(csv_bytes(table), path)


def csv_bytes(table: pd.DataFrame, *, header: bool = True) -> bytes:
    return csv_text(table, header=header).encode()


def save_parquet(table: pd.DataFrame, path: PathLike) -> None:
    save_parquet_parts([table], path)


def save_parquet_parts(parts: Iterable[pd.DataFrame], path: PathLike) -> None:
    """One file from one or more tables of the same columns, of which only one is held at a time."""
    tables = (pa.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with atomic_write(path) as file, pq.ParquetWriter(file, first.schema, **PARQUET_OPTIONS) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def read_own_table(path: PathLike, numbers: type = float) -> pd.DataFrame:
    """A study's quality.csv, training.csv or barriers.csv. With `numbers=str` it is kept digit for digit."""
    labels = ("task", "variant", *(_OF_BARRIERS if epath.Path(path).name == BARRIERS else ["run"]))
    types: Any = collections.defaultdict(lambda: numbers, dict.fromkeys(labels, str), seed="Int64", step=int)
    check_table(path)
    try:
        content = io.BytesIO(epath.Path(path).read_bytes())
        table = pd.read_csv(content, dtype=types, keep_default_na=False, na_values=[""])
    except (ValueError, TypeError) as error:
        raise DamagedFileError(path, error) from error
    if not {labels[2], "step"} <= set(table):
        raise DamagedFileError(path, f"it lacks the column {labels[2]} or step")
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].map(unmarked, na_action="ignore")
    return table.rename(columns=unmarked)


def read_parquet(path: PathLike, columns: list[str] | None = None) -> pd.DataFrame:
    with open_parquet(path) as file:
        return file.read(columns).to_pandas()


@contextlib.contextmanager
def open_parquet(path: PathLike) -> Iterator[pq.ParquetFile]:
    """For files that geomjax wrote. Whatever is read inside the block is held to its checksums."""
    with epath.Path(path).open("rb") as stream:
        try:
            file = pq.ParquetFile(stream, page_checksum_verification=True)
            # The footer has no checksum, but pandas lists the columns a second time.
            listed = json.loads((file.metadata.metadata or {}).get(b"pandas", b"{}")).get("columns", ())
            if not {column[key] for column in listed for key in ("name", "field_name")} <= set(file.schema_arrow.names):
                raise ValueError("its two lists of columns differ")
            yield file
        except (ValueError, OSError, KeyError, TypeError, pa.ArrowException) as error:
            raise DamagedFileError(path, error) from error


def read_any_table(path: PathLike, *, text: Collection[str] = ()) -> pd.DataFrame:
    """`stats.read_table` reads local files only, so one in a bucket is copied first."""
    check_table(path)
    summary_rows = "keep" if is_own_table(path) else None  # Ours have none, though a run may be named `average`.
    if not is_url(path):
        return read_table(path, text=text, summary_rows=summary_rows)
    with tempfile.TemporaryDirectory() as scratch:
        copy = epath.Path(scratch) / epath.Path(path).name
        epath.Path(path).copy(copy)
        return read_table(copy, text=text, summary_rows=summary_rows)
