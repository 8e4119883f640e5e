"""What the names of a corpus's columns say about them."""

import functools
import re
from collections.abc import Collection, Sequence

SOURCE = {"source", "src", "source_text", "src_text", "source_sentence", "sourcestring", "input"}
TARGET = {
    "target",
    "tgt",
    "trg",
    "target_text",
    "tgt_text",
    "target_sentence",
    "targetstring",
    "reference",
    "output",
}
TEXT = {"text", "sentence"}
_NUMBERING = {"", "id", "idx", "index"}  # Though id is also Indonesian.


def plain(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


def columns_named(names: Sequence[str], headings: Collection[str]) -> list[int]:
    return [column for column, name in enumerate(names) if plain(name) in headings]


def language_columns(names: Sequence[str]) -> list[int]:
    """The columns named by a language's code or English name, such as de, deu_Latn or German."""
    codes = [re.sub(r"([_-](\w{2}|\w{4}))*$", "", plain(name)) for name in names]
    return [column for column, code in enumerate(codes) if code in _languages() and code not in _NUMBERING]


def names_a_pair(cells: Sequence[str]) -> bool:
    return bool(columns_named(cells, SOURCE) and columns_named(cells, TARGET))


def last_is_meant(names: Sequence[str], columns: Sequence[int]) -> bool:
    """Whether the last of the columns that could be one side is the only one, or has a plainer name than the others.

    Beside source_text, source is a language or an origin. Beside a target, output is a model's. An earlier column
    never wins, since a study that was begun on the last would silently resume on other text.
    """

    def plainness(name: str) -> int:
        if name.endswith(("_text", "_sentence", "string")):
            return 2
        return 0 if name == "output" else 1

    ranks = [plainness(plain(names[column])) for column in columns]
    return bool(ranks) and all(rank < ranks[-1] for rank in ranks[:-1])


def is_header(cells: Sequence[str]) -> bool:
    if names_a_pair(cells) or columns_named(cells, TEXT) or "translation" in cells:
        return True
    if len(cells) == 1:
        return plain(cells[0]) in SOURCE
    # Short words pass for languages' codes, so nothing but other headings may stand beside them.
    named = {*language_columns(cells), *columns_named(cells, SOURCE | TARGET)}
    filled = [plain(cell) for cell in cells if cell.strip()]
    is_all_named = len(named) + len(columns_named(cells, _NUMBERING)) == len(cells)
    return bool(named) and is_all_named and len(set(filled)) == len(filled) > 1


@functools.cache
def _languages() -> set[str]:
    import babel.core  # Here, so that what reads no table runs without Babel.
    import babel.localedata

    codes = {code for code in babel.localedata.locale_identifiers() if len(code) == 2}
    aliases = {alias for alias, code in babel.core.get_global("language_aliases").items() if code in codes}
    return codes | aliases | {plain(name) for code, name in babel.Locale("en").languages.items() if code in codes}
