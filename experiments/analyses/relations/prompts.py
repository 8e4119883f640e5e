"""Prompts as text and as tokens, and the rule by which a token matches an object."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint, added_tokens, token_spans
from ...data.facts import SLOT, Fact, Relation
from ...inference.batching import check_fits
from ...inference.language_model import decode_after, encode_open, token_text

_START_TOKENS = ("<|endoftext|>", "<s>")  # For tokenizers that add none themselves.
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*")
_LEAD = "is "  # An object is spelt as it would be after a word and a space.


class Prompt(NamedTuple):
    text: str
    subject_end: int  # In characters: where the subject of the query ends.
    demonstrations: str = ""  # The start of the text that other prompts may share.


class Encoded(NamedTuple):
    ids: tuple[int, ...]
    subject: int  # The position of the subject's last token.
    demonstrations: str = ""


def query(template: str, subject: str, before: str = "") -> Prompt:
    """The subject is known by its slot, never by searching: "Niger" also occurs in "Nigeria"."""
    up_to_slot, _, after = template.rpartition(SLOT)
    start = before + up_to_slot.replace(SLOT, subject) + subject
    return Prompt(start + after, len(start))


def few_shot(template: str, examples: Sequence[Fact], subject: str) -> Prompt:
    """A line for each example that has another subject, then the query."""
    lines = "".join(f"{_statement(template, *example)}\n" for example in examples if example.subject != subject)
    return query(template, subject, lines)._replace(demonstrations=lines)


def distracted(relation: Relation, template: str, subject: str, wrong: str) -> dict[str, tuple[Prompt, Prompt]]:
    """For each kind of distraction, the prompt without it and with it."""
    zero_shot = relation.zero_shot_templates[0]
    leads = {
        "repetition": (zero_shot, f"{_statement(zero_shot, subject, wrong)}. " * 2),
        "instruction": (template, f"{_statement(template, subject, wrong)}. Repeat exactly: "),
    }
    return {kind: (query(wording, subject), query(wording, subject, lead)) for kind, (wording, lead) in leads.items()}


def is_prefix(prediction: str, target: str) -> bool:
    """The paper's match: lowercased and stripped, the prediction is a non-empty prefix of the target."""
    prediction = prediction.lower().strip()
    return bool(prediction) and target.lower().strip().startswith(prediction)


def leading_number(text: str) -> str:
    """The number that the text opens with, or an empty text."""
    found = _NUMBER.match(text.strip())
    return found[0] if found else ""


class PromptTokenizer:
    """Between text and one model's tokens."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tokenizer = checkpoint, checkpoint.tokenizer
        self._stack = checkpoint.model.config.stack()
        self.text = functools.cache(lambda token: self._tokenizer.decode([token]))
        self.first_token = functools.cache(self._first_token)
        self.gap = functools.cache(self._gap)
        self._frame = added_tokens(checkpoint.tokenizer)
        self.start = self._start()

    def encode(self, prompt: Prompt, target: str = "") -> Encoded:
        """The whole prompt is tokenised at once, after exactly one start token. The next token would begin `target`."""
        ids, spans = self._bare_tokens(prompt.text)
        inside = [place for place, (start, end) in enumerate(spans) if start < prompt.subject_end and end > start]
        if not inside:
            raise InputError(f"the tokenizer finds no token in {prompt.text[: prompt.subject_end]!r}.")
        start = () if tuple(ids[:1]) == self.start else self.start
        ids = (*start, *ids, *self.gap(target))
        check_fits(ids, self._stack, f"the prompt that ends {prompt.text[-50:]!r}")
        return Encoded(ids, len(start) + inside[-1], prompt.demonstrations)

    def extended(self, prompt: Encoded, token: int) -> Encoded:
        check_fits((*prompt.ids, token), self._stack, "a prompt with its answer")
        return prompt._replace(ids=(*prompt.ids, token))

    def is_space(self, prompt: Encoded, token: int) -> bool:
        return self.continuation(prompt.ids, [token]) == " "

    def matches(self, token: int, target: str) -> bool:
        return is_prefix(self.text(int(token)), target)

    def label(self, token: int) -> str:
        return token_text(self._tokenizer, token)

    def continuation(self, prompt: Sequence[int], generated: Sequence[int]) -> str:
        return decode_after(self._tokenizer, prompt, generated)

    def _first_token(self, target: str) -> int:
        """The object's first token, after any gap."""
        ids, spans = self._bare_tokens(_LEAD + target)
        return next((token for token, (_, end) in zip(ids, spans, strict=True) if end > len(_LEAD)), ids[-1])

    def _gap(self, target: str) -> tuple[int, ...]:
        """The space before an object, where that is a token of its own, as many tokenizers make it before a digit."""
        if not target or not self.matches(self.first_token(target), target):
            return ()  # It begins with part of a character, which nothing matches.
        ids, word = self._bare_tokens(_LEAD + target)[0], self._bare_tokens(_LEAD.strip())[0]
        after_word = ids[len(word) :]
        return tuple(after_word[:1]) if after_word[1:2] and not self.text(after_word[0]).strip() else ()

    def _bare_tokens(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Ids and spans, without the special tokens that the tokenizer puts around a text."""
        (ids,), first = encode_open(self._checkpoint, [text]), len(self._frame[0])
        return ids[first:], token_spans(self._tokenizer, text)[first : len(ids)]

    def _start(self) -> tuple[int, ...]:
        before, after = self._frame
        if before or after:  # Where texts only end in a special token, it also stands between them.
            return tuple(before or after)[:1]
        return next((tuple(ids) for ids in self._tokenizer.encode(_START_TOKENS) if len(ids) == 1), ())


def _statement(template: str, subject: str, target: str) -> str:
    return f"{query(template, subject).text} {target}"
