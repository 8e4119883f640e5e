"""The parts of a page, as plain data."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import matplotlib.figure
import pandas as pd


@dataclasses.dataclass(frozen=True)
class Figure:
    """A figure, drawn when the page is written.

    Attributes:
        name: Names its files, figures/NAME.pdf and .png, once made safe for that.
        caption: Stands below it, and describes it to a screen reader.
        draw: Draws on the empty canvas that it is given. In a loop, bind its data with `functools.partial`.
        height: In inches.
        width: In inches. The default fills the page.
        for_papers: Whether to save it in figures/ too, which takes about as long again.
        data: The numbers that it shows, to save beside it in paper/. By default they are read back from the drawing.
        parts: Makes the figures that stand for it in paper/, if one column cannot hold all its panels.
    """

    name: str
    caption: str
    draw: Callable[[matplotlib.figure.Figure], object]
    _: dataclasses.KW_ONLY
    height: float = 3.2
    width: float = 9.0
    for_papers: bool = True
    data: pd.DataFrame | None = dataclasses.field(default=None, compare=False)
    parts: Callable[[], Iterable["Figure"]] | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """The first `max_rows` rows of a table, without its index. Floats are rounded to `digits` decimals."""

    rows: pd.DataFrame
    caption: str = ""
    _: dataclasses.KW_ONLY
    digits: int = 2
    max_rows: int = 500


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


@dataclasses.dataclass(frozen=True)
class Finding:
    """A result in plain sentences, for the top of the page or as a block.

    Attributes:
        text: The result. Where it has several lines, each is shown on its own.
        label: A few words set in bold before it, such as the question that it answers.
        section: The section of the same page that holds the evidence, to link to.
    """

    text: str
    _: dataclasses.KW_ONLY
    label: str = ""
    section: Section | None = None


Block = str | Figure | Table | Note | Details | Section | Finding  # A string is a paragraph.


@dataclasses.dataclass(frozen=True)
class Page:
    """A whole report: its findings first, then the evidence. `methods` says how it was tested, for a paper."""

    title: str
    _: dataclasses.KW_ONLY
    subtitle: str = ""
    findings: Sequence[Finding] = ()
    sections: Sequence[Section] = ()
    methods: Sequence[str] = ()
