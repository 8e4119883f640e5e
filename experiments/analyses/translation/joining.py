"""Keeps added scores with a study's measurements, and joins them to its tables by label."""

import logging
import urllib.parse

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ....checkpoints.paths import file_name, matching
from ...store.checksums import record_checksums
from ...store.files import open_parquet, read_own_table, read_parquet, save_parquet, save_table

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
        kept = earlier.loc[~earlier.set_index(CHECKPOINT).index.isin(scores.set_index(CHECKPOINT).index)]
        if len(kept):
            _LOG.info(f"Kept the earlier {name} of {len(kept.drop_duplicates(CHECKPOINT))} other checkpoints.")
        scores = pd.concat([kept, scores])
    save_parquet(scores, path)
    join_scores(folder, changed=name)


def join_scores(folder: epath.Path, changed: str | None = None) -> None:
    """Gives the tables a column for every added score. It is empty at checkpoints that were not scored."""
    paths = matching(_scores_folder(folder), "*.parquet")
    added = {urllib.parse.unquote(path.stem): read_parquet(path) for path in paths}
    if not added:
        return
    of_sentences = {name: scores.set_index(SENTENCE)["value"] for name, scores in added.items() if "sentence" in scores}
    for path in sentence_files(folder):
        with open_parquet(path) as file:
            present = set(file.schema_arrow.names)
        if changed in {*present, *of_sentences} or not present.issuperset(of_sentences):
            table = read_parquet(path).drop(columns=list(added), errors="ignore")
            save_parquet(_with_columns(table, SENTENCE, of_sentences), path)
    of_checkpoints = {name: scores.groupby(CHECKPOINT)["value"].mean() for name, scores in added.items()}
    save_table(
        _with_columns(read_own_table(folder / "quality.csv", str), CHECKPOINT, of_checkpoints), folder / "quality.csv"
    )
    record_checksums(folder, "quality.csv")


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
