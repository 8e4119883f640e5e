"""Sentences that claim no more than their intervals support.

A family is a table with a row for each series that was tried: its SERIES labels and a result from `stats`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from ..... import stats
from ....estimates.frames import ENDS, where
from ....reports.kit import count, interval_of, next_seed_clause, number, p_cell, span, survives
from .figures import ordered
from .study import SERIES, has

LEVEL = 0.05
WEAK = 0.3  # A correlation smaller than this is called weak.

Row: TypeAlias = Mapping[Any, Any]
# Estimates one series of a family again, at another confidence.
Reestimate: TypeAlias = Callable[[Row, float], Row]


def name(series: Row) -> str:
    return f"layer {series['layer']:g} {series['term']} {series['indicator']}"


def rows_of(table: pd.DataFrame, labels: Row, columns: list[str]) -> pd.DataFrame:
    """The rows that have the same labels in those columns."""
    return where(table, **{column: labels[column] for column in columns})


def schemes(table: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    for scheme in ordered(table["scheme"].unique()):
        yield scheme, table.loc[table["scheme"] == scheme]


def largest(table: pd.DataFrame, sizes: Any) -> Row:
    return table.iloc[int(pd.Series(sizes).argmax())].to_dict()


def pool(runs: pd.DataFrame, by: list[str], confidence: float = 1 - LEVEL) -> pd.DataFrame:
    """Correlations of single runs, pooled for new seeds of these tasks."""
    return stats.pool_correlations(runs, run="run", task="task", by=by, confidence=confidence)


def pool_z(runs: pd.DataFrame, by: list[str], confidence: float = 1 - LEVEL) -> pd.DataFrame:
    """Like `pool`, for a column `z` that is on Fisher's scale already."""
    pooled = stats.mean_interval(runs, value="z", run="run", task="task", by=by, confidence=confidence, match=False)
    return pooled.assign(**{column: np.tanh(pooled[column]) for column in (*ENDS, "next_low", "next_high")})


def repool(runs: pd.DataFrame, by: list[str], how: Callable[..., pd.DataFrame] = pool) -> Reestimate:
    return lambda series, confidence: how(rows_of(runs, series, by), by, confidence).iloc[0].to_dict()


def picked(series: Row, among: int, reestimate: Reestimate) -> str:
    """A series' result, and then a Bonferroni interval, which holds however it was picked among that many."""
    usual = reestimate(series, 1 - LEVEL)
    if among == 1 or pd.isna(usual["low"]):
        return with_interval(usual)
    wide = reestimate(series, 1 - LEVEL / among)
    return f"{with_interval(usual)}, or {span(wide['low'], wide['high'], _digits(usual))} allowing for the pick"


def with_interval(result: Row) -> str:
    return interval_of(result, _digits(result))


def next_seed(result: Row) -> str:
    return next_seed_clause(result, _digits(result))


def over(result: Row) -> str:
    """What a result's interval covers, and how many runs stand behind it."""
    runs = count(int(result["n_runs"]), "run")
    return f"over {result['generalises_over']} ({runs})" if pd.notna(result["low"]) else f"in {runs}"


def _digits(result: Row) -> int:
    """Enough that neither the interval nor the estimate's distance from 1 is rounded away."""
    room = np.fmin(result["high"] - result["low"], 1 - abs(result["estimate"]))
    return 2 + int(0 < room < 0.02) + int(0 < room < 0.001)


def is_clear(family: pd.DataFrame) -> pd.Series:
    return family.loc[:, "p_adjusted"] < LEVEL - 1e-12  # A permutation test can land on the level itself.


def is_weak(family: pd.DataFrame) -> bool:
    """Whether all series are weak. That needs every test to pass, and so no adjustment (Berger, 1982)."""
    return bool(((family["low"] > -WEAK) & (family["high"] < WEAK)).all())


def median_size(table: pd.DataFrame, column: str = "estimate") -> float:
    return table.loc[:, column].abs().median()


def reworded(notes: Any, score: str) -> pd.Series:
    """Notes from `stats`, with the working names of the columns replaced by what they hold."""
    return notes.str.replace("score is", f"{score} is").str.replace("value is", "the indicator is")


def usual_note(family: pd.DataFrame) -> str:
    """Why most of these rows have no result."""
    notes = family["note"].dropna()
    return str(notes.mode().iloc[0]).split("; ")[-1] if len(notes) else "no reason was given"


def follows(family: pd.DataFrame, what: str, reestimate: Reestimate) -> str:
    """Says how closely the strongest series follows `what`, how sure that is and over what; then how many do."""
    defined = family.dropna(subset="estimate")
    if defined.empty:
        return f"no series can be correlated with {what} ({usual_note(family)})"
    series = count(len(defined), "series", "series")
    tested = defined.dropna(subset="p")
    if tested.empty:
        top = largest(defined, defined["estimate"].abs())
        claim = f"there are too few runs to tell whether any of {series} follows {what}"
        if "same value" in usual_note(defined):
            claim = f"all runs give the same correlation with {what} in {series}"
        return f"ρ reaches {number(top['estimate'])} with no interval ({name(top)}); {claim}"

    covers = tested["generalises_over"].mode().iloc[0]
    what += "" if "seeds" in covers else " in the runs at hand"
    clear = tested.loc[is_clear(tested)]
    if len(clear):
        claim = f"{len(clear)} of {series} {'follows' if len(clear) == 1 else 'follow'} {what}"
        if is_weak(defined):
            claim += ", though only weakly"
        if lasting := sum(map(survives, clear.to_dict("records"))):
            claim += f", and in {lasting} that survives a change of seed"
            claim += " (on average over tasks)" if "tasks" in covers else ""
        elif clear["n_failed"].any():
            claim += ", though runs diverged"
        elif "seeds" in covers:
            claim += ", though in each the next seed may disagree"
    elif is_weak(defined):
        claim = f"none of {series} follows {what} more than weakly"
    else:
        units = "runs or sentences" if "sentences" in covers else "runs"
        claim = f"there are too few {units} to tell whether any of {series} follows {what}"
    if len(tested) < len(defined):
        claim += f" ({len(defined) - len(tested)} could not be tested)"
    candidates = clear if len(clear) else tested
    top = largest(candidates, candidates["estimate"].abs())
    return f"ρ reaches {picked(top, len(tested), reestimate)}{next_seed(top)}, for {name(top)}, {over(top)}; {claim}"


def against_other_seed(table: pd.DataFrame, what: str) -> str:
    """A clause that sets the typical correlation beside its control, where there is one."""
    both = table.dropna(subset=["estimate", "other_seed"])
    if both.empty:
        return ""
    own, other = (number(median_size(both, column)) for column in ("estimate", "other_seed"))
    return f"; the median size of ρ is {own} with a run's own {what}, and {other} with another seed's"


def generalises(family: pd.DataFrame) -> str:
    """What the intervals of a family stand on, in the words of `stats`."""
    tested = family.dropna(subset="low")
    if tested.empty:
        return f"There are no intervals: {usual_note(family.dropna(subset='estimate'))}."
    usual = tested.loc[tested["n_runs"] == tested["n_runs"].max()]
    note = "" if (usual["note"] == "").any() else f" Note: {usual_note(usual)}."
    return (
        f"Intervals generalise over {usual['generalises_over'].iloc[0]}. They rest on "
        f"{count(int(usual['n_runs'].max()), 'run')}, which typically count as "
        f"{number(float(usual['n_units'].median()), 0)} independent units.{note}"
    )


def listing(table: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """A family for the page: its labels, its estimates with their intervals, and some columns renamed."""
    rows = table.dropna(subset="estimate")
    result = rows.loc[:, SERIES].assign(**{"estimate [95%]": [with_interval(row) for row in rows.to_dict("records")]})
    if "next_low" in rows and has(rows, "next_low"):
        result["next seed"] = [span(row["next_low"], row["next_high"], _digits(row)) for row in rows.to_dict("records")]
    for column, title in columns.items():
        result[title] = rows[column].map(p_cell) if column in ("p_adjusted", "p_family") else rows[column]
    return result


def last_layer(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table["layer"] == table.groupby("scheme")["layer"].transform("max")]
