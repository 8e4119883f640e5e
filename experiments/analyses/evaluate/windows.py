"""Running text cut into disjoint windows. The tokens lie in a temporary file, so memory does not grow with the text."""

import bisect
import dataclasses
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.models import Tokens

from ....checkpoints.bundle import Checkpoint, added_tokens
from ...data.documents import Document, pieces_of, tokenize_stream
from ...inference.language_model import check_language_model, encode_open
from ...inference.loop import padded_rows

DEFAULT_LENGTH = 1024


class Window(NamedTuple):
    """The model reads `ids[:-1]`, and `ids[start:]` are predicted."""

    ids: list[int]
    start: int
    words: int  # That begin here.
    number: int  # From 0, among all the text's windows.
    document: int


class _Text(NamedTuple):
    """A document that has windows."""

    number: int
    offset: int  # Of its first token in the file.
    size: int
    first_window: int
    words: np.ndarray  # Of each window.


@dataclasses.dataclass(frozen=True)
class _Windows(Sequence[Window]):
    """Reads each window from the file when it is asked for."""

    file: IO[bytes]
    opening: list[int]
    step: int
    texts: list[_Text]

    def __len__(self) -> int:
        return self.texts[-1].first_window + len(self.texts[-1].words) if self.texts else 0

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[one] for one in number]
        text = self.texts[bisect.bisect(self.texts, number, key=lambda text: text.first_window) - 1]
        start = self.starts(text.size)[number - text.first_window]
        before = min(start, 1)
        ids = self.read(text.offset + start - before, text.offset + min(start + self.step, text.size))
        words = int(text.words[number - text.first_window])
        return Window([*self.opening, *ids], len(self.opening) + before, words, number, text.number)

    def starts(self, size: int) -> range:
        return range(0 if self.opening else 1, size, self.step)

    def read(self, start: int, end: int) -> list[int]:
        self.file.seek(4 * start)
        return np.frombuffer(self.file.read(4 * (end - start)), np.int32).tolist()

    def __del__(self) -> None:
        self.file.close()


def window_length(checkpoint: Checkpoint, length: int | None) -> int:
    """The length asked for, if the model has that many positions; by default 1024, or all that it has."""
    positions = checkpoint.model.config.stack().max_positions
    if length is not None and positions is not None and length > positions:
        raise InputError(f"a window of {length} tokens exceeds the model's {positions} positions. Lower --window.")
    return length or min(DEFAULT_LENGTH, positions or DEFAULT_LENGTH)


def cut_windows(
    checkpoint: Checkpoint, documents: Iterable[Document], *, length: int | None = None, limit: int | None = None
) -> Sequence[Window]:
    """Windows that read at most `length` tokens each, and together predict every token once.

    A window opens with the tokenizer's start token, if it has one, and the last token of the window before. Without
    a start token, a document's first token is not predicted. `limit` keeps that many windows, evenly spaced.
    """
    check_language_model(checkpoint)
    opening, _ = added_tokens(checkpoint.tokenizer)
    step = window_length(checkpoint, length) - len(opening)
    if step < 1:
        raise InputError(f"a window of {length} tokens has no room beside the start token. Raise --window.")
    windows, offset = _Windows(tempfile.TemporaryFile(), opening, step, []), 0  # noqa: SIM115
    for number, document in enumerate(documents):
        size, n_words = _write_tokens(checkpoint, document, len(opening), windows.file)
        if windows.starts(size):
            words = _words(checkpoint, windows, offset, size, n_words)
            windows.texts.append(_Text(number, offset, size, len(windows), words))
        offset += size
    if not windows:
        raise InputError("the text has no token to predict. Give a longer one.")
    return evenly_spaced(windows, limit)


def evenly_spaced(items: Sequence[Any], limit: int | None) -> Sequence[Any]:
    """The middle item of each of `limit` equal stretches."""
    if limit is None or limit >= len(items):
        return items
    return [items[(2 * n + 1) * len(items) // (2 * limit)] for n in range(limit)]


def window_width(windows: Iterable[Window]) -> int:
    return max(len(window.ids) - 1 for window in windows)


def window_batches(windows: Sequence[Window], batch_size: int | None) -> Iterator[tuple[Sequence[Window], Tokens]]:
    """What the model reads of each window, in batches of one shape."""
    return padded_rows(windows, lambda window: window.ids[:-1], window_width(windows), batch_size)


def token_stream(checkpoint: Checkpoint, document: Document) -> Iterator[list[int]]:
    """A document's ids in chunks, the first with any start token."""
    return tokenize_stream(lambda text: encode_open(checkpoint, [text])[0], document)


def _write_tokens(checkpoint: Checkpoint, document: Document, skipped: int, file: IO[bytes]) -> tuple[int, int]:
    """Appends a document's ids without the first few. Returns how many there are, and how many words."""
    size = n_words = 0

    def counted() -> Iterator[str]:
        nonlocal n_words
        for piece in pieces_of(document):
            n_words += sum(1 for _ in re.finditer(r"\S+", piece))  # A line may be a whole corpus.
            yield piece

    file.seek(0, 2)
    for ids in token_stream(checkpoint, counted()):
        file.write(np.array(ids[skipped:], np.int32).tobytes())
        size, skipped = size + len(ids[skipped:]), 0
    return size, n_words


def _words(checkpoint: Checkpoint, windows: _Windows, offset: int, size: int, n_words: int) -> np.ndarray:
    """How many of the text's words, as white space parts them, begin in each window."""

    def count(start: int, end: int) -> int:
        return len(checkpoint.tokenizer.decode(windows.read(offset + start, offset + min(end, size))).split())

    starts = windows.starts(size)
    later = (count(start - 1, start + starts.step) - count(start - 1, start) for start in starts[1:])
    ends = np.cumsum(np.append(count(0, starts.start + starts.step), np.fromiter(later, int)))
    # Unknown tokens decode to nothing, so the total is taken from the text itself.
    shares = ends / ends[-1] if ends.any() else np.arange(1, len(ends) + 1) / len(ends)
    return np.diff(np.round(shares * n_words), prepend=0).astype(np.int32)
