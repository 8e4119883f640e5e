"""Finds the tokens that start, end and mask a text, and spells special tokens out."""

import contextlib
from collections.abc import Sequence

from geomjax.errors import InputError

from ...bundle import Tokenizer
from .options import Options

_END_OF_TEXT = "<|endoftext|>"
# The defaults of each family's tokenizer in transformers, by the start of its model_type.
_USUAL = {
    "gpt": {"bos": _END_OF_TEXT, "eos": _END_OF_TEXT},
    "llama": {"bos": "<s>", "eos": "</s>"},
    "mistral": {"bos": "<s>", "eos": "</s>"},
    "gemma": {"bos": "<bos>", "eos": "<eos>"},
    "qwen": {"eos": _END_OF_TEXT},
}
_WITHOUT_DEFAULTS = ("PreTrainedTokenizer", "TokenizersBackend")


def special_id(tokenizer: Tokenizer, options: Options, model_type: str, role: str) -> int | None:
    """The tokenizer's `bos_token_id` or `eos_token_id` in transformers, for the role "bos" or "eos"."""
    text = special_text(options, model_type, role)
    return _id_of(tokenizer, text) if text else None


def special_text(options: Options, model_type: str, role: str) -> str:
    """The text of the token with this role, or "" if there is none."""
    if f"{role}_token" in options.nulls:
        return ""
    usual = next((tokens for family, tokens in _USUAL.items() if model_type.startswith(family)), {})
    if options.text("tokenizer_class", "").startswith(_WITHOUT_DEFAULTS):
        usual = {}
    return options.token(role, usual.get(role, ""))


def mask_id(tokenizer: Tokenizer, options: Options) -> int | None:
    ids = (_id_of(tokenizer, text) for text in (options.token("mask", "[MASK]"), "<mask>"))
    return next((number for number in ids if number is not None), None)


def decode_with_special(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """The text of generated ids, with the special tokens that `decode` leaves out."""
    text, pieces = tokenizer.decode(ids), tokenizer.pieces(ids)
    for place, piece in reversed(list(enumerate(pieces))):
        if not tokenizer.decode([ids[place]]) and piece.strip("▁") and not piece.startswith("<0x"):  # Not a space.
            start = len(tokenizer.decode(ids[:place]))
            text = text[:start] + piece + text[start:]
    return text


def _id_of(tokenizer: Tokenizer, text: str) -> int | None:
    with contextlib.suppress(InputError):  # A model may embed fewer tokens than its tokenizer has.
        (ids,) = tokenizer.encode([text])
        if text and text in (pieces := [piece.strip() for piece in tokenizer.pieces(ids)]):
            return ids[pieces.index(text)]
    return None
