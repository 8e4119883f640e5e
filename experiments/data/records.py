"""Records with named fields, from JSON Lines, a JSON list or Parquet."""

import collections
import itertools
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike, locate
from .text import ending, read_lines

Record = dict[str, Any]

_ROWS_AT_A_TIME = 1024


def read_records(path: PathLike, hint: str) -> Iterator[tuple[int, Record]]:
    """Each record after its line, or in a list or Parquet its place, from 1. `hint` says how to write one."""
    for number, record in _parquet(path) if ending(path) == ".parquet" else _json(path, hint):
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number} is not a JSON object. {hint}")
        yield number, record


def _json(path: PathLike, hint: str) -> Iterator[tuple[int, Any]]:
    lines = ((number, line) for number, line in read_lines(path) if line.strip())
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("["):
        yield from enumerate(_decoded("\n".join(line for _, line in read_lines(path)), str(path), hint), 1)
    else:
        for number, line in itertools.chain([first], lines):
            yield number, _decoded(line, f"{path}, line {number}", hint)


def _decoded(text: str, where: str, hint: str) -> Any:
    try:
        return _DECODER.decode(text)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON. {hint}") from error


def _with_distinct_keys(items: list[tuple[str, Any]]) -> Record:
    record = dict(items)
    if len(record) < len(items):
        ((key, _),) = collections.Counter(key for key, _ in items).most_common(1)
        raise InputError(f"the key {key!r} is given twice. Keep one.")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_with_distinct_keys)


def _parquet(path: PathLike) -> Iterator[tuple[int, Record]]:
    try:
        with locate(path).open("rb") as file:
            batches = pq.ParquetFile(file).iter_batches(_ROWS_AT_A_TIME)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}. Check the path, or fetch it again.") from error
