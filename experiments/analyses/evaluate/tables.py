"""scores.csv: each task's metrics for several versions of one model, and their change from a baseline."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS
from .perplexity import change_from, window_sums
from .tasks import ALL_CHOICE, KINDS


class Scores(NamedTuple):
    """One task's units, as each version of the model scored them. The first version is the baseline."""

    kind: str
    task: str
    versions: dict[str, pd.DataFrame]


def by_task(units: Mapping[str, pd.DataFrame], key: str, versions: Sequence[str]) -> Iterator[Scores]:
    """Splits each kind's table by its columns `task` and `key`. Several files of questions are also pooled."""
    for kind in (kind for kind in KINDS if kind in units):
        tasks: list[dict[str, pd.DataFrame]] = []
        for task, rows in units[kind].groupby("task", sort=False):
            scored = dict(iter(rows.groupby(key)))
            tasks.append({name: scored[name] for name in versions if name in scored})
            yield Scores(kind, str(task), tasks[-1])
        if kind == "choice" and len(tasks) > 1:
            everywhere = [name for name in versions if all(name in task for task in tasks)]
            yield Scores(kind, ALL_CHOICE, {name: pd.concat([task[name] for task in tasks]) for name in everywhere})


def metric_sums(
    kind: str, score: str, scores: pd.DataFrame, baseline: pd.DataFrame | None, **options: Any
) -> pd.DataFrame:
    """The sums of one score, or of its paired difference from the baseline's. `options` are those of `make_sums`."""
    column, is_change = KINDS[kind].metrics[score], baseline is not None
    totals = scores[column].to_numpy() if baseline is None else change_from(baseline, scores, column, KINDS[kind].key)
    if score.endswith("accuracy"):
        bounds = (-1 if is_change else 0, 1)
    else:
        bounds = (0, math.inf) if score.endswith("loss") and not is_change else None
    options = {"bounds": bounds, "is_change": is_change, "score": score, **options}
    if kind == "text":
        return window_sums(scores, totals, scores["tokens"], **options)
    rows = {"unit": np.arange(len(scores)), "total": totals, "weight": 1}
    units = "questions" if kind == "choice" else "contexts"
    return make_sums(rows, units, **options)


def score_sums(tasks: Iterable[Scores], key: str) -> pd.DataFrame:
    """The sums behind `estimate` and `change`. The task is `evaluation` here, as runs have a column `task` too."""
    sums = []
    for kind, task, versions in tasks:
        baseline = next(iter(versions.values()))
        for (name, rows), score in itertools.product(versions.items(), KINDS[kind].metrics):
            keys = {"table": "scores", key: name, "evaluation": task}
            sums.append(metric_sums(kind, score, rows, None, **keys))
            sums.append(metric_sums(kind, score, rows, baseline, metric="change", **keys))
    return pd.concat(sums, ignore_index=True)


def without_change(sums: pd.DataFrame, key: str, baseline: str) -> pd.DataFrame:
    """Leaves out the baseline's change from itself."""
    return sums.loc[(sums[key] != baseline) | (sums["metric"] != "change")]


def scores_table(sums: pd.DataFrame, key: str, seed: int) -> pd.DataFrame:
    """A row for each value of `key`, task and metric. A change that has no sums is undefined."""
    keys = [key, "evaluation", "score"]
    found = estimate(sums, seed=seed).set_index(keys)
    levels, changes = (found.loc[found["metric"] == metric] for metric in ("estimate", "change"))
    names = {"estimate": "change", "low": "change_low", "high": "change_high", "p": "change_p"}
    units = sums.loc[sums["metric"] == "estimate"].groupby(keys).size().rename("units")
    table = levels.loc[:, ENDS].join([changes.loc[:, list(names)].rename(columns=names), units, levels.loc[:, ABOUT]])
    return table.reindex(levels.index).reset_index().rename(columns={"evaluation": "task", "score": "metric"})
