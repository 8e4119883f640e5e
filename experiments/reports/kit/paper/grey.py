"""Repeats in shapes what a figure says in colours, so that it can be read in grey."""

import itertools
from typing import Any

import matplotlib.axes
import matplotlib.figure
import numpy as np
from matplotlib import collections, colors, lines

from ..style import COLORS, DIVERGING, INK

_MARKERS: dict[str, str] = dict(zip(COLORS, "os^DvPX*", strict=True))
_DASHES: dict[str, Any] = dict(zip(COLORS, itertools.cycle(["-", (0, (4, 1.5)), (0, (1, 1.2))])))
_UNMARKED = ("", "None", "none")
_BAR = 4  # In a legend, a line of more points than this stands for a bar.
_MARKS_A_LINE = 4


def mark_lines(canvas: matplotlib.figure.Figure) -> None:
    """Where several of the palette's colours are used, each gets its own marker, and dashes; in legends too."""
    found = [(line, colors.to_hex(line.get_color()).upper()) for line in canvas.findobj(lines.Line2D)]
    found = [(line, color) for line, color in found if color in _MARKERS]
    if len({color for _, color in found}) < 2:
        return
    plotted = {line for axes in canvas.axes for line in axes.lines}
    curves = {line: color for line, color in found if line in plotted and _is_curve(line)}
    may_dash = all(line.get_linestyle() == "-" for line in curves)  # Otherwise dashes mean something already.
    for line, color in found:
        is_key, place = line not in plotted, COLORS.index(color)
        if may_dash and line.get_linestyle() == "-" and (line in curves or (is_key and color in curves.values())):
            line.set(linestyle=_DASHES[color])
        if line.get_marker() in _UNMARKED and line in curves:
            # Staggered, so that lines which run together do not hide each other's.
            every = max(1, len(np.asarray(line.get_xydata())) // _MARKS_A_LINE)
            line.set(markevery=(place % every, every))
        elif line.get_marker() not in ("o", ".", *(_UNMARKED if is_key else ())) or line.get_linewidth() > _BAR:
            continue
        line.set_marker(_MARKERS[color])
        if color in curves.values():  # Among loose points, a hollow one may mean a control.
            line.set(markersize=min(line.get_markersize(), 3.2), markerfacecolor="white" if place % 2 else color)


def mark_signs(canvas: matplotlib.figure.Figure) -> bool:
    """Puts a dash in each negative cell of a heat map, whose two ends are equally dark. Says whether any has one."""
    is_marked = False
    for axes in (axes for axes in canvas.axes if axes.get_label() != "<colorbar>"):
        for picture, values, offset in heat_maps(axes):
            if picture.get_cmap().name != DIVERGING:
                continue
            rows, columns = np.nonzero(values < 0)
            shades = np.where(values[rows, columns] < 0.58 * picture.get_clim()[0], "white", INK)
            limits = {"xlim": axes.get_xlim(), "ylim": axes.get_ylim()}
            axes.scatter(columns + offset, rows + offset, 9, list(shades), marker="_", linewidths=0.7)
            axes.set(**limits)
            is_marked |= bool(len(rows))
    return is_marked


def heat_maps(axes: matplotlib.axes.Axes) -> list[tuple[Any, np.ndarray, float]]:
    """Each with its values, and how far the middle of a cell lies from its index."""
    meshes = [(mesh, 0.5) for mesh in axes.collections if isinstance(mesh, collections.QuadMesh)]
    return [
        (picture, np.ma.filled(np.ma.asarray(picture.get_array(), float), np.nan), offset)
        for picture, offset in [*meshes, *((image, 0.0) for image in axes.images)]
    ]


def _is_curve(line: lines.Line2D) -> bool:
    """Neither loose points nor an interval, whose ends must not look like estimates."""
    points = np.asarray(line.get_xydata())
    is_interval = len(points) == 2 and (points[0] == points[1]).any()
    return line.get_linestyle() != "None" and len(points) > 1 and not is_interval
