"""Where each token stands in its text.

From version 1 the `tokenizers` library keeps no offsets, so the tokens' spellings are aligned with the text here.
"""

import codecs
import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence

Span = tuple[int, int]
Spelling = bytes | None
"""A token's text in UTF-8, perhaps part of a character. None for the unknown token, which stands for any text."""

_UNKNOWN = ""  # Among folded characters.
_State = tuple[int, int]  # How many characters are used up: of the tokens, and of the text.


def spell_sentence_piece(piece: str) -> bytes:
    byte = re.fullmatch(r"<0x([0-9A-F]{2})>", piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()


def align(text: str, spellings: Sequence[Spelling]) -> list[Span]:
    """The characters of `text` behind each token, without the white space around them.

    Tokens that share a character each span all of it. A token of white space spans that, and one that stands for
    nothing in the text has an empty span.
    """
    written = [(folded, place) for place, character in enumerate(text) for folded in _fold(character)]
    spelt = list(_characters(spellings))
    places: list[list[int]] = [[] for _ in spellings]
    for index, start, end in _cheapest_alignment([c for c, _ in spelt], [c for c, _ in written]):
        for token in spelt[index][1]:
            places[token] += [place for _, place in written[start:end]]
    spans, end = [], 0
    for covered in places:
        covered = [place for place in covered if not text[place].isspace()] or covered
        start, end = (covered[0], covered[-1] + 1) if covered else (end, end)
        spans.append((start, end))
    return spans


def _fold(character: str) -> str:
    """Undoes what normalisers differ in: case, composition, and kinds of space."""
    return " " if character.isspace() else unicodedata.normalize("NFKD", character).casefold()


def _characters(spellings: Sequence[Spelling]) -> Iterator[tuple[str, range]]:
    """The tokens' folded characters, each with the tokens that hold its bytes."""
    decoder, first = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for token, spelling in enumerate(spellings):
        if spelling is None:
            yield _UNKNOWN, range(token, token + 1)
            continue
        for byte in spelling:
            first = first if decoder.getstate()[0] else token
            for character in decoder.decode(bytes([byte])):
                yield from ((folded, range(first, token + 1)) for folded in _fold(character))


def _cheapest_alignment(spelt: list[str], written: list[str]) -> list[tuple[int, int, int]]:
    """Triples (i, start, end), in order: `spelt[i]` stands for `written[start:end]`. A breadth-first edit distance."""
    goal = len(spelt), len(written)
    came_from: dict[_State, tuple[_State, bool]] = {}
    queue = collections.deque([((0, 0), (0, 0), False)])
    while goal not in came_from:
        state, previous, paired = queue.popleft()
        if state in came_from:
            continue
        came_from[state] = previous, paired
        free, costly = _moves(spelt, written, *state)
        queue.extendleft((following, state, pairs) for following, pairs in reversed(free))
        queue.extend((following, state, pairs) for following, pairs in costly)
    triples, state = [], goal
    while state != (0, 0):
        previous, paired = came_from[state]
        if paired:
            triples.append((state[0] - 1, previous[1], state[1]))
        state = previous
    return triples[::-1]


def _moves(
    spelt: list[str], written: list[str], i: int, j: int
) -> tuple[list[tuple[_State, bool]], list[tuple[_State, bool]]]:
    """The free moves, best first, and those that cost one edit. True where a move gives text to a token."""
    ours, theirs = spelt[i] if i < len(spelt) else None, written[j] if j < len(written) else None
    if ours is None and theirs is None:
        return [], []
    if ours == theirs:
        return [((i + 1, j + 1), True)], []
    if theirs and i and unicodedata.category(theirs) == "Mn" and ours != _UNKNOWN:  # A stripped accent.
        return [((i, j + 1), True)], []
    if ours == " ":  # SentencePiece opens a text with a space.
        return [((i + 1, j), False)], []
    dropped = theirs is not None and (theirs in " \ufffd" or unicodedata.category(theirs).startswith("C"))
    free = [((i, j + 1), False)] if dropped else []
    if ours == _UNKNOWN:
        end = j
        while end < len(written) and written[end] != " ":
            end += 1
            free.append(((i + 1, end), True))
    edits = [((i + 1, j + 1), True), ((i + 1, j), False), ((i, j + 1), False)]
    return free, [move for move in edits if move[0][0] <= len(spelt) and move[0][1] <= len(written)]
