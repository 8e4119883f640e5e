"""Reads a study's sentences/ into one table with a column for each series."""

import dataclasses

import numpy as np
import pandas as pd
import pyarrow
from etils import epath
from pyarrow import parquet

from geomjax.errors import InputError

from .....checkpoints.paths import matching
from .....stats.codes import group_codes
from ....estimates.geometry import is_rounding
from .own_run import control_for
from .study import SERIES, Study, require_columns

_PLACE = ["run", "step", "sentence"]
_TEXT = ["run", "scheme", "term", "indicator"]
_PREFERRED_SCORES = ["chrf", "comet", "bleu", "loss"]  # BLEU is coarse for a single sentence.


@dataclasses.dataclass(frozen=True)
class Sentences:
    """One decoding's values for single sentences.

    Attributes:
        rows: task, run, step, sentence, length, score and control.
        values: The same rows, and a column for each series, labelled by SERIES.
        score: The name of the score.
        control: The name of a second score, for the positive control.
        last_files: The files that hold each run's last scored checkpoint.
    """

    rows: pd.DataFrame
    values: pd.DataFrame
    score: str
    control: str
    last_files: list[epath.Path]

    @property
    def is_last(self) -> pd.Series:
        """Whether a row is of its run's last scored checkpoint."""
        return _is_last(self.rows)


def read_sentences(
    study: Study, asked: str | None, decoding: str, paths: list[epath.Path] | None = None
) -> Sentences | None:
    """With the score that was asked for if sentences have it. None if there is nothing to read."""
    folder = study.folder / "sentences"
    paths = matching(folder, "*.parquet") if paths is None else paths
    columns = {path: _read(path, None).column_names for path in paths}
    present = {name for names in columns.values() for name in names}
    scores = [name for name in dict.fromkeys([asked, *_PREFERRED_SCORES, *study.scores]) if name and name in present]
    if not scores:
        return None
    score, control = scores[0], control_for(scores[0], scores)
    parts = [_spread(path, names, score, control, decoding) for path, names in columns.items()]
    parts = [(rows.assign(file=number), values) for number, (rows, values) in enumerate(parts) if len(rows)]
    if not parts:
        return None
    rows, values = (pd.concat(tables, ignore_index=True) for tables in zip(*parts, strict=True))
    rows = rows.set_index(_PLACE)
    values = values.set_axis(rows.index).set_axis(pd.MultiIndex.from_tuples(values.columns, names=SERIES), axis=1)
    rows, values = rows.sort_index(), values.sort_index()
    if "variant" in study.quality:  # The report may be on one of several.
        rows, values = (table.loc[table.index.isin(list(study.tasks), level="run")] for table in (rows, values))
    if rows.index.has_duplicates:
        run, step, _ = rows.index[rows.index.duplicated()][0]
        raise InputError(f"{folder} holds run {run} at step {step} in more than one file. Keep one of them.")

    values = values.loc[:, values.columns.isin(pd.MultiIndex.from_frame(study.shown.loc[:, SERIES]))]
    if values.empty:
        return None
    by_run = values.groupby(level="run")
    low, high = by_run.min(), by_run.max()
    for run, is_flat in is_rounding(low, high).iterrows():
        values.loc[values.index.get_level_values("run") == run, is_flat] = 0  # A constant, whichever.
    rows = rows.reset_index()
    rows["task"] = rows["run"].map(study.tasks.get)
    last_files = [paths[number] for number in rows.loc[_is_last(rows), "file"].unique()]
    return Sentences(rows.drop(columns="file"), values.reset_index(drop=True), score, control, last_files)


def _is_last(rows: pd.DataFrame) -> pd.Series:
    return rows.loc[:, "step"] == rows["step"].where(rows["score"].notna()).groupby(rows["run"]).transform("max")


def _read(path: epath.Path, columns: list[str] | None) -> pyarrow.Table:
    """Those columns of a file or, given None, its names with no rows."""
    try:
        with path.open("rb") as stream:
            labels = columns and ["decoding", *_TEXT]  # Few and much repeated, so far faster as categories.
            file = parquet.ParquetFile(stream, read_dictionary=labels, page_checksum_verification=True)
            return file.schema_arrow.empty_table() if columns is None else file.read(columns)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Measure it again, or remove it.") from error


def _spread(
    path: epath.Path, found: list[str], score: str, control: str, decoding: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    needed = [*_PLACE, "decoding", *SERIES, "value", "length"]
    require_columns(found, needed, path)
    scored = [name for name in dict.fromkeys([score, control]) if name in found]  # A costly score may skip checkpoints.
    table = _read(path, [*needed, *scored]).to_pandas()
    table = table.loc[table["decoding"] == decoding]
    if table.empty:
        return table, table
    # Both are numbered in the order in which they first appear.
    row, column = (pd.factorize(group_codes(table, names))[0] for names in (_PLACE, SERIES))
    if np.bincount(row * (column.max() + 1) + column).max() > 1:
        raise InputError(f"{path} has several rows for one sentence and series. Measure it again.")
    cells = np.full((row.max() + 1, column.max() + 1), np.nan, np.result_type(table["value"].dtype, np.float32))
    cells[row, column] = table["value"]
    rows, series = (table.iloc[np.unique(codes, return_index=True)[1]] for codes in (row, column))
    place = {"run": rows["run"].astype(str), **{name: rows[name] for name in ("step", "sentence", "length")}}
    scores = {"score": rows.get(score, np.nan), "control": rows.get(control, np.nan)}
    labels = [list(map(str, series[name].tolist())) if name in _TEXT else series[name].tolist() for name in SERIES]
    names = pd.Index(list(zip(*labels, strict=True)), tupleize_cols=False)
    return pd.DataFrame(place | scores), pd.DataFrame(cells, columns=names)
