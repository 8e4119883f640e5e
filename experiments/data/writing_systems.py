"""Words, in scripts that put spaces between them and in scripts that do not."""

import functools
import itertools
import unicodedata

HAN = "CJK"
# The first word of a character's Unicode name.
_UNSPACED = {
    HAN,
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
    "TAI",
    "JAVANESE",
    "BALINESE",
    "YI",
}


@functools.cache
def unspaced_script(character: str) -> str | None:
    """The script of a letter or mark, if that script is written without spaces between words."""
    script = unicodedata.name(character, "").removeprefix("HALFWIDTH ").partition(" ")[0]
    return script if script in _UNSPACED and _is_in_words(character) else None


def words(text: str) -> list[str]:
    """Runs of letters, in lower case. In a script without spaces, each character stands for a word."""
    found = []
    for (is_in_words, script), characters in itertools.groupby(text.casefold(), _kind):
        if script:
            found += characters
        elif is_in_words:
            found.append("".join(characters))
    return found


def space_between(before: str, after: str) -> str:
    """A space, or none in a script without them. Where the script changes, most of the first text decides."""
    if unicodedata.category(before[-1])[0] == "P" and unicodedata.east_asian_width(before[-1]) in ("W", "F"):
        return ""  # A wide stop or comma has its own space.
    opening = [bool(unspaced_script(word[0])) for word in words(before)]
    meeting = opening[-1:] + [bool(unspaced_script(word[0])) for word in words(after)[:1]]
    votes = meeting if len(set(meeting)) == 1 else opening
    return "" if 2 * sum(votes) > len(votes) else " "


@functools.cache
def _kind(character: str) -> tuple[bool, str | None]:
    return _is_in_words(character), unspaced_script(character)


def _is_in_words(character: str) -> bool:
    return unicodedata.category(character)[0] in "LM"
