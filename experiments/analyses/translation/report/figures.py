"""The two figures that most questions share: a grid of every series, and intervals for one layer."""

import math
from collections.abc import Iterable, Mapping

import pandas as pd

from ....estimates.frames import stacked
from ....reports.kit import COLORS, INK, Figure, HeatMap, Intervals, Look, Names
from ....store.kinds import DIRECTIONAL
from .study import SERIES, has

_USUAL_ORDER = [
    *("sublayer", "tokenwise", "directional"),
    *("input", "self_attention", "attention", "cross_attention", "feed_forward", "target", "source", "bias"),
    *("mlp", "block", "value", "exclude_self"),
    *("cosine", "norm_ratio", "importance", "distance"),
    *("parallel_ratio", "parallel_energy", "update_ratio", "alpha"),
]
_CELLS_A_COLUMN = 7  # So many have room for their numbers in one column of a paper.
_POOLED = "pooled"
_CONTROL_LOOKS = (Look(COLORS[1], "D", fillstyle="none"), Look(INK, "x"))


def ordered(names: Iterable[str]) -> list[str]:
    """The distinct schemes, terms or indicators, as the method lists them; unknown ones come last."""
    names = set(names)
    return [name for name in _USUAL_ORDER if name in names] + sorted(names - set(_USUAL_ORDER))


def overviews(
    name: str, caption: str, panels: Mapping[str, pd.DataFrame], *, scale: str, signed: bool = True
) -> list[Figure]:
    """A grid for each panel: terms down, indicators and layers across, coloured by `estimate`.

    A panel's table has a row for each series. Where its column `starred` or `boxed` is true, so is the cell.
    The directional series have indicators of their own, and so a figure of their own.
    """
    found = []
    for suffix, is_directional in (("", False), (f"-{DIRECTIONAL}", True)):
        tables = {title: rows.loc[rows["scheme"].eq(DIRECTIONAL) == is_directional] for title, rows in panels.items()}
        if any(has(rows, "estimate") for rows in tables.values()):
            found.append(_overview(name + suffix, caption, tables, scale, signed))
    return found


def _overview(name: str, caption: str, tables: Mapping[str, pd.DataFrame], scale: str, signed: bool) -> Figure:
    series = pd.concat(tables.values())
    indicators, layers = ordered(series["indicator"]), sorted(series.dropna(subset="estimate")["layer"].unique())
    terms = _in_order(series, ["scheme", "term"])

    def panels(shown: list[str]) -> list[HeatMap]:
        cells = terms.merge(pd.DataFrame({"indicator": shown}), "cross").merge(pd.DataFrame({"layer": layers}), "cross")
        return [
            HeatMap(
                cells.merge(table, "left", SERIES),
                Names("term", blocks="scheme"),
                Names("layer", blocks="indicator"),
                scale=scale,
                limits=(-1 if signed else 0, 1),
                has_numbers=True,
                title=title,
                xlabel="layer",
            )
            for title, table in tables.items()
        ]

    n_parts = math.ceil(len(indicators) / max(1, _CELLS_A_COLUMN // len(layers)))
    size = math.ceil(len(indicators) / n_parts)
    groups = [indicators[start : start + size] for start in range(0, len(indicators), size)] if n_parts > 1 else []
    parts = [Figure("-".join([name, *shown]), caption, panels(shown)) for shown in groups]
    return Figure(name, caption, panels(indicators), parts=parts)


def intervals(
    name: str,
    caption: str,
    tables: Mapping[str, pd.DataFrame],
    label: str,
    *,
    controls: Mapping[str, str],
    runs: pd.DataFrame | None = None,
) -> Figure:
    """A panel of intervals for each table, which has a row for each series of one layer.

    `controls` names up to two further columns to draw beside them, each with its legend. `runs` has single runs'
    estimates, under the same transforms as the tables.
    """
    series = _in_order(pd.concat(tables.values()), ["scheme", "term", "indicator"])
    series["heading"] = series["scheme"] + "\n" + series["term"]
    panels = []
    for title, table in tables.items():
        marks = {_POOLED: table}
        for column, meaning in controls.items():
            marks[meaning] = table.loc[:, SERIES].assign(estimate=table[column]).dropna()
        if runs is not None:
            single = runs.merge(table.loc[:, ["transform", *SERIES]])
            marks["one run"] = single.loc[:, [*SERIES, "run"]].assign(value=single["estimate"])
        panel = Intervals(
            series.merge(stacked(marks, "mark"), "left"),
            Names("indicator", blocks="heading"),
            series="mark",
            run=None if runs is None else "run",
            outer="next",
            rules={0: ""},
            title=title,
            xlabel=label,
            settings={"xlim": (-1.08, 1.08)},
        )
        panels.append(panel)
    caption += " Thick lines are 95% intervals."
    if any("next_low" in table and has(table, "next_low") for table in tables.values()):
        caption += " Thin ones are those of the next seed."
    caption += "" if runs is None else " Grey dots are single runs."
    looks = {_POOLED: Look(), **dict(zip(controls.values(), _CONTROL_LOOKS, strict=False))}
    parts = [Figure(f"{name}-{panel.title}", caption, [panel], looks=looks) for panel in panels]
    return Figure(name, caption, panels, looks=looks, parts=parts)


def _in_order(series: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """The distinct combinations of these labels, as the method lists them."""
    distinct = series.loc[:, columns].drop_duplicates()
    return distinct.sort_values(columns, key=lambda names: names.map(ordered(names).index))
