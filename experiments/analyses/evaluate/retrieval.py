"""Retrieval from long contexts, after RULER's needle tasks: facts are planted in a text, and one is asked for."""

import bisect
import re
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.generation import continue_texts
from geomjax.models import Tokens, Transformer
from geomjax.models.sites import Intervention

from ....checkpoints.bundle import Checkpoint
from ...data.documents import Document, pieces_of
from ...inference.language_model import check_language_model, encode_open
from ...inference.loop import Inference, padded_rows

_FACT = "The secret number of the {key} is {number}. "
_QUESTION = "\nWhat is the secret number of the {key}? The secret number of the {key} is"
_COLOURS = ("red", "blue", "green", "black", "white", "yellow", "grey", "purple")
_THINGS = ("lamp", "horse", "river", "window", "garden", "ship", "clock", "tower")
_KEYS = [f"{colour} {thing}" for colour in _COLOURS for thing in _THINGS]
_DIGITS = 5
_ANSWER_TOKENS = _DIGITS + 3  # A digit may take a token, after one for a space or a colon.
_MOST_CHARACTERS_A_TOKEN = 16
_NEAR = 150  # Characters.


class Haystack(NamedTuple):
    ids: list[int]  # With the answer's tokens, at most `length`.
    length: int
    depth: float  # How far into the text the fact lies, from 0 to 1.
    answer: str


def plant(
    checkpoint: Checkpoint, documents: Iterable[Document], *, length: int, examples: int, facts: int = 4, seed: int = 0
) -> list[Haystack]:
    """Contexts cut from the text, which repeats if it is short. Each holds `facts` facts, and asks for one.

    The depth of that one is spread evenly over the examples; the others lie anywhere.
    """
    check_language_model(checkpoint)
    if not 1 <= facts <= len(_KEYS):
        raise InputError(f"a context holds from 1 to {len(_KEYS)} facts, not {facts}. Change --facts.")
    positions = checkpoint.model.config.stack().max_positions
    if positions is not None and length > positions:
        raise InputError(f"a context of {length} tokens exceeds the model's {positions} positions. Lower --retrieval.")
    needed, haystacks = _MOST_CHARACTERS_A_TOKEN * length, []
    with tempfile.TemporaryFile() as file:
        for document in documents:
            for piece in pieces_of(document):
                file.write(re.sub(r"\s+", " ", f"{piece} ").lstrip().encode("utf-32-le"))
        file.flush()
        text = np.memmap(file, "<u4", "r")
        for example in range(examples):
            generator = np.random.default_rng([seed, length, example])
            place = int(generator.integers(len(text)))
            before = min(place, _NEAR + 1)
            around = text.take(range(place - before, place + needed), mode="wrap").tobytes().decode("utf-32-le")
            start = _boundary(around, before)
            depths = [(example + 0.5) / examples, *generator.random(facts - 1)]
            haystacks.append(_haystack(checkpoint, around[start : start + needed], length, depths, generator))
    return haystacks


def score_haystacks(
    checkpoint: Checkpoint,
    haystacks: Sequence[Haystack],
    *,
    intervention: Intervention | None = None,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row a context: example, depth, answer, written (greedily), and correct if the first number written is it."""
    inference, width, written = Inference(checkpoint), max(one.length for one in haystacks) - _ANSWER_TOKENS, []
    for some, prompts in padded_rows(haystacks, lambda one: one.ids, width, batch_size):
        ids = inference.run(_answer, prompts, shared=(intervention,))
        written += map(checkpoint.tokenizer.decode, ids.tolist()[: len(some)])
    scores = [
        (example, one.depth, one.answer, text, float(re.findall(r"\d+", text)[:1] == [one.answer]))
        for example, (one, text) in enumerate(zip(haystacks, written, strict=True))
    ]
    return pd.DataFrame(scores, columns=["example", "depth", "answer", "written", "correct"])


def _answer(model: Transformer, params: Any, intervention: Intervention | None, prompts: Tokens) -> Any:
    return continue_texts(model, params, prompts, _ANSWER_TOKENS, intervention)


def _haystack(
    checkpoint: Checkpoint, text: str, length: int, depths: Sequence[float], generator: np.random.Generator
) -> Haystack:
    """Plants a fact at each depth, in as much of the text as fits, and asks for the first."""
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
        if (found := text.rfind(mark, max(place - _NEAR, 0), place)) >= 0:
            return found + len(mark)
    return place if place > _NEAR else 0
