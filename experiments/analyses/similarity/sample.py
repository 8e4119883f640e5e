"""The texts that every model reads, and the rows that they give: tokens, or words where the tokenizers differ."""

import hashlib
import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint, token_spans
from ...data.corpus import CorpusFile
from ...inference.batching import decoder_input
from ...inference.terms.preparing import tokenize
from ...inference.terms.request import Request, Sentence

_WORD = re.compile(r"\S+")
_FEWEST_ROWS = 12


class Reader(NamedTuple):
    """What models of one shape and tokenizer have in common. Its checkpoint has no weights."""

    checkpoint: Checkpoint
    request: Request
    shape: str  # A digest of its config, and of any edit that it was trained under.
    sources: str | None  # The file of its own sources, if it has one.


class Text(NamedTuple):
    """One text as one reader takes it."""

    ids: Sequence[int]  # What the stack reads.
    source_ids: Sequence[int] | None
    words: Bool[np.ndarray, "N T"] | None = None  # The tokens of each row, if rows are words.

    @property
    def n_rows(self) -> int:
        return len(self.ids) - 1 if self.words is None else len(self.words)

    def rows(self, values: Float[np.ndarray, "... T X"]) -> Float[np.ndarray, "... N X"]:
        """Leaves out the first token, whose norm can swamp the rest; and averages over each word."""
        if self.words is None:
            return values[..., 1:, :]
        return (self.words / self.words.sum(1, keepdims=True)).astype(values.dtype) @ values

    def keys(self, weights: Float[np.ndarray, "... T"]) -> np.ndarray:
        """Sums attention over each word, and over all the other tokens."""
        if self.words is None:
            return weights
        return weights @ np.vstack([~self.words.any(0), self.words / np.maximum(self.words.sum(0), 1)]).T


class Sample(NamedTuple):
    """Texts in a random order. Even ones choose matches, and odd ones score them."""

    texts: list[list[Text]]  # For each reader.
    types: Int[np.ndarray, " N"]  # Of each row.
    by_word: bool
    n_lines: int  # Of the whole input.


def draw_sample(file: CorpusFile, readers: Sequence[Reader], tokens: int, seed: int) -> Sample:
    """Holds no more than `tokens` texts, however long the file. A text that is repeated counts once."""
    candidates, n_lines = _shuffled(file, readers[0].request, tokens, seed)
    sources = {name: _sources_for(name, candidates) for name in {one.sources for one in readers} if name}
    chosen: list[list[Sentence]] = []
    total = 0
    for sentence in candidates:
        if total < tokens or len(chosen) < 2:
            chosen.append([_tokenized(reader, sentence, sources) for reader in readers])
            total += max(len(one.ids) for one in chosen[-1])
    by_word = any(one.ids != each[0].ids for each in chosen for one in each)
    texts, types = [], []
    for each in chosen:
        read, of_rows = (_as_words if by_word else _as_tokens)(readers, each)
        if of_rows:
            texts.append(read)
            types += of_rows
    if len(texts) < 2 or len(types) < _FEWEST_ROWS:
        raise InputError(
            f"{file} has too little text. Give at least two different lines, with {_FEWEST_ROWS} "
            f"{'words between spaces' if by_word else 'tokens'} beyond the first of each."
        )
    by_reader = [list(of_reader) for of_reader in zip(*texts, strict=True)]
    return Sample(by_reader, np.unique(types, return_inverse=True)[1], by_word, n_lines)


def _shuffled(file: CorpusFile, request: Request, most: int, seed: int) -> tuple[list[Sentence], int]:
    """The texts with the greatest hashes, which do not depend on the order of the lines; and how many there were."""
    heap: list[int] = []
    held: dict[int, Sentence] = {}
    n_lines = 0
    for sentence in _sentences(file, request):
        n_lines += 1
        place = int.from_bytes(hashlib.sha256(f"{seed}\n{sentence.text}\n{sentence.source}".encode()).digest())
        if place not in held:
            held[place] = sentence
            heapq.heappush(heap, place)
            if len(heap) > most:
                del held[heapq.heappop(heap)]
    if not held:
        raise InputError(f"{file} is empty. Give a file with a text a line.")
    return [held[place] for place in sorted(held, reverse=True)], n_lines


def _sentences(file: CorpusFile, request: Request) -> Iterator[Sentence]:
    if not request.config.is_encoder_decoder:
        yield from (Sentence(where=f"{file}, line {line}", text=text) for line, text in file.texts() if text.strip())
        return
    for pair in file.pairs(need_targets=False):
        where = f"{file}, line {pair.line}"
        if request.is_source and pair.source:
            yield Sentence(where=where, text=pair.source)
        elif pair.source and pair.target:
            yield Sentence(where=where, text=pair.target, source=pair.source)
        elif request.has_source and (pair.source or pair.target):
            raise InputError(
                f"{where} needs a source and a target, so that every decoder reads the same tokens. Give both, or "
                "pass --stack=encoder."
            )


def _sources_for(name: str, sentences: Sequence[Sentence]) -> dict[str, str]:
    """The first source of each of their targets."""
    targets, found = {one.text for one in sentences}, {}
    for pair in CorpusFile.parse(name).pairs():
        if pair.source and pair.target in targets:
            found.setdefault(pair.target, pair.source)
    return found


def _tokenized(reader: Reader, sentence: Sentence, sources: Mapping[str, Mapping[str, str]]) -> Sentence:
    if reader.sources:
        if sentence.text not in sources[reader.sources]:
            raise InputError(f"{reader.sources} lacks the target of {sentence.where}. Give files of the same targets.")
        sentence = sentence.replace(source=sources[reader.sources][sentence.text])
    return tokenize(reader.checkpoint, reader.request, [sentence])[0]


def _as_tokens(readers: Sequence[Reader], sentences: Sequence[Sentence]) -> tuple[list[Text], list]:
    """One text for each reader, and the types of its rows."""
    texts = [
        Text(decoder_input(reader.checkpoint, one.ids) if reader.request.has_source else one.ids, one.source_ids)
        for reader, one in zip(readers, sentences, strict=True)
    ]
    return texts, list(texts[0].ids[1:])


def _as_words(readers: Sequence[Reader], sentences: Sequence[Sentence]) -> tuple[list[Text], list]:
    """The same by word. The first word is left out, and so is any that some tokenizer drops."""
    texts, _ = _as_tokens(readers, sentences)
    words = list(_WORD.finditer(sentences[0].text))[1:]
    starts, ends = np.array([word.span() for word in words], int).reshape(-1, 2).T
    members = []
    for reader in readers:
        spans = token_spans(reader.checkpoint.tokenizer, sentences[0].text, source=reader.request.is_source)
        # A decoder reads each token one place after it has written it.
        first, last = np.array([(0, 0), *spans[:-1]] if reader.request.has_source else spans).T
        members.append((first < ends[:, None]) & (starts[:, None] < last) & (np.arange(len(first)) > 0))
    kept = np.all([of_reader.any(1) for of_reader in members], axis=0)
    texts = [text._replace(words=of_reader[kept]) for text, of_reader in zip(texts, members, strict=True)]
    return texts, [word[0] for word, is_kept in zip(words, kept, strict=True) if is_kept]
