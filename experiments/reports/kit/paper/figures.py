"""A figure drawn again at the width of one column. Shrinking the page's would leave its text at 3 points."""

import functools
import itertools
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib.figure
import matplotlib.text
import pandas as pd
from matplotlib import ticker

from .. import style
from ..blocks import Figure
from . import grey
from .tracing import traced

_BOTH_COLUMNS = 6.6  # Inches.
_POINTS = 7
_SMALLER = {
    "axes.titlesize": _POINTS,
    "figure.labelsize": _POINTS,
    "font.size": _POINTS,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 2.6,
    "legend.handletextpad": 0.5,
    "lines.linewidth": 1.0,
    "lines.markeredgewidth": 0.7,
    "xtick.labelsize": 6.5,
    "xtick.major.size": 2,
    "ytick.labelsize": 6.5,
    "ytick.major.size": 2,
}
_LONGEST_TICK = 32  # Characters in a line.


class Printed(NamedTuple):
    pdf: bytes
    data: pd.DataFrame
    caption: str
    is_wide: bool


def printed(figure: Figure) -> Printed:
    """Across both columns only if its labels would collide in one."""
    with style.styled(_SMALLER), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "constrained_layout not applied")  # `_fit` sees to that.
        for width in (style.COLUMN, _BOTH_COLUMNS):
            canvas = style.drawn(figure, width, figure.height * _POINTS / 9)
            data = traced(canvas) if figure.data is None else figure.data
            grey.mark_lines(canvas)
            signs = " A dash marks a negative cell." if grey.mark_signs(canvas) else ""
            if _fit(canvas):
                break
        return Printed(style.as_pdf(canvas), data, figure.caption + signs, is_wide=canvas.get_figwidth() > style.COLUMN)


def _fit(canvas: matplotlib.figure.Figure) -> bool:
    """Lays the figure out, breaking long labels and thinning ticks. Says whether all of it can be read."""
    for text in canvas.findobj(matplotlib.text.Text):
        text.set_fontsize(min(float(text.get_fontsize()), _POINTS))
    for axes in canvas.axes:
        if isinstance(label := axes.yaxis.get_major_formatter(), ticker.FuncFormatter):
            axes.yaxis.set_major_formatter(functools.partial(_wrapped_tick, label.func))
    legends = sum(legend.get_window_extent().height for legend in canvas.legends)
    canvas.set_figheight(canvas.get_figheight() + legends / canvas.dpi)
    engine: Any = canvas.get_layout_engine()
    for _ in range(4):
        engine.execute(canvas)
        changes = [_make_room(canvas, axes) for axes in canvas.axes]
        if not _lengthen(canvas) and not any(changes):
            break
    else:
        engine.execute(canvas)
    canvas.set_layout_engine("none")
    drawn: Any = canvas.get_tightbbox()
    is_inside = drawn.x0 > -0.02 and drawn.x1 < canvas.get_figwidth() + 0.02
    return is_inside and not any(_collide(axes.xaxis) for axes in canvas.axes)


def _make_room(canvas: matplotlib.figure.Figure, axes: Any) -> bool:
    """Says whether anything had to change."""
    box = axes.get_window_extent()
    across = box.width + min(2 * (canvas.bbox.x1 - box.x1), 0.15 * canvas.dpi)  # A label may overhang a little.
    titles = [text for text in axes.get_children() if _is_title(axes, text)]
    changed = [
        _wrap(text, across / text.get_window_extent().width) for text in [*titles, axes.xaxis.label] if text.get_text()
    ]
    if axes.get_ylabel():
        down = box.height + min(2 * (canvas.bbox.y1 - box.y1), 0.25 * canvas.dpi)
        changed.append(_wrap(axes.yaxis.label, down / axes.yaxis.label.get_window_extent().height))
    return _thin(axes.xaxis) or any(changed)


def _lengthen(canvas: matplotlib.figure.Figure) -> bool:
    """Makes the figure taller if the names of its rows collide, and says whether they did."""
    lacking = 0.0
    for axes in canvas.axes:
        if isinstance(axes.yaxis.get_major_locator(), ticker.FixedLocator):
            spans = sorted(tuple(label.get_window_extent().intervaly) for label in axes.get_yticklabels())
            overlaps = [below[1] - above[0] for below, above in itertools.pairwise(spans) if below[1] > below[0]]
            lacking = max(lacking, max(overlaps, default=0) * len(spans) / canvas.dpi)
    if lacking > 0.02:
        canvas.set_figheight(canvas.get_figheight() + lacking + 0.1)
    return lacking > 0.02


def _is_title(axes: Any, artist: object) -> bool:
    return isinstance(artist, matplotlib.text.Text) and artist not in axes.texts


def _wrap(text: matplotlib.text.Text, share_that_fits: float) -> bool:
    before = text.get_text()
    if share_that_fits < 1:
        most = max(8, int(share_that_fits * max(map(len, before.splitlines()))))
        text.set_text(textwrap.fill(before, most, break_long_words=most > 20))
    return text.get_text() != before


def _wrapped_tick(write: Callable[..., object], *where: object) -> str:
    return "\n".join(textwrap.fill(line, _LONGEST_TICK) for line in str(write(*where)).splitlines())


def _thin(axis: Any) -> bool:
    """Labels that collide are made fewer if they are a scale's, and turned if each names something."""
    if not _collide(axis):
        return False
    locator, labels = axis.get_major_locator(), _labels(axis)
    if isinstance(locator, ticker.MaxNLocator):
        locator.set_params(nbins=max(1, len(labels) - 2))
    elif isinstance(locator, ticker.LogLocator):
        axis.set_ticks([label.get_position()[0] for label in labels[::2]])
    elif labels[0].get_rotation() != 90:
        for label in axis.get_ticklabels():
            label.set(rotation=90, rotation_mode="default", ha="center")
    else:
        return False
    return True


def _labels(axis: Any) -> list[matplotlib.text.Text]:
    low, high = sorted(axis.get_view_interval())
    labels = axis.get_ticklabels() if axis.axes.axison else []
    return [label for label in labels if label.get_text() and low <= label.get_position()[0] <= high]


def _collide(axis: Any) -> bool:
    labels = _labels(axis)
    gap = 0 if labels and labels[0].get_rotation() else 0.02 * axis.figure.dpi
    spans = sorted(tuple(label.get_window_extent().intervalx) for label in labels)
    return any(left[1] + gap > right[0] for left, right in itertools.pairwise(spans))
