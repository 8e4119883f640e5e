"""The few sentences that the report shows token by token."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from geomjax.errors import InputError
from geomjax.schemes import PerToken

from ...inference.loop import Inference
from .budget import Budget
from .request import Request, Sentence
from .result import Result
from .splitting import Splitter

LONGEST = 48  # Labels become unreadable beyond this, and the cost grows with its square.


class Example(NamedTuple):
    line: int
    result: Result  # Under the `tokens` scheme.
    predicts: Sequence[str]  # For a decoder with an encoder: the target token after each one that it read.


class Examples:
    """The first sentences that are short enough."""

    def __init__(self, inference: Inference, budget: Budget, wanted: int) -> None:
        asked = budget.request
        scheme = PerToken(fixed_gate=getattr(asked.scheme, "fixed_gate", False))
        request = Request.of(asked.config, scheme, stack=asked.stack, is_edited=asked.is_edited)
        self._budget = dataclasses.replace(budget, request=request)
        self._inference, self._wanted = inference, wanted
        self.chosen: list[Sentence] = []
        self.note = ""

    def consider(self, window: Sequence[Sentence]) -> None:
        short = [sentence for sentence in window if sentence.longer_side <= LONGEST]
        self.chosen += short[: self._wanted - len(self.chosen)]

    def split(self) -> list[Example]:
        """Where there are none, `note` says why: the tables are not given up for want of a figure."""
        if self._wanted and not self.chosen:
            self.note = (
                f"No sentence has {LONGEST} tokens or fewer, so none is drawn. --scheme=tokens --per_token "
                "writes these numbers for sentences of any length."
            )
        try:
            for sentence in self.chosen:
                self._budget.check(sentence)
            splits = list(Splitter(self._inference, self._budget).split(self.chosen))
        except InputError as error:
            self.note = f"None is drawn, because {error}"
            return []
        pieces = self._inference.checkpoint.tokenizer.pieces
        examples = [Example(one.line, result, pieces(one.ids) if one.source else ()) for one, result, _ in splits]
        return sorted(examples, key=lambda example: example.line)
