"""Multiple choice: the model's answer is the choice that it finds likeliest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.models.sites import Intervention

from ....checkpoints.bundle import Checkpoint
from ...data.questions import Question
from ...inference.batching import check_fits, shared_start
from ...inference.language_model import encode_open
from .likelihood import Continuation, log_likelihoods
from .windows import evenly_spaced


class TokenisedQuestion(NamedTuple):
    question: Question
    continuations: list[Continuation]  # One for each choice.

    def __repr__(self) -> str:
        """Manifests hold digests of this text, so it must not follow the class's name."""
        return f"Posed(question={self.question!r}, continuations={self.continuations!r})"


def tokenise_questions(
    checkpoint: Checkpoint,
    questions: Sequence[Question],
    *,
    limit: int | None = None,
    shots: int = 0,
    seed: int = 0,
    source: str = "the questions",
) -> list[TokenisedQuestion]:
    """Turns each choice into a continuation to score.

    `shots` questions are drawn, answered before every other, and not scored. `limit` takes evenly spaced ones.
    """
    if shots >= len(questions):
        raise InputError(f"{source} has {len(questions)} questions, so {shots} shots leave none. Lower --shots.")
    shown = np.random.default_rng(seed).permutation(len(questions))[:shots].tolist()
    examples = "".join(f"{one.completed(one.answer)}\n\n" for one in map(questions.__getitem__, shown))
    tokenised = []
    for question in evenly_spaced([one for number, one in enumerate(questions) if number not in shown], limit):
        where, choices = f"{source}, line {question.line},", range(len(question.choices))
        wholes = encode_open(checkpoint, [examples + question.completed(choice) for choice in choices])
        unscored = [examples + question.unscored(choice) for choice in choices]
        start_after = {}
        for text in dict.fromkeys(unscored):
            # If a token straddles the end of a context, all its choices are scored from there, and so stay comparable.
            alike = [ids for ids, before in zip(wholes, unscored, strict=True) if before == text]
            start_after[text] = shared_start([*encode_open(checkpoint, [text]), *alike])
        continuations = [Continuation(ids, start_after[text]) for ids, text in zip(wholes, unscored, strict=True)]
        if not all(0 < start < len(ids) for ids, start in continuations):
            raise InputError(f"{where} has a context or a choice that gives this model no token. Mend or remove it.")
        check_fits(max(wholes, key=len)[:-1], checkpoint.model.config.stack(), where)
        tokenised.append(TokenisedQuestion(question, continuations))
    return tokenised


def score_questions(
    checkpoint: Checkpoint,
    tokenised: Sequence[TokenisedQuestion],
    *,
    intervention: Intervention | None = None,
    width: int = 256,
    batch_size: int | None = None,
) -> pd.DataFrame:
    """A row a question: line, answer, chosen, correct, correct_raw and answer_nll.

    `chosen` has the highest log-probability over `length`; `correct_raw` goes by the sum. Where a log-probability
    is not a number, neither is the score. `width` is the tokens in a row of packed questions.
    """
    continuations = [continuation for one in tokenised for continuation in one.continuations]
    shared = shared_start([continuation.ids[: continuation.start] for continuation in continuations])
    if 4 * shared > width:
        width += shared  # Room for the shots, which every row opens with.
    found, _ = log_likelihoods(checkpoint, continuations, intervention=intervention, width=width, batch_size=batch_size)
    rows, ends = [], np.cumsum([len(one.continuations) for one in tokenised])
    for (question, _), sums in zip(tokenised, np.split(found, ends[:-1]), strict=True):
        chosen = int(np.argmax(sums / [question.length(choice) for choice in range(len(sums))]))
        right = np.where(np.isnan(sums).any(), np.nan, np.array([chosen, np.argmax(sums)]) == question.answer)
        rows.append((question.line, question.answer, chosen, *right, -sums[question.answer]))
    return pd.DataFrame(rows, columns=["line", "answer", "chosen", "correct", "correct_raw", "answer_nll"])
