"""What a model holds at a site, or gives as logits, for the texts of a Python call."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

from geomjax.errors import InputError
from geomjax.interventions import Replace, read
from geomjax.models import Batch, Intervention, Transformer

from ....checkpoints.bundle import Checkpoint
from ...harness.inference import Inference
from ...harness.language_model import as_trained
from .preparing import tokenize
from .request import Request
from .texts import batch_of, check_intervention, sentences_of

LOGITS = "logits"  # In place of a site.


def read_texts(
    checkpoint: Checkpoint, text: Any, target: Any, site: str, stack: str | None, intervention: Intervention | None
) -> Iterator[np.ndarray]:
    """For each text, an array whose last axis but one is its tokens."""
    request = Request.of(checkpoint.model.config, "sublayer", stack=stack, logits=site == LOGITS)
    if request.has_source and target is None:
        raise InputError("an encoder-decoder's decoder needs a target. Give one, such as what model.translate returns.")
    inference = Inference(checkpoint)
    for sentence in tokenize(checkpoint, request, sentences_of(request, text, target)):
        check_intervention(request, sentence, intervention)
        batch, shared = batch_of(checkpoint, request, sentence), (as_trained(checkpoint, intervention),)
        (values,) = inference.run(_read, batch, static=(site, stack), shared=shared)
        keys = {"weights": len(sentence.ids), "cross_weights": len(sentence.source_ids or ())}.get(site)
        yield values[..., : len(sentence.ids), :keys].copy()


def mean_at(checkpoint: Checkpoint, text: Any, target: Any, where: Replace) -> np.ndarray:
    """The mean at a site, by layer and head, over the tokens at its positions."""
    if where.site.endswith("weights"):
        raise InputError("attention's weights have no mean over texts. Ablate the heads' outputs, at the site heads.")
    total, tokens = 0, 0
    for values in read_texts(checkpoint, text, target, where.site, where.stack, None):
        where.check_text(values.shape[-2], None)
        chosen = values if where.positions is None else values[..., np.unique(where.positions % values.shape[-2]), :]
        total, tokens = total + chosen.sum(-2, np.float64), tokens + chosen.shape[-2]
    if not tokens:
        raise InputError("mean_of is empty. Give the texts to take the mean over.")
    return np.asarray(total / tokens, checkpoint.dtype)


def _read(model: Transformer, site: str, stack: str | None, params: Any, intervention: Any, batch: Batch) -> Any:
    if site == LOGITS:
        output: Any = model.apply(params, batch, intervention=intervention)
        return output.logits
    return jnp.swapaxes(read(model, params, batch, site, stack=stack, intervention=intervention), 0, 1)
