"""The panels that have two scales: curves and points. A panel is a table, and the roles of its columns."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from .lettering import drawable
from .looks import COLORS, GREY, INK, Look, Looks, Medium

if TYPE_CHECKING:  # Every analysis imports the panels, and matplotlib waits until one is drawn.
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)))
_MOST_MARKERS = 25  # On one curve.


class Widths(NamedTuple):
    """In inches: of the labels beside a plot, and the least and the most for the plot itself."""

    labels: float
    least: float
    most: float


@dataclasses.dataclass(frozen=True, eq=False)
class Panel(abc.ABC):
    """One plot of a figure.

    Attributes:
        rows: The table that it draws, which is also saved for a paper.
        value: The column of numbers. Its intervals are in NAME_low and NAME_high, or for `estimate` in low and high.
        series: The column that names each row's series, and so its look.
        hollow: A column that is true where a row is drawn hollow and dashed. The legend gives its name.
        run: A column that is filled where a row is of a single run. Such a row has its number in the column "value".
        outer: Names a second, wider interval, which is in NAME_low and NAME_high.
        rules: Values at which to draw a line across the plot, each with its legend, or with "" for none.
        sharey: Whether it has one scale with the other panels that have its `ylabel`.
        settings: For matplotlib's `Axes.set`, such as limits or a logarithmic scale.
    """

    rows: pd.DataFrame
    _: dataclasses.KW_ONLY
    value: str = "estimate"
    series: str | None = None
    hollow: str | None = None
    run: str | None = None
    outer: str | None = None
    rules: Mapping[float, str] = dataclasses.field(default_factory=dict)
    title: str = ""
    xlabel: str = ""
    ylabel: str = ""
    sharey: bool = False
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @abc.abstractmethod
    def draw(self, axes: Axes, medium: Medium, width: float, looks: Looks) -> Looks:
        """Draws its rows in a plot this many inches wide, and returns its entries in the legend."""

    def widths(self, medium: Medium) -> Widths:
        return Widths(labels=4.5 * medium.em, least=10 * medium.em, most=45 * medium.em)

    def height(self, medium: Medium, width: float) -> float:
        """Of its plot and the ticks below, in inches."""
        return min(0.72 * width, 19 * medium.em) + 2 * medium.em

    def shares_y(self, other: "Panel") -> bool:
        return self.sharey and self.ylabel == other.ylabel

    @property
    def _summaries(self) -> pd.DataFrame:
        return self.rows.loc[self.rows[self.run].isna()] if self.run else self.rows

    @property
    def _runs(self) -> pd.DataFrame:
        return self.rows.loc[self.rows[self.run].notna()] if self.run else self.rows.iloc[:0]

    def _by_look(self, rows: pd.DataFrame, looks: Looks) -> Iterator[tuple[Any, Look, pd.DataFrame]]:
        """Each series' name, look and rows. Its hollow rows come separately."""
        if rows.empty:
            return
        names = rows[self.series].fillna("") if self.series else pd.Series("", rows.index)
        are_hollow = rows[self.hollow].eq(True) if self.hollow else pd.Series(False, rows.index)
        for (name, is_hollow), some in rows.groupby([names, are_hollow], sort=False):  # pyright: ignore
            look = looks.get(name, Look(GREY) if self.series else Look())
            yield name, look._replace(fillstyle="none", linestyle="--") if is_hollow else look, some

    def _legend(self, looks: Looks, **changes: Any) -> dict[Any, Look]:
        names = set(self.rows[self.series]) if self.series else set()
        entries = {name: look for name, look in looks.items() if name in names}
        if self.hollow and self.rows[self.hollow].eq(True).to_numpy().any():
            entries[self.hollow] = Look(INK, linestyle="--", fillstyle="none")
        return {name: look._replace(**changes) for name, look in entries.items()}

    def _draw_rules(self, rule: Any) -> dict[str, Look]:
        """`rule` is `axhline` or `axvline`."""
        for at, name in self.rules.items():
            rule(at, color=GREY, linewidth=1 if name else 0.7, linestyle=":" if name else "-")
        return {name: Look(GREY, "", ":") for name in self.rules.values() if name}


@dataclasses.dataclass(frozen=True, eq=False)
class Curves(Panel):
    """A line for each series along the column `x`, in the band of its intervals, and a thin line for each run."""

    x: str

    def draw(self, axes: Axes, medium: Medium, width: float, looks: Looks) -> Looks:
        if medium.is_print and not (self.hollow or self.outer):  # Otherwise dashes mean something already.
            looks = {name: _dashed(look) for name, look in looks.items()}
        rules, summaries = self._draw_rules(axes.axhline), self._summaries
        n_points = self.rows.loc[:, self.x].nunique()
        is_marked = medium.is_print or n_points < (_MOST_MARKERS if len(summaries) and not self.run else 4)

        def line(x: np.ndarray, y: np.ndarray, look: Look, **style: Any) -> None:
            every = 1 if len(x) < _MOST_MARKERS and not self.run else max(1, len(x) // 4)
            # Markers are staggered, so that lines which run together do not hide each other's.
            style["markevery"] = ((COLORS.index(look.color) if look.color in COLORS else 0) % every, every)
            look = look if is_marked else look._replace(marker="")
            axes.plot(x, y, **look._asdict() | style)

        faint = {"alpha": 0.5, "linewidth": 0.6, "marker": ""} if len(summaries) else {"alpha": 0.85, "linewidth": 0.9}
        for _, look, rows in self._by_look(self._runs, looks):
            x, y, runs = floats(rows, self.x), floats(rows, "value"), pd.factorize(rows[self.run], sort=True)[0]
            for curve in np.split(np.lexsort([x, runs]), np.cumsum(np.bincount(runs))[:-1]):
                line(x[curve], y[curve], look, **faint)
        for _, look, rows in self._by_look(summaries, looks):
            rows = rows.sort_values(self.x)
            line(floats(rows, self.x), floats(rows, self.value), look)
            axes.fill_between(floats(rows, self.x), *ends(rows, self.value), color=look.color, alpha=0.2, linewidth=0)
            for end in ends(rows, self.outer) if self.outer else ():
                axes.plot(floats(rows, self.x), end, color=look.color, linewidth=0.9, linestyle="--")
        axes.set(**self.settings)
        along = floats(self.rows, self.x)
        tick_scale(axes.xaxis, width / (4.5 * medium.em), is_whole=bool((along % 1 == 0).all()))
        tick_scale(axes.yaxis, self.height(medium, width) / (2.5 * medium.em))
        return self._legend(looks, **({} if is_marked else {"marker": ""})) | rules


@dataclasses.dataclass(frozen=True, eq=False)
class Points(Panel):
    """A point for each row, at `x` and `value`.

    Attributes:
        has_intervals: Whether to draw the intervals of both.
        has_diagonal: Whether to draw the line on which the two are equal.
        numbered: A column of names. Points are numbered, and the legend gives their names.
        named: A column of short names to write beside the points.
    """

    x: str
    _: dataclasses.KW_ONLY
    has_intervals: bool = False
    has_diagonal: bool = False
    numbered: str | None = None
    named: str | None = None

    def height(self, medium: Medium, width: float) -> float:
        return min(0.9 * width, 24 * medium.em) + 2 * medium.em

    def draw(self, axes: Axes, medium: Medium, width: float, looks: Looks) -> Looks:
        if self.has_diagonal:
            axes.axline((0, 0), slope=1, color=GREY, linewidth=0.7)
        rules = self._draw_rules(axes.axhline)
        crowded: dict[str, Any] = {"markersize": 2.6, "alpha": 0.6} if len(self.rows) > 100 else {}
        for _, look, rows in self._by_look(self.rows, looks):
            x, y = floats(rows, self.x), floats(rows, self.value)
            axes.plot(x, y, **look._replace(linestyle="")._asdict(), **crowded)
            if self.has_intervals:
                axes.hlines(y, *ends(rows, self.x), color=look.color, linewidth=0.8)
                axes.vlines(x, *ends(rows, self.value), color=look.color, linewidth=0.8)
        entries = self._legend(looks, linestyle="") | rules
        for number, row in enumerate(self.rows.to_dict("records") if self.numbered else (), 1):
            axes.annotate(str(number), (row[self.x], row[self.value]), (3, 3), textcoords="offset points", size=6.5)
            entries[f"{number}  {row[self.numbered]}"] = Look(marker="", linestyle="")
        if self.named:
            self._draw_names(axes, self.rows[self.named].tolist())
        axes.set(**self.settings)
        tick_scale(axes.xaxis, width / (4 * medium.em))
        tick_scale(axes.yaxis, self.height(medium, width) / (3 * medium.em))
        return entries

    def _draw_names(self, axes: Axes, names: list[str]) -> None:
        """Each stands on the side of its point that faces away from the nearest other point."""
        points = np.stack([floats(self.rows, self.x), floats(self.rows, self.value)], axis=1)
        for place, (point, name) in enumerate(zip(points, names, strict=True)):
            away = point - np.delete(points, place, axis=0)
            right, up = away[np.hypot(*away.T).argmin()] >= 0 if len(away) else (True, True)
            sides: dict[str, Any] = {"ha": "left" if right else "right", "va": "bottom" if up else "top"}
            offset = 3 if right else -3, 1 if up else -1
            axes.annotate(drawable(name), tuple(point), offset, textcoords="offset points", size=6.5, **sides)


def floats(rows: pd.DataFrame, column: str) -> np.ndarray:
    return rows[column].to_numpy(float, na_value=np.nan)


def ends(rows: pd.DataFrame, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The ends of a column's intervals, which are empty if the table has none."""
    low, high = ("low", "high") if name == "estimate" else (f"{name}_low", f"{name}_high")
    both = rows.reindex(columns=[low, high])
    return floats(both, low), floats(both, high)


def scale_for(values: Any, factor: float = 3) -> str:
    """Returns "log" if these values span this factor and that hides none of them, and otherwise "linear"."""
    values = np.asarray(values, float)
    finite = values[np.isfinite(values)]
    return "log" if len(finite) and 0 < factor * finite.min() <= finite.max() else "linear"


def tick_scale(axis: Axis, room: float, *, is_whole: bool = False) -> None:
    """Gives a scale no more ticks than it has room for, in plain numbers."""
    from matplotlib import ticker

    most, (low, high) = int(np.clip(room, 2, 8)), sorted(axis.get_view_interval())
    if axis.get_scale() == "log":
        a_decade = most / math.log10(high / low)
        steps = (1, 2, 5) if a_decade >= 3 else (1, 3) if a_decade >= 2 else (1,)
        axis.set_major_locator(ticker.LogLocator(subs=steps, numticks=most + 2))
        axis.set_major_formatter("{x:g}")  # Matplotlib's own are mathematics, which these figures do not parse.
        axis.set_minor_locator(ticker.NullLocator())
    else:
        fewest = 1 if is_whole and math.floor(high) <= math.ceil(low) else 2  # A lone layer has no second tick.
        axis.set_major_locator(ticker.MaxNLocator(most, steps=[1, 2, 5, 10], integer=is_whole, min_n_ticks=fewest))
        if is_whole:
            axis.set_major_formatter(ticker.EngFormatter(sep=""))


def _dashed(look: Look) -> Look:
    is_free = look.linestyle == "-" and look.color in COLORS
    return look._replace(linestyle=_DASHES[COLORS.index(look.color) % len(_DASHES)]) if is_free else look
