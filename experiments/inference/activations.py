"""What a model holds at a site, or gives as logits, for the texts of a Python call."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geomjax.errors import InputError
from geomjax.interventions import SITES, read
from geomjax.models import Batch, Intervention, Transformer

from ...checkpoints.bundle import Checkpoint
from .batching import padded_length, power_of_two_from
from .loop import Inference, computing, is_traced
from .terms.preparing import tokenize
from .terms.request import Request, Sentence
from .terms.texts import batch_of, check_intervention, sentences_of

LOGITS = "logits"  # In place of a site.
_TOKENS_AT_ONCE = 512  # Each may have a logit for the whole vocabulary.


def read_texts(
    checkpoint: Checkpoint, text: Any, target: Any, site: str, stack: str | None, intervention: Intervention | None
) -> Iterator[np.ndarray]:
    """For each text, an array whose last axis but one is its tokens."""
    request = Request.of(checkpoint.model.config, "sublayer", stack=stack, logits=site == LOGITS)
    return read_sentences(checkpoint, request, whole_sentences(checkpoint, request, text, target), site, intervention)


def whole_sentences(checkpoint: Checkpoint, request: Request, text: Any, target: Any) -> list[Sentence]:
    if request.has_source and target is None:
        raise InputError("an encoder-decoder's decoder needs a target. Give one, such as what model.translate returns.")
    return tokenize(checkpoint, request, sentences_of(request, text, target))


def read_sentences(
    checkpoint: Checkpoint,
    request: Request,
    sentences: Sequence[Sentence],
    site: str,
    intervention: Intervention | None,
) -> Iterator[np.ndarray]:
    """Under `jax.grad` or `jit` the arrays are JAX's, and are computed on one device."""
    for sentence in sentences:
        check_intervention(request, sentence, intervention)
    inference, classifier = Inference(checkpoint), request.config.classifier
    for some, rows in _neighbours(sentences):
        each = [batch_of(checkpoint, request, one) for one in some]
        batch = jax.tree.map(_stacked, *each, *each[:1] * (rows - len(each)))
        if is_traced(checkpoint.params, intervention):
            with computing(checkpoint):
                found = _compiled(checkpoint.model, site, request.stack, checkpoint.params, intervention, batch)
        else:
            found = inference.run(_read, batch, static=(site, request.stack), shared=(intervention,))
        for sentence, values in zip(some, found, strict=False):
            length, source_length = len(sentence.ids), len(sentence.source_ids or ())
            keys = {"weights": length, "cross_weights": source_length}.get(site)
            if site == LOGITS and classifier and classifier.reads != "each":
                yield values[0].copy()
            else:
                yield values[
                    ..., : source_length if site != LOGITS and SITES[site].is_of_source else length, :keys
                ].copy()


def _neighbours(sentences: Sequence[Sentence]) -> Iterator[tuple[Sequence[Sentence], int]]:
    """Batches of consecutive sentences, each with its number of rows, which depends only on its width."""
    first = 0
    while first < len(sentences):
        count, rows = 0, power_of_two_from(len(sentences))
        for one in sentences[first : first + rows]:
            fitting = min(rows, max(_TOKENS_AT_ONCE // padded_length(one.longer_side), 1))
            if fitting <= count:
                break
            count, rows = count + 1, fitting
        yield sentences[first : first + count], rows
        first += count


def _stacked(*rows_1T: np.ndarray) -> np.ndarray:
    width = max(row.shape[1] for row in rows_1T)
    return np.concatenate([np.pad(row, [(0, 0), (0, width - row.shape[1])]) for row in rows_1T])


def _read(model: Transformer, site: str, stack: str | None, params: Any, intervention: Any, batch: Batch) -> Any:
    if site == LOGITS:
        output: Any = model.apply(params, batch, intervention=intervention)
        return output.logits
    return jnp.swapaxes(read(model, params, batch, site, stack=stack, intervention=intervention), 0, 1)


_compiled: Any = jax.jit(_read, static_argnums=(0, 1, 2))
