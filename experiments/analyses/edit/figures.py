"""The report's figures."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from geomjax.directional.edits import VALUE_SITES

from ...estimates.frames import where
from ...reports.kit import Curves, Figure, Intervals, Names, palette, scale_for
from .options import DIAGONAL_SITES, SCALED_SITES

_SITE_LOOKS = palette([*SCALED_SITES, *DIAGONAL_SITES, "block"])
_RATIO = "perplexity ÷ unedited"
_MEASURES = {
    "parallel_ratio": "‖par‖ / ‖perp‖",
    "parallel_energy": "‖par‖² / ‖y‖²",
    "update_ratio": "‖y‖ / ‖r‖",
    "alpha": "α",
}


def perplexity(name: str, caption: str, edits: pd.DataFrame) -> Figure:
    panel = Intervals(
        edits,
        Names("edit"),
        value="perplexity_ratio",
        series="site",
        hollow="control",
        rules={1: ""},
        xlabel=_RATIO,
        settings={"xscale": scale_for(edits["perplexity_ratio"], 10)},
    )
    return Figure(name, caption, [panel], looks=_SITE_LOOKS)


def accuracy(scores: pd.DataFrame) -> Figure:
    names = Names("edit", blocks="task") if scores.loc[:, "edit"].nunique() > 1 else Names("task")
    panel = Intervals(scores, names, xlabel="accuracy", settings={"xlim": (-0.03, 1.03)})
    return Figure("accuracy", "The share of right answers, with 95% intervals.", [panel])


def windows(scores: pd.DataFrame) -> Figure:
    rows = scores.loc[:, ["window"]].assign(loss=scores["nll"] / scores["tokens"])
    rules = {float(np.sum(scores["nll"]) / np.sum(scores["tokens"])): "the whole text"}
    panel = Curves(rows, "window", value="loss", rules=rules, xlabel="window", ylabel="loss (nats a token)")
    return Figure("windows", "The loss in each window of the text. Perplexity is its exponential.", [panel])


def scales(caption: str, edits: pd.DataFrame) -> Iterator[Figure]:
    """For each part, the series of three or more scales of that part alone. There may be none."""
    panels = []
    for part, other in (("parallel", "perpendicular"), ("perpendicular", "parallel")):
        rows = edits.loc[(edits[other] == 1) & ~edits["control"]]
        rows = rows.assign(series=rows["edit"].str.replace(r" \(.*?\)", "", regex=True))
        if len(rows := rows.loc[rows.groupby("series")["edit"].transform("size") > 2]):
            panel = Curves(
                rows,
                part,
                value="perplexity_ratio",
                series="series",
                rules={1: ""},
                xlabel=f"share of the {part} part kept",
                ylabel=_RATIO,
                settings={"yscale": scale_for(rows["perplexity_ratio"], 10)},
            )
            panels.append(panel)
    if panels:
        yield Figure("scales", caption, panels)


def parts(caption: str, table: pd.DataFrame) -> Figure:
    """Above, the residual sites; below, value space, at the first grouping of heads that was measured."""
    table = table.dropna(subset="layer")
    table = table.loc[table["heads_per_group"].isna() | (table["heads_per_group"] == table["heads_per_group"].min())]
    panels = []
    for is_value, of_space in table.groupby(table["site"].isin(VALUE_SITES)):
        for measure, title in _MEASURES.items():
            rows = where(of_space, measure=measure)
            has_outlier = measure.endswith("ratio") and rows["estimate"].max() > 30 * rows["estimate"].median() > 0
            panel = Curves(
                rows,
                "layer",
                series="site",
                rules=dict.fromkeys(rows["isotropic"] if measure == "parallel_energy" else (), "a random direction"),
                title="value space" if is_value else "residual stream",
                xlabel="layer",
                ylabel=title,
                settings={"yscale": "log" if has_outlier else "linear"},
            )
            panels.append(panel)
    return Figure("parts", caption, panels, looks=_SITE_LOOKS, abreast=len(_MEASURES))
