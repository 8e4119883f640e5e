"""Perplexity of running text, in disjoint windows.

windows = cut_windows(checkpoint, read_documents(path), length=256, limit=16)
baseline = score_windows(checkpoint, windows)
summarise_perplexity(score_windows(checkpoint, windows, intervention=edit), baseline)
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.models import Tokens
from geomjax.models.sites import Intervention

from ...checkpoints.bundle import Checkpoint, added_tokens
from ...checkpoints.paths import PathLike
from ..text import read_lines
from .likelihood import Continuation, check_language_model, encode_open, log_likelihoods, rows_at_once
from .pairing import check_paired, ratio_of_sums

DEFAULT_LENGTH = 1024


class Window(NamedTuple):
    """The model reads `ids[:-1]`, and `ids[start:]` are predicted."""

    ids: list[int]
    start: int
    words: int  # That begin here.
    number: int  # From 0, among all the text's windows.
    document: int


def read_documents(path: PathLike, document_start: str | None = None) -> list[str]:
    """The file as one text, as typed; or cut before each line in which the regular expression is found."""
    try:
        pattern = re.compile(document_start) if document_start else None
    except re.error as error:
        raise InputError(f"--document_start={document_start} is not a regular expression: {error}.") from error
    documents: list[list[str]] = [[]]
    for _, line in read_lines(path):
        if pattern and pattern.search(line):
            documents.append([])
        documents[-1].append(line)
    while documents[-1] and not documents[-1][-1].strip():  # How a file ends is an accident of saving it.
        documents[-1].pop()
    texts = [text for lines in documents if (text := "\n".join(lines)).strip()]
    if not texts:
        raise InputError(f"{path} holds no text. Give a file of running text.")
    if pattern and len(documents) == 1:
        raise InputError(f"no line of {path} matches --document_start={document_start}. Mend it, or leave it out.")
    return texts


def window_length(checkpoint: Checkpoint, length: int | None) -> int:
    """The length asked for, if the model has that many positions; by default 1024, or all that it has."""
    positions = checkpoint.model.config.stack().max_positions
    if length is not None and positions is not None and length > positions:
        raise InputError(f"a window of {length} tokens exceeds the model's {positions} positions. Lower --window.")
    return length or min(DEFAULT_LENGTH, positions or DEFAULT_LENGTH)


def cut_windows(
    checkpoint: Checkpoint, documents: Sequence[str], *, length: int | None = None, limit: int | None = None
) -> list[Window]:
    """Windows that read at most `length` tokens each, and together predict every token once.

    A window opens with the tokenizer's start token, if it has one, and the last token of the window before. Without
    a start token, a document's first token is not predicted. `limit` keeps that many windows, evenly spaced.
    """
    check_language_model(checkpoint)
    opening, _ = added_tokens(checkpoint.tokenizer)
    step = window_length(checkpoint, length) - len(opening)
    if step < 1:
        raise InputError(f"a window of {length} tokens has no room beside the start token. Raise --window.")
    windows: list[Window] = []
    for document, text in enumerate(documents):
        ids = encode_open(checkpoint, [text])[0][len(opening) :]
        starts = range(0 if opening else 1, len(ids), step)
        for start, words in zip(starts, _words(checkpoint, text, ids, starts), strict=True):
            context = [*opening, *ids[max(start - 1, 0) : start]]
            windows.append(Window([*context, *ids[start : start + step]], len(context), words, len(windows), document))
    if not windows:
        raise InputError("the text has no token to predict. Give a longer one.")
    return evenly_spaced(windows, limit)


def evenly_spaced(items: Sequence[Any], limit: int | None) -> list[Any]:
    """The middle item of each of `limit` equal stretches."""
    if limit is None or limit >= len(items):
        return list(items)
    return [items[(2 * n + 1) * len(items) // (2 * limit)] for n in range(limit)]


def score_windows(
    checkpoint: Checkpoint,
    windows: Sequence[Window],
    *,
    intervention: Intervention | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row a window: window, document, nll (summed, in nats), tokens (predicted) and words.

    `intervention` comes on top of any that the model was trained with.
    """
    continuations = [Continuation(window.ids, window.start) for window in windows]
    found = log_likelihoods(checkpoint, continuations, intervention=intervention, batch_size=batch_size)
    return pd.DataFrame(
        {
            "window": [window.number for window in windows],
            "document": [window.document for window in windows],
            "nll": -found,
            "tokens": [len(window.ids) - window.start for window in windows],
            "words": [window.words for window in windows],
        }
    )


def window_batches(windows: Sequence[Window], batch_size: int | None) -> Iterator[tuple[Sequence[Window], Tokens]]:
    """What the model reads of each window, in batches of one shape."""
    width = max(len(window.ids) - 1 for window in windows)
    rows = min(rows_at_once(width, batch_size), len(windows))
    for first in range(0, len(windows), rows):
        some = windows[first : first + rows]
        yield some, Tokens.pad([window.ids[:-1] for window in some], (rows, width))


def independent_unit(windows: pd.DataFrame) -> str:
    """The column that intervals resample: whole documents where there are several, and otherwise windows."""
    return "document" if len(set(windows["document"])) > 1 else "window"


def summarise_perplexity(scores: pd.DataFrame, baseline: pd.DataFrame, *, seed: int = 0) -> dict[str, float]:
    """Perplexity per token and per word, and each over the baseline's, with a paired 95% interval.

    The keys are perplexity, perplexity_ratio, perplexity_ratio_low and perplexity_ratio_high; the same four with
    `word_` before them; and loss_change (nats a token), with its _low, _high and _p.
    """
    check_paired(scores, baseline, "window")
    nll, tokens, words = (scores[name].to_numpy() for name in ("nll", "tokens", "words"))
    change = ratio_of_sums(nll - baseline["nll"].to_numpy(), tokens, scores[independent_unit(scores)], seed=seed)
    summary = {}
    # Per word, the same nats are spread over fewer units. Counting these as fixed keeps both intervals one test.
    for name, count in (("perplexity", tokens.sum()), ("word_perplexity", words.sum())):
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            summary[name] = float(np.exp(nll.sum() / count))
            for end, suffix in (("estimate", "_ratio"), ("low", "_ratio_low"), ("high", "_ratio_high")):
                summary[name + suffix] = float(np.exp(change[end] * tokens.sum() / count))
    return summary | {f"loss_change_{end}".removesuffix("_estimate"): value for end, value in change.items()}


def _words(checkpoint: Checkpoint, text: str, ids: Sequence[int], starts: range) -> list[int]:
    """How many of the text's words, as white space parts them, begin in each window."""

    def count(start: int, end: int) -> int:
        return len(checkpoint.tokenizer.decode(ids[start:end]).split())

    counts = [count(start - 1, start + starts.step) - count(start - 1, start) for start in starts[1:]]
    ends = np.cumsum([count(0, starts.start + starts.step), *counts])[: len(starts)]
    # Unknown tokens decode to nothing, so the total is taken from the text itself.
    shares = ends / ends[-1] if ends.any() else np.arange(1, len(ends) + 1) / max(len(ends), 1)
    return [after - before for before, after in itertools.pairwise([0, *map(round, shares * len(text.split()))])]
