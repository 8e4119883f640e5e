"""Correlations of indicators with corpus-level quality, and their two controls."""

import dataclasses

import numpy as np
import pandas as pd

from ..... import stats
from ....estimates.frames import ENDS, stacked
from .own_run import is_found
from .study import SERIES, Study
from .verdicts import pool, pool_z, reworded

TRANSFORMS = ["levels", "pairs", "successive"]
KEYS = ["decoding", "transform", *SERIES]
_MOST_OTHER_SEEDS = 4


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Correlations by KEYS. The controls are there for the decoding that the page shows.

    Attributes:
        runs: A row for each run too: estimate, step_control, other_seed and excess.
        pooled: The pooled results, and those of the three further columns under their names as prefixes.
    """

    runs: pd.DataFrame
    pooled: pd.DataFrame


def correlate_corpus(study: Study, links: pd.DataFrame | None = None) -> Corpus:
    """`links` is the own-run test's table, which alone says whether a series exceeds the other-seed control."""
    scores = study.quality.loc[:, ["run", "step"]].assign(score=study.quality[study.score])
    table = study.geometry.merge(scores, on=["run", "step"], how="left")
    shown = table.loc[table["decoding"] == study.decoding]
    run_keys = [*KEYS, "task", "run"]

    runs = _per_run(table, "score")
    runs["note"] = reworded(runs["note"], str(study.score))
    step_control = _per_run(shown.dropna(subset="score").assign(time=lambda rows: rows["step"]), "time")
    other_seed = _other_seed_control(shown, scores, study.tasks, runs)
    pooled = stats.adjust_p_values(study.counting_failed(pool(runs, KEYS)), by=["decoding", "transform", "scheme"])
    pooled["note"] = pooled["note"].mask(pooled["estimate"].isna(), _first_notes(pooled, runs))

    controls = {"step_control": step_control} | other_seed
    for name, control in controls.items():
        columns = [*ENDS, "p"] if name == "excess" else ENDS
        renamed = {column: name if column == "estimate" else f"{name}_{column}" for column in columns}
        if control.empty:
            runs[name], pooled[list(renamed.values())] = np.nan, np.nan
        else:
            runs = runs.merge(control.loc[:, [*run_keys, "estimate"]].rename(columns=renamed), "left", run_keys)
            of_runs = pool(control, KEYS) if name == "step_control" else pool_z(control, KEYS)
            pooled = pooled.merge(of_runs.loc[:, [*KEYS, *columns]].rename(columns=renamed), "left", KEYS)

    pooled["excess_p_adjusted"] = stats.adjust_p_values(pooled, p="excess_p", by=["decoding", "scheme"])["p_adjusted"]
    pooled = study.counting_failed(pooled)
    pooled["exceeds_other_seed"] = pd.Series(pd.NA, pooled.index, "boolean")  # Untested is not no.
    if links is not None:
        tested = pooled.loc[:, KEYS].merge(links, "left", ["decoding", *SERIES])
        pooled["exceeds_other_seed"] = is_found(tested).astype("boolean").mask(tested["p_family"].isna())
    for result in (runs, pooled):
        result.insert(0, "quality", str(study.score))
    return Corpus(runs, pooled)


def _per_run(table: pd.DataFrame, y: str, *more: str) -> pd.DataFrame:
    by = ["decoding", *SERIES, *more]
    if table.empty:
        return pd.DataFrame(columns=[*KEYS, *more, "task", "run", "estimate", "n_points"])
    table = table.astype({name: "category" for name in [*by, "task", "run"] if name != "layer"})
    parts = [
        stats.correlate_runs(table, x="value", y=y, run="run", along="step", task="task", by=by, transform=name)
        for name in TRANSFORMS
    ]
    result = stacked(dict(zip(TRANSFORMS, parts, strict=True)), "transform")
    result = result.astype({name: str for name in [*by, "task", "run"] if name != "layer"})
    return result.loc[:, [*KEYS, *(name for name in result if name not in KEYS)]]


def _first_notes(pooled: pd.DataFrame, runs: pd.DataFrame) -> pd.Series:
    return pooled.loc[:, KEYS].merge(runs.drop_duplicates(KEYS), "left", KEYS)["note"]


def other_seeds(tasks: dict[str, str], most: int) -> pd.DataFrame:
    """Pairs each run with the next few of its task, in a circle, so that all are lent equally often."""
    pairs = []
    for task in dict.fromkeys(tasks.values()):
        runs = [run for run in tasks if tasks[run] == task]
        for shift in range(1, min(len(runs), most + 1)):
            pairs += zip(runs, runs[shift:] + runs[:shift], strict=True)
    return pd.DataFrame(pairs, columns=["run", "other"], dtype=str)


def _other_seed_control(
    table: pd.DataFrame, scores: pd.DataFrame, tasks: dict[str, str], own: pd.DataFrame
) -> dict[str, pd.DataFrame]:
    """Each run's indicator against other seeds' quality, and by how much its own quality does better.

    excess = tanh(mean over other seeds of (artanh own − artanh other)), both on the checkpoints that the two
    runs share: a longer run has a longer plateau, which alone would change its correlation.
    """
    lent = scores.dropna().rename(columns={"run": "other", "score": "other_score"})
    lent = other_seeds(tasks, _MOST_OTHER_SEEDS).merge(lent, on="other")
    crossed = table.dropna(subset="score").merge(lent, on=["run", "step"])
    if crossed.empty:
        return {"other_seed": crossed, "excess": crossed}
    run_keys = [*KEYS, "task", "run"]
    pairs = _per_run(crossed, "other_score", "other").merge(own, on=run_keys, suffixes=("", "_own"))
    is_cut = pairs["n_points"] < pairs["n_points_own"]
    if any(is_cut):
        cut = crossed.merge(pairs.loc[is_cut, ["run", "other"]].drop_duplicates())
        again = pairs.loc[:, [*run_keys, "other"]].merge(_per_run(cut, "score", "other"), "left")
        pairs["estimate_own"] = pairs["estimate_own"].mask(is_cut, again["estimate"])

    pairs = pairs.dropna(subset=["estimate", "estimate_own"])
    if pairs.empty:
        return {"other_seed": pairs, "excess": pairs}
    n_points = pairs["n_points"].to_numpy()
    z_other, z_own = (stats.fisher_z(pairs[r].to_numpy(), n_points) for r in ("estimate", "estimate_own"))
    pairs = pairs.assign(other_seed=z_other, excess=z_own - z_other)
    means = pairs.pivot_table(["other_seed", "excess"], run_keys, aggfunc="mean").reset_index()
    return {name: means.assign(z=means[name], estimate=np.tanh(means[name])) for name in ("other_seed", "excess")}
