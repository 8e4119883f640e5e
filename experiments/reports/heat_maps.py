"""Figures of signed values by token, head or layer."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..estimates.frames import long_table
from .kit import COLORS, Figure, HeatMap, Intervals, Look, Names


def heat_map(
    name: str,
    caption: str,
    values: np.ndarray,
    *,
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
    scale: str = "importance",
) -> Figure:
    """`rows` and `columns` are each an axis title and its labels, which may repeat. Zero is white."""
    places = [
        {f"{axis}_index": range(len(labels)), axis: labels}
        for axis, (_, labels) in (("row", rows), ("column", columns))
    ]
    largest = float(np.abs(np.nan_to_num(values)).max()) or 1
    panel = HeatMap(
        long_table(places, value=np.asarray(values, float)).to_pandas(),
        Names("row_index", "row"),
        Names("column_index", "column"),
        value="value",
        scale=scale,
        limits=(-largest, largest),
        xlabel=columns[0],
        ylabel=rows[0],
    )
    return Figure(name, caption, [panel])


def map_of_heads(name: str, caption: str, heads: pd.DataFrame, scale: str) -> Figure:
    """`heads` has a row for each layer and head, with its estimate."""
    grid = heads.pivot(index="layer", columns="head", values="estimate")
    rows, columns = ("layer", list(map(str, grid.index))), ("head", list(map(str, grid.columns)))
    return heat_map(name, caption, grid.to_numpy(float), rows=rows, columns=columns, scale=scale)


def answer_figure(name: str, caption: str, cells: pd.DataFrame, scale: str) -> Figure:
    """An explanation's matrix: what was read runs down, and what was predicted runs across."""
    largest = float(np.abs(cells["contribution"].to_numpy()).max()) or 1
    panel = HeatMap(
        cells,
        Names("position", "input", "side" if len(set(cells["side"])) > 1 else None),
        Names("column", "predicted"),
        value="contribution",
        scale=scale,
        limits=(-largest, largest),
        xlabel="predicted",
        ylabel="read",
    )
    return Figure(name, caption, [panel])


def contributions_figure(table: pd.DataFrame, scale: str) -> Figure:
    """Terms of layers as a grid, with the rest written below it; the strongest neurons, or any others, as bars."""
    if "neuron" in table:
        strongest = table.dropna(subset="neuron").sort_values("contribution", key=abs, ascending=False).index[:20]
        table = table.loc[strongest].drop(columns="layer")
    if "layer" not in table:
        labels = table["token"].fillna(table["term"]) if "token" in table else table["term"]
        bars = Intervals(
            table.assign(label=labels, is_negative=table["contribution"] < 0),
            Names("term", "label"),
            value="contribution",
            series="is_negative",
            has_bars=True,
            rules={0: ""},
            xlabel=f"contribution to {scale}",
        )
        looks = {True: Look(COLORS[0]), False: Look(COLORS[1])}
        return Figure("attribution", scale, [bars], looks=looks, has_legend=False)
    layered, rest = table.loc[table["layer"].notna()], table.loc[table["layer"].isna()]
    columns = [_column_name(*term.split(".")) for term in layered["term"]]
    grid = layered.assign(column=columns).pivot_table("contribution", "layer", "column", sort=False)
    others = ", ".join(f"{term} {value:+.2f}" for term, value in zip(rest["term"], rest["contribution"], strict=True))
    rows = ("layer", list(map(str, grid.index)))
    return heat_map(
        "attribution", scale, grid.to_numpy(), rows=rows, columns=(f"also {others}", list(grid)), scale=scale
    )


def _column_name(kind: str, _: str, part: str | None = None) -> str:
    if part is None:
        return kind.replace("_", "-")
    return {"self_attention": "head", "cross_attention": "cross head", "feed_forward": "expert"}[kind] + f" {part}"
