"""Lays a figure's panels out for a page or a column, in one style, and saves it as PNG or PDF."""

import base64
import contextlib
import dataclasses
import gc
import io
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib.figure
import matplotlib.style
from matplotlib import lines
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from .blocks import Figure
from .lettering import fonts
from .looks import BOTH_COLUMNS, COLUMN, GREY, INK, PAGE, Looks, Medium, palette
from .named_panels import HeatMap
from .panels import Panel

logging.getLogger("fontTools").setLevel(logging.WARNING)  # Under absl's app.run, it logs 100 lines for each PDF.

DPI = 170
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": INK,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.family": fonts(),
    "grid.color": "#E8EAEE",
    "grid.linewidth": 0.6,
    "legend.columnspacing": 1.2,
    "legend.frameon": False,
    "legend.handlelength": 2.6,
    "legend.handletextpad": 0.5,
    "lines.markeredgewidth": 0.8,
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "text.color": INK,
    "text.parse_math": False,  # A `$` in a user's label is a dollar.
    "xtick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.color": GREY,
    "ytick.labelcolor": INK,
}


class _Grid(NamedTuple):
    """The panels in reading order, how many stand in a row, and in inches the widths of each plot and of all."""

    panels: Sequence[Panel]
    abreast: int
    plot: float
    width: float


class Picture(NamedTuple):
    """A figure's files by extension, and for the page itself its data address and its width."""

    files: dict[str, bytes]
    address: str
    inches: float


def for_page(figure: Figure, medium: Medium) -> Picture:
    """The page's own copy has a palette of 256 colours, which takes about a third of the space."""
    files, buffer = render(figure, medium), io.BytesIO()
    picture = Image.open(io.BytesIO(files["png"])).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png")
    address = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return Picture(files, address, picture.width / DPI)


def render(figure: Figure, medium: Medium = PAGE) -> dict[str, bytes]:
    """The files of a page's figure by extension: PNG, and PDF if it is for papers. Equal figures give equal bytes."""
    with _styled(medium):
        return _files(_drawn(figure, medium), ("png", "pdf") if figure.for_papers else ("png",))


def printed(figure: Figure, medium: Medium) -> bytes:
    """A PDF of exactly the medium's width. Shrinking the page's figure would leave its text at 3 points."""
    with _styled(medium):
        return _saved(_drawn(figure, medium), "pdf")


def medium_for_print(figure: Figure) -> Medium:
    """One column of a paper, or both if a panel needs more."""
    widths = [panel.widths(COLUMN) for panel in figure.panels]
    return COLUMN if all(one.least <= COLUMN.width - one.labels for one in widths) else BOTH_COLUMNS


@contextlib.contextmanager
def _styled(medium: Medium) -> Iterator[None]:
    sizes = {"font.size": medium.points, "lines.linewidth": medium.points / 7, "lines.markersize": medium.points / 2}
    for ticks in ("xtick", "ytick"):
        sizes |= {f"{ticks}.labelsize": 0.9 * medium.points, f"{ticks}.major.size": medium.points / 3}
    was_collecting = gc.isenabled()
    gc.disable()  # A figure is many objects that all live until it is saved, so searching them for garbage finds none.
    try:
        with matplotlib.style.context(["default", _STYLE, sizes]):
            yield
    finally:
        if was_collecting:
            gc.enable()


def _files(canvas: matplotlib.figure.Figure, kinds: Sequence[str]) -> dict[str, bytes]:
    """The canvas is garbage once this returns, and so goes at the first collection."""
    return {kind: _saved(canvas, kind) for kind in kinds}


def _saved(canvas: matplotlib.figure.Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    canvas.savefig(buffer, format=kind, metadata={"CreationDate" if kind == "pdf" else "Software": None})
    return buffer.getvalue()


def _grid(figure: Figure, medium: Medium) -> _Grid:
    panels = [dataclasses.replace(panel, rows=panel.rows.reset_index(drop=True)) for panel in figure.panels]
    labels, least, most = map(max, zip(*(panel.widths(medium) for panel in panels), strict=True))
    between = 1.5 * medium.em if all(panel.shares_y(panels[0]) for panel in panels[1:]) else labels

    def needed(abreast: int, plot: float) -> float:
        return labels + abreast * plot + (abreast - 1) * between

    fitting = max((n for n in range(1, len(panels) + 1) if needed(n, least) <= medium.width), default=1)
    abreast = math.ceil(len(panels) / math.ceil(len(panels) / fitting))  # Rows of even length.
    if figure.abreast and (figure.abreast <= fitting or not medium.is_print):
        abreast = figure.abreast
    elif figure.abreast and len(panels) // figure.abreast <= fitting:  # The grid fits on its side.
        panels = [panel for column in range(figure.abreast) for panel in panels[column :: figure.abreast]]
        abreast = len(panels) // figure.abreast
    width = medium.width if medium.is_print else max(min(medium.width, needed(abreast, most)), needed(1, least))
    return _Grid(panels, abreast, (width - needed(abreast, 0)) / abreast, width)


def _drawn(figure: Figure, medium: Medium) -> matplotlib.figure.Figure:
    panels, abreast, plot, width = _grid(figure, medium)
    looks = figure.looks or palette(name for panel in panels if panel.series for name in panel.rows[panel.series])
    rows = [range(len(panels))[start : start + abreast] for start in range(0, len(panels), abreast)]
    heights = [max(panels[n].height(medium, plot) for n in row) for row in rows]
    canvas = matplotlib.figure.Figure((width, 1), dpi=DPI, layout="constrained")
    FigureCanvasAgg(canvas)
    cells = canvas.add_gridspec(len(rows), abreast, height_ratios=heights)

    legend, text_lines = {}, [0] * len(rows)
    for n, panel in enumerate(panels):
        row, column = divmod(n, abreast)
        partner = next((axes for axes, other in zip(canvas.axes, panels, strict=False) if panel.shares_y(other)), None)
        axes = canvas.add_subplot(cells[row, column], sharey=partner)
        legend |= panel.draw(axes, medium, plot, looks)
        # A label that a neighbour or the axis has already is not repeated.
        if panel.title != panel.ylabel and (n < abreast or panels[n - abreast].title != panel.title):
            axes.set_title(medium.label(panel.title, plot + medium.em))
        if n + abreast >= len(panels) or panels[n + abreast].xlabel != panel.xlabel:
            axes.set_xlabel(medium.label(panel.xlabel, plot + medium.em))
        if column == 0 or panels[n - 1].ylabel != panel.ylabel:
            axes.set_ylabel(medium.label(panel.ylabel, heights[row]))
        if column > 0 and panel.shares_y(panels[n - 1]):
            axes.tick_params(labelleft=False)
            canvas.axes[n - 1].tick_params(which="minor", labelright=False)
        text_lines[row] = max(text_lines[row], len(axes.get_title().splitlines() + axes.get_xlabel().splitlines()))

    height = 0.1 + sum(heights) + 1.5 * medium.em * sum(text_lines)
    if isinstance(panels[0], HeatMap):
        panels[0].draw_scale(canvas, medium, abreast * plot)
        height += 6.5 * medium.em
    if legend and figure.has_legend:
        height += _draw_legend(canvas, legend, medium)
    canvas.set_figheight(height)
    canvas.get_layout_engine().execute(canvas)  # pyright: ignore[reportOptionalMemberAccess]
    _freeze_layout(canvas)
    return canvas


def _freeze_layout(canvas: matplotlib.figure.Figure) -> None:
    """Leaves everything where it stands. Otherwise each format would measure all the text several times more."""
    canvas.set_layout_engine(None)  # Under "none", saving still begins with a dry run.
    for axes in canvas.axes:
        axes.set_title(axes.get_title(), y=axes.title.get_position()[1])


def _draw_legend(canvas: matplotlib.figure.Figure, entries: Looks, medium: Medium) -> float:
    """Puts one legend above all the panels, and returns its height in inches."""
    handles = [lines.Line2D([], [], **look._asdict()) for look in entries.values()]
    labels = [medium.label(name, canvas.get_figwidth() - 6 * medium.em) for name in entries]
    columns = max(1, int(canvas.get_figwidth() / (medium.inches(labels) + 4.3 * medium.em)))
    legend = canvas.legend(handles, labels, loc="outside upper center", ncols=min(columns, len(labels)))
    return legend.get_window_extent().height / DPI + medium.em
