"""Stores added scores with a study's measurements, and joins them to its tables by label."""

import functools
import logging
import urllib.parse

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import file_name, matching
from ...store.checksums import checksums_of, record_files
from ...store.files import open_parquet, read_own_table, read_parquet, save_parquet, save_table
from ...store.units import Unit
from .sets import measurements_in, sentence_file

_LOG = logging.getLogger(__name__)

CHECKPOINT = ["run", "step"]
SENTENCE = [*CHECKPOINT, "sentence"]

_TAKEN = {
    *("task", "run", "seed", "step", "decoding", "scheme", "layer", "term", "indicator", "value"),
    *("sentence", "length", "hypothesis", "bleu", "chrf", "loss"),
}


def check_name(name: str) -> None:
    if name.casefold() in _TAKEN or not name.strip():
        raise InputError(f"a score cannot be named {name!r}, which the tables already use. Rename it.")


def add_scores(folder: epath.Path, name: str, scores: pd.DataFrame) -> None:
    """`scores` has the CHECKPOINT or SENTENCE columns, and `value`.

    They replace earlier scores of that name at their checkpoints; or everywhere, if those were of the other kind.
    """
    path = _scores_folder(folder) / f"{file_name(name)}.parquet"
    if path.exists() and list(earlier := read_parquet(path)) == list(scores):
        others = earlier.loc[~earlier.set_index(CHECKPOINT).index.isin(scores.set_index(CHECKPOINT).index)]
        if len(others):
            _LOG.info(f"Kept the earlier {name} of {len(others.drop_duplicates(CHECKPOINT))} other checkpoints.")
        scores = pd.concat([others, scores])
    save_parquet(scores, path)
    join_scores(folder, changed=name)


def join_scores(folder: epath.Path, changed: str | None = None) -> None:
    """Gives the tables a column for every added score, and lists all the measurements' files in the manifest."""
    paths = matching(_scores_folder(folder), "*.parquet")
    if paths:
        _join(folder, {urllib.parse.unquote(path.stem): read_parquet(path) for path in paths}, changed)
    names = ["quality.csv", *(str(path.relative_to(folder)) for path in paths)]
    record_files(folder, measurements_in(folder).checksums() | checksums_of(folder, names))


def _join(folder: epath.Path, added: dict[str, pd.DataFrame], changed: str | None) -> None:
    """A column is empty at checkpoints that were not scored."""
    of_sentences = {name: scores.set_index(SENTENCE)["value"] for name, scores in added.items() if "sentence" in scores}
    for path in sentence_files(folder):
        with open_parquet(path) as file:
            present = set(file.schema_arrow.names)
        if changed in {*present, *of_sentences} or not present.issuperset(of_sentences):
            table = read_parquet(path).drop(columns=list(added), errors="ignore")
            _replace_sentences(folder, path.stem, _with_columns(table, SENTENCE, of_sentences))
    of_checkpoints = {name: scores.groupby(CHECKPOINT)["value"].mean() for name, scores in added.items()}
    save_table(
        _with_columns(read_own_table(folder / "quality.csv", str), CHECKPOINT, of_checkpoints), folder / "quality.csv"
    )


def _replace_sentences(folder: epath.Path, unit: str, table: pd.DataFrame) -> None:
    """Saves the unit again, since its record holds the table's checksum."""
    units, write = measurements_in(folder), functools.partial(save_parquet, table)
    if units.has(unit):
        units.save(Unit(unit), {**units.read(unit, check=False), sentence_file(unit): write})
    else:
        write(folder / sentence_file(unit))


def sentence_files(folder: epath.Path) -> list[epath.Path]:
    return matching(folder, "sentences/*.parquet")


def _with_columns(table: pd.DataFrame, keys: list[str], columns: dict) -> pd.DataFrame:
    labels = pd.MultiIndex.from_frame(table.loc[:, keys])
    for name, values in columns.items():
        table[name] = values.reindex(labels).to_numpy()
    return table


def _scores_folder(folder: epath.Path) -> epath.Path:
    # Among the measurements, so that measuring afresh cannot leave the scores of old translations behind.
    return folder / "measurements" / "scores"
