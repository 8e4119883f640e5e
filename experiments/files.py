"""Writes that leave either the old file or the new one, never half of one."""

import collections
import contextlib
import hashlib
import io
import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from geomjax.errors import InputError
from geomjax.parsing import is_url, parse_json

from ..stats.writing import csv_text, unmarked

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A binary file that takes the place of `path` only once it is whole."""
    path = epath.Path(path)
    if is_url(path):  # A bucket shows an object only once it is uploaded, and renames slowly.
        with tempfile.NamedTemporaryFile() as local:
            yield local
            local.flush()
            epath.Path(local.name).copy(path, overwrite=True)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with unfinished.open("wb") as file:
            yield file
        unfinished.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}. What was saved before is kept.") from error
    finally:
        unfinished.unlink(missing_ok=True)


def save_bytes(content: bytes, path: PathLike) -> None:
    with replacing(path) as file:
        file.write(content)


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
    with replacing(path) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def read_own_table(path: PathLike, numbers: type = float) -> pd.DataFrame:
    """A study's quality.csv or training.csv. With `numbers=str` they can be written back digit for digit."""
    types: Any = collections.defaultdict(lambda: numbers, task=str, run=str, variant=str, seed="Int64", step=int)
    table = pd.read_csv(io.BytesIO(epath.Path(path).read_bytes()), dtype=types, keep_default_na=False, na_values=[""])
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].map(unmarked, na_action="ignore")
    return table.rename(columns=unmarked)


def read_parquet(path: PathLike, columns: list[str] | None = None) -> pd.DataFrame:
    try:
        return pd.read_parquet(io.BytesIO(epath.Path(path).read_bytes()), columns=columns)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from error


def save_json(content: Any, path: PathLike, *, indent: int | None = 2) -> None:
    save_bytes(json.dumps(content, indent=indent, ensure_ascii=False).encode() + b"\n", path)


def read_json(path: PathLike) -> Any:
    return parse_json(epath.Path(path).read_bytes(), path)


def sha256(path: PathLike) -> str:
    try:
        with epath.Path(path).open("rb") as file:
            digest = hashlib.sha256()
            while block := file.read(1 << 20):
                digest.update(block)
            return digest.hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
