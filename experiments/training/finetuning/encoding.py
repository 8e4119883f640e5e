"""Examples as tokens, with the label that each token should give."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint, added_tokens, encode_pairs, token_spans
from ...data.documents import tokenize_stream
from ...data.labelled import Example
from ...inference.batching import decoder_input
from ...inference.language_model import encode_open
from ...store.kinds import SENTENCES, TEXT, TRANSLATIONS, WORDS

_LOG = logging.getLogger(__name__)

UNSCORED = -1
_WINDOW = 256
_Ids = Int[np.ndarray, " T"]


class Encoded(NamedTuple):
    ids: _Ids
    labels: _Ids  # UNSCORED where no loss is taken. A masked model's are its text, until some of that is hidden.
    types: _Ids | None = None
    source: _Ids | None = None
    places: Int[np.ndarray, " words"] | None = None  # Each word's first token; UNSCORED for one that has none.

    @property
    def lengths(self) -> tuple[int, int]:
        """Of the source and the target; without a source, the text's twice."""
        return len(self.ids if self.source is None else self.source), len(self.ids)


class Dataset(NamedTuple):
    examples: list[Example]
    encoded: list[Encoded]
    counts: dict[str, int]  # For the manifest.


class Encoder:
    """`model` has its new head already. `too_long` is as the flag describes."""

    def __init__(self, model: Checkpoint, objective: str, max_length: int | None, too_long: str) -> None:
        self.model, self.objective, self._too_long = model, objective, too_long
        config = model.model.config
        self.is_running_text = objective == TEXT and config.encoder is None
        self.is_masked = objective == TEXT and not self.is_running_text
        positions = min(one.max_positions or 2**31 for one in (config.encoder, config.decoder) if one)
        if (max_length or 0) > positions:
            raise InputError(f"--max_length={max_length} is more than the model's {positions} positions. Lower it.")
        self._limit = max_length or (min(positions, _WINDOW) if self.is_running_text else positions)
        self._opening, self._closing = added_tokens(model.tokenizer)
        self._numbers = {label: number for number, label in enumerate(model.labels or ())}

    def encode(self, examples: Sequence[Example], name: str) -> Dataset:
        """`name` is that of the set, for messages."""
        if self.is_running_text:
            return self._windows(examples)
        whole = list(self._whole(examples))
        for example, one in zip(examples, whole, strict=True):
            if not len(one.ids):
                raise InputError(f"{example.where} has no tokens. Remove it.")
        long = {number for number, one in enumerate(whole) if max(one.lengths) > self._limit}
        if long and (self._too_long == "refuse" or (self._too_long == "skip" and len(long) == len(whole))):
            raise InputError(
                f"{len(long):,} of the {len(whole):,} {name} examples have more than {self._limit} tokens: the "
                f"first is {examples[min(long)].where}, with {max(whole[min(long)].lengths):,}. Pass --too_long=cut "
                f"to keep their beginnings{', or --too_long=skip to leave them out' * (len(long) < len(whole))}."
            )
        counts = {self._too_long: len(long)} if long else {}
        if long:
            fate = "cut" if self._too_long == "cut" else "left out"
            _LOG.warning(
                f"{len(long):,} of the {len(whole):,} {name} examples exceed {self._limit} tokens, and are {fate}."
            )
        kept = [number for number in range(len(whole)) if number not in long or self._too_long == "cut"]
        encoded = [self._cut(examples[number], whole[number]) if number in long else whole[number] for number in kept]
        if unread := sum(int((one.places == UNSCORED).sum()) for one in encoded if one.places is not None):
            counts["words_without_tokens"] = unread
        return _dataset([examples[number] for number in kept], encoded, counts)

    def hidden(self, text: Encoded, generator: np.random.Generator) -> Encoded:
        """A masked model's example by BERT's rule: 15% of tokens are scored, of which 80% are masked and 10% replaced.

        Each text has at least one. Other kinds of example come back as they are.
        """
        if not self.is_masked:
            return text
        chance, fate = generator.random((2, len(text.ids)))
        chance[text.labels == UNSCORED] = np.inf
        chosen = (chance < 0.15) | (np.arange(len(chance)) == chance.argmin())
        other = generator.integers(self.model.model.config.stack().vocabulary_size, size=len(chance))
        shown = np.select([~chosen, fate < 0.8, fate < 0.9], [text.ids, self.model.mask_id or 0, other], text.ids)
        return Encoded(shown.astype(np.int32), np.where(chosen, text.labels, UNSCORED))

    def _whole(self, examples: Sequence[Example]) -> Iterator[Encoded]:
        tokenizer, texts = self.model.tokenizer, [example.text for example in examples]
        seconds = [example.second for example in examples]
        if self.objective == TRANSLATIONS:
            for source, target in zip(tokenizer.encode(texts, source=True), tokenizer.encode(seconds), strict=True):
                yield Encoded(_array(decoder_input(self.model, target)), _array(target), source=_array(source))
        elif any(seconds):
            for example, (ids, types) in zip(examples, encode_pairs(self.model, texts, seconds), strict=True):
                yield self._labelled(example, _array(ids))._replace(types=_array(types))
        else:
            yield from map(self._labelled, examples, map(_array, tokenizer.encode(texts)))

    def _labelled(self, example: Example, ids: _Ids) -> Encoded:
        labels = np.full_like(ids, UNSCORED)
        if self.objective == SENTENCES:
            labels[:1] = self._numbers[example.label]  # Every token has its sentence's logits, so one is scored.
        elif self.objective == WORDS:
            places = _first_tokens(example, token_spans(self.model.tokenizer, example.text))
            labels[places[places >= 0]] = _array([self._numbers[label] for label in example.labels])[places >= 0]
            return Encoded(ids, labels, places=places)
        else:
            labels = np.where(np.isin(ids, [*self._opening, *self._closing]), UNSCORED, ids)
        return Encoded(ids, labels)

    def _cut(self, example: Example, whole: Encoded) -> Encoded:
        """Keeps the special tokens. Of a pair, the longer text gives way first."""
        if whole.source is not None:
            source, labels = (
                ids if len(ids) <= self._limit else np.r_[ids[: self._limit - 1], ids[-1]]
                for ids in (whole.source, whole.labels)
            )
            return Encoded(whole.ids[: self._limit], labels, source=source)
        excess, end = len(whole.ids) - self._limit, len(whole.ids) - len(self._closing)
        gone = range(end - excess, end)
        if example.second:
            added = len(self._opening) + len(self._closing)
            first, second = (len(ids) - added for ids in self.model.tokenizer.encode([example.text, example.second]))
            room = first + second - excess
            # As in transformers, the odd token stays with the text that was longer, or else with the second.
            kept = min(first, max((room + (first > second)) // 2, room - second))
            gone = [
                *range(len(self._opening) + kept, len(self._opening) + first),
                *range(end - second + room - kept, end),
            ]
        labels = whole.labels[: self._limit] if self.objective == SENTENCES else np.delete(whole.labels, gone)
        types = None if whole.types is None else np.delete(whole.types, gone)
        places = None if whole.places is None else np.where(whole.places < end - excess, whole.places, UNSCORED)
        return Encoded(np.delete(whole.ids, gone), labels, types, places=places)

    def _windows(self, lines: Sequence[Example]) -> Dataset:
        """Each opens as the tokenizer opens a text, and goes on from the last token of the window before."""
        chunks = tokenize_stream(lambda text: encode_open(self.model, [text])[0], (f"{line.text}\n" for line in lines))
        stream = np.concatenate(list(map(_array, chunks)))[len(self._opening) :]
        opening, length = _array(self._opening), self._limit - len(self._opening)
        spans = [stream[first : first + length + 1] for first in range(0, len(stream) - 1, length)]
        if not spans:
            raise InputError(f"{lines[0].where}: the text has one token, and so nothing to predict.")
        encoded = [Encoded(np.r_[opening, ids[:-1]], np.r_[np.full_like(opening, UNSCORED), ids[1:]]) for ids in spans]
        windows = [
            Example(f"window {n}", self.model.tokenizer.decode(ids[1:].tolist())) for n, ids in enumerate(spans, 1)
        ]
        return _dataset(windows, encoded, {})


def commonest_label(examples: Sequence[Example]) -> str:
    return collections.Counter(label for example in examples for label in example.labels).most_common(1)[0][0]


def _first_tokens(example: Example, spans: Sequence[tuple[int, int]]) -> Int[np.ndarray, " words"]:
    starts, ends = np.array(spans, int).reshape(-1, 2).T
    words = np.array([word[:2] for word in example.words])
    overlaps = np.minimum(ends, words[:, 1:]) > np.maximum(starts, words[:, :1])
    return np.where(overlaps.any(1), overlaps.argmax(1), UNSCORED) if spans else np.full(len(words), UNSCORED)


def _dataset(examples: list[Example], encoded: list[Encoded], counts: dict[str, int]) -> Dataset:
    return Dataset(
        examples, encoded, {"examples": len(encoded), "tokens": sum(len(one.ids) for one in encoded), **counts}
    )


def _array(ids: Sequence[int]) -> _Ids:
    return np.array(ids, np.int32)
