"""When runs reach a threshold. A run that has not got there is censored, never dropped."""

import dataclasses
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from . import checks, forks
from .arrays import Floats
from .codes import group_codes, label_codes
from .errors import TableError
from .failures import Failures, is_number, listed
from .groups import run_name, split
from .results import NO_ROWS, beside, join_notes, result_table
from .roles import Roles, failed_rows

DIRECTIONS = ("rising", "falling")
_USUAL_DIRECTION = dict.fromkeys(["accuracy", "acc", "bleu", "chrf", "f1", "reward"], "rising")
_USUAL_DIRECTION |= dict.fromkeys(["loss", "perplexity", "ppl", "error"], "falling")
_OF_A_RUN = ["time", "after", "last", "outcome", "fell_back"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Median:
    estimate: float = math.nan
    low: float = math.nan
    high: float = math.nan
    n_reached: int = 0
    n_censored: int = 0
    n_runs: int = 0
    direction: str
    generalises_over: str = "new seeds"
    note: str = ""


def time_to_reach(
    table: pd.DataFrame,
    *,
    value: str,
    threshold: float,
    run: str = "seed",
    along: str = "step",
    by: str | Sequence[str] | None = None,
    direction: str | None = None,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """The median over seeds of the first checkpoint at which `value` is at or past `threshold`.

    The estimate is Kaplan and Meier's (1958): the first checkpoint by which half of the runs have arrived. A run that
    has not arrived is censored at its last checkpoint, and one that failed first never arrives. The estimate is
    infinite if fewer than half arrive.

    The interval is the exact binomial one, between two of the ordered times. Its lower end is the checkpoint before an
    arrival, so it also holds the time at which the curves really cross. It is 0 to infinity under six runs, and its
    upper end is infinite wherever the data cannot bound it.

    `direction` is "rising" or "falling". By default it is read from the curves and from the name of `value`, and a
    table that leaves it in doubt is refused.

    Returns:
      A row per group: estimate, low, high, n_reached, n_censored, n_runs (with the failed), direction,
      generalises_over, note and n_failed.

    >>> curves = pd.DataFrame({"seed": list("aabbcc"), "step": [10, 20] * 3, "accuracy": [0.5, 1, 0.6, 1, 0.4, 0.7]})
    >>> time_to_reach(curves, value="accuracy", threshold=0.95)[["estimate", "high", "n_reached"]].values.tolist()
    [[20.0, inf, 2.0]]
    """
    checks.share("confidence", confidence)
    labels, runs, failures, direction = _arrivals(table, value, threshold, run, along, by, direction)
    of_group = dict(list(runs.groupby("group")))
    medians = [
        _median(of_group[group], direction, confidence)
        if group in of_group
        else _Median(direction=direction, note=NO_ROWS)
        for group in range(len(labels))
    ]
    # The failed runs are in the estimate, so the usual note on survivors would be untrue.
    results = result_table(labels, medians, [Failures()] * len(medians))
    tallies = [" and ".join(map(str, failed.tallies)) for failed in failures]
    notes = list(map(join_notes, tallies, results["note"]))
    return results.assign(note=notes, n_failed=[failed.n_failed for failed in failures])


def arrival_times(
    table: pd.DataFrame,
    *,
    value: str,
    threshold: float,
    run: str = "seed",
    along: str = "step",
    by: str | Sequence[str] | None = None,
    direction: str | None = None,
) -> pd.DataFrame:
    """Each run's first checkpoint at or past `threshold`. The arguments are those of `time_to_reach`.

    Returns:
      A row per run: the `by` columns, run, time (empty if it has not arrived), after (the last checkpoint at which it
      had not), last (its last checkpoint with a value), outcome ("reached", "censored" or "failed"), and fell_back
      (whether it arrived, but is short of the threshold at the last).
    """
    labels, runs, _, _ = _arrivals(table, value, threshold, run, along, by, direction)
    return beside(labels.iloc[runs["group"]].reset_index(drop=True), runs.loc[:, ["run", *_OF_A_RUN]])


def _arrivals(
    table: pd.DataFrame,
    value: str,
    threshold: float,
    run: str,
    along: str,
    by: str | Sequence[str] | None,
    direction: str | None,
) -> tuple[pd.DataFrame, pd.DataFrame, list[Failures], str]:
    """The groups' labels, a row for each run of each group, each group's failures, and the direction."""
    if not (isinstance(threshold, numbers.Real) and math.isfinite(threshold)):
        raise TableError(f"threshold must be a number, not {threshold!r}.")
    for name in (run, along):
        checks.column(table, name)
    roles, by = Roles(run=run, along=along), checks.column_list(by)
    labels, groups = split(table, [value], roles, by, one_row_each=True)

    # `split` leaves out all of a failed run, but here its checkpoints before the failure count.
    values = checks.numeric_column(table, value)
    rows = pd.DataFrame(
        {
            "group": group_codes(table, by),
            "code": label_codes(table, run, are_pooled=True),
            "run": table[run].to_numpy(object),
            "step": checks.numeric_column(table, along),
            "value": np.where(is_number(values), values, np.nan),
            "failed": failed_rows(table, [value], roles, by),
        }
    )
    rows = rows.loc[(rows["code"] >= 0) & np.isfinite(rows["step"])].sort_values(["group", "code", "step"])
    if rows["value"].isna().to_numpy().all() and not rows["failed"].to_numpy().any():
        raise TableError(f"no row has a {value!r}, a {run!r} and a {along!r}.")
    direction = _direction(rows, value, threshold) if direction is None else direction
    checks.one_of("direction", direction, DIRECTIONS)

    keys, step = [rows["group"], rows["code"]], rows["step"].where(rows["value"].notna())
    if str(table[value].dtype).lower() == "float32":  # In which 0.95 is a little less than 0.95.
        threshold = float(np.float32(threshold))
    is_past = rows["value"] >= threshold if direction == "rising" else rows["value"] <= threshold
    time = step.where(is_past).groupby(keys).transform("min")
    rows = rows.assign(time=time, after=step.mask(step >= time), last=step, last_past=step.where(is_past))
    ways = {"run": "first", "failed": "any"} | dict.fromkeys(["time", "after", "last", "last_past"], "max")
    runs: Any = rows.groupby(["group", "code"]).agg(ways).reset_index()
    runs["outcome"] = np.select([runs["time"].notna(), runs["failed"]], ["reached", "failed"], "censored")
    runs["fell_back"] = runs["last_past"] < runs["last"]
    runs["start"] = min(0.0, rows["step"].min())
    runs["name"] = [run_name(run, label) for label in runs["run"]]
    return labels, runs, [group.failures for group in groups], direction


def _direction(rows: pd.DataFrame, value: str, threshold: float) -> str:
    """A group is rising if its runs start below the threshold and go up. All such evidence must agree."""
    runs: Any = rows.groupby(["group", "code"])["value"].agg(["first", "last"])
    ahead = threshold - runs["first"].groupby("group").median()
    trend = (runs["last"] - runs["first"]).groupby("group").mean()
    found = {"rising" if side > 0 else "falling" for side in ahead[ahead * trend > 0]}
    if usual := _USUAL_DIRECTION.get(re.split(r"[_/ ]", str(value).lower())[-1]):
        found.add(usual)
    if len(found) != 1:
        raise TableError(
            f"it is not clear whether {value!r} should rise to {threshold:g} or fall to it. Give --direction=rising "
            "or --direction=falling. In Python, that is an argument."
        )
    return found.pop()


def _median(runs: pd.DataFrame, direction: str, confidence: float) -> _Median:
    outcome = runs["outcome"].to_numpy()
    has_reached, is_censored = outcome == "reached", outcome == "censored"
    parent = forks.parent_codes(runs["run"])
    # A parent's forks share its weight of 1, so that if they arrive together they are one run.
    weights = np.ones(len(runs)) if parent is None else 1 / np.bincount(parent)[parent]
    n = round(weights.sum())
    # Each run's time lies between these two, whatever the reason that it stopped.
    earliest = np.where(outcome == "failed", np.inf, runs["after"].fillna(runs["start"]))
    latest = np.where(has_reached, runs["time"], np.inf)
    estimate = _kaplan_meier_median(np.where(is_censored, earliest, latest), has_reached, weights)

    rank = int(np.sum(special.bdtr(np.arange(n), n, 0.5) <= (1 - confidence) / 2))
    low, high = runs["start"].iloc[0], np.inf
    if rank:
        low, high = _ranked(earliest, weights, rank), -_ranked(-latest, weights, rank)
    needed = math.ceil(1 - math.log2(1 - confidence))

    def named(mask: Any, what: str) -> str:
        return f"{what}: {listed(runs.loc[mask, 'name'].tolist())}" if mask.any() else ""

    note = join_notes(
        forks.note_of(len(runs), n),
        named(is_censored, "not yet arrived"),
        named(outcome == "failed", "counted as never arriving"),
        named(has_reached & runs["after"].isna().to_numpy(), "there already at the first checkpoint"),
        named(runs["fell_back"], "fell back later"),
        "fewer than half arrived, so the median is not reached" if math.isinf(estimate) else "",
        "" if rank else f"it takes {needed} runs to bound a median with {100 * confidence:g}% confidence",
        "too few arrived to bound the median from above" if rank and math.isinf(high) and estimate < high else "",
    )
    counts: dict[str, Any] = {
        "n_reached": int(has_reached.sum()),
        "n_censored": int(is_censored.sum()),
        "n_runs": len(runs),
    }
    return _Median(estimate=estimate, low=float(low), high=float(high), direction=direction, note=note, **counts)


def _ranked(times: Floats, weights: Floats, rank: int) -> float:
    """The earliest of the times that make up this rank."""
    order = np.argsort(times)
    return times[order][np.argmax(np.cumsum(weights[order]) > rank - 1 + 1e-9)]


def _kaplan_meier_median(times: Floats, has_reached: np.ndarray, weights: Floats) -> float:
    steps = np.unique(times[has_reached])
    arrivals, at_risk = ((times == steps[:, None]) & has_reached) @ weights, (times >= steps[:, None]) @ weights
    still_waiting = np.cumprod(1 - arrivals / at_risk)
    return float(steps[still_waiting <= 0.5 + 1e-12].min(initial=np.inf))
