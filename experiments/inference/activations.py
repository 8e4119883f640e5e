"""What a model holds at a site, or gives as logits, for the texts of a Python call."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from geomjax.errors import InputError
from geomjax.interventions import SITES, read
from geomjax.models import Batch, Intervention, Transformer

from ...checkpoints.bundle import Checkpoint
from .loop import Inference
from .terms.preparing import tokenize
from .terms.request import Request
from .terms.texts import batch_of, check_intervention, sentences_of

LOGITS = "logits"  # In place of a site.


def read_texts(
    checkpoint: Checkpoint, text: Any, target: Any, site: str, stack: str | None, intervention: Intervention | None
) -> Iterator[np.ndarray]:
    """For each text, an array whose last axis but one is its tokens."""
    request = Request.of(checkpoint.model.config, "sublayer", stack=stack, logits=site == LOGITS)
    if request.has_source and target is None:
        raise InputError("an encoder-decoder's decoder needs a target. Give one, such as what model.translate returns.")
    inference, classifier = Inference(checkpoint), checkpoint.model.config.classifier
    for sentence in tokenize(checkpoint, request, sentences_of(request, text, target)):
        check_intervention(request, sentence, intervention)
        batch, shared = batch_of(checkpoint, request, sentence), (intervention,)
        (values,) = inference.run(_read, batch, static=(site, stack), shared=shared)
        keys = {"weights": len(sentence.ids), "cross_weights": len(sentence.source_ids or ())}.get(site)
        if site == LOGITS and classifier and classifier.reads != "each":
            yield values[0].copy()
            continue
        is_of_source = site != LOGITS and SITES[site].is_of_source
        yield values[..., : len(sentence.source_ids or () if is_of_source else sentence.ids), :keys].copy()


def _read(model: Transformer, site: str, stack: str | None, params: Any, intervention: Any, batch: Batch) -> Any:
    if site == LOGITS:
        output: Any = model.apply(params, batch, intervention=intervention)
        return output.logits
    return jnp.swapaxes(read(model, params, batch, site, stack=stack, intervention=intervention), 0, 1)
