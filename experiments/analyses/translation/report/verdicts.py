"""Verdicts that claim no more than their intervals support.

A family is a table with a row for each series that was tried: its SERIES labels and a result from `stats`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from ..... import stats
from ....estimates.frames import ENDS, where
from ....reports.kit import (
    CANNOT_TELL,
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    Answer,
    Section,
    Table,
    count,
    facts,
    interval_of,
    number,
    overall,
    p_cell,
    span,
    survives,
    too_few,
)
from .figures import ordered
from .study import SERIES, has

LEVEL = 0.05
WEAK = 0.3  # A correlation smaller than this is called weak.

Row: TypeAlias = Mapping[Any, Any]
# Estimates one series of a family again, at another confidence.
Reestimate: TypeAlias = Callable[[Row, float], Row]


class Verdict(NamedTuple):
    """What one family shows.

    Attributes:
        said: In plain words.
        facts: Its column of the section's table.
        number: Its leading result, with an interval.
        size: Of that result, to choose among families.
        found: How many series pass, of `tried`.
    """

    said: str
    facts: Mapping[str, object]
    number: str = ""
    size: float = -1
    found: int = 0
    tried: int = 0


def table_of(families: Mapping[str, Verdict], caption: str) -> Table:
    return facts({title: {"answer": one.said, **one.facts} for title, one in families.items()}, caption)


def answer_of(question: str, families: Iterable[Verdict], meaning: str, section: Section) -> Answer:
    """Whether any series of any family passes, with the strongest result."""
    families = list(families)
    passing = [one for one in families if one.said.startswith(YES)]
    top = max(passing or families, key=lambda one: one.size)
    said = overall([one.said for one in families])
    if passing:
        found, tried = sum(one.found for one in passing), sum(one.tried for one in families)
        said = f"{top.said}: {found:,} of {count(tried, 'series', 'series')}"
    return Answer(
        question, said, top.number, meaning if top.number else str(top.facts.get("note", "")), section=section
    )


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
    """A series' result with a Bonferroni interval, which holds however it was picked among that many."""
    return interval_of(reestimate(series, 1 - LEVEL / among), _digits(series))


def with_interval(result: Row) -> str:
    return interval_of(result, _digits(result))


def next_seed(result: Row) -> str:
    return span(result["next_low"], result["next_high"], _digits(result))


def over(result: Row) -> str:
    """What a result's interval covers, and how many runs stand behind it."""
    runs = count(int(result["n_runs"]), "run")
    return f"{result['generalises_over']} ({runs})" if pd.notna(result["low"]) else f"{runs}, with no interval"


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


def follows(family: pd.DataFrame, reestimate: Reestimate, among: int, *, is_barred: bool) -> Verdict:
    """Whether any series follows a score, and how closely the strongest does: the pick of `among`."""
    defined = family.dropna(subset="estimate")
    if defined.empty:
        return Verdict(CANNOT_TELL, {"note": usual_note(family)})
    bounded = defined.dropna(subset="low")
    clear = defined.loc[is_clear(defined)]
    # A yes is best shown by a series whose interval still excludes zero once it allows for the pick.
    outlasting = clear.loc[clear["p"] * among < LEVEL]
    candidates = next(rows for rows in (outlasting, clear, bounded, defined) if len(rows))
    top = largest(candidates, candidates["estimate"].abs())
    covers = "" if bounded.empty else bounded["generalises_over"].mode().iloc[0]
    if is_barred:
        said = RUNS_FAILED
    elif bounded.empty:
        said = CANNOT_TELL if "same value" in usual_note(defined) else TOO_FEW
    elif len(clear):
        said = YES + (", weakly" if is_weak(defined) else "") + ("" if "seeds" in covers else ", in the runs at hand")
    else:
        said = NO if is_weak(defined) else too_few("runs or sentences" if "sentences" in covers else "runs")
    is_tested = has(defined, "p")
    strongest = picked(top, among, reestimate) if len(bounded) else with_interval(top)
    known = {
        "series": len(defined),
        "that follow it": len(clear) if is_tested else "",
        "and do so in the next seed": sum(map(survives, clear.to_dict("records"))) if has(defined, "next_low") else "",
        "that could not be tested": len(defined) - len(bounded) or "",
        "the strongest": name(top),
        "its ρ [95%]": with_interval(top),
        "allowing for the pick": strongest if len(bounded) else "",
        "next seed": next_seed(top),
        "over": over(top),
        "note": usual_note(defined) if bounded.empty else "",
    }
    return Verdict(said, known, strongest, abs(top["estimate"]), len(clear), len(defined))


def with_control(verdict: Verdict, table: pd.DataFrame, score: str) -> Verdict:
    """Adds the typical correlation beside its control, where there is one."""
    both = table.dropna(subset=["estimate", "other_seed"])
    sizes = {f"median |ρ| with a run's own {score}": "estimate", "and with another seed's": "other_seed"}
    return verdict._replace(facts={**verdict.facts, **{k: number(median_size(both, v)) for k, v in sizes.items()}})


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
        result["next seed"] = list(map(next_seed, rows.to_dict("records")))
    for column, title in columns.items():
        result[title] = rows[column].map(p_cell) if column in ("p_adjusted", "p_family") else rows[column]
    return result


def last_layer(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[table["layer"] == table.groupby("scheme")["layer"].transform("max")]
