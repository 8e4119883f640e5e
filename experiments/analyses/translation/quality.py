"""BLEU and chrF++, by sacreBLEU."""

import collections
import functools
import string
import threading
from collections.abc import Sequence
from typing import NamedTuple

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
    scorer, tokenized = _prepared(hypotheses, references, tokenizer)
    return scorer.score(tokenized)


def pseudo_values(hypotheses: Sequence[str], references: Sequence[str], tokenizer: str) -> dict[str, np.ndarray]:
    """For each metric, the jackknife's value for each sentence, shifted so that their mean is the corpus's score.

    A corpus score is no mean of its sentences' own. An interval for the mean of these is one for it, to first order.
    """
    scorer, tokenized = _prepared(hypotheses, references, tokenizer)
    found, metrics = {}, {"bleu": functools.partial(_bleu, is_sentence=False), "chrf": _chrf}
    for (name, metric), counts in zip(metrics.items(), scorer.counts(tokenized), strict=True):
        without = np.array([metric(*rest) for rest in (counts.sum(0) - counts).tolist()])
        found[name] = metric(*counts.sum(0).tolist()) + (len(counts) - 1) * (without.mean() - without)
    return found


def _prepared(
    hypotheses: Sequence[str], references: Sequence[str], tokenizer: str
) -> tuple["_Scorer", list[Tokenized]]:
    pairs = list(zip(hypotheses, references, strict=True))
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise TypeError("hypotheses and references must be flat lists of strings")
    with _ONE_AT_A_TIME:  # MeCab's tagger cannot be shared between threads.
        scorer = _scorer(tuple(references), tokenizer)
        return scorer, scorer.tokenize(hypotheses)


class _Scorer:
    """Scores as sacreBLEU does, digit for digit, but counts n-grams for the whole corpus at once."""

    def __init__(self, references: Sequence[str], tokenizer: str) -> None:
        one = [references[:1]]  # A signature says how many references a sentence has.
        bleu, chrf = BLEU(force=True, tokenize=tokenizer, references=one), CHRF(word_order=2, references=one)
        self._tokenizer = bleu.tokenizer
        self._signatures = {"bleu": str(bleu.get_signature()), "chrf": str(chrf.get_signature())}
        orders = (bleu.max_ngram_order, chrf.char_order, chrf.word_order)
        self._references = list(map(NGrams, self.tokenize(references), orders))

    def tokenize(self, texts: Sequence[str]) -> list[Tokenized]:
        """Into BLEU's words, chrF's characters, and chrF's words."""
        return [
            [self._tokenizer(text.rstrip()).split() for text in texts],
            ["".join(text.split()) for text in texts],
            [_chrf_words(text) for text in texts],
        ]

    def counts(self, hypotheses: list[Tokenized]) -> tuple[np.ndarray, np.ndarray]:
        """BLEU's and chrF's, both [sentences, 3, orders]."""
        bleu, *chrf = map(NGrams.match, self._references, hypotheses)
        in_hypothesis, in_reference, shared = map(np.hstack, zip(*chrf, strict=True))
        # chrF leaves out an order that the reference is too short for.
        return np.stack(bleu, 1), np.stack([np.where(in_reference, in_hypothesis, 0), in_reference, shared], 1)

    def score(self, hypotheses: list[Tokenized]) -> Scores:
        of_bleu, of_chrf = self.counts(hypotheses)
        return Scores(
            {"bleu": _bleu(*of_bleu.sum(0).tolist(), is_sentence=False), "chrf": _chrf(*of_chrf.sum(0).tolist())},
            {
                "bleu": [_bleu(*counts, is_sentence=True) for counts in of_bleu.tolist()],
                "chrf": [_chrf(*counts) for counts in of_chrf.tolist()],
            },
            dict(self._signatures),
        )


_scorer = functools.lru_cache(maxsize=16)(_Scorer)


def _chrf_words(text: str) -> list[str]:
    """Splits one punctuation mark off the end of each word, or else off its start."""
    found = []
    for word in text.split():
        if len(word) > 1 and word[-1] in string.punctuation:
            found += [word[:-1], word[-1]]
        elif len(word) > 1 and word[0] in string.punctuation:
            found += [word[0], word[1:]]
        else:
            found.append(word)
    return found


def _bleu(in_hypothesis: list[int], in_reference: list[int], shared: list[int], *, is_sentence: bool) -> float:
    """From the counts of each order. Without effective order, any sentence of under four words would score 0."""
    lengths = in_hypothesis[0], in_reference[0]
    return BLEU.compute_bleu(shared, in_hypothesis, *lengths, smooth_method="exp", effective_order=is_sentence).score


def _chrf(in_hypothesis: list[int], in_reference: list[int], shared: list[int]) -> float:
    """The F-score of precision and recall, each averaged over the orders that both texts are long enough for."""
    precision = recall = orders = 0
    for said, wanted, matched in zip(in_hypothesis, in_reference, shared, strict=True):
        if said and wanted:
            precision, recall, orders = precision + matched / said, recall + matched / wanted, orders + 1
    if not precision:
        return 0.0
    precision, recall, weight = precision / orders, recall / orders, CHRF.BETA**2
    return 100 * ((1 + weight) * precision * recall / (weight * precision + recall))
