"""Reads tables as people save them."""

import codecs
import dataclasses
import os
import pathlib
import re
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from . import checks, gaps, repeats, run_files, sources, summary_rows, text_logs, trackers
from .cells import typed_table
from .curves import unrolled
from .delimited import Cells, pc, split_cells
from .errors import TableError
from .json_tables import json_records, table_of
from .sources import Source
from .text_rows import encoding_of

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_JSON = re.compile(rb'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]\s*$|\s*(\[\s*){3}')


def read_table(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    decimal: str | None = None,
    text: Collection[str] = (),
    numbers: Collection[str] = (),
    encoding: str | None = None,
    run: str | None = None,
    along: str | None = None,
    summary_rows: str | None = None,
    repeats: str | None = None,
) -> pd.DataFrame:
    """Reads CSV, TSV, JSON, JSON Lines or a trainer's log (plain, .gz, .bz2 or .xz), Parquet, or a folder of Parquet.

    The delimiter, the decimal mark and the line of the header are found from the content. Whatever could be
    read in two ways is refused, with the argument that settles it. Where a file tells a NaN from a value that was
    not logged, the column has the type Float64, and the latter is `pd.NA`.

    Args:
        path: A file; a pattern such as "runs/*/log.csv" or "results/{method}/{task}.csv", in which each name in
            braces becomes a column, and which may lead into a tar or zip archive; or a list of these. Several files
            are runs, and those that hold the same run count once. seed3, step2000 and checkpoint-500 in their
            paths give the columns `seed` and `step`.
        decimal: "." or ",": what 1,234 means.
        text: The columns that name things. They stay as typed, so 1.10 is not 1.1, and have no say in how numbers
            are read.
        numbers: The columns that will be used as numbers. A list in one is a curve, and gets a row for each point.
        encoding: Such as "cp1252". By default UTF-8, or UTF-16 with a byte-order mark.
        run: The column that names the runs. Where the table lacks it, it is made: from the paths of several
            files (by default as "run"), or from columns headed `RUN - METRIC`, as Weights & Biases exports them.
        along: The column that orders a run's rows, if it is not named like a step.
        summary_rows: "drop" or "keep", for rows that may be means or totals of the others.
        repeats: "first", "last", "mean" or "keep", for a step that a run logged more than once. By default, given
            `run`, `along` or several files, a run that was resumed or started again keeps its furthest attempt.
    """
    is_one = isinstance(path, str | os.PathLike)
    files = []
    for given in [path] if is_one else path:
        if not (found := sources.find(given)):
            raise TableError(f"{given}: there is no such file.")
        files += found
    reader = Reader(
        decimal=decimal,
        text=[text] if isinstance(text, str) else text,
        numbers=[numbers] if isinstance(numbers, str) else numbers,
        encoding=encoding,
        run=run,
        along=along,
        summary_rows=summary_rows,
        repeats=repeats,
    )
    return reader.read(files, as_runs=not is_one or are_runs(files))


def are_runs(files: Sequence[Source]) -> bool:
    """Whether the paths have something to say, so that the table gains a column of runs."""
    return len(files) > 1 or bool(files[0].fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reader:
    """The options of `read_table`, for files that are already found."""

    decimal: str | None = None
    text: Collection[str] = ()
    numbers: Collection[str] = ()
    encoding: str | None = None
    run: str | None = None
    along: str | None = None
    summary_rows: str | None = None
    repeats: str | None = None
    amend: Callable[[pd.DataFrame, str], pd.DataFrame] = lambda table, _: table  # Given each file's rows and path.

    def __post_init__(self) -> None:
        for option, choices in {
            "decimal": ".,",
            "summary_rows": summary_rows.CHOICES,
            "repeats": repeats.CHOICES,
        }.items():
            if getattr(self, option) is not None:
                checks.one_of(option, getattr(self, option), tuple(choices))

    def read(self, files: Sequence[Source], *, as_runs: bool) -> pd.DataFrame:
        if not files or len({os.path.abspath(file.path) for file in files}) < len(files):
            raise TableError("name one file or more, and each only once: a repeat would count as another run.")
        files = sources.without_links(files)
        tables = [self.amend(self._table(file), file.path) for file in files]
        run = self.run or ("run" if as_runs else None)
        table = run_files.combined(files, tables, self.run, self.text, self.along) if as_runs else tables[0]
        step = trackers.step_column(table, self.along)
        if step is None and self.repeats not in (None, "keep"):
            raise TableError("repeated steps cannot be found without their column. Name it with `along`.")
        if step is None or not (run or self.along or self.repeats):
            return table
        labels = [*self.text, *([run] if run else []), *(name for file in files for name in file.fields)]
        if self.repeats is None or run in tables[0]:  # Else the user says that a run's files repeat each other.
            labels.append("file")
        return repeats.without_repeats(table, step, labels, self.repeats)

    def _table(self, file: Source) -> pd.DataFrame:
        with sources.blaming(file.path):
            numbers = [*self.numbers, *([self.along] if self.along else [])]
            table = unrolled(self._rows(file), numbers, self.text)
            if self.run is not None and self.run not in table and trackers.is_chart(table):
                return trackers.stack_runs(table, trackers.metrics_of_runs(table), self.run)
            return table

    def _rows(self, file: Source) -> pd.DataFrame:
        content = _content(file, self.encoding)
        if isinstance(content, pd.DataFrame):
            return summary_rows.frame_without_summaries(content, self.run, self.summary_rows)
        if _JSON.match(content) or (file.suffix in (".json", ".jsonl") and b"{" in content):
            table = table_of(json_records(content), self.text, self.numbers)
            return trackers.join_sparse_rows(summary_rows.frame_without_summaries(table, self.run, self.summary_rows))
        parsed = split_cells(content) if file.suffix in (".csv", ".tsv") else _cells_or_log(content)
        if not isinstance(parsed, Cells):
            return table_of(parsed, self.text, self.numbers)
        cells = summary_rows.without_summaries(parsed, self.run, self.summary_rows)
        return trackers.join_sparse_rows(typed_table(cells, self.decimal, self.text))


def _cells_or_log(content: bytes) -> Cells | list[dict[str, float]]:
    """A file that is not named as a table may be a log, whose lines have no header and need not be alike."""
    try:
        cells = split_cells(content)
    except TableError:
        if records := text_logs.log_records(content.decode()):
            return records
        raise
    if len(cells.header) == 1 or text_logs.is_log_line(cells.delimiter.join(cells.header)):
        return text_logs.log_records(content.decode()) or cells
    return cells


def _content(file: Source, encoding: str | None) -> pd.DataFrame | bytes:
    if file.member is None and os.path.isdir(file.path):
        parts = sorted(pathlib.Path(file.path).glob("*.parquet"))
        if not parts:
            raise TableError("this is a folder with no .parquet file in it. Name a table's file.")
        return pd.concat([_read_parquet(part.read_bytes(), part.name) for part in parts], ignore_index=True)
    data = file.read()
    if file.suffix in (".parquet", ".pq") or (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return _read_parquet(data, os.path.basename(file.path))
    if data.startswith(_WORKBOOKS):
        raise TableError("this is a workbook or a zip archive. Save the table as CSV.")
    return _as_utf8(data, encoding)


def _read_parquet(data: bytes, name: str) -> pd.DataFrame:
    try:
        stored = pq.read_table(pa.BufferReader(data), page_checksum_verification=True)
        table = stored.to_pandas()
    except (ValueError, KeyError, TypeError, NotImplementedError) as error:
        raise TableError(f"{name} is not a readable Parquet file ({error})") from None
    labels = [name for name in table.index.names if name is not None and name not in table.columns]
    table = (table.reset_index(labels) if labels else table).reset_index(drop=True)
    for label, column in zip(stored.column_names, stored.columns, strict=True):
        # pandas writes NaN as null. A writer that stores NaN has null for the gaps alone.
        is_float = pa.types.is_float32(column.type) or pa.types.is_float64(column.type)
        if is_float and label in table and pc.any(pc.is_nan(column)).as_py():
            table[label] = gaps.with_gaps(np.array(column, float), np.array(column.is_null()))
    return table


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    hint = "Save it as UTF-8, or name its encoding, as in --encoding=cp1252 (in Python, encoding=)."
    try:
        if encoding or not data.isascii():  # Decoding would add a fifth to the time of a large table.
            data = data.decode(encoding or encoding_of(data)).encode()
    except LookupError:
        raise TableError(f"there is no encoding {encoding!r}. Give one such as cp1252, latin-1 or gbk.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TableError(f"line {line} is not {encoding or 'UTF-8'} text. {hint}") from None
    if b"\0" in data:
        raise TableError(f"this is not {encoding or 'UTF-8'} text. {hint}")
    return data.removeprefix(codecs.BOM_UTF8)
