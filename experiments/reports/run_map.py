"""A map of the runs, and what its outliers and kinds mean in words. For `stats.map_curves` and `stats.map_pairs`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from .kit import Block, Figure, Finding, Note, Points, Section, count, join, palette, percent
from .spread import MOST_SENTENCES

MOST_MAPS = 6
_MOST_NAMED = 32  # On a map with more runs, only the outliers are named.
METHOD = (
    "Runs are mapped by classical multidimensional scaling. Outliers were sought by a generalised ESD test of the "
    "distance from the other runs, and kinds by the cleanest split along the map's axes, against that of normal runs. "
    "Each search has a false-alarm rate of about 5% over all results together, and no run was removed."
)


def map_section(rows: pd.DataFrame, about: str, more: Sequence[Block] = ()) -> tuple[Finding, Section]:
    """Names the outliers and kinds, and draws the map.

    `about` says what the distances are of. If `rows` has several groups, its column `panel` holds their titles.
    """
    rows = rows.assign(**{name: rows[name].fillna("") if name in rows else "" for name in ("panel", "task")})
    rows = rows.assign(run=rows["run"].map(run_label, na_action="ignore"))
    cells = [own for _, own in rows.groupby(["panel", "task"], sort=False)]
    lines = [line for own in cells for line in _sentences(own)]
    if len(lines) > MOST_SENTENCES:
        lines[MOST_SENTENCES:] = [f"The table of the map has {len(lines) - MOST_SENTENCES:,} more such findings."]
    notes = [note for note in dict.fromkeys("; ".join(rows["note"]).split("; ")) if note]
    most: Any = max(own["distance"].count() for own in cells)
    if lines:
        lines.insert(0, f"By {about}:")
    elif most < 3:
        lines = [f"There are too few comparable runs to tell by {about}."]
    else:
        caveat = " So few runs can hide much." if most < 8 else ""
        lines = [f"By {about}, the tests find no outlier and no distinct kinds of run.{caveat}"]
    lines += [f"Note: {note}." for note in notes if "tie" in note.split()][:MOST_SENTENCES]

    blocks: list[Block] = [Finding("\n".join(lines))]
    if len(placed := rows.dropna(subset="shown").loc[lambda some: some["n_runs"] >= 3]):
        blocks.append(_figure(placed, about))
    blocks += [*more, METHOD, *([Note(f"Notes: {'; '.join(notes[:MOST_SENTENCES])}.")] if notes else [])]
    section = Section("Which seed is different?", blocks)
    return Finding("\n".join(lines), label="Which seed is different?", section=section), section


def run_label(run: object) -> str:
    return f"run {run}" if str(run).isdigit() else str(run)


def in_order(runs: Iterable[str]) -> list[str]:
    """The distinct names, with run 2 before run 10."""
    return sorted(set(runs), key=lambda run: (len(run), run))


def notable_first(rows: pd.DataFrame) -> list[str]:
    """The titles of the panels, those with an outlier or a second kind before the others."""
    is_plain: Any = (rows["kind"] == 1).groupby(rows["panel"], sort=False).all()
    return is_plain.sort_values(kind="stable").index.tolist()


def _sentences(rows: pd.DataFrame) -> list[str]:
    place = ", ".join(str(part) for part in (rows["panel"].iloc[0], rows["task"].iloc[0]) if part != "")
    where = f" in {place}" if place else ""
    lines = []
    for row in rows.loc[rows["outlier"]].to_dict("records"):
        at = row.get("furthest_at", math.nan)
        lines.append(
            f"{row['run']} is an outlier{where}" + ("." if math.isnan(at) else f", furthest off at {at:,.10g}.")
        )
    kinds = [join(in_order(own["run"])) for _, own in rows.loc[rows["kind"] > 0].groupby("kind")]
    if len(kinds) > 1:
        lines.append(
            f"The runs{where} are of {count(len(kinds), 'kind')} ({'; '.join(kinds)}), so their mean may describe none."
        )
    return lines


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
            xlabel=f"both axes: {percent(own['shown'].iloc[0])} of the spread",
            settings={"aspect": "equal", "adjustable": "datalim", "xmargin": 0.15, "ymargin": 0.15},
        )
        panels.append(panel)
    caption = f"A map of the runs: those that are alike by {about} lie close together. Only distances have a meaning."
    if len(titles) > MOST_MAPS:
        caption += f" These are {MOST_MAPS} of {len(titles):,} results, those with a finding first."
    looks = palette(sorted(set(rows["group"]), key=lambda name: (name == "outlier", str(name))))
    return Figure("map", caption, panels, looks=looks, has_legend=len(looks) > 1)
