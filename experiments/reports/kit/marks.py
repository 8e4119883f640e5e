"""What many figures draw."""

import math
from typing import Any

import numpy as np
from matplotlib import axes, axis, figure, ticker

from .style import is_column


def panel_grid(
    canvas: figure.Figure,
    n: int,
    abreast: int | None = None,
    *,
    in_column: tuple[int, float] = (2, 1.3),
    ylabel: str = "",
    sharex: bool = False,
    sharey: bool = False,
) -> list[axes.Axes]:
    """Panels in reading order, by default in one row. `in_column` has a paper's panels abreast, and inches a row."""
    abreast = min(n, in_column[0]) if is_column(canvas) else abreast or n
    rows = math.ceil(n / abreast)
    if is_column(canvas) and n > 1:
        canvas.set_figheight(0.1 + rows * in_column[1])
    grid = canvas.subplots(rows, abreast, squeeze=False, sharex=sharex, sharey=sharey)
    for panel in grid[:, 0]:
        panel.set_ylabel(ylabel)
    for panel in grid.flat[n:]:
        panel.remove()
    return list(grid.flat[:n])


def band(panel: axes.Axes, x: Any, low: Any, high: Any, color: str) -> None:
    """The intervals around a line."""
    x, low, high = (np.asarray(values, float) for values in (x, low, high))
    panel.fill_between(x, low, high, color=color, alpha=0.2, linewidth=0)


def by_layer(panel: axes.Axes, rows: Any, most_ticks: int = 13, **style: Any) -> None:
    """A line of estimates in their band. `rows` has layer, estimate, low and high, and `style` a colour."""
    band(panel, rows["layer"], rows["low"], rows["high"], style["color"])
    whole_ticks(panel.xaxis, most_ticks)
    panel.plot(rows["layer"], rows["estimate"], **{"marker": "o", **style})


def whiskers(panel: axes.Axes, rows: Any, places: Any, **style: Any) -> None:
    """Estimates with horizontal intervals, at these heights. `rows` has estimate, low and high."""
    panel.hlines(places, rows["low"], rows["high"], color=style["color"])
    panel.plot(rows["estimate"], places, **{"linestyle": "none", **style})


def whole_ticks(along: axis.Axis, most: int = 6) -> None:
    along.set_major_locator(ticker.MaxNLocator(most, integer=True))
