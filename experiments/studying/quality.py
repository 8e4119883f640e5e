"""BLEU and chrF++, by sacreBLEU."""

from collections.abc import Sequence
from typing import NamedTuple

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF


class Scores(NamedTuple):
    corpus: dict[str, float]  # From 0 to 100.
    sentences: dict[str, list[float]]
    signatures: dict[str, str]


def score(hypotheses: Sequence[str], references: Sequence[str]) -> Scores:
    """Both are flat lists, with one reference for each hypothesis."""
    pairs = list(zip(hypotheses, references, strict=True))
    if not all(isinstance(text, str) for pair in pairs for text in pair):
        raise TypeError("hypotheses and references must be flat lists of strings")
    of_corpus = {"bleu": BLEU(force=True), "chrf": CHRF(word_order=2)}
    # Without effective order, any sentence of under four words would score 0.
    of_sentence = of_corpus | {"bleu": BLEU(effective_order=True)}
    return Scores(
        {name: metric.corpus_score(hypotheses, [references]).score for name, metric in of_corpus.items()},
        {name: [metric.sentence_score(h, [r]).score for h, r in pairs] for name, metric in of_sentence.items()},
        {name: str(metric.get_signature()) for name, metric in of_corpus.items()},
    )
