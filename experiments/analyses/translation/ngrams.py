"""Counts the n-grams that sentences share with their references, for a whole corpus at once."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Tokenized = Sequence[Sequence[str]]
"""Each sentence's words, or its characters."""


class Matches(NamedTuple):
    """By sentence, and by order from 1."""

    in_hypothesis: Int[np.ndarray, "N orders"]
    in_reference: Int[np.ndarray, "N orders"]
    shared: Int[np.ndarray, "N orders"]  # Each n-gram counts at most as often as its reference has it.


class _Table(NamedTuple):
    """The references' distinct n-grams of one order. The same n-gram in another sentence has another entry."""

    keys: Int[np.ndarray, " entries"]  # Sorted.
    counts: Int[np.ndarray, " entries"]
    sentences: Int[np.ndarray, " entries"]


class NGrams:
    """The references' n-grams, in a trie with a root for each sentence.

    An n-gram's key joins the entry of its first n - 1 tokens with its last token, so no two can collide.
    """

    def __init__(self, references: Tokenized, orders: int) -> None:
        self._ids = {token: n for n, token in enumerate(dict.fromkeys(itertools.chain(*references)), 1)}
        self._orders, self._lengths = orders, _lengths(references)
        self._tables: list[_Table] = []
        ids, entries = self._joined(references)
        starts, sentences = np.arange(len(ids)), entries
        for order in range(orders):
            starts, keys = self._extended(ids, starts, entries, order)
            keys, firsts, entries, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
            self._tables.append(_Table(keys, counts, sentences[starts[firsts]]))

    def match(self, hypotheses: Tokenized) -> Matches:
        """One hypothesis for each reference."""
        shared = np.stack(list(self._shared(hypotheses)), -1).astype(int)
        totals = (np.maximum(n[:, None] - np.arange(self._orders), 0) for n in (_lengths(hypotheses), self._lengths))
        return Matches(*totals, shared=shared)

    def _shared(self, hypotheses: Tokenized) -> Iterator[np.ndarray]:
        ids, entries = self._joined(hypotheses)
        starts = np.arange(len(ids))
        for order, table in enumerate(self._tables):
            starts, keys = self._extended(ids, starts, entries, order)
            entries = np.searchsorted(table.keys, keys)
            found = np.append(table.keys, -1)[entries] == keys
            starts, entries = starts[found], entries[found]
            clipped = np.minimum(np.bincount(entries, minlength=len(table.keys)), table.counts)
            yield np.bincount(table.sentences, clipped, len(hypotheses))

    def _joined(self, sentences: Tokenized) -> tuple[np.ndarray, np.ndarray]:
        """All ids, and the sentence of each. 0 ends a sentence, and stands for a token that no reference has."""
        ids = [self._ids.get(token, 0) for tokens in sentences for token in (*tokens, "")]
        return np.array(ids, np.int64), np.repeat(np.arange(len(sentences), dtype=np.int64), _lengths(sentences) + 1)

    def _extended(
        self, ids: np.ndarray, starts: np.ndarray, entries: np.ndarray, length: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of the n-grams of this length, those that a further token follows: their starts, and their new keys."""
        following = ids[starts + length]
        return starts[following > 0], (entries * (len(self._ids) + 1) + following)[following > 0]


def _lengths(sentences: Tokenized) -> Int[np.ndarray, " N"]:
    return np.array(list(map(len, sentences)))
