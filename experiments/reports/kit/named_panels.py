"""The panels whose rows have names: intervals and heat maps."""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from .lettering import drawable
from .looks import GREY, INK, Look, Looks, Medium
from .panels import Panel, Widths, ends, floats, tick_scale
from .wording import shortened

if TYPE_CHECKING:
    from matplotlib import cm
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_GAP = 0.45  # Between two blocks, in rows.
_LONGEST_LABEL = 72  # Characters.
_CELL_POINTS = 6.3  # The size of the text in a cell.
_NUMBER_INCHES = 0.25  # The width of a cell that holds a number.
_DARK = 0.58  # From this share of the scale on, a cell's text is white.


class Names(NamedTuple):
    """The columns that name the places along an axis, which stand in the order of their first rows.

    Attributes:
        key: Tells places apart.
        labels: Gives their labels, if these differ from their keys.
        blocks: Gathers them into blocks, each under a heading.
    """

    key: str
    labels: str | None = None
    blocks: str | None = None


class _Places:
    """Where each row of a table stands along an axis."""

    def __init__(self, rows: pd.DataFrame, names: Names) -> None:
        blocks = rows[names.blocks] if names.blocks else pd.Series("", rows.index)
        codes = rows.groupby([blocks, rows[names.key]], sort=False, dropna=False).ngroup().to_numpy()
        first = np.unique(codes, return_index=True)[1]
        block, headings = pd.factorize(blocks.iloc[first])
        self.ticks = np.argsort(np.argsort(block, kind="stable")) + _GAP * block
        self.of_rows = self.ticks[codes]
        labels = rows[names.labels or names.key].iloc[first]
        self.labels = [shortened(drawable(str(label)), _LONGEST_LABEL) for label in labels]
        self.headings = {str(name): self.ticks[block == n].mean() for n, name in enumerate(headings) if name}
        self.span = self.ticks.max(initial=0) + 1

    def mark(self, axis: Axis, labels: Sequence[str], headings: Sequence[str], every: int = 1) -> None:
        """Labels the usual side of the axis, and puts the headings on the other."""
        axis.set_ticks(self.ticks[::every], labels[::every])
        axis.set_tick_params(which="both", length=0)
        axis.grid(False)
        if self.headings:
            axis.remove_overlapping_locs = False
            axis.set_ticks(list(self.headings.values()), headings, minor=True)
            axis.set_tick_params(which="minor", label1On=False, label2On=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _NamedRows(Panel):
    down: Names

    @functools.cached_property
    def _down(self) -> _Places:
        return _Places(self.rows, self.down)

    def _labels(self, medium: Medium) -> list[str]:
        return [medium.label(label, min(0.44 * medium.width, 22 * medium.em)) for label in self._down.labels]

    def _margin(self, medium: Medium) -> float:
        return medium.inches(self._labels(medium)) + medium.inches(self._down.headings) + 1.5 * medium.em

    def _row_height(self, medium: Medium, least_ems: float) -> float:
        lines = max((label.count("\n") + 1 for label in self._labels(medium)), default=1)
        return medium.em * max(least_ems, 1.15 * lines)

    def shares_y(self, other: Panel) -> bool:
        def names(places: _Places) -> tuple:
            return places.labels, places.ticks.tolist(), places.headings

        return isinstance(other, _NamedRows) and names(self._down) == names(other._down)

    def _name_rows(self, axes: Axes, medium: Medium) -> None:
        self._down.mark(axes.yaxis, self._labels(medium), list(map(drawable, self._down.headings)))
        axes.set_ylim(self._down.span - 0.4, -0.6)


@dataclasses.dataclass(frozen=True, eq=False)
class Intervals(_NamedRows):
    """A row for each name, with its estimate in a thick interval and a thin outer one, over a dot for each run.

    Attributes:
        dodge: How far apart to draw the series that share a row, as a share of its height.
        has_bars: Whether an estimate is a bar from zero, and not a point.
    """

    _: dataclasses.KW_ONLY
    dodge: float = 0
    has_bars: bool = False

    def widths(self, medium: Medium) -> Widths:
        return Widths(self._margin(medium), least=11 * medium.em, most=42 * medium.em)

    def height(self, medium: Medium, width: float) -> float:
        ems = 2.5 if self.dodge else 1.9 if self.run else 1.5
        return (self._down.span + 0.2) * self._row_height(medium, ems) + 2.5 * medium.em

    def draw(self, axes: Axes, medium: Medium, width: float, looks: Looks) -> Looks:
        places, rules = pd.Series(self._down.of_rows, self.rows.index), self._draw_rules(axes.axvline)
        if self.dodge:
            for place in self._down.ticks[::2]:
                axes.axhspan(place - 0.5, place + 0.5, color="#F3F5F8", linewidth=0, zorder=0)
        if len(runs := self._runs):
            axes.plot(floats(runs, "value"), places[runs.index] + 0.33, ".", color=GREY, markersize=3)
        for name, look, rows in self._by_look(self._summaries, looks):
            shift = self.dodge * (list(looks).index(name) - (len(looks) - 1) / 2) if self.dodge else 0
            x, y = floats(rows, self.value), places[rows.index] + shift
            if self.outer:
                axes.hlines(y, *ends(rows, self.outer), color=look.color, linewidth=0.7)
            if self.has_bars:
                axes.barh(y, x, 0.7, color=look.color)
            else:
                axes.plot(x, y, **look._replace(linestyle="")._asdict(), zorder=3)
            color = INK if self.has_bars else look.color
            axes.hlines(y, *ends(rows, self.value), color=color, linewidth=2 if self.outer else 1)
        axes.set(**self.settings)
        self._name_rows(axes, medium)
        tick_scale(axes.xaxis, width / (4.5 * medium.em))
        return self._legend(looks, linestyle="", **({"marker": "s"} if self.has_bars else {})) | rules


@dataclasses.dataclass(frozen=True, eq=False)
class HeatMap(_NamedRows):
    """A cell for each row of the table, coloured by its value, or hatched if that is empty.

    Where the table's column `starred` or `boxed` is true, so is the cell. A figure's heat maps have one colour bar.

    Attributes:
        scale: What the colours stand for.
        limits: The ends of that scale. If it has negative values, they are blue, and positive ones red.
        text: A column to write in the cells. Otherwise they show their values, if `has_numbers` and there is room.
    """

    across: Names
    _: dataclasses.KW_ONLY
    scale: str
    limits: tuple[float, float] = (-1, 1)
    text: str | None = None
    has_numbers: bool = False

    @functools.cached_property
    def _across(self) -> _Places:
        return _Places(self.rows, self.across)

    @property
    def _is_numbered(self) -> bool:
        """Whether its columns are numbers, of which some may go without a label."""
        return all(label.isdigit() for label in self._across.labels)

    @property
    def _colors(self) -> cm.ScalarMappable:
        from matplotlib import cm, colors

        return cm.ScalarMappable(colors.Normalize(*self.limits), "RdBu_r" if self.limits[0] < 0 else "Blues")

    def widths(self, medium: Medium) -> Widths:
        margin, span = self._margin(medium), self._across.span + 0.2
        if self.text:
            cell = medium._replace(points=_CELL_POINTS).inches(self.rows[self.text])
            return Widths(margin, span * cell, span * max(cell, 0.6))
        least = span * (_NUMBER_INCHES * 1.1 if self.has_numbers else medium.em)
        most = span * (0.52 if self.has_numbers else 0.27)
        return Widths(margin, min(least, medium.width - margin) if self._is_numbered else least, max(most, 1.5))

    def height(self, medium: Medium, width: float) -> float:
        below = medium.inches(self._across.labels) if self._is_turned(medium, width) else medium.em
        above = max((1.5 * medium.em * (text.count("\n") + 1) for text in self._headings(medium, width)), default=0)
        ems = 1.6 if self.text or self.has_numbers else np.clip(width / self._across.span / medium.em, 1.15, 2)
        return (self._down.span + 0.2) * self._row_height(medium, ems) + below + above + medium.em

    def draw(self, axes: Axes, medium: Medium, width: float, looks: Looks) -> Looks:
        from matplotlib import collections

        values, cell = floats(self.rows, self.value), width / (self._across.span + 0.2)
        places = np.stack([self._across.of_rows, self._down.of_rows], axis=1)
        is_starred, is_boxed = self.rows.reindex(columns=["starred", "boxed"]).eq(True).to_numpy(bool, na_value=False).T
        is_filled = ~np.isnan(values)

        def squares(where: np.ndarray, **style: Any) -> None:
            corners = 0.47 * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
            axes.add_collection(collections.PolyCollection(list(places[where, None] + corners), **style))

        squares(~is_filled, facecolors="none", edgecolors="#D5D8DE", linewidths=0, hatch="////")
        squares(is_filled, facecolors=self._colors.to_rgba(values[is_filled]), linewidths=0)
        squares(is_boxed, facecolors="none", edgecolors="black", linewidths=1.5)

        shows_numbers = self.has_numbers and cell >= _NUMBER_INCHES
        # In grey, the two ends of a signed scale are equally dark.
        is_dashed = (values < 0) & (medium.is_print and not shows_numbers)
        inks = np.where(abs(values) > _DARK * self.limits[1], "white", INK)
        axes.scatter(places[is_dashed, 0], places[is_dashed, 1], 9, list(inks[is_dashed]), marker="_", linewidths=0.7)
        texts = self.rows[self.text] if self.text else [_short(value) if shows_numbers else "" for value in values]
        for (x, y), text, has_star, ink, is_shown in zip(places, texts, is_starred, inks, is_filled, strict=True):
            if is_shown and (text := drawable(text) + "*" * int(has_star)):
                axes.text(x, y, text, ha="center", va="center", size=_CELL_POINTS, color=ink, in_layout=False)

        is_turned = self._is_turned(medium, width)
        needed = 0.9 * medium.em if is_turned else medium.inches(self._across.labels) + 0.3 * medium.em
        self._across.mark(axes.xaxis, self._across.labels, self._headings(medium, width), math.ceil(needed / cell))
        axes.tick_params("x", labelrotation=90 * is_turned)
        axes.set_xlim(-0.6, self._across.span - 0.4)
        axes.spines[:].set_visible(False)
        self._name_rows(axes, medium)
        return {"negative": Look(INK, "_", "")} if is_dashed.any() else {}

    def draw_scale(self, canvas: Any, medium: Medium, width: float) -> None:
        """Puts the colour bar below all the plots of the canvas, which together are this many inches wide."""
        length, label = min(0.9 * width, 2.4), medium.label(self.scale, width)
        place = {"location": "bottom", "shrink": length / width, "aspect": length / 0.1, "fraction": 0.9, "pad": 0.01}
        bar = canvas.colorbar(self._colors, ax=canvas.axes, label=label, **place)
        tick_scale(bar.ax.xaxis, length / (4.5 * medium.em))
        bar.ax.spines[:].set_visible(False)

    def _is_turned(self, medium: Medium, width: float) -> bool:
        return (
            not self._is_numbered and medium.inches(self._across.labels) + 0.3 * medium.em > width / self._across.span
        )

    def _headings(self, medium: Medium, width: float) -> list[str]:
        """A name that is wider than its block is broken after its underscores."""
        names = list(map(drawable, self._across.headings))
        return [name.replace("_", "_\n") if medium.inches([name]) > width / len(names) else name for name in names]


def _short(value: float) -> str:
    """−.31, to fit a cell."""
    return re.sub(r"\b0\.", ".", f"{value:z.{2 if abs(round(value, 2)) < 1 else 1}f}").replace("-", "−")
