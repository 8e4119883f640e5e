"""Heat maps, and the picture of a logit's contributions."""

from collections.abc import Sequence
from typing import Any

import matplotlib.figure
import numpy as np
import pandas as pd

from .kit import DIVERGING, GREY, Figure, drawable, shortened

_CELL_INCHES = 0.27
_LONGEST_LABEL = 24


def heat_map(
    name: str,
    caption: str,
    values: np.ndarray,
    *,
    rows: tuple[str, Sequence[str]],
    columns: tuple[str, Sequence[str]],
    scale: str = "importance",
) -> Figure:
    """`rows` and `columns` are each an axis title and its labels. Zero is white."""
    row_labels, column_labels = (
        [shortened(drawable(label), _LONGEST_LABEL) for label in labels] for _, labels in (rows, columns)
    )
    beside, below = (0.075 * max(map(len, labels)) for labels in (row_labels, column_labels))
    cell = min(_CELL_INCHES, max(0.13, 6.4 / max(values.shape)))
    largest = float(np.abs(np.nan_to_num(values)).max()) or 1

    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes = canvas.subplots()
        mesh = axes.pcolormesh(values, cmap=DIVERGING, vmin=-largest, vmax=largest)
        upright = below < cell
        axes.set_xticks(np.arange(len(column_labels)) + 0.5, column_labels, rotation=0 if upright else 90)
        axes.set_yticks(np.arange(len(row_labels)) + 0.5, row_labels)
        axes.set(xlabel=columns[0], ylabel=rows[0])
        axes.invert_yaxis()
        axes.grid(False)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(True)
        canvas.colorbar(mesh, label=scale, aspect=max(8, cell * len(values) / 0.14), pad=0.03)

    width, height = cell * values.shape[1] + beside + 1.5, cell * values.shape[0] + below + 0.6
    return Figure(name, caption, draw, width=max(width, 3.2), height=max(height, 1.9))


def contributions_figure(table: pd.DataFrame, scale: str) -> Figure:
    """Terms of layers as a grid, with the rest written below it; any others as bars."""
    if "layer" not in table:
        labels = table["token"].fillna(table["term"]) if "token" in table else table["term"]
        return _bars([shortened(drawable(label), _LONGEST_LABEL) for label in labels], table["contribution"], scale)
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


def _bars(labels: Sequence[str], values: Any, scale: str) -> Figure:
    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes, colors = canvas.subplots(), matplotlib.colormaps.get_cmap(DIVERGING)(np.where(values < 0, 0.15, 0.85))
        axes.barh(range(len(labels)), values, color=colors)
        axes.axvline(0, color=GREY, linewidth=0.6)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel=f"contribution to {scale}")
        axes.invert_yaxis()

    return Figure("attribution", scale, draw, width=5, height=0.9 + 0.22 * len(labels))
