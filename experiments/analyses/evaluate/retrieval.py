"""Retrieval from long contexts, after RULER's needle tasks: facts are planted in a text, and one is asked for."""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.generation import continue_greedily
from geomjax.models import Tokens
from geomjax.models.sites import Intervention

from ...checkpoints.bundle import Checkpoint
from .likelihood import as_trained, check_language_model, encode_open, rows_at_once

_FACT = "The secret number of the {key} is {number}. "
_QUESTION = "\nWhat is the secret number of the {key}? The secret number of the {key} is"
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "grey", "purple")
_THINGS = ("lamp", "horse", "river", "window", "garden", "ship", "clock", "tower")
_KEYS = [f"{colour} {thing}" for colour in _COLOURS for thing in _THINGS]
_DIGITS = 5
_ANSWER_TOKENS = _DIGITS + 3  # A digit may take a token, after one for a space or a colon.
_MOST_CHARACTERS_A_TOKEN = 16


class Haystack(NamedTuple):
    ids: list[int]  # With the answer's tokens, at most `length`.
    length: int
    depth: float  # How far into the text the fact lies, from 0 to 1.
    answer: str


def plant(
    checkpoint: Checkpoint, text: str, *, length: int, examples: int, facts: int = 4, seed: int = 0
) -> list[Haystack]:
    """Contexts cut from `text`, which repeats if it is short. Each holds `facts` facts, and asks for one.

    The depth of that one is spread evenly over the examples; the others lie anywhere.
    """
    check_language_model(checkpoint)
    if not 1 <= facts <= len(_KEYS):
        raise InputError(f"a context holds from 1 to {len(_KEYS)} facts, not {facts}. Change --facts.")
    positions = checkpoint.model.config.stack().max_positions
    if positions is not None and length > positions:
        raise InputError(f"a context of {length} tokens exceeds the model's {positions} positions. Lower --retrieval.")
    text = " ".join(text.split()) + " "
    needed = _MOST_CHARACTERS_A_TOKEN * length
    repeated, haystacks = text * (2 + needed // len(text)), []
    for example in range(examples):
        generator = np.random.default_rng([seed, length, example])
        start = _boundary(repeated, int(generator.integers(len(text))))
        depths = [(example + 0.5) / examples, *generator.random(facts - 1)]
        haystacks.append(_haystack(checkpoint, repeated[start : start + needed], length, depths, generator))
    return haystacks


def score_haystacks(
    checkpoint: Checkpoint,
    haystacks: Sequence[Haystack],
    *,
    intervention: Intervention | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row a context: example, depth, answer, written (greedily), and correct if the first number written is it."""
    params = jax.device_put(checkpoint.params)
    width, steps = max(one.length for one in haystacks) - _ANSWER_TOKENS, as_trained(checkpoint, intervention)
    rows, written = min(rows_at_once(width, batch_size), len(haystacks)), []
    for first in range(0, len(haystacks), rows):
        prompts = [one.ids for one in haystacks[first : first + rows]]
        with jax.default_matmul_precision("highest"):
            ids = continue_greedily(checkpoint.model, params, Tokens.pad(prompts, (rows, width)), _ANSWER_TOKENS, steps)
        written += map(checkpoint.tokenizer.decode, ids.tolist()[: len(prompts)])
    scores = [
        (example, one.depth, one.answer, text, float(re.findall(r"\d+", text)[:1] == [one.answer]))
        for example, (one, text) in enumerate(zip(haystacks, written, strict=True))
    ]
    return pd.DataFrame(scores, columns=["example", "depth", "answer", "written", "correct"])


def _haystack(
    checkpoint: Checkpoint, text: str, length: int, depths: Sequence[float], generator: np.random.Generator
) -> Haystack:
    """The first of `depths` is that of the fact asked for."""
    keys = generator.choice(_KEYS, len(depths), replace=False)
    numbers = 10 ** (_DIGITS - 1) + generator.choice(9 * 10 ** (_DIGITS - 1), len(depths), replace=False)

    def prompt(characters: int) -> list[int]:
        places = [_boundary(text, int(depth * characters)) for depth in depths]
        planted = text[:characters]
        for place, key, number in sorted(zip(places, keys, numbers, strict=True), reverse=True):
            planted = planted[:place] + _FACT.format(key=key, number=number) + planted[place:]
        return encode_open(checkpoint, [planted.rstrip() + _QUESTION.format(key=keys[0])])[0]

    room = length - _ANSWER_TOKENS
    if (bare := len(prompt(0))) > room:
        raise InputError(
            f"the facts, the question and its answer take {bare + _ANSWER_TOKENS} tokens, more than a context of "
            f"{length}. Raise --retrieval, or lower --facts."
        )
    fitting = bisect.bisect_right(range(len(text) + 1), room, key=lambda characters: len(prompt(characters))) - 1
    return Haystack(prompt(fitting), length, depths[0], str(numbers[0]))


def _boundary(text: str, place: int) -> int:
    """The start of the sentence at `place` if that is near, or else of the word, or else `place` itself."""
    for mark in (". ", " "):
        if (found := text.rfind(mark, max(place - 150, 0), place)) >= 0:
            return found + len(mark)
    return place if place > 150 else 0
