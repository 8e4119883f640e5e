"""The variance report's parts on whole curves: which run is different, and when each reaches a threshold."""

import math
from typing import Any

import pandas as pd

from ... import stats
from ...stats.failures import RECORD
from .aligning import CELL
from .kit import COLORS, Answer, Block, Curves, Figure, Section, Table, count, palette
from .run_map import MOST_MAPS, in_order, map_section, notable_first, run_label
from .spread import Spread

_DASHES = ("-", "--", ":")
_MOST_ANSWERS = 2
_MOST_NAMED = len(COLORS) * len(_DASHES)
ARRIVAL_METHOD = (
    "A run's time is its first checkpoint at or past the threshold. A run that has not arrived is censored at its last "
    "checkpoint, and one that failed first never arrives. We give the Kaplan–Meier median with the exact binomial 95% "
    "interval, whose lower end is moved back to the checkpoint before."
)


def curve_map(spread: Spread) -> pd.DataFrame:
    """`stats.map_curves` for each cell, of the runs that reach its last step. It is empty if no cell has two curves."""
    finished = spread.final.loc[:, [*CELL, "run", "step"]].rename(columns={"step": "last"})
    curves = spread.values.merge(finished).loc[lambda rows: (rows["step"] <= rows["last"]) & ~rows[RECORD]]
    sizes: Any = curves.groupby(CELL)[["run", "step"]].transform("nunique")
    curves = curves.loc[(sizes > 1).all(axis=1), [*CELL, "run", "step", "value"]]
    if curves.empty:
        return pd.DataFrame()
    rows = stats.map_curves(curves, value="value", run="run", along="step", by=CELL)
    n_failed: Any = spread.at_last_step.groupby(CELL)[RECORD].sum()
    return rows.drop(columns="n_failed").join(n_failed.rename("n_failed"), on=CELL)


def difference_section(spread: Spread, rows: pd.DataFrame) -> tuple[Answer, Section]:
    """The map that `curve_map` gave, and each run's curve by name."""
    rows = _with_titles(spread, rows)
    curves = _with_titles(spread, spread.values.loc[~spread.values[RECORD]])
    outliers = rows.loc[rows["outlier"], "run"].tolist()
    caption = f"Each run's {spread.quantity}, by name."
    figure = named_curves("runs", caption, curves, notable_first(rows), outliers, (str(spread.along), spread.quantity))
    return map_section(rows.drop(columns="task"), "its whole curve", [figure])


def arrival_section(
    spread: Spread, medians: pd.DataFrame, times: pd.DataFrame, threshold: float
) -> tuple[list[Answer], Section]:
    """From `stats.time_to_reach` and `stats.arrival_times` for each cell."""
    goal = f"{'rise' if medians['direction'].iloc[0] == 'rising' else 'fall'} to {threshold:g}"
    results = [
        {
            "result": spread.name_of(row),
            "arrived": f"{row['n_reached']} of {count(row['n_runs'], 'run')}",
            "median [95%]": _median(row),
            "note": row["note"],
        }
        for row in medians.to_dict("records")
    ]
    listing = [
        {"result": spread.name_of(row), "run": row["run"], "outcome": _outcome(row, str(spread.along))}
        for row in times.sort_values([*CELL, "time"]).to_dict("records")
    ]
    caption = f"The {spread.along} at which runs {goal}, as in time_to_reach.csv."
    blocks: list[Block] = [Table(pd.DataFrame(results), caption), ARRIVAL_METHOD]
    curves = _with_titles(spread, spread.values.loc[~spread.values[RECORD]])
    curves = curves.merge(times.loc[:, [*CELL, "run", "time"]], "left")
    if titles := list(dict.fromkeys(curves.dropna(subset="time")["panel"])):
        caption = "The runs that arrived, lined up at their own arrival. A mean curve would blur a sudden change."
        curves, axes = (
            curves.assign(step=curves["step"] - curves["time"]),
            (f"{spread.along} since arrival", spread.quantity),
        )
        blocks.append(named_curves("arrival", caption, curves, titles, [], axes, threshold))
    blocks.append(Table(pd.DataFrame(listing), "When each run arrived, as in arrivals.csv."))
    section = Section("When each seed gets there", blocks)
    shown = results[: 1 if len(results) > _MOST_ANSWERS else None]
    among = f", in the first of {len(results):,} results" * (len(shown) < len(results))
    answers = [
        Answer(
            f"When does {row['result']} {goal}?",
            f"Half the runs by {spread.along} {median:,.10g}" if math.isfinite(median) else f"Only {row['arrived']} do",
            row["median [95%]"],
            f"the median; {row['arrived']} get there{among}",
            section=section,
        )
        for row, median in zip(shown, medians["estimate"], strict=False)
    ]
    return answers, section


def _median(row: Any) -> str:
    estimate, low, high = (f"{row[end]:,.10g}".replace("inf", "∞") for end in ("estimate", "low", "high"))
    return f"{estimate if math.isfinite(row['estimate']) else 'unknown'} [{low}, {high}]" if row["n_runs"] else "–"


def _outcome(row: Any, along: str) -> str:
    if row["outcome"] == "reached":
        return f"arrived at {along} {row['time']:,.10g}" + (", and fell back" if row["fell_back"] else "")
    if row["outcome"] == "failed":
        return "failed before arriving"
    return "has no value" if math.isnan(row["last"]) else f"not there by {along} {row['last']:,.10g}"


def _with_titles(spread: Spread, rows: pd.DataFrame) -> pd.DataFrame:
    """With each cell's name in `panel`, which is empty if there is only one."""
    cells = spread.values.loc[:, CELL].drop_duplicates()
    return rows.merge(cells.assign(panel=list(map(spread.name_of, cells.to_dict("records"))) if len(cells) > 1 else ""))


def named_curves(
    name: str,
    caption: str,
    curves: pd.DataFrame,
    titles: list[str],
    outliers: list[str],
    axes: tuple[str, str],
    threshold: float | None = None,
) -> Figure:
    """Draws as many of these panels as a legend can name the runs of. Of too many runs, it names the outliers.

    `curves` has panel, run, step and value. A run whose steps are empty is not drawn, but keeps its look.
    """
    shown, every = titles[:MOST_MAPS], curves.loc[:, ["panel", "run"]].drop_duplicates()
    while len(shown) > 1 and every.loc[every["panel"].isin(shown), "run"].nunique() > _MOST_NAMED:
        shown.pop()
    if len(shown) < len(titles):
        caption += f" These are {len(shown)} of {len(titles):,} results."
    runs = in_order(every.loc[every["panel"].isin(shown), "run"])
    if len(runs) > _MOST_NAMED:
        runs = [run for run in runs if run in outliers][:_MOST_NAMED]
        caption += " There are too many to name: grey lines are the runs that are not in the legend."
    looks = {
        label: look._replace(linestyle=_DASHES[place // len(COLORS)])
        for place, (label, look) in enumerate(palette(map(run_label, runs)).items())
    }
    curves = curves.assign(run=curves["run"].map(run_label)).dropna(subset="step")
    panels = [
        Curves(
            curves.loc[curves["panel"] == title, ["run", "step", "value"]],
            "step",
            series="run",
            run="run",
            rules={} if threshold is None else {threshold: "threshold"},
            title=title,
            xlabel=axes[0],
            ylabel=axes[1],
        )
        for title in shown
    ]
    return Figure(name, caption, panels, looks=looks)
