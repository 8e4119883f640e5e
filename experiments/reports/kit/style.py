"""One look for every figure, and its rendering to PNG and PDF."""

import io
import itertools
import logging
from collections.abc import Hashable, Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import matplotlib.figure
import matplotlib.style
from matplotlib import lines, ticker
from matplotlib.backends.backend_agg import FigureCanvasAgg

from .blocks import Figure
from .lettering import find_letters, is_truetype

# Okabe and Ito's palette, which colour-blind readers can tell apart, less its yellow; then two of Paul Tol's.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#999933")
INK = "#1F2430"
GREY = "#8A909C"
DIVERGING = "RdBu_r"  # For signed values: blue below zero, red above.

logging.getLogger("fontTools").setLevel(logging.WARNING)  # Under absl's app.run, it logs 100 lines for each PDF.

_Key = TypeVar("_Key", bound=Hashable)

_STYLE: dict[str, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.prop_cycle": f"cycler(color={list(COLORS)})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9.5,
    "figure.labelsize": 9,
    "font.size": 9,
    "grid.color": "#E8EAEE",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "text.color": INK,
    "text.parse_math": False,  # A `$` in a user's label is a dollar.
    "xtick.color": GREY,
    "xtick.labelcolor": INK,
    "xtick.labelsize": 8,
    "ytick.color": GREY,
    "ytick.labelcolor": INK,
    "ytick.labelsize": 8,
}
DPI = 170
COLUMN = 3.2  # Inches. Two-column papers have from 3.0 to 3.5.


def color_map(keys: Iterable[_Key]) -> dict[_Key, str]:
    """A colour for each distinct key, in order of appearance. Past eight keys, colours repeat."""
    return dict(zip(dict.fromkeys(keys), itertools.cycle(COLORS)))


def legend(canvas: matplotlib.figure.Figure, entries: Mapping[Any, str | Mapping[str, Any]]) -> None:
    """Puts one legend above all panels. Each label maps to a colour, or to the properties of a line."""
    styles = [{"color": style} if isinstance(style, str) else style for style in entries.values()]
    handles = [lines.Line2D([], [], **style) for style in styles]
    labels = [str(label) for label in entries]
    longest = max(map(len, labels), default=0)
    inches_each = 0.45 + 0.058 * longest if is_column(canvas) else 0.7 + 0.07 * longest
    columns = max(1, min(len(labels), int(canvas.get_figwidth() / inches_each)))
    canvas.legend(handles, labels, loc="outside upper center", ncols=columns)


def is_column(canvas: Any) -> bool:
    """Whether it is being drawn for one column of a paper."""
    return canvas.get_figwidth() <= COLUMN


def render(figure: Figure) -> dict[str, bytes]:
    """The figure's files by extension: PNG, and PDF if it is for papers. Equal figures give equal bytes."""
    with styled():
        canvas = drawn(figure, figure.width, figure.height)
        if engine := canvas.get_layout_engine():  # Laid out once, not once more for every format.
            engine.execute(canvas)
            canvas.set_layout_engine(None)
        files = {"png": _save(canvas, "png", {"Software": None})}
        if figure.for_papers:
            files["pdf"] = as_pdf(canvas)
    return files


def styled(*changes: Mapping[str, Any]) -> AbstractContextManager[None]:
    return matplotlib.style.context(["default", _STYLE, *map(dict, changes)])


def drawn(figure: Figure, width: float, height: float) -> matplotlib.figure.Figure:
    """Not yet laid out. This and `as_pdf` belong inside `styled`."""
    canvas = matplotlib.figure.Figure((width, height), dpi=DPI, layout="constrained")
    FigureCanvasAgg(canvas)
    figure.draw(canvas)
    find_letters(canvas)
    _spell_out_log_ticks(canvas)
    return canvas


def as_pdf(canvas: matplotlib.figure.Figure) -> bytes:
    # Publishers refuse Type 3 fonts, but matplotlib embeds only TrueType validly in any other way.
    matplotlib.rcParams["pdf.fonttype"] = 42 if is_truetype(canvas) else 3
    return _save(canvas, "pdf", {"CreationDate": None})


def _save(canvas: matplotlib.figure.Figure, extension: str, metadata: dict[str, None]) -> bytes:
    buffer = io.BytesIO()
    canvas.savefig(buffer, format=extension, metadata=metadata)
    return buffer.getvalue()


def _spell_out_log_ticks(canvas: matplotlib.figure.Figure) -> None:
    """Matplotlib writes logarithmic ticks as mathematics, which this style would show as raw source."""
    for axes in canvas.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
                axis.set_major_formatter(ticker.FuncFormatter(lambda x, _: f"{x:g}".replace("-", "−")))
            if isinstance(axis.get_minor_formatter(), ticker.LogFormatterMathtext):
                axis.set_minor_formatter(ticker.LogFormatter())
