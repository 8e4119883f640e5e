"""scores.csv: each task's metrics for several versions of one model, and their change from a baseline."""

from typing import Any

import numpy as np
import pandas as pd

from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS
from .perplexity import change_from, window_sums
from .tasks import KINDS


def metric_sums(
    kind: str, score: str, scores: pd.DataFrame, baseline: pd.DataFrame | None, **options: Any
) -> pd.DataFrame:
    """Of one score, or of its paired difference from the baseline's. `options` are those of `make_sums`."""
    column, is_change = KINDS[kind].metrics[score], baseline is not None
    totals = scores[column].to_numpy() if baseline is None else change_from(baseline, scores, column, KINDS[kind].key)
    if kind == "text":
        return window_sums(scores, totals, scores["tokens"], is_change=is_change, score=score, **options)
    bounds = (-1 if is_change else 0, 1) if score.endswith("accuracy") else None
    rows = {"unit": np.arange(len(scores)), "total": totals, "weight": 1}
    units = "questions" if kind == "choice" else "contexts"
    return make_sums(rows, units, bounds=bounds, is_change=is_change, score=score, **options)


def score_sums(
    kind: str, task: str, scores: pd.DataFrame, baseline: pd.DataFrame | None, **keys: Any
) -> list[pd.DataFrame]:
    """Behind the columns `estimate` and `change`. The task is `evaluation` here, as runs have tasks of their own."""
    sums = []
    for score in KINDS[kind].metrics:
        sums.append(metric_sums(kind, score, scores, None, table="scores", **keys, evaluation=task))
        if baseline is not None:
            sums.append(
                metric_sums(kind, score, scores, baseline, metric="change", table="scores", **keys, evaluation=task)
            )
    return sums


def scores_table(sums: pd.DataFrame, key: str, seed: int) -> pd.DataFrame:
    """A row for each value of `key`, task and metric. Without a baseline, the change is undefined."""
    keys = [key, "evaluation", "score"]
    found = estimate(sums, seed=seed).set_index(keys)
    levels, changes = (found.loc[found["metric"] == metric] for metric in ("estimate", "change"))
    names = {"estimate": "change", "low": "change_low", "high": "change_high", "p": "change_p"}
    units = sums.loc[sums["metric"] == "estimate"].groupby(keys).size().rename("units")
    table = levels.loc[:, ENDS].join([changes.loc[:, list(names)].rename(columns=names), units, levels.loc[:, ABOUT]])
    return table.reindex(levels.index).reset_index().rename(columns={"evaluation": "task", "score": "metric"})
