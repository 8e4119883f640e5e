"""Prompts as a model reads them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.heads import Prompts
from geomjax.models import Batch, Tokens

from ....checkpoints.bundle import Checkpoint
from ...data.prompts import Prompt
from ...inference.batching import Ids, check_fits, decoder_input
from ...inference.language_model import encode_open
from ...inference.tokens import TokenFinder, mask_position


class Text(NamedTuple):
    ids: Ids
    source: Ids | None


class TokenisedPrompt(NamedTuple):
    text: Text
    other: Text | None
    column: int  # A masked model's mask token, or else the last.
    answer: int
    versus: int | None


def pose(checkpoint: Checkpoint, finder: TokenFinder, prompt: Prompt, patching: bool) -> TokenisedPrompt:
    text, other = _text(checkpoint, prompt.text, prompt.source), None
    if patching:
        if prompt.other is None and prompt.other_source is None:
            raise InputError("there is no other text to patch from. Give one as other, or choose other --methods.")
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


def batch_of(texts: Sequence[Text], rows: int, widths: tuple[int, int]) -> Batch:
    source = Tokens.pad([one.source or () for one in texts], (rows, widths[1])) if widths[1] else None
    return Batch(Tokens.pad([one.ids for one in texts], (rows, widths[0])), source)


def prompts_of(posed: Sequence[TokenisedPrompt], rows: int, widths: tuple[int, int]) -> Prompts:
    def column(name: str) -> np.ndarray:
        return np.pad(np.array([getattr(one, name) for one in posed], np.int32), (0, rows - len(posed)))

    batch = batch_of([one.text for one in posed], rows, widths)
    return Prompts(batch, column("column"), column("answer"), None if posed[0].versus is None else column("versus"))
