"""The report kit: describe a page as data, and `write_page` saves it with its figures.

    figure = Figure("depth", "A caption.", [Curves(table, "layer", series="term", xlabel="layer")])
    blocks = ["A paragraph.", Details("Every layer", [Table(table)])]
    section = Section("Depth", blocks)
    answer = Answer("Does depth help?", verdict(0.3, 0.52), interval(0.41, 0.3, 0.52), "the gain", section=section)
    save_table(table, out / "depth.csv")
    write_page(Page("A title", answers=[answer], picture=figure, sections=[section]), out)

A figure is a list of panels: `Curves`, `Points`, `Intervals` or `HeatMap`. Each is a table and the roles of its
columns, so `write_paper` can draw the same figure for one column and save its numbers, as it turns the page to LaTeX.

Every string is shown as typed: none is read as HTML or as mathematics. Nothing here loads JAX or pyplot.
"""

from ...store.files import save_table
from .blocks import Answer, Block, Details, Figure, Note, Page, Section, Shaded, Table, facts
from .lettering import drawable
from .looks import COLORS, GREY, INK, Look, palette
from .named_panels import HeatMap, Intervals, Names
from .page import write_page
from .panels import Curves, Panel, Points, scale_for
from .paper.folder import write_paper
from .wording import (
    CANNOT_TELL,
    NO,
    RUNS_FAILED,
    TOO_FEW,
    YES,
    allowing_for_pick,
    any_above,
    count,
    covers,
    interval,
    interval_of,
    interval_table,
    join,
    number,
    overall,
    p_cell,
    p_value,
    percent,
    percents,
    shortened,
    span,
    survives,
    too_few,
    verdict,
)

__all__ = [
    "CANNOT_TELL",
    "COLORS",
    "GREY",
    "INK",
    "NO",
    "RUNS_FAILED",
    "TOO_FEW",
    "YES",
    "Answer",
    "Block",
    "Curves",
    "Details",
    "Figure",
    "HeatMap",
    "Intervals",
    "Look",
    "Names",
    "Note",
    "Page",
    "Panel",
    "Points",
    "Section",
    "Shaded",
    "Table",
    "allowing_for_pick",
    "any_above",
    "count",
    "covers",
    "drawable",
    "facts",
    "interval",
    "interval_of",
    "interval_table",
    "join",
    "number",
    "overall",
    "p_cell",
    "p_value",
    "palette",
    "percent",
    "percents",
    "save_table",
    "scale_for",
    "shortened",
    "span",
    "survives",
    "too_few",
    "verdict",
    "write_page",
    "write_paper",
]
