"""Counts the n-grams that translations share with their references.

It imports only sacreBLEU, since it is also run as a script: a worker process that holds some of the references.
"""

import json
import signal
import sys
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics.bleu import BLEU
from sacrebleu.metrics.chrf import CHRF

Counts = dict[str, list[list[int]]]
"""For each metric and sentence, the numbers that sacreBLEU adds up to score a corpus."""


def metrics(references: Sequence[str], tokenizer: str) -> dict[str, Any]:
    """Each holds the references' n-grams."""
    return {
        "bleu": BLEU(force=True, tokenize=tokenizer, references=[references]),
        "chrf": CHRF(word_order=2, references=[references]),
    }


def count_matches(prepared: dict[str, Any], hypotheses: Sequence[str]) -> Counts:
    # sacreBLEU's public methods would count twice: for the corpus, and again for each sentence.
    return {name: metric._extract_corpus_statistics(hypotheses, None) for name, metric in prepared.items()}


def _serve() -> None:
    """Reads lines of JSON: the arguments of `metrics`, then hypotheses. Ends when its parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    prepared = metrics(*json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        print(json.dumps(count_matches(prepared, json.loads(line))), flush=True)


if __name__ == "__main__":
    _serve()
