"""Reads tables as people save them."""

import bz2
import codecs
import gzip
import logging
import lzma
import os
import pathlib
import re
import zlib
from collections.abc import Collection, Sequence

import pandas as pd
import pyarrow as pa

from . import checks, trackers
from .cells import typed_table
from .delimited import as_one_cell, split_cells
from .errors import TableError
from .summary_rows import CHOICES, frame_without_summaries, without_summaries

_LOG = logging.getLogger(__name__)

_DECOMPRESS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$')


def read_table(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    decimal: str | None = None,
    text: Collection[str] = (),
    encoding: str | None = None,
    run: str | None = None,
    summary_rows: str | None = None,
) -> pd.DataFrame:
    """Reads CSV, TSV, JSON or JSON Lines (plain, .gz, .bz2 or .xz), a Parquet file, or a folder of Parquet files.

    The delimiter, the decimal mark and the line of the header are found from the content. Whatever could be
    read in two ways is refused, with the argument that settles it.

    Args:
        path: A file; or a list of files, each of which is one run.
        decimal: "." or ",": what 1,234 means.
        text: The columns that name things. They stay as typed, so 1.10 is not 1.1, and have no say in how numbers
            are read.
        encoding: Such as "cp1252". By default UTF-8, or UTF-16 with a byte-order mark.
        run: The column that names the runs. Where the table lacks it, it is made: from the names of several
            files (by default as "run"), or from columns headed `RUN - METRIC`, as Weights & Biases exports them.
        summary_rows: "drop" or "keep", for rows that may be means or totals of the others.
    """
    if decimal is not None:
        checks.one_of("decimal", decimal, (".", ","))
    if summary_rows is not None:
        checks.one_of("summary_rows", summary_rows, CHOICES)
    text = [text] if isinstance(text, str) else text

    def read(file: pathlib.Path) -> pd.DataFrame:
        try:
            content = _content(file, encoding)
            if isinstance(content, pd.DataFrame):
                table = frame_without_summaries(content, run, summary_rows)
            elif _JSON.match(content) or (file.suffix.lower() in (".json", ".jsonl") and b"{" in content):
                records = trackers.json_table(content.decode(), text)
                table = trackers.join_sparse_rows(frame_without_summaries(records, run, summary_rows))
            else:
                cells = without_summaries(split_cells(content), run, summary_rows)
                table = trackers.join_sparse_rows(typed_table(cells, decimal, text))
            if run is not None and run not in table and trackers.is_chart(table):
                return trackers.stack_runs(table, trackers.metrics_of_runs(table), run)
            return table
        except FileNotFoundError:
            raise TableError(f"{file}: there is no such file.") from None
        except (TableError, OSError, EOFError, lzma.LZMAError, zlib.error) as error:
            raise TableError(f"{file}: {getattr(error, 'strerror', None) or error}") from None

    if isinstance(path, str | os.PathLike):
        return read(pathlib.Path(os.path.expanduser(path)))
    files = [pathlib.Path(os.path.expanduser(one)) for one in path]
    return _each_as_a_run(files, [read(file) for file in files], run or "run")


def _each_as_a_run(files: list[pathlib.Path], tables: list[pd.DataFrame], run: str) -> pd.DataFrame:
    if not files or len({file.resolve() for file in files}) < len(files):
        raise TableError("name one file or more, and each only once: a repeat would count as another run.")
    for file, table in zip(files, tables, strict=True):
        for name in table.columns[table.columns.duplicated()]:
            raise TableError(f"{file} has several columns named {name!r}. Rename all but one.")
        if (run in table) != (run in tables[0]):
            raise TableError(f"only one of {files[0]} and {file} has a column {run!r}. Give it to both, or neither.")
    names = trackers.run_names([pathlib.Path(os.path.abspath(file)).as_posix() for file in files])
    if run not in tables[0]:
        _LOG.info("Taking each of %d files as a run: %s.", len(files), ", ".join(names[:8]))
        _warn_of_shared_rows(names, tables)
        tables = [table.assign(**{run: name}) for table, name in zip(tables, names, strict=True)]
    elif "file" not in tables[0]:  # They name their own runs, and may be of different tasks or conditions.
        tables = [table.assign(file=name) for table, name in zip(tables, names, strict=True)]
    return pd.concat(tables, ignore_index=True)


def _warn_of_shared_rows(names: list[str], tables: list[pd.DataFrame]) -> None:
    """Each of a Trainer's checkpoints holds the log so far, so a pattern may find one run many times."""
    first_with: dict[str, str] = {}
    for name, table in zip(names, tables, strict=True):
        opening = table.head(2).dropna(axis=1, how="all")
        is_telling = len(opening) == 2 and len(opening.select_dtypes("float").columns) > 0
        if is_telling and (first := first_with.setdefault(opening.astype(object).to_csv(), name)) != name:
            _LOG.warning(
                "%s and %s begin with the same rows. If they are one run, name only its last log, or the intervals "
                "will be too narrow.",
                first,
                name,
            )
            return


def _content(path: pathlib.Path, encoding: str | None) -> pd.DataFrame | bytes:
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
    return _as_utf8(data, encoding)


def _read_parquet(path: pathlib.Path) -> pd.DataFrame:
    try:
        table = pd.read_parquet(path, page_checksum_verification=True)
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise TableError(f"{path.name} is not a readable Parquet file ({error})") from None
    labels = [name for name in table.index.names if name is not None and name not in table.columns]
    return (table.reset_index(labels) if labels else table).reset_index(drop=True)


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    hint = "Save it as UTF-8, or name its encoding, as in --encoding=cp1252 (in Python, encoding=)."
    try:
        if encoding or not _is_utf8(data):
            data = data.decode(encoding or ("utf-16" if is_utf16 else "utf-8")).encode()
    except LookupError:
        raise TableError(f"there is no encoding {encoding!r}. Give one such as cp1252, latin-1 or gbk.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise TableError(f"line {line} is not {encoding or 'UTF-8'} text. {hint}") from None
    if b"\0" in data:
        raise TableError(f"this is not {encoding or 'UTF-8'} text. {hint}")
    return data.removeprefix(codecs.BOM_UTF8)


def _is_utf8(data: bytes) -> bool:
    """Ten times as fast as decoding, which makes a copy."""
    try:
        as_one_cell(data).cast(pa.large_string())
    except pa.ArrowInvalid:
        return False
    return True
