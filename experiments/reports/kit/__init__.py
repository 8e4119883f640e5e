"""The report kit: describe a page as data, and `write_page` saves it with its figures.

    def draw(canvas):                          # A matplotlib Figure, already styled and sized.
        axes = canvas.subplots()
        axes.plot(table["layer"], table["estimate"], color=COLORS[0])

    blocks = ["A paragraph.", Figure("depth", "A caption.", draw), Details("Every layer", [Table(table)])]
    section = Section("Depth", blocks)
    findings = [Finding(f"The last layer scores {interval(0.41, 0.3, 0.52)}.", section=section)]
    save_table(table, out / "depth.csv")
    write_page(Page("A title", findings=findings, sections=[section]), out)

`write_paper` saves the same page as LaTeX, with each figure drawn again for one column: see `panel_grid`.

Every string is shown as typed: none is read as HTML or as mathematics. Nothing here loads JAX or pyplot.
"""

from ...store.files import save_table
from .blocks import Block, Details, Figure, Finding, Note, Page, Section, Table
from .lettering import drawable
from .marks import band, by_layer, panel_grid, whiskers, whole_ticks
from .page import write_page
from .paper.folder import has_paper, write_paper
from .style import COLORS, DIVERGING, GREY, INK, color_map, is_column, legend
from .wording import (
    count,
    covers,
    interval,
    interval_of,
    interval_table,
    join,
    next_seed_clause,
    number,
    p_cell,
    p_value,
    percent,
    shortened,
    span,
    survives,
)

__all__ = [
    "COLORS",
    "DIVERGING",
    "GREY",
    "INK",
    "Block",
    "Details",
    "Figure",
    "Finding",
    "Note",
    "Page",
    "Section",
    "Table",
    "band",
    "by_layer",
    "color_map",
    "count",
    "covers",
    "drawable",
    "has_paper",
    "interval",
    "interval_of",
    "interval_table",
    "is_column",
    "join",
    "legend",
    "next_seed_clause",
    "number",
    "p_cell",
    "p_value",
    "panel_grid",
    "percent",
    "save_table",
    "shortened",
    "span",
    "survives",
    "whiskers",
    "whole_ticks",
    "write_page",
    "write_paper",
]
