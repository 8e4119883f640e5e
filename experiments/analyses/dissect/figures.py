"""The reports' figures. Each draws on an empty canvas."""

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import ticker

from ...reports.kit import COLORS, GREY, INK, by_layer, color_map, is_column, legend, panel_grid, whiskers, whole_ticks
from ..probe.tables import SUBSETS, WHOLE
from .encoder import TERMS

Canvas = matplotlib.figure.Figure

_COLORS = color_map(TERMS) | {"embedding": INK}


def by_term(canvas: Canvas, panels: dict[str, pd.DataFrame], quantity: str) -> None:
    """A panel for each table, and a line for each term. `without_` a term has that term's colour."""
    grid, shown = panel_grid(canvas, len(panels), in_column=(1, 1.6), ylabel=quantity, sharey=True), {}
    for axes, (title, table) in zip(grid, panels.items(), strict=True):
        axes.axhline(0, color=GREY, linewidth=0.6)
        for term, rows in table.groupby("term", sort=False):
            name = str(term).removeprefix("without_")
            by_layer(axes, rows, color=shown.setdefault(name, _COLORS[name]), marker="o" if name in TERMS else "")
        axes.set(title=title, xlabel="layer")
    legend(canvas, {name: color for name, color in _COLORS.items() if name in shown})


def linearity_and_rank(canvas: Canvas, linearity: pd.DataFrame, rank: pd.DataFrame) -> None:
    left, right = panel_grid(canvas, 2, in_column=(1, 1.6))
    if linearity["fitted"].dropna().empty:
        left.text(0.5, 0.5, "too few tokens", color=GREY, ha="center", va="center", transform=left.transAxes)
        left.set(xticks=[], yticks=[])
    else:
        color = _COLORS["feed_forward"]
        by_layer(left, linearity, color=color, label="held out")
        left.plot(linearity["layer"], linearity["fitted"], color=color, linestyle=":", label="fitted")
        left.legend()
    left.set(title="Linearity of the feed-forward layer", xlabel="layer", ylabel="r²")
    if len(rank["bound"].dropna()):
        right.plot(rank["layer"], rank["bound"].astype(float), color=GREY, linestyle="--", label="bound")
    right.plot(rank["layer"], rank["rank"], color=_COLORS["bias"], marker="o", label="rank")
    right.plot(rank["layer"], rank["rank_99"], color=INK, marker=".", label="for 99% of squared length")
    right.set(title="Directions of the bias term", xlabel="layer", ylabel="directions")
    whole_ticks(right.xaxis, 13)
    whole_ticks(right.yaxis)
    right.legend()


def probe_scores(canvas: Canvas, scores: pd.DataFrame, differences: pd.DataFrame, metric: str) -> None:
    """A row for each subset: which terms it holds, its score, and its difference from the whole."""
    members, left, right = canvas.subplots(1, 3, sharey=True, width_ratios=[1, 3.2, 2.6])
    for row, subset in enumerate(SUBSETS):
        colors = [_COLORS[term] if term in subset.split("+") else "#E8EAEE" for term in TERMS]
        members.scatter(range(len(TERMS)), [row] * len(TERMS), c=colors, s=14 if is_column(canvas) else 46)
    members.set_xticks(range(len(TERMS)), TERMS, rotation=40, ha="right", rotation_mode="anchor")
    members.set(xlim=(-0.6, len(TERMS) - 0.4), ylim=(len(SUBSETS) - 0.4, -0.6), yticks=[], title="Terms summed")
    members.spines[:].set_visible(False)
    members.grid(False)

    by_condition = dict(list(scores.groupby("condition")))
    real, shuffled = by_condition["real"], by_condition["shuffled"]
    left.axvline(by_condition["majority"]["estimate"].item(), color=COLORS[4], linestyle="--")
    left.axvline(real.loc[real["subset"] == WHOLE, "estimate"].item(), color=GREY, linewidth=0.6)
    whiskers(left, shuffled, _places(shuffled) + 0.2, color=GREY, marker="x")
    whiskers(left, real, _places(real), color=INK, marker="o")
    left.set(title="Score", xlabel=metric)
    right.axvline(0, color=GREY, linewidth=0.6)
    whiskers(right, differences, _places(differences), color=INK, marker="o")
    right.set(title="Less the whole embedding's", xlabel=f"difference in {metric}")
    for axes in (left, right):
        axes.xaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        for row in range(0, len(SUBSETS), 2):
            axes.axhspan(row - 0.5, row + 0.5, color="#F3F5F8", linewidth=0, zorder=0)
    entries = {
        "probe": {"color": INK, "marker": "o"},
        "shuffled labels": {"color": GREY, "marker": "x"},
        "majority baseline": {"color": COLORS[4], "linestyle": "--"},
    }
    legend(canvas, entries)


def _places(rows: pd.DataFrame) -> np.ndarray:
    return np.array([SUBSETS.index(subset) for subset in rows["subset"]])
