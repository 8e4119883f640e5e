"""The report's figures. Each draws on an empty canvas."""

from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import axes as mpl_axes
from matplotlib import ticker

from geomjax.compression.errors import SITES

from ...reports.kit import COLORS, GREY, by_layer, legend, panel_grid, shortened, whiskers
from .correlations import PARTS

_MARKERS = "osD^v"
_CONTROL = {"color": GREY, "linestyle": "--", "linewidth": 1}


def styles(models: Sequence[str]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each model, so that more models than colours can be told apart."""
    return {
        name: {"color": COLORS[n % len(COLORS)], "marker": _MARKERS[n // len(COLORS) % len(_MARKERS)]}
        for n, name in enumerate(models)
    }


def draw_tracking(canvas: matplotlib.figure.Figure, models: pd.DataFrame, errors: pd.DataFrame) -> None:
    """`errors` holds one site's means."""
    looks = styles(list(models["method"]))
    panels = panel_grid(canvas, len(PARTS), in_column=(2, 1.5), ylabel="rise in loss (nats a token)", sharey=True)
    means = errors.set_index(["measure", "method"])
    for axes, part in zip(panels, PARTS, strict=True):
        for model in models.to_dict("records"):
            look, loss, error = looks[model["method"]], model["loss_change"], means.loc[part, model["method"]]
            axes.plot([error["low"], error["high"]], [loss, loss], color=look["color"], linewidth=0.8)
            ends = [model["loss_change_low"], model["loss_change_high"]]
            axes.plot([error["estimate"]] * 2, ends, color=look["color"], linewidth=0.8)
            axes.plot(error["estimate"], loss, **look, markersize=5)
            if part == "parallel":
                control = means.loc["isotropic_parallel", model["method"]]["estimate"]
                axes.plot(control, loss, **look, markersize=5, markerfacecolor="none")
        axes.set(xlabel=f"{part} error")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(4))
        shown = [part, "isotropic_parallel"] if part == "parallel" else [part]
        _logarithmic(axes, "x", errors.loc[errors["measure"].isin(shown), "estimate"])
    _logarithmic(panels[0], "y", models["loss_change"])
    hollow = {"color": GREY, "marker": "o", "markerfacecolor": "none"}
    legend(canvas, {name: look | {"linestyle": ""} for name, look in (looks | {"isotropic control": hollow}).items()})


def draw_layers(canvas: matplotlib.figure.Figure, layers: pd.DataFrame) -> None:
    looks, parts = styles(list(dict.fromkeys(layers["method"]))), ("perpendicular", "parallel")
    grid = canvas.subplots(len(parts), len(SITES), sharex=True, sharey="row")
    for row, part in zip(grid, parts, strict=True):
        of_part = layers.loc[layers["measure"] == part]
        for axes, site in zip(row, SITES, strict=True):
            for name, line in of_part.loc[of_part["site"] == site].groupby("method", sort=False):
                by_layer(axes, line, 6, **looks[str(name)], markersize=2, linewidth=0.9)
            axes.set(title=site) if part == parts[0] else axes.set(xlabel="layer")
        row[0].set(ylabel=f"{part} error")
        _logarithmic(row[0], "y", of_part["estimate"])
    legend(canvas, looks)


def draw_direction(canvas: matplotlib.figure.Figure, errors: pd.DataFrame, isotropic: float) -> None:
    shares = errors.loc[errors["measure"] == "parallel_share"]
    looks = styles(list(dict.fromkeys(shares["method"])))
    panels = panel_grid(canvas, len(SITES), in_column=(1, 0.55 + 0.13 * len(looks)), sharex=True, sharey=True)
    for axes, site in zip(panels, SITES, strict=True):
        axes.axvline(isotropic, **_CONTROL)
        for place, row in enumerate(shares.loc[shares["site"] == site].to_dict("records")):
            whiskers(axes, row, place, **looks[row["method"]])
        axes.set(title=site, xlabel="parallel error over total error")
    panels[0].set_yticks(range(len(looks)), [shortened(name, 30) for name in looks])
    panels[0].set_xlim(left=0)
    panels[0].set_ylim(len(looks) - 0.5, -0.5)
    legend(canvas, {"isotropic control": _CONTROL})


def _logarithmic(axes: mpl_axes.Axes, axis: str, values: pd.Series | pd.DataFrame) -> None:
    """Only if that hides no point, and they span a factor of three."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    if len(finite) and 0 < 3 * finite.min() <= finite.max():
        axes.set(**{f"{axis}scale": "log"})
        ticks = getattr(axes, f"{axis}axis")
        ticks.set_major_locator(ticker.LogLocator(subs=(1, 3) if finite.max() > 30 * finite.min() else (1, 2, 5)))
        ticks.set_minor_locator(ticker.NullLocator())
