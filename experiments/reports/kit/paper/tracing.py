"""The data of a figure that was given none, read back from what it drew."""

from collections.abc import Iterator, Mapping

import matplotlib.axes
import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import collections, colors, patches

from .grey import heat_maps


def traced(canvas: matplotlib.figure.Figure) -> pd.DataFrame:
    """A row for each point of a line or band, each bar and each cell. `series` is its name in the legend."""
    legends = [*canvas.legends, *filter(None, (axes.get_legend() for axes in canvas.axes))]
    names = {
        colors.to_hex(handle.get_color()): text.get_text()  # pyright: ignore[reportAttributeAccessIssue]
        for legend in legends
        for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=True)
        if handle is not None and hasattr(handle, "get_color")
    }
    tables = [
        pd.DataFrame({"panel": axes.get_title() or str(number), **mark})
        for number, axes in enumerate(canvas.axes, 1)
        if axes.get_label() != "<colorbar>"
        for mark in _marks(axes, names)
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["panel", "mark"])


def _marks(axes: matplotlib.axes.Axes, names: Mapping[str, str]) -> Iterator[dict[str, object]]:
    for line in axes.lines:
        if line.get_transform() == axes.transData:  # The others are rules across the panel.
            x, y = np.asarray(line.get_xydata()).T
            yield {"mark": "line", "series": names.get(colors.to_hex(line.get_color()), ""), "x": x, "y": y}
    for band in (shape for shape in axes.collections if isinstance(shape, collections.PolyCollection)):
        series = names.get(colors.to_hex(np.asarray(band.get_facecolor())[0]), "")
        for path in band.get_paths():
            ends = pd.DataFrame(np.asarray(path.vertices), columns=["x", "y"]).groupby("x")["y"]
            low, high = pd.Series(ends.min()), pd.Series(ends.max())
            yield {"mark": "band", "series": series, "x": low.index, "low": low.to_numpy(), "high": high.to_numpy()}
    rows, columns = ([label.get_text() for label in axis.get_ticklabels()] for axis in (axes.yaxis, axes.xaxis))
    for bars in axes.containers:
        if all(isinstance(bar, patches.Rectangle) for bar in bars) and hasattr(bars, "datavalues"):
            values, is_upright = np.asarray(bars.datavalues), bars.orientation == "vertical"  # pyright: ignore
            yield {"mark": "bar", "row": _labels(columns if is_upright else rows, len(values)), "value": values}
    for _, values, _ in heat_maps(axes):
        row, column = np.indices(values.shape[:2]).reshape(2, -1)
        place = {"row": _labels(rows, len(values))[row], "column": _labels(columns, values.shape[1])[column]}
        yield {"mark": "cell", **place, "value": values.ravel()}


def _labels(ticks: list[str], n: int) -> np.ndarray:
    """The ticks, if there is one for each; otherwise places from 0."""
    return np.array(ticks if len(ticks) == n else range(n), object)
