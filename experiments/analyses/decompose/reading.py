"""The command's input: texts, or for an encoder-decoder sources that may have targets."""

import itertools
from collections.abc import Iterator

from geomjax.errors import InputError

from ...data.corpus import CorpusFile, Pair
from ...inference.terms.request import Request, Sentence

WINDOW = 2048  # Sentences that are held, and sorted by length, at a time.


def choose_decoding(file: CorpusFile, request: Request, asked: str | None) -> str | None:
    """`forced` or `beam` for a decoder with an encoder: by default, forced if the first line has a target."""
    if not request.has_source:
        if asked == "beam":
            raise InputError("--decoding=beam is for the decoder of an encoder-decoder. Leave it out.")
        return None
    first = next(_pairs(file), None)
    return asked or ("forced" if first and first.target else "beam")


def read_windows(file: CorpusFile, request: Request, decoding: str | None, *, chosen: bool) -> Iterator[list[Sentence]]:
    """Sentences not yet tokenized. Unless the decoding was `chosen`, every line must be like the first."""
    if request.config.is_encoder_decoder:
        sentences = (_of_pair(file, *numbered, request, decoding, chosen) for numbered in enumerate(_pairs(file)))
    else:
        texts = ((line, text) for line, text in file.texts() if text.strip())
        sentences = (
            Sentence(where=f"{file}, line {line}", number=number, line=line, text=text)
            for number, (line, text) in enumerate(texts)
        )
    while window := list(itertools.islice(sentences, WINDOW)):
        yield window


def _pairs(file: CorpusFile) -> Iterator[Pair]:
    return (pair for pair in file.pairs(need_targets=False) if pair.source or pair.target)


def _of_pair(
    file: CorpusFile, number: int, pair: Pair, request: Request, decoding: str | None, chosen: bool
) -> Sentence:
    where = f"{file}, line {pair.line}"
    if not pair.source:
        raise InputError(f"{where} has no source. Fill it in, or remove the line.")
    if decoding == "forced" and not pair.target:
        raise InputError(f"{where} has no target. Add it, or pass --decoding=beam to use the model's own translations.")
    if decoding == "beam" and pair.target and not chosen:
        raise InputError(
            f"{where} has a target, but the first sentence has none. Give each a target, or pass "
            "--decoding=beam to use the model's own translations."
        )
    sentence = Sentence(where=where, number=number, line=pair.line, text=pair.source)
    if request.is_source:
        return sentence
    return sentence.replace(source=pair.source, text=pair.target if decoding == "forced" else "")
