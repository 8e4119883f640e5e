"""Which run ends apart from the others, with a figure in which each run can be found by its name."""

import math
from typing import Any

import pandas as pd
from scipy import special

from ...stats.outliers import odd_one_out
from .aligning import CELL
from .kit import (
    NO,
    TOO_FEW,
    Answer,
    Block,
    Figure,
    HeatMap,
    Intervals,
    Names,
    Note,
    Section,
    Table,
    number,
    palette,
)
from .run_map import run_label
from .shapes import names_of, quantities_of, varying
from .spread import LEVEL, ROUNDING, Spread

_FAR = 5  # In standard deviations. The answer is no only if a run so far off would have been found.
_HOPELESS = 20
_MOST_PANELS, _MOST_RUNS, _MOST_RESULTS = 3, 40, 48
_METHOD = (
    "The test is Rosner's generalised ESD, at 5% over all results together. It sets aside up to a fifth of the runs in "
    "turn, and two among seven or more. More failures than that can hide each other. Outlying runs stay in every "
    "interval, which they make less trustworthy."
)


def outlier_section(spread: Spread, outliers: pd.DataFrame) -> tuple[Answer, Section]:
    """`outliers` are those of `Spread.outliers`."""
    cells = [own for _, own in spread.final.groupby(CELL)]
    lone = [
        own.iloc[place]
        for own in cells
        if len(own) < 10 and (place := odd_one_out(own["value"].to_numpy(float))) is not None
    ]
    blocks: list[Block] = [_METHOD, *([_runs_figure(spread)] if len(spread.final) > len(cells) else [])]
    if len(outliers):
        rows = _named(spread, outliers).rename(columns={"others_mean": "the others' mean", "others_sd": "their sd"})
        blocks.append(Table(rows, "The runs that lie apart, as in outliers.csv.", digits=4))
    if lone:
        caption = "Where one run alone differs. The other runs tie, so no test applies."
        blocks.append(Table(_named(spread, pd.DataFrame(lone)), caption, digits=4))
    reach = _reach(min(map(len, cells), default=0), len(cells))
    limit = f"a run would have to lie {number(reach, 1)} standard deviations from the rest to be found"
    limit = limit if reach < _HOPELESS else "so few runs can hide almost any outlier"
    if not len(outliers) and not lone:
        blocks.append(
            Note(
                "No run lies further from the others than chance allows" + (f", but {limit}." if reach > _FAR else ".")
            )
        )
    section = Section("Outlying seeds", blocks)

    question = "Does any run end apart from the others?"
    if found := outliers.to_dict("records") or lone:
        row, others = found[0], len({(one["task"], one["run"]) for one in found}) - 1
        verdict = f"Yes: {run_label(row['run'])}" + (f" and {others} more" if others else "")
        value, mean = (f"{row.get(name, math.nan):.4g}".replace("-", "−") for name in ("value", "others_mean"))
        rest = f"the others have {mean}" if len(outliers) else "the others tie"
        return Answer(question, verdict, value, f"for {spread.name_of(row)}; {rest}", section=section), section
    no = f"{NO}, among the survivors" if spread.final_intervals.loc[:, "n_failed"].any() else NO
    return Answer(question, no if reach <= _FAR else TOO_FEW, meaning=limit, section=section), section


def _reach(n_runs: int, n_cells: int) -> float:
    """How many of the others' standard deviations a lone outlier must lie from their mean, to be found."""
    if n_runs < 3:
        return math.inf
    return float(special.stdtrit(n_runs - 2, 1 - LEVEL / (2 * n_runs * n_cells)) * math.sqrt(n_runs / (n_runs - 1)))


def _named(spread: Spread, rows: pd.DataFrame) -> pd.DataFrame:
    names = [spread.name_of(row) for row in rows.to_dict("records")]
    return rows.assign(series=names).drop(columns=["task", "step"]).rename(columns={"series": "result"})


def _runs_figure(spread: Spread) -> Figure:
    """Each run's last values, or where there are many results, its distance from the mean in each."""
    rows = spread.final.assign(name=spread.final["run"].map(run_label))
    cells: Any = rows.groupby(CELL)["value"]
    mean, sd = cells.transform("mean"), cells.transform("std")
    rows["distance"] = (rows["value"] - mean) / sd.where(sd > ROUNDING * mean.abs())
    cut = ""
    for keys, most, what in ((["task", "run"], _MOST_RUNS, "runs"), (["series"], _MOST_RESULTS, "results")):
        furthest: Any = rows.assign(size=rows["distance"].abs().fillna(0)).groupby(keys)["size"].max()
        if len(furthest) > most:
            rows = rows.merge(furthest.nlargest(most).reset_index().loc[:, keys])
            cut += f" Of {len(furthest):,} {what}, these are the {most} with the furthest values."
    rows = rows.assign(length=rows["name"].str.len()).sort_values(["task", "length", "name", "series"])
    labels = spread.labels_of(rows).drop(columns="task")
    rows = rows.drop(columns="length").assign(quantity=quantities_of(labels, spread.quantity))
    runs = Names("name", blocks="task" if rows.loc[:, "task"].nunique() > 1 else None)
    if rows.loc[:, "series"].nunique() <= _MOST_PANELS:
        panels = [
            Intervals(
                own,
                runs,
                value="value",
                series="task",
                title=spread.names[own["series"].iloc[0]],
                xlabel=own["quantity"].iloc[0],
            )
            for _, own in rows.groupby("series")
        ]
        caption = f"Each run's last {spread.quantity}, by name.{cut}"
        return Figure("each run", caption, panels, looks=palette(spread.values["task"]), has_legend=False)
    labels = varying(labels)
    if (
        "layer" in labels
        and labels.loc[:, "layer"].notna().all()
        and len(labels.drop(columns="layer").drop_duplicates()) <= 8
    ):
        rows = rows.assign(layer=labels["layer"].astype(int).to_numpy(), block=names_of(labels.drop(columns="layer")))
        across, xlabel = Names("layer", blocks="block"), "layer"
    else:
        rows, across, xlabel = rows.assign(result=names_of(labels)), Names("series", "result"), ""
    scale = "standard deviations from the mean of its fellow seeds"
    panel = HeatMap(rows, runs, across, value="distance", scale=scale, limits=(-3, 3), xlabel=xlabel)
    return Figure("each run", f"How far each run's {spread.quantity} lies from the mean, by name.{cut}", [panel])
