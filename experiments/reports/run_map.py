"""A map of the runs, and what its outliers and kinds mean in words. For `stats.map_curves` and `stats.map_pairs`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .kit import (
    CANNOT_TELL,
    NO,
    TOO_FEW,
    YES,
    Answer,
    Block,
    Figure,
    Note,
    Points,
    Section,
    Table,
    count,
    join,
    palette,
    percent,
)
from .spread import MOST_SENTENCES

MOST_MAPS = 6
_ENOUGH_RUNS = 8  # With fewer, a search that finds nothing says little.
_MOST_NAMED = 32  # On a map with more runs, only the outliers are named.
METHOD = (
    "Runs are mapped by classical multidimensional scaling. Outliers were sought by a generalised ESD test of the "
    "distance from the other runs, and kinds by the cleanest split along the map's axes, against that of normal runs. "
    "Each search has a false-alarm rate of about 5% over all results together, and no run was removed."
)


def map_section(rows: pd.DataFrame, about: str, more: Sequence[Block] = ()) -> tuple[Answer, Section]:
    """Names the outliers and kinds, and draws the map.

    `about` says what the distances are of. If `rows` has several groups, its column `panel` holds their titles.
    """
    rows = rows.assign(**{name: rows[name].fillna("") if name in rows else "" for name in ("panel", "task")})
    rows = rows.assign(run=rows["run"].map(run_label, na_action="ignore"))
    cells = [own for _, own in rows.groupby(["panel", "task"], sort=False)]
    found = [one for own in cells for one in _findings(own)]
    notes = [note for note in dict.fromkeys("; ".join(rows["note"]).split("; ")) if note]
    blocks: list[Block] = [Table(pd.DataFrame(found), f"What sets runs apart, by {about}.")] if found else []
    if len(placed := rows.dropna(subset="shown").loc[lambda some: some["n_runs"] >= 3]):
        blocks.append(_figure(placed, about))
    blocks += [*more, METHOD, *([Note(f"Notes: {'; '.join(notes[:MOST_SENTENCES])}.")] if notes else [])]
    section = Section("Which seed is different?", blocks)

    fewest = min(len(own.dropna(subset="distance")) for own in cells)
    if found:
        verdict = f"Yes: {found[0]['runs']}" if len(found[0]["runs"]) < 30 else YES
        meaning = ", ".join(filter(None, [found[0]["finding"], found[0]["where"]]))
        meaning += f"; and {len(found) - 1:,} more" if len(found) > 1 else ""
    else:
        no = f"{NO}, among the survivors" if rows.loc[:, "n_failed"].any() else NO
        verdict = CANNOT_TELL if any("tie" in note.split() for note in notes) else no
        verdict = verdict if fewest >= _ENOUGH_RUNS else TOO_FEW
        meaning = f"no outlier and no distinct kinds were found among {count(fewest, 'run')}"
    return Answer(f"Does any seed stand apart by {about}?", verdict, meaning=meaning, section=section), section


def run_label(run: object) -> str:
    return f"run {run}" if str(run).isdigit() else str(run)


def in_order(runs: Iterable[str]) -> list[str]:
    """The distinct names, with run 2 before run 10."""
    return sorted(set(runs), key=lambda run: (len(run), run))


def notable_first(rows: pd.DataFrame) -> list[str]:
    """The titles of the panels, those with an outlier or a second kind before the others."""
    is_plain: Any = (rows["kind"] == 1).groupby(rows["panel"], sort=False).all()
    return is_plain.sort_values(kind="stable").index.tolist()


def _findings(rows: pd.DataFrame) -> Iterator[dict[str, str]]:
    place = ", ".join(str(part) for part in (rows["panel"].iloc[0], rows["task"].iloc[0]) if part != "")
    for row in rows.loc[rows["outlier"]].to_dict("records"):
        at = row.get("furthest_at", math.nan)
        finding = "an outlier" + ("" if math.isnan(at) else f", furthest off at {at:,.10g}")
        yield {"runs": row["run"], "finding": finding, "where": place}
    kinds = [join(in_order(own["run"])) for _, own in rows.loc[rows["kind"] > 0].groupby("kind")]
    if len(kinds) > 1:
        finding = f"{count(len(kinds), 'kind')} of run, so their mean may describe none"
        yield {"runs": "; ".join(kinds), "finding": finding, "where": place}


def _figure(rows: pd.DataFrame, about: str) -> Figure:
    titles = notable_first(rows)
    kinds = "kind " + rows["kind"].astype(str) if rows.loc[:, "kind"].max() > 1 else "runs"
    has_tasks = rows.loc[:, "task"].nunique() > 1
    rows = rows.assign(group=rows["task"] if has_tasks else np.where(rows["outlier"], "outlier", kinds))
    rows = rows.assign(name=rows["run"].where(rows["outlier"] | (rows["n_runs"] <= _MOST_NAMED), ""))
    panels = []
    for title in titles[:MOST_MAPS]:
        own = rows.loc[rows["panel"] == title]
        panel = Points(
            own.loc[:, ["run", "name", "group", "x", "y", "outlier", "kind"]],
            "x",
            value="y",
            series="group",
            hollow="outlier" if has_tasks else None,
            named="name",
            title=title,
            xlabel=f"distance (both axes show {percent(own['shown'].iloc[0])} of the spread)",
            ylabel="distance",
            settings={"aspect": "equal", "adjustable": "datalim", "xmargin": 0.15, "ymargin": 0.15},
        )
        panels.append(panel)
    caption = f"A map of the runs: those that are alike by {about} lie close together. Only distances have a meaning."
    if len(titles) > MOST_MAPS:
        caption += f" These are {MOST_MAPS} of {len(titles):,} results, those with a finding first."
    looks = palette(sorted(set(rows["group"]), key=lambda name: (name == "outlier", str(name))))
    return Figure("map", caption, panels, looks=looks, has_legend=len(looks) > 1)
