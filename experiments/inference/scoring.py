"""The log-probabilities of the texts of a Python call."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.special
from jaxtyping import Float

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint
from .activations import LOGITS, read_sentences, whole_sentences
from .batching import Ids, check_fits
from .language_model import encode_open
from .loop import is_traced
from .terms.request import Request, Sentence
from .terms.texts import Sizes, forms_of, sentences_of, texts_of


def log_probabilities(checkpoint: Checkpoint, text: Any, target: Any, intervention: Any) -> list[Float[Any, " N"]]:
    """For each text, those of the tokens that are scored."""
    config = checkpoint.model.config
    if config.decoder is None or config.head is None:
        raise InputError("only a model that writes gives a text a probability. For this one, use model.logits.")
    request = Request.of(config, "sublayer", logits=True)
    if target is not None and not request.has_source:
        return _of_continuations(checkpoint, request, text, texts_of("target", target), intervention)
    sentences, skipped = whole_sentences(checkpoint, request, text, target), int(not request.has_source)
    for one in sentences:
        if len(one.ids) == skipped:
            raise InputError(f"{one.where} is one token, which nothing predicts. Give it as the target of a text.")
    found = zip(sentences, read_sentences(checkpoint, request, sentences, LOGITS, intervention), strict=True)
    return [_chosen(logits_TV[: len(one.ids) - skipped], one.ids[skipped:]) for one, logits_TV in found]


def given_ids(
    checkpoint: Checkpoint, sentences: Sequence[Sentence], targets: Sequence[str]
) -> tuple[list[list[int]], list[list[int]]]:
    """The ids of each prompt, and of that prompt with its continuation."""
    if len(targets) != len(sentences):
        raise InputError(f"there are {len(sentences)} texts, but {len(targets)} targets. Give one for each.")
    prompts = encode_open(checkpoint, [one.text for one in sentences])
    wholes = encode_open(checkpoint, [one.text + more for one, more in zip(sentences, targets, strict=True)])
    for one, prompt, whole in zip(sentences, prompts, wholes, strict=True):
        if not 0 < len(prompt) < len(whole) or whole[: len(prompt)] != prompt:
            raise InputError(
                f"{one.where} and its target meet inside a token. Move the split, with any space in the target."
            )
        check_fits(whole[:-1], checkpoint.model.config.stack(), f"{one.where} with its target")
    return prompts, wholes


def _of_continuations(
    checkpoint: Checkpoint, request: Request, text: Any, targets: list[str], intervention: Any
) -> list[Any]:
    """The intervention acts as it would if the model wrote the target."""
    sentences = sentences_of(request, text, None)
    prompts, wholes = given_ids(checkpoint, sentences, targets)
    sizes = [Sizes(len(prompt), len(whole) - 1, None) for prompt, whole in zip(prompts, wholes, strict=True)]
    found = {}
    for edit, numbers in forms_of(request.config, intervention, sizes):
        read = [sentences[n].replace(ids=tuple(wholes[n][:-1])) for n in numbers]
        for n, logits_TV in zip(numbers, read_sentences(checkpoint, request, read, LOGITS, edit), strict=True):
            found[n] = _chosen(logits_TV[len(prompts[n]) - 1 :], wholes[n][len(prompts[n]) :])
    return [found[number] for number in range(len(sentences))]


def _chosen(logits_NV: Any, ids: Ids) -> Float[Any, " N"]:
    log_softmax = jax.nn.log_softmax if is_traced(logits_NV) else scipy.special.log_softmax
    return log_softmax(logits_NV, -1)[np.arange(len(ids)), np.array(ids)]
