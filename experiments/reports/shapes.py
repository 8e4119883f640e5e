"""Draws labelled results in the shape that their labels have: heads as a heat map, layers along an axis, else rows."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from ..estimates.frames import stacked
from ..estimates.ranks import PARTS, RANK
from .kit import COLORS, Curves, Figure, HeatMap, Intervals, Names, Panel, join, palette, scale_for

QUANTITIES = ("score", "metric", "indicator", "measure", "scalar")  # Keys whose results have scales of their own.
_UNNAMED = ("estimate", "value")
_FEWEST_STOPS = 5  # Along an axis of numbers other than layers.
_ROW, _QUANTITY, _TITLE, _LINE = "row", "quantity", "title", "line"


class _Room(NamedTuple):
    panels: int
    rows: int


_SECTION, _FIRST_SCREEN = _Room(panels=12, rows=48), _Room(panels=4, rows=14)


def series_name(labels: Mapping[Any, Any]) -> str:
    """Such as "layer 2, bias, cosine". Empty labels are left out."""
    known = {name: cell for name, cell in labels.items() if pd.notna(cell) and cell != ""}
    numbers = {
        name: f"{name} {cell:.10g}" if isinstance(cell, float) else f"{name} {cell}" for name, cell in known.items()
    }
    return ", ".join(cell if isinstance(cell, str) else numbers[name] for name, cell in known.items())


def names_of(labels: pd.DataFrame) -> list[str]:
    """The name of each row."""
    return list(map(series_name, labels.to_dict("records"))) if labels.shape[1] else [""] * len(labels)


def varying(labels: pd.DataFrame) -> pd.DataFrame:
    """Without the keys that tell no rows apart."""
    return labels.loc[:, labels.nunique(dropna=False) > 1]


def quantities_of(labels: pd.DataFrame, usual: str) -> list[str]:
    """What each row is a number of: `usual`, unless its labels say."""
    said = labels.filter(QUANTITIES)
    return [name or usual for name in names_of(said.mask(said.isin(_UNNAMED)))]


def shaped(
    name: str, labels: pd.DataFrame, results: pd.DataFrame, quantity: str, over: str, runs: pd.DataFrame | None = None
) -> tuple[Figure, Figure]:
    """A figure for a section and one for the first screen, which are one object if that has room for all.

    Args:
        name: Of the figure.
        labels: The keys of each result, in the order of `results`.
        results: estimate, low and high; perhaps next_low and next_high, `null` and `starred`.
        quantity: What they are, unless a key says so.
        over: What the intervals generalise over.
        runs: run and value, and in `row` the place of their result.
    """
    labels, results = labels.reset_index(drop=True), results.reset_index(drop=True)
    results = results.assign(**{_ROW: results.index, _QUANTITY: quantities_of(labels, quantity)})
    labels = labels.drop(columns=list(QUANTITIES), errors="ignore")
    numeric = [key for key in varying(labels) if pd.api.types.is_numeric_dtype(labels[key])]
    part = next((key for key in (*PARTS, RANK) if key in numeric), None)
    along = "layer" if "layer" in numeric else next((k for k in numeric if len(set(labels[k])) >= _FEWEST_STOPS), None)

    def drawn(stem: str, room: _Room) -> Figure:
        if part and "layer" in labels:
            return _heat_maps(stem, labels.dropna(subset=[part, "layer"]), results, part, room)
        if along:
            return _curves(stem, labels.dropna(subset=along), results, runs, along, over, room)
        return _rows(stem, labels, results, runs, over, room)

    whole, small = drawn(name, _SECTION), drawn(f"{name} at a glance", _FIRST_SCREEN)
    return whole, whole if small.caption == whole.caption else small


def _by_panel(labels: pd.DataFrame, rows: pd.DataFrame, room: _Room) -> tuple[Iterator[tuple[str, str, Any]], str]:
    """Each panel's quantity, title and rows, and a sentence on any that have no room."""
    groups = list(rows.assign(**{_TITLE: names_of(varying(labels))}).groupby([_QUANTITY, _TITLE], sort=False))
    shown: Any = groups[: room.panels]
    cut = f" These are the first {len(shown)} of {len(groups)} panels; the tables have every result."
    return ((*keys, some) for keys, some in shown), cut if len(shown) < len(groups) else ""


def _heat_maps(name: str, labels: pd.DataFrame, results: pd.DataFrame, part: str, room: _Room) -> Figure:
    places = labels.loc[:, ["layer", part]].astype(int)
    rows = pd.concat([places, results.loc[labels.index]], axis=1)
    groups, cut = _by_panel(labels.drop(columns=list(places)), rows, room)
    scale, largest = _named(rows), float(rows.loc[:, "estimate"].abs().fillna(0).max()) or 1
    is_signed = bool((rows["estimate"] < 0).any())
    panels = [
        HeatMap(
            some.sort_values(list(places)),
            Names("layer"),
            Names(part),
            scale=scale,
            limits=(-largest if is_signed else 0, largest),
            title=", ".join(filter(None, [title, "" if quantity == scale else quantity])),
            xlabel="rank within the layer" if part == RANK else part,
            ylabel="layer",
        )
        for quantity, title, some in groups
    ]
    caption = f"The mean {scale}, by layer and {part}."
    caption += " In each run, rank 1 is the highest of its layer." if part == RANK else ""
    caption += " A star marks a sign that holds in the next seed." if any(rows.get("starred", ())) else ""  # pyright: ignore
    return Figure(name, caption + cut, panels)


def _curves(
    name: str, labels: pd.DataFrame, results: pd.DataFrame, runs: Any, along: str, over: str, room: _Room
) -> Figure:
    others = varying(labels.drop(columns=along))
    few = [key for key in others if len(set(others[key])) <= len(COLORS)]
    line = ["term"] if "term" in few else few[:1]
    rows = results.loc[labels.index].assign(**{along: labels[along], _LINE: names_of(others.loc[:, line])})
    groups, cut = _by_panel(others.drop(columns=line), rows, room)
    panels: list[Panel] = [
        Curves(
            _with_runs(some, runs, [along, _LINE]),
            along,
            series=_LINE if line else None,
            run=None if runs is None else "run",
            rules=_nulls(some),
            title=title,
            xlabel=along,
            ylabel=quantity,
            sharey=True,
        )
        for quantity, title, some in groups
    ]
    caption = f"The mean {_named(rows)} by {along}" + "".join(f", with a line for each {key}" for key in line) + "."
    caption += f" Bands are 95% intervals over {over}." if rows.loc[:, "low"].notna().any() else ""
    caption += "" if runs is None else " Thin lines are single runs."
    return Figure(name, caption + cut, panels)


def _rows(name: str, labels: pd.DataFrame, results: pd.DataFrame, runs: Any, over: str, room: _Room) -> Figure:
    rows = results.assign(result=[one or "mean" for one in names_of(varying(labels))], task=labels.get("task", ""))
    groups, cut = _by_panel(labels.loc[:, []], rows, room)
    groups = list(groups)
    most, panels = max(room.rows // max(1, len(groups) - 1), 3), []
    for quantity, _, some in groups:
        if len(some) > most:
            cut = f" Of {len(rows):,} results, these are the largest; the tables have all."
            size = (some["estimate"] - some.reindex(columns=["null"])["null"].fillna(0)).abs()
            some = some.loc[size.fillna(-1).nlargest(most).index.sort_values()]
        is_ratio = 1 in _nulls(some)
        panel = Intervals(
            _with_runs(some, runs, ["result", "task"]),
            Names(_ROW, "result"),
            series="task",
            run=None if runs is None else "run",
            outer=None if runs is None else "next",
            rules=_nulls(some),
            xlabel=quantity,
            settings={"xscale": scale_for(some["estimate"], 10) if is_ratio else "linear"},
        )
        panels.append(panel)
    caption = f"The mean {_named(rows)}. Lines are 95% intervals over {over}."
    if runs is not None:
        caption = (
            f"The mean {_named(rows)} over single runs, which are the grey dots. Thick lines are 95% intervals of the "
            "mean, and thin ones those of the next seed."
        )
    return Figure(name, caption + cut, panels, looks=palette(rows["task"]), has_legend=False)


def _with_runs(means: pd.DataFrame, runs: pd.DataFrame | None, keys: list[str]) -> pd.DataFrame:
    if runs is None:
        return means
    return stacked({"mean": means, "one run": means.loc[:, [_ROW, *keys]].merge(runs)}, "mark")


def _nulls(rows: pd.DataFrame) -> dict[float, str]:
    return dict.fromkeys(rows["null"].dropna() if "null" in rows else (), "")


def _named(rows: pd.DataFrame) -> str:
    return join(dict.fromkeys(rows[_QUANTITY]), most=3)
