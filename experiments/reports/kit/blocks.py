"""The parts of a page, as plain data."""

import dataclasses
from collections.abc import Mapping, Sequence

import pandas as pd

from ..notebook import Line
from .looks import Looks
from .panels import Panel
from .wording import MISSING


@dataclasses.dataclass(frozen=True)
class Figure:
    """A figure, which is drawn from its panels' tables for each medium that it appears in.

    Attributes:
        name: Names its files, figures/NAME.pdf and .png, once made safe for that.
        caption: Stands below it, and describes it to a screen reader.
        panels: In reading order.
        looks: The colour and marker of each series. By default, the `palette` in order of appearance.
        abreast: How many panels make a row, if they form a grid. By default, as many as fit.
        has_legend: Whether to name the series above the panels.
        for_papers: Whether to save it in figures/ too, which takes about as long again.
        parts: The figures that stand for it in paper/, if one column cannot hold all its panels.
    """

    name: str
    caption: str
    panels: Sequence[Panel]
    _: dataclasses.KW_ONLY
    looks: Looks | None = None
    abreast: int | None = None
    has_legend: bool = True
    for_papers: bool = True
    parts: Sequence["Figure"] = ()

    def table(self) -> pd.DataFrame:
        """The rows of all its panels, after a column for their titles if they have any."""
        table = pd.concat([panel.rows for panel in self.panels], ignore_index=True)
        if any(panel.title for panel in self.panels):
            table.insert(0, "panel", [panel.title for panel in self.panels for _ in range(len(panel.rows))])
        return table


@dataclasses.dataclass(frozen=True)
class Table:
    """The first `max_rows` rows of a table, without its index. Floats are rounded to `digits` decimals."""

    rows: pd.DataFrame
    caption: str = ""
    _: dataclasses.KW_ONLY
    digits: int = 2
    max_rows: int = 500


def facts(columns: Mapping[str, Mapping[str, object]], caption: str) -> Table:
    """A table with a row for each named fact, and a column for each of a few things. Empty rows are left out."""
    names = dict.fromkeys(name for known in columns.values() for name in known)
    rows = [[name, *(known.get(name, "") for known in columns.values())] for name in names]
    rows = [row for row in rows if any(str(cell) not in ("", MISSING) for cell in row[1:])]
    return Table(pd.DataFrame(rows, columns=pd.Index(["", *columns]), dtype=object), caption)


@dataclasses.dataclass(frozen=True)
class Shaded:
    """Lines of text whose words are shaded by their values. A paper leaves it out."""

    lines: Sequence[Line]
    caption: str = ""


@dataclasses.dataclass(frozen=True)
class Note:
    """A paragraph set apart: a caveat, or why something is left out."""

    text: str


@dataclasses.dataclass(frozen=True)
class Details:
    """Blocks that stay folded until the reader asks for them."""

    summary: str
    blocks: Sequence["Block"]


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading and its blocks. Among another section's blocks, it is a subsection."""

    title: str
    blocks: Sequence["Block"]


Block = str | Figure | Table | Shaded | Note | Details | Section  # A string is a paragraph.


@dataclasses.dataclass(frozen=True)
class Answer:
    """A row of the first screen.

    Attributes:
        question: Short, and in the field's words.
        verdict: What `wording.verdict` gives, or a few words where the question asks which or how much.
        number: One number, with its interval if it has one.
        meaning: What that number is.
        section: The section of the same page that holds the evidence, to link to.
    """

    question: str
    verdict: str
    number: str = ""
    meaning: str = ""
    _: dataclasses.KW_ONLY
    section: Section | None = None


@dataclasses.dataclass(frozen=True)
class Page:
    """A whole report: a first screen that answers, then the evidence.

    Attributes:
        picture: Shows the main answer, beside the answers. If a section has it too, it is not repeated there.
        cautions: What changes how the answers are to be read, such as runs that failed.
        methods: How it was tested, for a paper.
    """

    title: str
    _: dataclasses.KW_ONLY
    subtitle: str = ""
    answers: Sequence[Answer] = ()
    picture: Figure | None = None
    cautions: Sequence[str] = ()
    sections: Sequence[Section] = ()
    methods: Sequence[str] = ()
