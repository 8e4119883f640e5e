"""Keeps added scores with a study's measurements, and joins them to its tables by label."""

import collections
import io
import urllib.parse

import pandas as pd
import pyarrow.parquet
from etils import epath

from geomjax.errors import InputError
from geomjax.naming import file_name

from ..files import read_parquet, save_parquet, save_table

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
    """`scores` has the CHECKPOINT or SENTENCE columns, and `value`. They take the place of any of that name."""
    save_parquet(scores, _scores_folder(folder) / f"{file_name(name)}.parquet")
    join_scores(folder, changed=name)


def join_scores(folder: epath.Path, changed: str | None = None) -> None:
    """Gives the tables a column for every added score. It is empty at checkpoints that were not scored."""
    paths = sorted(_scores_folder(folder).glob("*.parquet"))
    added = {urllib.parse.unquote(path.stem): read_parquet(path) for path in paths}
    if not added:
        return
    of_sentences = {name: scores.set_index(SENTENCE)["value"] for name, scores in added.items() if "sentence" in scores}
    for path in sentence_files(folder):
        with path.open("rb") as file:
            present = set(pyarrow.parquet.read_schema(file).names)
        if changed in {*present, *of_sentences} or not present.issuperset(of_sentences):
            table = read_parquet(path).drop(columns=list(added), errors="ignore")
            save_parquet(_with_columns(table, SENTENCE, of_sentences), path)
    of_checkpoints = {name: scores.groupby(CHECKPOINT)["value"].mean() for name, scores in added.items()}
    save_table(_with_columns(read_quality(folder, str), CHECKPOINT, of_checkpoints), folder / "quality.csv")


def read_quality(folder: epath.Path, scores: type = float) -> pd.DataFrame:
    """Names stay text. With `scores=str` so do the numbers, which can then be written back digit for digit."""
    content = io.BytesIO((folder / "quality.csv").read_bytes())
    types = collections.defaultdict(lambda: scores, task=str, run=str, seed="Int64", step=int)
    return pd.read_csv(content, dtype=types, keep_default_na=False, na_values=[""])


def sentence_files(folder: epath.Path) -> list[epath.Path]:
    return sorted((folder / "sentences").glob("*.parquet"))


def _with_columns(table: pd.DataFrame, keys: list[str], columns: dict) -> pd.DataFrame:
    labels = pd.MultiIndex.from_frame(table.loc[:, keys])
    for name, values in columns.items():
        table[name] = values.reindex(labels).to_numpy()
    return table


def _scores_folder(folder: epath.Path) -> epath.Path:
    # Among the measurements, so that measuring afresh cannot leave the scores of old translations behind.
    return folder / "measurements" / "scores"
