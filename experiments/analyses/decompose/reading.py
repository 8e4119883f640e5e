"""The command's input: a sentence a line, or a source and its target with a tab between them."""

import itertools
from collections.abc import Iterator

from geomjax.errors import InputError

from ...data.text import read_lines
from .request import Request, Sentence

WINDOW = 2048  # Sentences that are held, and sorted by length, at a time.


def choose_decoding(path: str, request: Request, asked: str | None) -> str | None:
    """`forced` or `beam` for a decoder with an encoder: by default, forced if the first line has a target."""
    if not request.has_source:
        if asked == "beam":
            raise InputError("--decoding=beam is for the decoder of an encoder-decoder. Leave it out.")
        return None
    first = next((text for _, text in read_lines(path) if text.strip()), "")
    return asked or ("forced" if len(_fields(first)) > 1 else "beam")


def read_windows(path: str, request: Request, decoding: str | None, *, chosen: bool) -> Iterator[list[Sentence]]:
    """Sentences not yet tokenized. Unless the decoding was `chosen`, every line must be like the first."""
    lines = ((line, text) for line, text in read_lines(path) if text.strip())
    sentences = (
        _parse(Sentence(where=f"{path}, line {line}", number=number, line=line, text=text), request, decoding, chosen)
        for number, (line, text) in enumerate(lines)
    )
    while window := list(itertools.islice(sentences, WINDOW)):
        yield window


def _parse(raw: Sentence, request: Request, decoding: str | None, chosen: bool) -> Sentence:
    if not request.config.is_encoder_decoder:
        return raw
    source, *targets = _fields(raw.text)
    if len(targets) > 1:
        raise InputError(
            f"{raw.where} has {len(targets) + 1} tab-separated fields. Keep only the source and its target."
        )
    if not source.strip():
        raise InputError(f"{raw.where} has no source before its tab. Fill it in, or remove the line.")
    if decoding == "forced" and not targets:
        raise InputError(
            f"{raw.where} has no target. Add a tab and the target, or pass --decoding=beam to use the "
            "model's own translations."
        )
    if decoding == "beam" and targets and not chosen:
        raise InputError(
            f"{raw.where} has a target, but the first sentence has none. Give each a target, or pass "
            "--decoding=beam to use the model's own translations."
        )
    if request.is_source:
        return raw.replace(text=source)
    return raw.replace(source=source, text=targets[0] if decoding == "forced" else "")


def _fields(text: str) -> list[str]:
    """Without the empty ones that spreadsheets leave at the end."""
    fields = text.split("\t")
    while len(fields) > 1 and not fields[-1].strip():
        fields.pop()
    return fields
