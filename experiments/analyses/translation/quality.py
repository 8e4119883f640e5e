"""BLEU and chrF++, by sacreBLEU."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

from geomjax.errors import InputError

from ...data.writing_systems import HAN, unspaced_script, words

_ENOUGH = 0.1  # Of the references, or of their characters, for a script to decide the tokenizer.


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
    """Both are flat lists, with one reference for each hypothesis."""
    pairs = list(zip(hypotheses, references, strict=True))
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise TypeError("hypotheses and references must be flat lists of strings")
    of_corpus = {"bleu": BLEU(force=True, tokenize=tokenizer), "chrf": CHRF(word_order=2)}
    # Without effective order, any sentence of under four words would score 0.
    of_sentence = of_corpus | {"bleu": BLEU(effective_order=True, tokenize=tokenizer)}
    return Scores(
        {name: metric.corpus_score(hypotheses, [references]).score for name, metric in of_corpus.items()},
        {name: [metric.sentence_score(h, [r]).score for h, r in pairs] for name, metric in of_sentence.items()},
        {name: str(metric.get_signature()) for name, metric in of_corpus.items()},
    )
