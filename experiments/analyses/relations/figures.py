"""The figures of a sweep's report. Each function draws tidy tables on an empty canvas."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure as Canvas

from ...estimates.frames import where
from ...reports.kit import (
    COLORS,
    GREY,
    INK,
    band,
    color_map,
    is_column,
    legend,
    panel_grid,
    shortened,
    whiskers,
    whole_ticks,
)

_MARKERS = "sD^vPX"
_SHARES = (-0.03, 1.03)
_CURVES = (("faithfulness", "layer"), ("causality", "layer"), ("faithfulness", "beta"), ("causality", "rank"))


def methods(scores: Any, baselines: Sequence[str], canvas: Canvas) -> None:
    """One metric: a row for each relation, with the operator's interval and the baselines' estimates."""
    axes, own = canvas.subplots(), where(scores, method="lre").sort_values("estimate")
    row_of = {name: row for row, name in enumerate(own["relation"])}
    styles: dict[str, Any] = {"lre": {"color": COLORS[0], "marker": "o", "markersize": 6}}
    whiskers(axes, own, range(len(own)), zorder=3, **styles["lre"])
    for index, method in enumerate(name for name in baselines if name in set(scores["method"])):
        rows, shift = where(scores, method=method), (-1) ** index * (0.14 + 0.07 * (index // 2))
        styles[method] = {"color": COLORS[index + 1], "marker": _MARKERS[index], "linestyle": "none"}
        axes.plot(rows["estimate"], rows["relation"].map(row_of) + shift, **styles[method])
    axes.set_yticks(range(len(own)), map(_short, own["relation"]))
    axes.set(xlim=_SHARES, ylim=(-0.6, len(own) - 0.4), xlabel=scores["metric"].iloc[0])
    legend(canvas, styles)


def agreement(scores: Any, canvas: Canvas) -> None:
    """Faithfulness against causality, a numbered point for each relation."""
    x = where(scores, metric="faithfulness", method="lre_fixed_beta").set_index("relation")
    y = where(scores, metric="causality", method="lre").set_index("relation")
    points = x.join(y["estimate"].rename("y"), how="inner").sort_values("estimate")
    groups = points["group"].replace("", "no group")
    colors = color_map(sorted(groups))
    has_two_lists = len(points) > 22
    if is_column(canvas):
        below = 0.15 + 0.125 * (-(-len(points) // 2) if has_two_lists else len(points))
        canvas.set_figheight(2.8 + below)
        axes, key = canvas.subplots(2, height_ratios=(2.4, below))
    else:
        axes, key = canvas.subplots(1, 2, width_ratios=(3, 2))
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6)
    for group, color in colors.items():
        own = points.loc[groups == group]
        axes.plot(own["estimate"], own["y"], "o", color=color, markersize=5, zorder=3)
    for number, point in enumerate(zip(points["estimate"], points["y"], strict=True), 1):
        axes.annotate(str(number), point, xytext=(4, 3), textcoords="offset points", fontsize=7.5)
    axes.set(xlim=_SHARES, ylim=_SHARES, xlabel="faithfulness of lre_fixed_beta", ylabel="causality of lre")
    longest = 22 if has_two_lists and is_column(canvas) else 32
    names = [f"{number}  {shortened(name, longest)}" for number, name in enumerate(points.index, 1)]
    for column, part in enumerate(np.array_split(np.array(names), 2 if has_two_lists else 1)):
        key.text(0.52 * column, 1, "\n".join(part), va="top", fontsize=6 if has_two_lists else 8, linespacing=1.4)
    key.axis("off")
    if len(colors) > 1:
        legend(canvas, {group: {"color": color, "marker": "o", "linestyle": "none"} for group, color in colors.items()})


def curves(table: Any, canvas: Canvas) -> None:
    """A thin line for each relation and their mean; or one relation with its interval."""
    shown = [(metric, varied) for metric, varied in _CURVES if len(where(table, metric=metric, varied=varied))]
    for axes, (metric, varied) in zip(panel_grid(canvas, len(shown), sharey=True), shown, strict=True):
        rows = where(table, metric=metric, varied=varied).sort_values("value")
        if rows["relation"].nunique() == 1:
            band(axes, rows["value"], rows["low"], rows["high"], COLORS[0])
        for _, own in rows.groupby("relation"):
            axes.plot(own["value"], own["estimate"], color=GREY, linewidth=0.6, alpha=0.6)
        axes.plot(rows.groupby("value")["estimate"].mean(), color=COLORS[0], marker="o", markersize=3, linewidth=1.8)
        axes.set(xlabel=varied, title=metric, ylim=_SHARES)
        if varied != "beta":
            whole_ticks(axes.xaxis)


def known(screening: Any, canvas: Canvas) -> None:
    axes, rows = canvas.subplots(), screening.sort_values("estimate")
    looks = {"evaluated": COLORS[0], "known, not evaluated": COLORS[5], "too few known": "#D5D8DE"}
    kinds = np.select([rows["trials_evaluated"] > 0, rows["trials_known"] > 0], list(looks)[:2], "too few known")
    axes.barh(range(len(rows)), rows["estimate"], 0.7, color=[looks[kind] for kind in kinds])
    axes.hlines(range(len(rows)), rows["low"], rows["high"], color=INK, linewidth=0.6)
    axes.set_yticks(range(len(rows)), map(_short, rows["relation"]))
    axes.set(xlim=(0, 1), ylim=(-0.6, len(rows) - 0.4), xlabel="share of test facts that the model knows")
    legend(
        canvas,
        {
            kind: {"color": color, "linewidth": 6, "solid_capstyle": "butt"}
            for kind, color in looks.items()
            if kind in kinds
        },
    )


def _short(name: str) -> str:
    return shortened(name, 32)
