"""Users' text in any script. Left alone, matplotlib draws what its font lacks as boxes that all look alike."""

import functools
from collections.abc import Callable

import matplotlib.figure
import matplotlib.text
from matplotlib import font_manager, ticker

FONT = "DejaVu Sans"  # It comes with matplotlib, and so is the same everywhere.
# These claim every character, or put mathematical signs in the places of others.
_MISLEADING = ("Last Resort", "LastResort", "Adobe Blank", "cm", "STIXNonUnicode", "STIXSize")


def drawable(text: str) -> str:
    """With each character that no installed font has spelt as its code point: ‹732B›."""
    return "".join(char if char == "\n" or _font_with(char) else f"‹{ord(char):04X}›" for char in text)


def find_letters(canvas: matplotlib.figure.Figure) -> None:
    """Lends each text the fonts that it needs, and spells out the rest."""
    for text in canvas.findobj(matplotlib.text.Text):
        if fonts := {_font_with(char) for char in text.get_text().replace("\n", "")} - {FONT}:
            text.set(fontfamily=[FONT, *sorted(filter(None, fonts))], text=drawable(text.get_text()))
    for axis in (axis for axes in canvas.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(label := axis.get_major_formatter(), ticker.FuncFormatter):  # It writes them anew at each draw.
            axis.set_major_formatter(functools.partial(_drawable_tick, label.func))


def is_truetype(canvas: matplotlib.figure.Figure) -> bool:
    """Whether all its fonts are. Others have PostScript outlines, and version 0.5 of the table `maxp`."""
    names = {name for text in canvas.findobj(matplotlib.text.Text) for name in text.get_fontfamily()}
    tables = (font_manager.get_font(file).get_sfnt_table("maxp") for name, file in _fonts() if name in names)
    return all(table and table["version"][0] == 1 for table in tables)


def _drawable_tick(write: Callable[..., object], *where: object) -> str:
    return drawable(str(write(*where)))


@functools.cache
def _font_with(char: str) -> str | None:
    return next((name for name, file in _fonts() if ord(char) in _characters(file)), None)


@functools.cache
def _fonts() -> list[tuple[str, str]]:
    """The upright, regular ones: ours, then those without serifs."""
    fonts = {
        (font.name, font.fname)
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight in (400, "normal") and not font.name.startswith(_MISLEADING)
    }
    return sorted(fonts, key=lambda font: (font[0] != FONT, "Sans" not in font[0], font))


@functools.cache
def _characters(file: str) -> frozenset[int]:
    try:
        return frozenset(font_manager.get_font(file).get_charmap())
    except (OSError, RuntimeError):  # Removed or damaged since matplotlib listed it.
        return frozenset()
