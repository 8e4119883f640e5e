"""The fonts of a figure. Matplotlib takes each character from the first of them that has it."""

import functools

# All are TrueType, the one kind that matplotlib embeds in a PDF as publishers ask. The first two come with it.
_WANTED = [
    *("DejaVu Sans", "STIXGeneral", "WenQuanYi Micro Hei", "Droid Sans Fallback"),
    *(f"Noto Sans {script}" for script in ("SC", "JP", "KR", "Devanagari", "Bengali", "Tamil", "Telugu", "Thai")),
    *("Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"),
]


@functools.cache
def fonts() -> list[str]:
    """Those that are installed. Matplotlib warns of any other, at every label."""
    from matplotlib import font_manager

    regular = {font.name for font in font_manager.fontManager.ttflist if font.weight == 400}
    return [name for name in _WANTED if name in regular]


def drawable(text: str) -> str:
    """Spells each character that no font has as its code point, ‹732B›. Matplotlib's boxes would all look alike."""
    return "".join(char if char == "\n" or ord(char) in _characters() else f"‹{ord(char):04X}›" for char in text)


@functools.cache
def _characters() -> set[int]:
    from matplotlib import font_manager

    files = (font_manager.findfont(font_manager.FontProperties(family=[name])) for name in fonts())
    return {code for file in files for code in font_manager.get_font(file).get_charmap()}
