"""What a figure is drawn for, and the colours and markers that tell its series apart."""

import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .lettering import drawable

# Okabe and Ito's palette, which colour-blind readers can tell apart, less its yellow; then two of Paul Tol's.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#999933")
INK = "#1F2430"
GREY = "#8A909C"
_MARKERS = "os^DvPX*"


class Look(NamedTuple):
    """How one series is drawn, in the terms of a matplotlib line."""

    color: str = COLORS[0]
    marker: str = "o"
    linestyle: Any = "-"
    fillstyle: str = "full"


Looks = Mapping[Any, Look]  # By the name of each series.


def palette(series: Iterable[Any]) -> dict[Any, Look]:
    """A colour and a marker for each distinct name, in order. Past eight, colours repeat with other markers."""
    n = len(COLORS)
    return {name: Look(COLORS[i % n], _MARKERS[(i + i // n) % n]) for i, name in enumerate(dict.fromkeys(series))}


class Medium(NamedTuple):
    """Where a figure will stand.

    Attributes:
        width: In inches.
        points: The size of its labels.
        is_print: Whether it must fill that width exactly, and be readable in grey.
    """

    width: float
    points: float
    is_print: bool

    @property
    def em(self) -> float:
        """The size of its labels in inches. A line of text takes 1.25 of these, and a character about 0.56."""
        return self.points / 72

    def inches(self, labels: Iterable[str]) -> float:
        """About how wide the longest line of these labels is."""
        return 0.56 * self.em * max((len(line) for label in labels for line in label.splitlines()), default=0)

    def label(self, text: object, inches: float) -> str:
        """Any text as it is drawn, broken into lines of about this width."""
        most = max(8, int(inches / self.inches("x")))
        lines = drawable(str(text)).split("\n")
        return "\n".join(textwrap.fill(line, most, break_long_words=most > 20) for line in lines)


PAGE = Medium(9.0, 9, is_print=False)
BESIDE = Medium(4.8, 9, is_print=False)  # Beside the answers, and legible on a phone.
COLUMN = Medium(3.2, 7, is_print=True)  # Two-column papers have from 3.0 to 3.5 inches.
BOTH_COLUMNS = Medium(6.6, 7, is_print=True)
