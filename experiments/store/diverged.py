"""Gives a study's diverged runs their rows in its tables, where they would otherwise just be absent."""

from collections.abc import Mapping

import pandas as pd

from ...checkpoints.paths import PathLike, locate
from ...stats.failures import RECORD
from .checksums import is_own_table
from .manifest import read_manifest

RUN_LABELS = ("task", "run", "variant", "seed")
_OF_RUNS = ("training.csv", "quality.csv", "geometry.csv", "evaluations.csv", "by_run.csv")


def with_diverged(table: pd.DataFrame, path: PathLike) -> pd.DataFrame:
    """A table as it was read from `path`. If it is one of ours over runs, it then says which rows are diverged."""
    path = locate(path)
    if path.name not in _OF_RUNS or not {"task", "run", "seed", "step"} <= set(table) or not is_own_table(path):
        return table
    diverged = (read_manifest(path.parent) or {}).get("diverged") or {}
    return with_empty_rows(table, labels_of(diverged, table, path.parent), diverged)


def labels_of(diverged: Mapping[str, int], table: pd.DataFrame, study: PathLike) -> pd.DataFrame:
    """A row of RUN_LABELS for each diverged run: from the table, or for one that left no row, from its study."""
    names = [name for name in RUN_LABELS if name in table]
    known = table.loc[table["run"].isin(list(diverged)), names].drop_duplicates("run")
    absent = [run for run in diverged if run not in set(known["run"])]
    if not absent:
        return known
    from ...checkpoints.study import StudyCheckpoints  # Loads JAX.

    stored = {
        run.name: {"task": run.task, "variant": run.label, "seed": run.seed} for run in StudyCheckpoints(study).runs()
    }
    # A folder of results does not list its study's runs, but a label that all others have is theirs too.
    common = {name: table[name].iloc[0] for name in names if name != "seed" and table.loc[:, name].nunique() == 1}
    others = pd.DataFrame([common | stored.get(run, {}) | {"run": run} for run in absent]).reindex(columns=names)
    if "seed" in names and table["seed"].dtype.kind == "O":  # It was read as a label.
        others["seed"] = others["seed"].astype("Int64").astype(str)
    return pd.concat([known, others], ignore_index=True)


def with_empty_rows(table: pd.DataFrame, runs: pd.DataFrame, diverged: Mapping[str, int]) -> pd.DataFrame:
    """Each of `runs` gets a row with no values wherever the table has rows from its divergence on.

    A new column, RECORD, marks those rows. So an empty cell in any other row is not taken for a failure.
    """
    if runs.empty:
        return table.assign(**{RECORD: False})
    if "value" in table:  # A long table, whose other columns say what was measured.
        keys = [name for name in table if name not in (*RUN_LABELS, "value")]
    else:
        keys = [name for name in ("set", "step") if name in table]
    places = table.loc[:, keys].drop_duplicates()
    steps, pieces = pd.Series(pd.to_numeric(places["step"])), []
    for labels in runs.to_dict("records"):
        step = diverged[labels["run"]]
        later = places.loc[steps >= step]
        if later.empty:  # No run has got further.
            later = places.loc[steps == steps.max()].assign(step=step).astype({"step": places["step"].dtype})
        pieces.append(later.assign(**labels))
    is_empty = pd.to_numeric(table["step"]) >= table["run"].map(diverged.get).astype(float)
    parts = [table.loc[~is_empty].assign(**{RECORD: False}), pd.concat(pieces).assign(**{RECORD: True})]
    return pd.concat(parts, ignore_index=True)
