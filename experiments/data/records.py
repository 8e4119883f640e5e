"""Records with named fields, from JSON Lines, a JSON list, Parquet or Arrow, or a folder of their shards."""

import collections
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike, locate, matching
from .text import ending, read_lines

Record = dict[str, Any]

_JSON, _BINARY = (".jsonl", ".ndjson", ".json"), (".parquet", ".arrow")
_ROWS_AT_A_TIME = 1024
_SHARD_NUMBER = re.compile(r"\d+(?:-of-(\d+).*)?")


def has_records(path: PathLike) -> bool:
    return ending(path) in _JSON or _is_binary(path)


def read_records(path: PathLike, hint: str) -> Iterator[tuple[int, Record]]:
    """Each record after its line, or where there are none its place, from 1. `hint` says how to write one."""
    for number, record in enumerate(_binary(path), 1) if _is_binary(path) else _json(path, hint):
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {number} is not a JSON object. {hint}")
        yield number, record


def shards(path: PathLike) -> list[epath.Path]:
    """The files of one split, in order, from a folder as Hugging Face datasets saves it. A file is its own shard."""
    folder = locate(path)
    if not folder.is_dir():
        return [folder]
    # An Arrow folder may also hold cache-*.arrow, which are the same rows transformed.
    files = matching(folder, "data-*.arrow", "dataset.arrow") or matching(folder, "[!._]*.parquet")
    if not files:
        inside = ", ".join(sorted(one.name for one in folder.iterdir() if one.is_dir() and one.name[0] != "."))
        choice = f", or one of its folders: {inside}" if inside else ""
        raise InputError(f"{path} is a folder with no Parquet or Arrow shards. Name a file{choice}.")
    first_of_split = {_SHARD_NUMBER.sub("", file.name): file.name for file in reversed(files)}
    if len(first_of_split) > 1:
        raise InputError(
            f"{path} seems to hold several splits: {', '.join(sorted(first_of_split.values()))}. Name one file, or "
            "give each split a folder."
        )
    counts = {int(count) for file in files for count in _SHARD_NUMBER.findall(file.name) if count}
    if wrong := counts - {len(files)}:
        raise InputError(f"{path} has {len(files)} shards, but their names count {max(wrong)}. Fetch it again.")
    return sorted(files, key=lambda file: (len(file.name), file.name))  # So part-2 comes before part-10.


def _is_binary(path: PathLike) -> bool:
    return ending(path) in _BINARY or locate(path).is_dir()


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


def _binary(path: PathLike) -> Iterator[Record]:
    for shard in shards(path):
        kind = "Arrow" if ending(shard) == ".arrow" else "Parquet"
        try:
            with shard.open("rb") as file:
                if kind == "Arrow":
                    batches = pa.ipc.open_stream(file)
                else:
                    batches = pq.ParquetFile(file).iter_batches(_ROWS_AT_A_TIME)
                yield from (record for batch in batches for record in batch.to_pylist())
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"cannot read {shard} as {kind}: {error}. Check the path, or fetch it again.") from error
