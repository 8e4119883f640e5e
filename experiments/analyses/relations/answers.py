"""What a model answers to a prompt, and whether that shows that it knows the fact."""

from collections.abc import Sequence
from typing import NamedTuple

from .prompts import Encoded, is_prefix, leading_number
from .runner import Runner


class Answer(NamedTuple):
    prediction: str
    known: bool


def read_answers(runner: Runner, prompts: Sequence[Encoded], objects: Sequence[str]) -> list[Answer]:
    """Each is the model's first token, unless a space comes before the object as a token of its own.

    The model must then write that space, and go on. A number must be right as a whole: one digit says little.
    """
    tokenizer, written = runner.tokenizer, [[] for _ in prompts]
    waiting = dict(enumerate(prompts))
    while waiting:
        tokens = runner.top(runner.read(list(waiting.values()), ()).o)[:, 0].tolist()
        for (index, prompt), token in zip(list(waiting.items()), tokens, strict=True):
            written[index].append(token)
            if _goes_on(runner, written[index], objects[index]):
                waiting[index] = tokenizer.extended(prompt, token)
            else:
                del waiting[index]

    answers = []
    for prompt, tokens, target in zip(prompts, written, objects, strict=True):
        if len(tokens) == 1:
            text = tokenizer.text(tokens[0])
            answers.append(Answer(text, not tokenizer.gap(target) and is_prefix(text, target)))
        else:
            text, number = tokenizer.continuation(prompt.ids, tokens), leading_number(target)
            answers.append(Answer(text, leading_number(text) == number if number else is_prefix(text, target)))
    return answers


def _goes_on(runner: Runner, written: Sequence[int], target: str) -> bool:
    """Whether to read another token: after the gap, and until a number is seen to be wrong or to have ended."""
    if len(written) == 1:
        return runner.tokenizer.gap(target) == tuple(written)
    pieces = [runner.tokenizer.text(token) for token in written[1:]]
    number, text = leading_number(target), "".join(pieces)
    return bool(number) and all(pieces) and (number.startswith(text) or text in (f"{number}.", f"{number},"))
