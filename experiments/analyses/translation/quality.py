"""BLEU and chrF++, by sacreBLEU."""

import collections
import functools
import itertools
import json
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from subprocess import PIPE
from typing import Any, NamedTuple

from sacrebleu.metrics.bleu import BLEU

from geomjax.errors import InputError

from ...data.writing_systems import HAN, unspaced_script, words
from . import matching

_ENOUGH = 0.1  # Of the references, or of their characters, for a script to decide the tokenizer.
_CHARACTERS_A_PROCESS = 50_000  # Fewer are scored sooner than a process starts.
_MOST_PROCESSES = 8
_ONE_AT_A_TIME = threading.Lock()
_STOPPED = "a process that scores translations has stopped. Is the memory full? The same command resumes."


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
    if not all(isinstance(text, str) for pair in zip(hypotheses, references, strict=True) for text in pair):
        raise TypeError("hypotheses and references must be flat lists of strings")
    with _ONE_AT_A_TIME:
        try:
            counts = _matcher(tuple(references), tokenizer)(hypotheses)
        except BaseException:
            _matcher.cache_clear()  # A reply left unread would pass for the next call's.
            raise
    of_corpus = matching.metrics(references[:1], tokenizer)
    # Without effective order, any sentence of under four words would score 0.
    of_sentence = of_corpus | {"bleu": BLEU(effective_order=True, tokenize=tokenizer)}
    return Scores(
        {name: _score_of(metric, counts[name]) for name, metric in of_corpus.items()},
        {name: [_score_of(metric, [one]) for one in counts[name]] for name, metric in of_sentence.items()},
        {name: str(metric.get_signature()) for name, metric in of_corpus.items()},
    )


def _score_of(metric: Any, counts: list[list[int]]) -> float:
    return metric._aggregate_and_compute(counts).score


@functools.lru_cache(maxsize=8)
def _matcher(references: tuple[str, ...], tokenizer: str) -> Callable[[Sequence[str]], matching.Counts]:
    """sacreBLEU is plain Python, so only processes can share its work. They get at most half the cores."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = min(cores // 2, sum(map(len, references)) // _CHARACTERS_A_PROCESS, len(references), _MOST_PROCESSES)
    if processes < 2:
        return functools.partial(matching.count_matches, matching.metrics(references, tokenizer))
    return _Workers(references, tokenizer, processes).count_matches


class _Workers:
    """Processes that each hold a share of the references."""

    def __init__(self, references: Sequence[str], tokenizer: str, count: int) -> None:
        command = [sys.executable, "-P", matching.__file__]  # -P keeps the files beside it from hiding libraries.
        self._processes: list[Any] = [
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) for _ in range(count)
        ]
        for process in self._processes:
            weakref.finalize(self, process.communicate)
        self._send([(share, tokenizer) for share in self._shares(references)])

    def count_matches(self, hypotheses: Sequence[str]) -> matching.Counts:
        self._send(self._shares(hypotheses))
        lines = [process.stdout.readline() for process in self._processes]
        if not all(lines):
            raise OSError(_STOPPED)
        parts = list(map(json.loads, lines))
        return {name: [one for part in parts for one in part[name]] for name in parts[0]}

    def _shares(self, texts: Sequence[str]) -> list[Sequence[str]]:
        ends = [len(texts) * number // len(self._processes) for number in range(len(self._processes) + 1)]
        return [texts[start:end] for start, end in itertools.pairwise(ends)]

    def _send(self, messages: Sequence[Any]) -> None:
        try:
            for process, message in zip(self._processes, messages, strict=True):
                print(json.dumps(message), file=process.stdin, flush=True)
        except BrokenPipeError as error:
            raise OSError(_STOPPED) from error
