"""What every analysis of a decoder-only model asks of it."""

from collections.abc import Sequence

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint, Tokenizer, added_tokens


def check_language_model(checkpoint: Checkpoint) -> None:
    config = checkpoint.model.config
    if config.encoder is not None or config.head is None:
        kind = "an encoder-decoder" if config.is_encoder_decoder else "an encoder" if config.encoder else "headless"
        kind = "a classifier" if config.classifier else kind
        raise InputError(f"this model is {kind}, and cannot continue a text. Choose a decoder-only one, such as gpt2.")


def encode_open(checkpoint: Checkpoint, texts: Sequence[str]) -> list[list[int]]:
    """Ids of texts that are to be continued, and so have no end token, unless they spell it."""
    tokenizer = checkpoint.tokenizer
    _, closing = added_tokens(tokenizer)
    rows = tokenizer.encode(texts)
    if not closing:
        return rows
    # A text that spells the end token has it still when more follows. A chat is given none, and under + stays a chat.
    longer = tokenizer.encode([text + " a" for text in texts])
    return [
        ids[: -len(closing)] if ids[-len(closing) :] == closing and more[: len(ids)] != ids else ids
        for ids, more in zip(rows, longer, strict=True)
    ]


def decode_after(tokenizer: Tokenizer, prompt: Sequence[int], written: Sequence[int]) -> str:
    """Decodes in context, since SentencePiece drops the space that opens a text."""
    before, whole = tokenizer.decode(prompt), tokenizer.decode([*prompt, *written])
    return whole[len(before) :] if whole.startswith(before) else tokenizer.decode(written)


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """A token's text; for a special token or part of a character, its name."""
    text = tokenizer.decode([token])
    return text if text and "\ufffd" not in text else tokenizer.pieces([token])[0]
