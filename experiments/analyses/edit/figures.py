"""The report's figures. Each draws on an empty canvas."""

from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd

from geomjax.directional.edits import VALUE_SITES

from ...reports.kit import GREY, band, color_map, is_column, legend, panel_grid, whiskers, whole_ticks
from .options import DIAGONAL_SITES, SCALED_SITES

_SITE_COLORS = color_map([*SCALED_SITES, *DIAGONAL_SITES, "block"])
_RATIO = "perplexity ÷ unedited"
_AS_ESTIMATE = {"perplexity_ratio": "estimate", "perplexity_ratio_low": "low", "perplexity_ratio_high": "high"}
_DASHES = ("-", "--", ":", "-.")


def draw_perplexity(canvas: matplotlib.figure.Figure, edits: pd.DataFrame) -> None:
    axes = canvas.subplots()
    axes.axvline(1, color=GREY, linewidth=0.8)
    for place, row in enumerate(edits.rename(columns=_AS_ESTIMATE).to_dict("records")):
        color = _SITE_COLORS[row["site"]]
        whiskers(axes, row, place, color=color, marker="o", markerfacecolor="white" if row["control"] else color)
    axes.set_yticks(range(len(edits)), edits["edit"])
    axes.set(xscale=_scale(edits), xlabel=_RATIO, ylim=(len(edits) - 0.4, -0.6))


def curves(edits: pd.DataFrame) -> dict[str, list[pd.DataFrame]]:
    """For each part, the series of three or more scales of that part alone."""
    found = {}
    for part, other in (("parallel", "perpendicular"), ("perpendicular", "parallel")):
        rows = edits.loc[(edits[other] == 1) & ~edits["control"]]
        series = rows.groupby(["site", "layers", "heads_per_group"], sort=False, dropna=False)
        found[part] = [one.sort_values(part) for _, one in series if len(one) > 2]
    return {part: series for part, series in found.items() if series}


def draw_scales(canvas: matplotlib.figure.Figure, series: dict[str, list[pd.DataFrame]]) -> None:
    styles: dict[str, dict[str, Any]] = {}
    for axes, part in zip(panel_grid(canvas, len(series), in_column=(1, 1.5)), series, strict=True):
        axes.axhline(1, color=GREY, linewidth=0.8)
        for rows in series[part]:
            site, label = rows["site"].iloc[0], rows["edit"].str.replace(r" \(.*?\)", "", regex=True).iloc[0]
            alike = sum(style["color"] == _SITE_COLORS[site] for style in styles.values())
            style = styles.setdefault(label, {"color": _SITE_COLORS[site], "linestyle": _DASHES[alike % len(_DASHES)]})
            _with_band(axes, rows[part], rows[list(_AS_ESTIMATE)], style)
        axes.set(yscale=_scale(pd.concat(series[part])), xlabel=f"share of the {part} part kept", ylabel=_RATIO)
    legend(canvas, styles)


def draw_parts(canvas: matplotlib.figure.Figure, parts: pd.DataFrame) -> None:
    """Above, the residual sites; below, value space, at the first grouping of heads that was measured."""
    rows = parts.dropna(subset="layer")
    rows = rows.loc[rows["heads_per_group"].isna() | (rows["heads_per_group"] == rows["heads_per_group"].min())]
    titles = {
        "parallel_ratio": "‖par‖ / ‖perp‖",
        "parallel_energy": "‖par‖² / ‖y‖²",
        "update_ratio": "‖y‖ / ‖r‖",
        "alpha": "α",
    }
    is_turned = is_column(canvas)  # Four panels do not fit across it.
    grid = canvas.subplots(len(titles), 2, sharex=True).T if is_turned else canvas.subplots(2, len(titles), sharex=True)
    for (site, measure), some in rows.groupby(["site", "measure"], sort=False):  # pyright: ignore[reportGeneralTypeIssues]
        axes = grid[int(site in VALUE_SITES), list(titles).index(measure)]
        _with_band(axes, some["layer"], some[["estimate", "low", "high"]], {"color": _SITE_COLORS[site]})
        if measure == "parallel_energy":
            axes.axhline(some["isotropic"].iloc[0], color=GREY, linestyle=":")
        if measure.endswith("ratio") and some["estimate"].max() > 30 * some["estimate"].median() > 0:
            axes.set_yscale("log")
    across, down = list(titles.values()), ["residual stream", "value space"]
    if is_turned:
        grid, across, down = grid.T, down, across
    for above, below, title in zip(grid[0], grid[-1], across, strict=True):
        above.set_title(title)
        below.set_xlabel("layer")
        whole_ticks(below.xaxis, 5)
    for left, title in zip(grid[:, 0], down, strict=True):
        left.set_ylabel(title)
    sites = {site: _SITE_COLORS[site] for site in rows["site"]}
    legend(canvas, sites | {"a random direction": {"color": GREY, "linestyle": ":"}})


def _scale(edits: Any) -> str:
    return "log" if edits["perplexity_ratio"].max() > 10 else "linear"


def _with_band(axes: Any, x: Any, estimate_low_high: Any, style: dict[str, Any]) -> None:
    x, (estimate, low, high) = np.asarray(x, float), np.asarray(estimate_low_high, float).T
    low, high = (np.where(np.isnan(end), estimate, end) for end in (low, high))  # Scales of (1, 1) have no spread.
    band(axes, x, low, high, style["color"])
    axes.plot(x, estimate, marker="o" if len(x) < 10 else "", **style)
