"""Reads the matched heads in the matches.csv of `geomjax similarity`."""

from collections.abc import Sequence

import pandas as pd
from etils import epath

from geomjax.errors import InputError

from ... import stats
from ...checkpoints.paths import locate

_COLUMNS = ("first", "second", "step", "kind", "layer", "unit", "match", "score")


def matches_file(path: str) -> epath.Path:
    return locate(path) / "matches.csv" if locate(path).is_dir() else locate(path)


def read_matched_heads(path: str, reference: str, runs: Sequence[str]) -> pd.DataFrame:
    """Each run's `match` for each `head` of the reference, with run, stack, attention, layer and match_score.

    A run's checkpoints share their numbers, so each pair's last step serves for all. The reference matches itself.
    """
    file = matches_file(path)
    if not file.exists():
        raise InputError(f"there is no {file}. Give --matches the folder that geomjax similarity wrote.")
    table = stats.read_table(file, text=["first", "second", "kind"], decimal=".", summary_rows="keep", repeats="keep")
    if missing := [name for name in _COLUMNS if name not in table]:
        raise InputError(f"{file} lacks the column {', '.join(missing)}. Give the matches.csv of geomjax similarity.")
    table = table.loc[table["kind"] == "head"]
    table = table.assign(stack=table.get("stack", "decoder"), attention=table.get("attention", "self_attention"))
    if table.loc[:, "stack"].nunique() > 1:
        table = table.loc[table["stack"] == "decoder"]

    turned = table.rename(columns={"first": "second", "second": "first", "unit": "match", "match": "unit"})
    table = pd.concat([table, turned], ignore_index=True)
    table = table.loc[(table["first"] == reference) & (table["second"] != reference) & table["second"].isin(runs)]
    table = table.loc[table["step"].isna() | (table["step"] == table.groupby("second")["step"].transform("max"))]
    for run in runs:
        if run != reference and not (table["second"] == run).any():
            raise InputError(f"{file} matches no head of {reference} in {run}. Run geomjax similarity on both.")

    if "first_layer" in table and (table["first_layer"] - table["second_layer"]).abs().max() > 0:
        raise InputError(f"{file} matches models of different depths. Follow heads through runs of one shape.")

    table = table.rename(columns={"second": "run", "unit": "head", "score": "match_score"})
    table = table.astype({"layer": int, "head": int, "match": int, "match_score": float})
    table = table.drop_duplicates(["run", "attention", "layer", "head", "match"])
    if any(table.duplicated(["run", "attention", "layer", side]).any() for side in ("head", "match")):
        raise InputError(
            f"{file} gives a head several matches in one run. Give the file as geomjax similarity wrote it."
        )
    own = table.drop_duplicates(["attention", "layer", "head"])
    table = pd.concat([own.assign(run=reference, match=own["head"], match_score=1.0), table], ignore_index=True)
    return table.loc[:, ["run", "stack", "attention", "layer", "head", "match", "match_score"]]
