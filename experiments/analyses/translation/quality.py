"""BLEU and chrF++, by sacreBLEU."""

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from geomjax.errors import InputError

from ...data.writing_systems import HAN, unspaced_script, words
from .ngrams import NGrams, Tokenized

_ENOUGH = 0.1  # Of the references, or of their characters, for a script to decide the tokenizer.
_ONE_AT_A_TIME = threading.Lock()


class Scores(NamedTuple):
    corpus: dict[str, float]  # From 0 to 100.
    sentences: dict[str, list[float]]
    signatures: dict[str, str]


def tokenizer_for(references: Sequence[str]) -> str:
    """The name of sacreBLEU's tokenizer for these texts. Its usual one splits at spaces, which some scripts lack.

    Japanese gets `char` and not MeCab, so that a score does not depend on what is installed.
    """
    by_text = [collections.Counter(unspaced_script(word[0]) for word in words(text)) for text in references]
    unspaced = [scripts for scripts in by_text if scripts[None] < scripts.total() / 2]
    if len(unspaced) <= _ENOUGH * len(references):
        return "13a"
    scripts = sum(unspaced, collections.Counter())
    del scripts[None]
    return "zh" if scripts[HAN] >= (1 - _ENOUGH) * scripts.total() else "char"


def check_tokenizer(name: str) -> None:
    try:
        BLEU(tokenize=name)
    except RuntimeError as error:
        extra = name.partition("-")[0]
        raise InputError(f'--bleu_tokenizer={name} needs MeCab: pip install "sacrebleu[{extra}]".') from error


def score(hypotheses: Sequence[str], references: Sequence[str], tokenizer: str = "13a") -> Scores:
    """Both are flat lists, with one reference for each hypothesis. The references are prepared only the first time."""
    pairs = list(zip(hypotheses, references, strict=True))
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise TypeError("hypotheses and references must be flat lists of strings")
    with _ONE_AT_A_TIME:  # MeCab's tagger cannot be shared between threads.
        scorer = _scorer(tuple(references), tokenizer)
        tokenized = scorer.tokenize(hypotheses)
    return scorer.score(tokenized)


class _Scorer:
    """sacreBLEU splits the text, and turns counts into scores. The counting, which is most of its time, is ours."""

    def __init__(self, references: Sequence[str], tokenizer: str) -> None:
        one = [references[:1]]  # A signature says how many references a sentence has.
        self._bleu: Any = BLEU(force=True, tokenize=tokenizer, references=one)
        self._chrf: Any = CHRF(word_order=2, references=one)
        # Without effective order, any sentence of under four words would score 0.
        self._sentence_bleu = BLEU(effective_order=True, tokenize=tokenizer)
        orders = (self._bleu.max_ngram_order, self._chrf.char_order, self._chrf.word_order)
        self._references = list(map(NGrams, self.tokenize(references), orders))

    def tokenize(self, texts: Sequence[str]) -> list[Tokenized]:
        """Into BLEU's words, chrF's characters, and chrF's words."""
        return [
            [self._bleu._preprocess_segment(text).split() for text in texts],
            ["".join(text.split()) for text in texts],
            [self._chrf._remove_punctuation(text) for text in texts],
        ]

    def score(self, hypotheses: list[Tokenized]) -> Scores:
        bleu, *chrf = map(NGrams.match, self._references, hypotheses)
        # Each sentence's counts, in sacreBLEU's order. chrF leaves out an order that the reference is too short for.
        of_bleu = np.hstack([bleu.in_hypothesis[:, :1], bleu.in_reference[:, :1], bleu.shared, bleu.in_hypothesis])
        in_hypothesis, in_reference, shared = map(np.hstack, zip(*chrf, strict=True))
        of_chrf = np.dstack([np.where(in_reference, in_hypothesis, 0), in_reference, shared]).reshape(len(shared), -1)
        return Scores(
            {"bleu": _score_of(self._bleu, of_bleu.sum(0)), "chrf": _score_of(self._chrf, of_chrf.sum(0))},
            {
                "bleu": [_score_of(self._sentence_bleu, counts) for counts in of_bleu],
                "chrf": [_score_of(self._chrf, counts) for counts in of_chrf],
            },
            {"bleu": str(self._bleu.get_signature()), "chrf": str(self._chrf.get_signature())},
        )


_scorer = functools.lru_cache(maxsize=16)(_Scorer)


def _score_of(metric: Any, counts: np.ndarray) -> float:
    return metric._compute_score_from_stats(counts.tolist()).score
