"""The texts of a Python call, as checked sentences of ids."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from geomjax.errors import InputError
from geomjax.models import Batch, Intervention, Tokens, TransformerConfig
from geomjax.models.sites import chain

from ....checkpoints.bundle import Checkpoint
from ..batching import decoder_input, padded_length
from .request import Request, Sentence


def sentences_of(request: Request, text: Any, target: Any) -> list[Sentence]:
    is_pair = target is not None and request.config.classifier is not None
    if target is not None and not request.has_source and not is_pair:
        raise InputError("only the decoder of an encoder-decoder reads a target. Leave it out.")
    texts = texts_of("text", text)
    targets = [""] * len(texts) if target is None else texts_of("target", target)
    if len(targets) != len(texts):
        raise InputError(f"there are {len(texts)} texts, but {len(targets)} targets. Give one for each.")
    return [
        Sentence(
            where="the text" if isinstance(text, str) else f"text {number}",
            number=number,
            text=one_target if request.has_source else one_text,
            source=one_text if request.has_source else None,
            second=one_target if is_pair else None,
        )
        for number, (one_text, one_target) in enumerate(zip(texts, targets, strict=True))
    ]


def check_intervention(request: Request, sentence: Sentence, intervention: Intervention | None) -> None:
    """Refuses one that names a position which the sentence lacks, and so would quietly change nothing."""
    if intervention is None:
        return
    _check_type(intervention)
    if request.has_source and not sentence.ids:
        raise InputError("give a target: the model's own translation would be made without the intervention.")
    source_length = len(sentence.source_ids) if sentence.source_ids else None
    for step in chain(intervention).steps:
        request.config.stack(step.stack)
        if (step.stack or request.config.last_stack) == request.stack:
            step.check_text(len(sentence.ids), source_length)
        elif source_length is not None:
            step.check_text(source_length, None)
        else:
            raise InputError("the intervention acts on the decoder. For the encoder, make it with stack='encoder'.")


class Sizes(NamedTuple):
    """The arguments of `Intervention.while_writing`."""

    prompt: int
    longest: int
    source_length: int | None


def forms_of(config: TransformerConfig, intervention: Any, sizes: Sequence[Sizes]) -> Iterator[tuple[Any, list[int]]]:
    """Each form that it takes while these texts are written, with their numbers. It is checked against all at once."""
    _check_type(intervention)
    steps, forms = chain(intervention).steps, {}

    def form_of(step: Intervention, of_text: Sizes) -> Intervention:
        step.within(step.stack or config.last_stack, config)
        if step.stack != "encoder":
            return step.while_writing(*of_text)
        step.check_text(of_text.source_length or 0, None)
        return step

    keys = {}
    for of_text in dict.fromkeys(sizes):
        own = [form_of(step, of_text) for step in steps]
        keys[of_text] = key = None if all(new is old for new, old in zip(own, steps, strict=True)) else of_text
        forms[key] = (chain(*own) if own else None, [])
    for number, of_text in enumerate(sizes):
        forms[keys[of_text]][1].append(number)
    return iter(forms.values())


def _check_type(intervention: Any) -> None:
    if not isinstance(intervention, Intervention | None):
        raise InputError(f"an intervention is a geomjax.models.Intervention, not a {type(intervention).__name__}.")


def batch_of(checkpoint: Checkpoint, request: Request, sentence: Sentence) -> Batch:
    """One row, padded so that texts of like length share a compiled program."""

    def row(ids: Any) -> Tokens:
        return Tokens.pad([ids], (1, padded_length(len(ids))))

    if sentence.types:
        return Batch(row(sentence.ids)._replace(types=row(sentence.types).ids))
    if request.has_source:
        return Batch(row(decoder_input(checkpoint, sentence.ids)), row(sentence.source_ids))
    return Batch(Tokens.pad([], (1, 1)), row(sentence.ids)) if request.is_source else Batch(row(sentence.ids))


def texts_of(name: str, given: Any) -> list[str]:
    texts: Any = [given] if isinstance(given, str | bytes) or not np.iterable(given) else list(given)
    for number, text in enumerate(texts):
        if not isinstance(text, str) or not text:
            where = f"the {name}" if text is given else f"{name} {number}"
            raise InputError(f"{where} is {text!r}. Give a string that is not empty, or a list of them.")
    return texts
