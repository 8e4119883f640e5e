"""The two figures that most questions share: a grid of every series, and intervals for one layer."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import matplotlib.axes
import matplotlib.cm
import matplotlib.collections
import matplotlib.colors
import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import ticker

from ....estimates.frames import stacked
from ....reports.kit import COLORS, DIVERGING, GREY, INK, Figure, is_column, legend
from ....store.kinds import DIRECTIONAL
from .study import SERIES, has

Canvas = matplotlib.figure.Figure
Axes = matplotlib.axes.Axes

_USUAL_ORDER = [
    *("sublayer", "tokenwise", "directional"),
    *("input", "self_attention", "attention", "cross_attention", "feed_forward", "target", "source", "bias"),
    *("mlp", "block", "value", "exclude_self"),
    *("cosine", "norm_ratio", "importance", "distance"),
    *("parallel_ratio", "parallel_energy", "update_ratio", "alpha"),
]
_GAP = 0.45  # Between the blocks of a grid, in cells.
_ROOMY = 16  # Cells across a page, up to which their numbers keep their full size.
_CROWDED = 28  # Beyond this, cells have no numbers.
_IN_COLUMN = 7  # Cells with numbers across one column of a paper.
_SHORT_NAME = 10  # Characters. An indicator with more needs more room.


class _Layout(NamedTuple):
    """Where each (scheme, term) and (indicator, layer) stands, and how many panels stand abreast."""

    rows: Mapping[tuple, float]
    columns: Mapping[tuple, float]
    abreast: int


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct schemes, terms or indicators, as the method lists them; unknown ones come last."""
    names = set(names)
    return [name for name in _USUAL_ORDER if name in names] + sorted(names - set(_USUAL_ORDER))


def steps_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(4, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))


def overviews(
    name: str, caption: str, panels: Mapping[str, pd.DataFrame], *, scale: str, signed: bool = True
) -> list[Figure]:
    """A grid for each panel: terms down, indicators and layers across, coloured by `estimate`.

    A panel's table has a row for each series. Where its column `starred` or `boxed` is true, so is the cell.
    The directional series have indicators of their own, and so a figure of their own.
    """
    found = []
    for suffix, is_directional in (("", False), (f"-{DIRECTIONAL}", True)):
        own = {title: rows.loc[rows["scheme"].eq(DIRECTIONAL) == is_directional] for title, rows in panels.items()}
        if any(has(rows, "estimate") for rows in own.values()):
            found.append(_overview(name + suffix, caption, own, scale, signed))
    return found


def _overview(name: str, caption: str, panels: Mapping[str, pd.DataFrame], scale: str, signed: bool) -> Figure:
    series = pd.concat(panels.values())
    rows = _places({scheme: ordered(terms) for scheme, terms in _split(series, "scheme", "term").items()})
    layers = sorted(series.dropna(subset="estimate")["layer"].unique())
    columns = _places(dict.fromkeys(ordered(series["indicator"]), layers))
    fitting = [n for n in range(2, len(panels) + 1) if len(panels) % n == 0 and n * len(columns) <= _ROOMY]
    abreast = max(fitting, default=1)
    layout = _Layout(rows, columns, abreast)
    draw = functools.partial(_draw_overview, panels=panels, layout=layout, scale=scale, signed=signed)
    height = 0.3 + len(panels) // abreast * (0.62 + 0.185 * (max(rows.values()) + 1))
    width = float(np.clip(2.8 + abreast * max(3.1, 0.52 * len(columns)), 5, 9))

    def parts() -> Iterator[Figure]:
        """As many indicators as fit across a column, with the panels one above another."""
        indicators, most = ordered(series["indicator"]), max(1, _IN_COLUMN // len(layers))
        most = math.ceil(len(indicators) / math.ceil(len(indicators) / most))  # Parts of even size.
        for shown in (indicators[start : start + most] for start in range(0, len(indicators), most)):
            own = {title: table.loc[table["indicator"].isin(shown)] for title, table in panels.items()}
            narrow = _Layout(rows, _places(dict.fromkeys(shown, layers)), abreast=1)
            yield Figure(
                "-".join([name, *shown]) if len(indicators) > most else name,
                f"{caption} A dash marks a negative cell." if signed and len(layers) > _IN_COLUMN else caption,
                functools.partial(draw, panels=own, layout=narrow),
                height=0.8 + len(panels) * (0.62 + 0.17 * (max(rows.values()) + 1)),
                data=stacked(own, "panel"),
            )

    return Figure(name, caption, draw, height=height, width=width, parts=parts)


def _split(table: pd.DataFrame, outer: str, inner: str) -> dict[str, pd.Series]:
    return {name: table.loc[table[outer] == name, inner] for name in ordered(table[outer])}


def _places(blocks: Mapping[str, list]) -> dict[tuple, float]:
    """Where each (block, item) stands along an axis."""
    keys = [(number, block, item) for number, (block, items) in enumerate(blocks.items()) for item in items]
    return {(block, item): place + _GAP * number for place, (number, block, item) in enumerate(keys)}


def _middles(places: Mapping[tuple, float]) -> dict[str, float]:
    blocks = dict.fromkeys(block for block, _ in places)
    return {block: float(np.mean([at for key, at in places.items() if key[0] == block])) for block in blocks}


def _draw_overview(
    canvas: Canvas,
    panels: Mapping[str, pd.DataFrame],
    layout: _Layout,
    scale: str,
    signed: bool,
) -> None:
    rows, columns, abreast = layout
    colors = matplotlib.cm.ScalarMappable(
        matplotlib.colors.Normalize(-1 if signed else 0, 1), DIVERGING if signed else "Purples"
    )
    grid = canvas.subplots(len(panels) // abreast, abreast, squeeze=False, gridspec_kw={"wspace": 0.07})
    has_long_names = any(len(indicator) > _SHORT_NAME for indicator, _ in columns)
    every = 1 + len(columns) // (16 if is_column(canvas) else 40)
    for axes, (title, table) in zip(grid.flat, panels.items(), strict=True):
        _draw_cells(axes, table.dropna(subset="estimate"), layout, colors)
        axes.set_title(title, loc="left", fontweight="bold", pad=26 if has_long_names else 16)
        axes.set(xlim=(-0.6, max(columns.values()) + 0.6), ylim=(max(rows.values()) + 0.6, -0.6))
        axes.set_xticks(list(columns.values())[::every], [f"{layer:g}" for _, layer in columns][::every])
        axes.set_yticks([])
        axes.tick_params(length=0, pad=2)
        axes.spines[:].set_visible(False)
        axes.grid(False)
        for indicator, x in _middles(columns).items():
            heading = indicator.replace("_", "_\n") if has_long_names else indicator
            axes.text(x, 1.01, heading, transform=axes.get_xaxis_transform(), ha="center", va="bottom", size=8)
    for left, right in grid[:, [0, -1]]:
        left.set_yticks(list(rows.values()), [term for _, term in rows])
        for scheme, y in _middles(rows).items():
            right.text(1.003, y, scheme, transform=right.get_yaxis_transform(), va="center", rotation=-90, size=8)
    for axes in grid[-1]:
        axes.set_xlabel("layer")
    if is_column(canvas):
        bar = canvas.colorbar(colors, ax=grid, label=scale, location="bottom", aspect=30, shrink=0.8, pad=0.01)
    else:
        bar = canvas.colorbar(colors, ax=grid, label=scale, aspect=22, shrink=min(1, 1.3 / len(grid)), pad=0.02)
    bar.set_ticks([-1, -0.5, 0, 0.5, 1] if signed else [0, 0.5, 1])
    bar.ax.spines[:].set_visible(False)


def _draw_cells(
    axes: Axes,
    table: pd.DataFrame,
    layout: _Layout,
    colors: matplotlib.cm.ScalarMappable,
) -> None:
    rows, columns, _ = layout
    is_narrow = is_column(axes.figure)

    def squares(places: Iterable[tuple[float, float]], half: float = 0.47, **style: Any) -> None:
        corners = half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
        shapes = [corners + place for place in places]
        axes.add_collection(matplotlib.collections.PolyCollection(shapes, **style))

    cells = {(columns[c["indicator"], c["layer"]], rows[c["scheme"], c["term"]]): c for c in table.to_dict("records")}
    blanks = [(x, y) for x in columns.values() for y in rows.values() if (x, y) not in cells]
    squares(blanks, facecolors="none", edgecolors="#D5D8DE", linewidths=0, hatch="////")
    squares(cells, facecolors=colors.to_rgba(table["estimate"].to_numpy(float)), linewidths=0)
    boxed = [place for place, cell in cells.items() if cell.get("boxed")]
    squares(boxed, facecolors="none", edgecolors="black", linewidths=1.5)
    for (x, y), cell in cells.items():
        if len(columns) <= (_IN_COLUMN if is_narrow else _CROWDED):
            text = _short(cell["estimate"]) + ("*" if cell.get("starred") else "")
        else:  # In grey, the colour does not give the sign.
            text = ("−" if is_narrow and cell["estimate"] < 0 else "") + ("*" if cell.get("starred") else "")
        color = "white" if abs(cell["estimate"]) > 0.58 else INK
        size = 6.3 if is_narrow or len(columns) > _ROOMY else 7
        axes.text(x, y + 0.04, text, ha="center", va="center", size=size, color=color, in_layout=False)


def _short(value: float) -> str:
    """−.31, to fit a cell."""
    return f"{value:z.2f}".replace("0.", ".").replace("1.00", "1.0").replace("-", "−")


def intervals(
    name: str, caption: str, panels: Mapping[str, pd.DataFrame], *, marks: Mapping[str, str], label: str
) -> Figure:
    """A panel of intervals for each table, which has a row for each series of one layer.

    The tables hold `estimate`, `low`, `high` and perhaps `runs` (a list of estimates). `marks` names up to
    two further columns to draw beside them, each with its legend.
    """
    series = pd.concat(panels.values())
    terms = [(s, term) for s, terms in _split(series, "scheme", "term").items() for term in ordered(terms)]
    indicators = _split(series, "scheme", "indicator")
    rows = _places({f"{scheme}: {term}": ordered(indicators[scheme]) for scheme, term in terms})
    draw = functools.partial(_draw_intervals, panels=panels, rows=rows, marks=marks, label=label)
    height = 1.2 + 0.19 * max(rows.values())

    def parts() -> Iterator[Figure]:
        for title, table in panels.items():
            one = functools.partial(draw, panels={title: table})
            yield Figure(f"{name}-{title}", caption, one, height=height, data=_with_single_runs(table))

    return Figure(name, caption, draw, height=height, parts=parts)


def _with_single_runs(table: pd.DataFrame) -> pd.DataFrame:
    if "runs" not in table:
        return table
    single = table.loc[:, [*SERIES, "runs"]].explode("runs").rename(columns={"runs": "estimate"})
    return stacked({"pooled": table.drop(columns="runs"), "one run": single.astype({"estimate": float})}, "mark")


def _draw_intervals(
    canvas: Canvas,
    panels: Mapping[str, pd.DataFrame],
    rows: Mapping[tuple, float],
    marks: Mapping[str, str],
    label: str,
) -> None:
    one_run = {"color": "#7FB8D8", "marker": "|", "markersize": 7, "linestyle": ""}
    next_seed = {"color": COLORS[0], "linewidth": 0.6}
    further = [
        {"color": COLORS[1], "marker": "D", "markerfacecolor": "none", "markersize": 5, "linestyle": ""},
        {"color": INK, "marker": "x", "markeredgewidth": 0.7, "linestyle": ""},
    ]
    grid = canvas.subplots(1, len(panels), squeeze=False)[0]
    shown = {}
    for axes, (title, table) in zip(grid, panels.items(), strict=True):
        y = np.array([rows[f"{c['scheme']}: {c['term']}", c["indicator"]] for c in table.to_dict("records")])
        for middle in list(_middles(rows).values())[::2]:
            half = (len(rows) / len(_middles(rows)) + _GAP) / 2
            axes.axhspan(middle - half, middle + half, color="#F3F5F8", linewidth=0, zorder=0)
        axes.axvline(0, color=GREY, linewidth=0.8)
        if "runs" in table:
            axes.plot(np.concatenate(list(table["runs"])), np.repeat(y, table["runs"].map(len)), **one_run)
            shown["one run"] = one_run
        if "next_low" in table and has(table, "next_low"):
            axes.hlines(y, table["next_low"], table["next_high"], zorder=2, **next_seed)
            shown["next seed, 95%"] = next_seed
        axes.hlines(y, table["low"], table["high"], color=COLORS[0], linewidth=1.6, zorder=3)
        axes.plot(table["estimate"], y, "o", color=COLORS[0], markersize=3.6, zorder=4)
        for (column, meaning), style in zip(marks.items(), further, strict=False):
            if has(table, column):
                axes.plot(table[column], y, zorder=5, **style)
                shown[meaning] = style
        axes.set(title=title, xlabel=label, xlim=(-1.08, 1.08), ylim=(max(rows.values()) + 0.7, -0.7), yticks=[])
        axes.set_xticks([-1, -0.5, 0, 0.5, 1], ["−1", "−0.5", "0", "0.5", "1"])
        axes.spines["left"].set_visible(False)
    grid[0].set_yticks(list(rows.values()), [indicator for _, indicator in rows])
    grid[0].tick_params(axis="y", length=0)
    grid[0].grid(False, axis="y")
    margin = 58 + 4 * max(max(len(indicator) for _, indicator in rows) - _SHORT_NAME, 0)
    margin *= 0.82 if is_column(canvas) else 1
    for term, middle in _middles(rows).items():
        where = {
            "xycoords": grid[0].get_yaxis_transform(),
            "textcoords": "offset points",
            "ha": "right",
            "va": "center",
        }
        grid[0].annotate(term.replace(": ", "\n", 1), (0, middle), (-margin, 0), size=8, weight="bold", **where)
    pooled = {"color": COLORS[0], "marker": "o"}
    legend(canvas, {"pooled, 95% interval": pooled, **shown})
