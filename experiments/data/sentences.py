"""Sentences, perhaps with labelled words, and how plain text gives them."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError

from ...checkpoints.paths import PathLike
from .corpus import CorpusFile

Text = PathLike | Iterable[str]  # A file, or the sentences themselves.

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[^\W_])")
_SENTENCE_WORDS = range(10, 46)


class Word(NamedTuple):
    """A labelled stretch of its sentence's text."""

    start: int
    end: int
    labels: tuple[str, ...]  # Any of them is right. The first is trained on.
    lemma: str = ""  # A probe chooses among the labels that it saw with this lemma.


@dataclasses.dataclass(frozen=True)
class Sentence:
    text: str
    file: str
    line: int
    document: int  # Sentences of one document stay on one side of a split.
    words: tuple[Word, ...] = ()

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}" if self.file else f"text {self.line}"

    @classmethod
    def from_words(
        cls, words: Sequence[tuple[str, tuple[str, ...], str]], path: PathLike, line: int, document: int
    ) -> "Sentence":
        """Joins words with spaces. Each is given by its text, its labels (perhaps none) and its lemma."""
        starts = itertools.accumulate((len(text) + 1 for text, _, _ in words), initial=0)
        labelled = [
            Word(start, start + len(text), labels, lemma)
            for start, (text, labels, lemma) in zip(starts, words, strict=False)
            if labels
        ]
        return cls(" ".join(text for text, _, _ in words), os.fspath(path), line, document, tuple(labelled))


def read_text(text: Text, *, running: bool = False) -> list[Sentence]:
    """A sentence a line. Running text is cut after . ! or ? before a capital or a digit, and short or long
    sentences are left out."""
    if isinstance(text, str | os.PathLike):
        file, lines = os.fspath(text), CorpusFile.parse(text).texts()
    else:
        file, lines = "", enumerate(text)
    sentences = []
    for number, line in lines:
        if not isinstance(line, str):
            raise InputError(f"text {number} is {line!r}. Give a list of strings, or a file.")
        parts = _cut(line.strip()) if running else [line.strip()]
        sentences += [Sentence(part, file, number, number) for part in parts if part]
    if not sentences:
        wanted = "sentence of 10 to 45 words" if running else "sentences"
        raise InputError(f"{file or 'the text'} has no {wanted}. Check that it is the text you meant.")
    return sentences


def sample(sentences: Sequence[Sentence], most: int, seed: int) -> list[Sentence]:
    """Draws at most `most` sentences, in random order. With `most` 0, all of them."""
    return [sentences[index] for index in np.random.default_rng(seed).permutation(len(sentences))[: most or None]]


def _cut(line: str) -> list[str]:
    parts: list[str] = []
    for part in _SENTENCE_END.split(line):
        if parts and part[0].islower():
            parts[-1] += f" {part}"
        else:
            parts.append(part)
    return [part for part in parts if len(part.split()) in _SENTENCE_WORDS and re.search(r"[.!?]\W*$", part)]
