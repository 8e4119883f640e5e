"""The few sentences that the report shows token by token."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from geomjax.errors import InputError
from geomjax.schemes import PerToken

from ...inference.loop import Inference
from ...inference.terms.budget import Budget
from ...inference.terms.request import Request, Sentence
from ...inference.terms.result import Result
from ...inference.terms.splitting import Splitter
from .options import MOST_HEAT_MAPS

LONGEST = 48  # Labels become unreadable beyond this, and the cost grows with its square.


class Example(NamedTuple):
    line: int
    result: Result  # Under the `tokens` scheme.
    predicts: Sequence[str]  # For a decoder with an encoder: the target token after each one that it read.


def candidates(window: Sequence[Sentence]) -> pd.DataFrame:
    """The sentences of a window that a report might show, whatever --heat_maps is then."""
    short = [sentence for sentence in window if sentence.longer_side <= LONGEST][:MOST_HEAT_MAPS]
    return pd.DataFrame({"sentence": [json.dumps(dataclasses.asdict(one)) for one in short]})


class Examples:
    """The first sentences that are short enough."""

    def __init__(self, inference: Inference, budget: Budget, wanted: int) -> None:
        asked = budget.request
        scheme = PerToken(fixed_gate=getattr(asked.scheme, "fixed_gate", False))
        request = Request.of(asked.config, scheme, stack=asked.stack, is_edited=asked.is_edited)
        self._budget = dataclasses.replace(budget, request=request)
        self._inference, self._wanted = inference, wanted
        self.note = ""

    def split(self, tables: Iterable[pd.DataFrame]) -> list[Example]:
        """Splits the first of these `candidates`. Where there are none, `note` says why, and the tables still stand."""
        texts = itertools.islice((text for table in tables for text in table["sentence"]), self._wanted)
        chosen = [Sentence(**json.loads(text)) for text in texts]
        if self._wanted and not chosen:
            self.note = (
                f"No sentence has {LONGEST} tokens or fewer, so none is drawn. --scheme=tokens --per_token "
                "writes these numbers for sentences of any length."
            )
        try:
            for sentence in chosen:
                self._budget.check(sentence)
            splits = list(Splitter(self._inference, self._budget).split(chosen))
        except InputError as error:
            self.note = f"None is drawn, because {error}"
            return []
        pieces = self._inference.checkpoint.tokenizer.pieces
        examples = [Example(one.line, result, pieces(one.ids) if one.source else ()) for one, result, _ in splits]
        return sorted(examples, key=lambda example: example.line)
