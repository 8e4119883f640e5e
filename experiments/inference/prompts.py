"""Prompts as a model reads them."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.heads import Prompts
from geomjax.models import Batch, Tokens

from ...checkpoints.bundle import Checkpoint
from ..data.prompts import Prompt
from .batching import Ids, check_fits, decoder_input
from .language_model import encode_open
from .loop import rows_at_once
from .tokens import TokenFinder, mask_position

MOST_ROWS = 64


class Text(NamedTuple):
    ids: Ids
    source: Ids | None


class TokenisedPrompt(NamedTuple):
    text: Text
    other: Text | None
    column: int  # A masked model's mask token, or else the last.
    answer: int
    versus: int | None


class PromptSet:
    """Prompts, tokenised and checked, in batches of one shape. `where` comes before a prompt's number in a message."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prompts: Sequence[Prompt],
        where: str,
        *,
        with_others: bool,
        batch_size: int | None = None,
    ) -> None:
        if checkpoint.labels:
            raise InputError(
                "this model is a classifier, and a prompt's answer is a token. For its heads, use "
                'model.attribute(text, label, by="head") or model.ablation.'
            )
        if checkpoint.model.config.head is None:
            raise InputError("this model has no language-model head, and so no logits.")
        self.tokenised: list[TokenisedPrompt] = []
        finder = TokenFinder(checkpoint)
        for prompt in prompts:
            try:
                self.tokenised.append(_tokenised(checkpoint, finder, prompt, with_others))
            except InputError as error:
                raise InputError(f"{where} {prompt.line}: {error}") from None
        texts = [text for one in self.tokenised for text in (one.text, one.other) if text]
        self._widths = max(len(one.ids) for one in texts), max(len(one.source or ()) for one in texts)
        self._rows = min(rows_at_once(max(self._widths), batch_size), len(prompts), MOST_ROWS)

    def __len__(self) -> int:
        return len(self.tokenised)

    def part(self, first: int) -> "PromptSet":
        """`MOST_ROWS` of them, in batches of the same shape."""
        part = copy.copy(self)
        part.tokenised = self.tokenised[first : first + MOST_ROWS]
        return part

    def batches(self) -> Iterator[tuple[list[TokenisedPrompt], Prompts]]:
        """Rows after the last prompt are padding."""
        for first in range(0, len(self), self._rows):
            some = self.tokenised[first : first + self._rows]
            columns = np.array([(one.column, one.answer, one.versus or 0) for one in some], np.int32)
            column, answer, versus = np.pad(columns, [(0, self._rows - len(some)), (0, 0)]).T
            batch = self._batch([one.text for one in some])
            yield some, Prompts(batch, column, answer, None if some[0].versus is None else versus)

    def others(self, some: Sequence[TokenisedPrompt]) -> Batch:
        """The texts to patch a batch from."""
        return self._batch([one.other or one.text for one in some])

    def _batch(self, texts: Sequence[Text]) -> Batch:
        rows, (width, source_width) = self._rows, self._widths
        source = Tokens.pad([one.source or () for one in texts], (rows, source_width)) if source_width else None
        return Batch(Tokens.pad([one.ids for one in texts], (rows, width)), source)


def _tokenised(checkpoint: Checkpoint, finder: TokenFinder, prompt: Prompt, patching: bool) -> TokenisedPrompt:
    text, other = _text(checkpoint, prompt.text, prompt.source), None
    if patching:
        if prompt.other is None and prompt.other_source is None:
            raise InputError("there is no other text to patch from. Give one as other.")
        other_text = prompt.text if prompt.other is None else prompt.other
        other = _text(checkpoint, other_text, prompt.other_source or prompt.source)
        if len(other.ids) != len(text.ids):
            raise InputError(
                f"the text has {len(text.ids)} tokens, and the other {len(other.ids)}. Heads are patched position by "
                "position, so choose texts of one length."
            )
    if checkpoint.model.config.decoder is None:
        column, id_of = mask_position(checkpoint, text.ids), finder.id_at_mask
    else:
        column, id_of = len(text.ids) - 1, finder.id_of
    answer = id_of(prompt.answer, prompt.text)
    versus = None if prompt.versus is None else id_of(prompt.versus, prompt.text)
    if answer == versus:
        raise InputError(f"{prompt.answer!r} and {prompt.versus!r} are the same token. Give another as versus.")
    return TokenisedPrompt(text, other, column, answer, versus)


def _text(checkpoint: Checkpoint, text: str, source: str | None) -> Text:
    config, encode = checkpoint.model.config, checkpoint.tokenizer.encode
    if (source is not None) != config.is_encoder_decoder:
        raise InputError("a prompt has a source if, and only if, the model is an encoder-decoder.")
    source_ids = None
    if source is not None:
        ids, (source_ids,) = decoder_input(checkpoint, encode([text])[0]), encode([source], source=True)
        check_fits(source_ids, config.stack("encoder"), "the source")
    else:
        (ids,) = encode_open(checkpoint, [text]) if config.decoder else encode([text])
    if not ids:
        raise InputError("the text has no tokens.")
    check_fits(ids, config.stack(), "the text")
    return Text(ids, source_ids)
