"""The examples on which a fine-tuning's seeds disagree."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from .... import stats


def contested(predictions: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """A row for each sentence or word on which runs differ, the most contested first.

    A language model predicts no one thing for a text, so its texts are ranked by the deviation of their loss.
    """
    keys = [name for name in ("example", "word", "form", "label") if name in predictions]
    if "prediction" not in predictions:
        rows = predictions.groupby(keys)["loss"].agg(n_runs="count", loss="mean", loss_sd="std")
        rows = rows.loc[rows["loss_sd"] > 0].sort_values("loss_sd", ascending=False, kind="stable")
    else:
        votes: Any = predictions.groupby([*keys, "prediction"]).size()
        ranked = votes.rename("n").sort_values(ascending=False, kind="stable").reset_index("prediction").groupby(keys)
        first, second = ranked.nth(0), ranked.nth(1)
        rows = pd.DataFrame(
            {
                "commonest": first["prediction"],
                "n_commonest": first["n"],
                "next_commonest": second["prediction"],
                "n_runs": ranked["n"].sum(),
            }
        ).dropna()
        rows = rows.sort_index().sort_values("n_commonest", kind="stable")
    return rows.reset_index().merge(test.drop(columns="label", errors="ignore"), on="example")


def between_two_seeds(predictions: pd.DataFrame) -> Any:
    """The share of predictions in which two runs differ, with its interval over seeds."""
    codes = predictions.assign(code=pd.factorize(predictions["prediction"])[0])
    by_run = {run: rows["code"].to_numpy() for run, rows in codes.groupby("run")}  # All have one order.
    pairs = [(a, b, np.mean(by_run[a] != by_run[b])) for a, b in itertools.combinations(by_run, 2)]
    table = pd.DataFrame(pairs, columns=pd.Index(["first", "second", "share"]))
    return stats.pair_interval(table, value="share", first="first", second="second", bounds=(0, 1)).iloc[0]
