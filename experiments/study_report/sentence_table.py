"""Reads a study's sentences/ into one table with a column for each series."""

import dataclasses

import pandas as pd
import pyarrow
from etils import epath
from pyarrow import parquet

from geomjax.errors import InputError

from ...checkpoints.paths import matching
from .study import SERIES, Study, is_rounding, require_columns

_PLACE = ["run", "step", "sentence"]
_PREFERRED_SCORES = ["chrf", "comet", "bleu", "loss"]  # BLEU is coarse for a single sentence.


@dataclasses.dataclass(frozen=True)
class Sentences:
    """One decoding's values for single sentences.

    Attributes:
        rows: task, run, step, sentence, length and score.
        values: The same rows, and a column for each series, labelled by SERIES.
        score: The name of the score.
    """

    rows: pd.DataFrame
    values: pd.DataFrame
    score: str


def read_sentences(study: Study, asked: str | None) -> Sentences | None:
    """With the score that was asked for if sentences have it. None if there is nothing to read."""
    folder = study.folder / "sentences"
    paths = matching(folder, "*.parquet")
    columns = {path: _read(path, None).column_names for path in paths}
    present = {name for names in columns.values() for name in names}
    score = next((name for name in [asked, *_PREFERRED_SCORES, *study.scores] if name in present), None)
    if score is None:
        return None
    parts = [_spread(path, names, score, study.decoding) for path, names in columns.items()]
    parts = [part for part in parts if len(part[0])]
    if not parts:
        return None
    rows, values = (pd.concat(tables).sort_index() for tables in zip(*parts, strict=True))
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
    return Sentences(rows, values.reset_index(drop=True), score)


def _read(path: epath.Path, columns: list[str] | None) -> pyarrow.Table:
    """Those columns of a file or, given None, its names with no rows."""
    try:
        with path.open("rb") as stream:
            file = parquet.ParquetFile(stream)
            return file.schema_arrow.empty_table() if columns is None else file.read(columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file ({error}). Measure it again, or remove it.") from error


def _spread(path: epath.Path, found: list[str], score: str, decoding: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    needed = [*_PLACE, "decoding", *SERIES, "value", "length"]
    require_columns(found, needed, path)
    table = _read(path, needed + [score] * (score in found)).to_pandas()  # A costly score may skip checkpoints.
    table = table.loc[table["decoding"] == decoding].rename(columns={score: "score"})
    table = table.astype(dict.fromkeys(["run", "scheme", "term", "indicator"], str)).set_index(_PLACE)
    try:
        values = table.set_index(SERIES, append=True)["value"].unstack(SERIES)
    except ValueError as error:
        raise InputError(f"{path} has several rows for one sentence and series. Measure it again.") from error
    return table.loc[~table.index.duplicated()].reindex(columns=["length", "score"]), values
