"""Running text, read as a stream: a file of any size is never held whole."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike
from .corpus import CorpusFile

Document = Iterable[str]  # One text: a string, or its lines, each but the first after a line feed.

_CHUNK = 2**18  # Characters tokenised at a time.
_CONTEXT = 256  # Characters on each side of a cut, which are taken to settle the tokens there.


@dataclasses.dataclass(frozen=True)
class Documents:
    """A file as one text, as typed; or cut before each line in which a regular expression is found."""

    file: CorpusFile
    start: re.Pattern[str] | None

    @classmethod
    def read(cls, path: PathLike, document_start: str | None = None) -> "Documents":
        try:
            documents = cls(CorpusFile.parse(path), re.compile(document_start) if document_start else None)
        except re.error as error:
            raise InputError(f"--document_start={document_start} is not a regular expression: {error}.") from error
        if not any(line.strip() for line in documents.file.lines()):
            raise InputError(f"{path} holds no text. Give a file of running text.")
        if documents.start and not any(documents.start.search(line) for line in documents.file.lines()):
            raise InputError(f"no line of {path} matches --document_start={document_start}. Mend it, or leave it out.")
        return documents

    def __iter__(self) -> Iterator[Document]:
        """Each must be read before the next is asked for. Those that are only white space are left out."""
        for _, numbered in itertools.groupby(self._numbered_lines(), key=lambda pair: pair[0]):
            lines, opening = (line for _, line in numbered), []
            for line in lines:
                opening.append(line)
                if line.strip():
                    yield _joined(itertools.chain(opening, lines))
                    break

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        """Each line after its document's number. Blank ones wait, as how a file ends is an accident of saving it."""
        document, blanks = 0, []
        for line in self.file.lines():
            if self.start and self.start.search(line):
                yield from blanks
                document, blanks = document + 1, []
            blanks.append((document, line))
            if line.strip():
                yield from blanks
                blanks = []


def pieces_of(document: Document) -> Iterable[str]:
    """A string is one piece, and not a piece for each character."""
    return [document] if isinstance(document, str) else document


def tokenize_stream(encode: Callable[[str], list[int]], document: Document) -> Iterator[list[int]]:
    """The ids that `encode` would give the whole text, a chunk at a time. `encode` adds no closing token.

    Each chunk is read after the end of the one before, whose ids are then dropped. That keeps a tokenizer from
    opening every chunk with a start token or a space.
    """
    context, waiting = "", ""

    def after_context(text: str) -> list[int]:
        return encode(context + text)[len(encode(context)) if context else 0 :]

    for piece in pieces_of(document):
        for start in range(0, len(piece), _CHUNK):
            waiting += piece[start : start + _CHUNK]
            if len(waiting) >= _CHUNK + _CONTEXT:
                cut = _between_tokens(encode, waiting)
                yield after_context(waiting[:cut])
                context, waiting = waiting[max(cut - _CONTEXT, 0) : cut], waiting[cut:]
    yield after_context(waiting)


def _between_tokens(encode: Callable[[str], list[int]], text: str) -> int:
    """A late place where the text that follows changes no token before it: by preference, the end of a word."""
    last = len(text) - _CONTEXT
    places = range(last, max(last - _CONTEXT, 0), -1)
    word_ends = [place for place in places if text[place].isspace() and not text[place - 1].isspace()]
    for place in [*word_ends, *places]:
        left = text[max(place - _CONTEXT, 0) : place]
        before = encode(left)
        if encode(left + text[place : place + _CONTEXT])[: len(before)] == before:
            return place
    return last


def _joined(lines: Iterable[str]) -> Iterator[str]:
    return (f"\n{line}" if number else line for number, line in enumerate(lines))
