"""Reads tables as people save them."""

import bz2
import codecs
import gzip
import lzma
import os
import pathlib
import zlib
from collections.abc import Collection

import pandas as pd

from . import checks
from .cells import typed_table
from .delimited import split_cells
from .errors import TableError

_DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(path: str | os.PathLike[str], *, decimal: str | None = None, text: Collection[str] = ()) -> pd.DataFrame:
    """Reads CSV or TSV (plain, .gz, .bz2 or .xz), a Parquet file, or a folder of Parquet files.

    The delimiter, the decimal mark and the line of the header are found from the content. Whatever could be
    read in two ways is refused: `decimal` ("." or ",") then settles what 1,234 means. The columns named in `text`
    stay as typed, even where they look like numbers.
    """
    if decimal is not None:
        checks.one_of("decimal", decimal, (".", ","))
    path = pathlib.Path(os.path.expanduser(path))
    try:
        return _read(path, decimal, text)
    except FileNotFoundError:
        raise TableError(f"{path}: there is no such file.") from None
    except (TableError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise TableError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _read(path: pathlib.Path, decimal: str | None, text: Collection[str]) -> pd.DataFrame:
    if path.is_dir():
        files = sorted(path.glob("*.parquet"))
        if not files:
            raise TableError("this is a folder with no .parquet file in it. Name a table's file.")
        return pd.concat(map(_read_parquet, files), ignore_index=True)
    if path.suffix.lower() in (".parquet", ".pq"):
        return _read_parquet(path)
    data = _DECOMPRESS.get(path.suffix.lower(), bytes)(path.read_bytes())
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return _read_parquet(path)
    if data.startswith(_WORKBOOKS):
        raise TableError("this is a workbook or a zip archive. Save the table as CSV.")
    return typed_table(split_cells(_text(data)), decimal, text)


def _read_parquet(path: pathlib.Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path)
    except ValueError as error:
        raise TableError(f"{path.name} is not a readable Parquet file ({error})") from None
    labels = [name for name in table.index.names if name is not None and name not in table.columns]
    return (table.reset_index(labels) if labels else table).reset_index(drop=True)


def _text(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TableError(f"line {line} is not UTF-8 text. Save the table as CSV in UTF-8.") from None
    if "\0" in text:
        raise TableError("this is not UTF-8 text. Save the table as CSV in UTF-8.")
    return text
