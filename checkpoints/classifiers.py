"""Gives a trained encoder or decoder a new head, to be fine-tuned as a classifier."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax

from geomjax.errors import InputError
from geomjax.models.head import new_classifier

from .bundle import Checkpoint
from .huggingface.families.classifiers import classifier_of
from .huggingface.settings import Settings

Loaded = TypeVar("Loaded", bound=Checkpoint)


def with_labels(checkpoint: Loaded, labels: Sequence[str], *, per_token: bool = False, seed: int = 0) -> Loaded:
    """The model with its family's classifier in place of its head. A trained layer below the last one is kept."""
    config, names = checkpoint.model.config, [] if isinstance(labels, str) else [str(label) for label in labels]
    if len(set(names)) < max(len(names), 2):
        raise InputError(f"a classifier needs a list of two labels or more, each given once, not {labels!r}.")
    if config.is_encoder_decoder:
        raise InputError("an encoder-decoder cannot be given labels. Choose an encoder or a decoder, such as BERT.")
    classifier = classifier_of(config, checkpoint.settings or Settings({}), names, per_token)
    if classifier.pad_id is not None:  # It may be a text's own last token, and no batch here is padded with it.
        classifier = dataclasses.replace(classifier, pad_id=None)
    weights = dict(checkpoint.params["params"])
    was_drawn = "classifier/hidden" in checkpoint.untrained
    hidden = None if was_drawn else weights.get("classifier", {}).get("hidden", checkpoint.pooler)
    kept = {"hidden": hidden} if hidden and classifier.hidden else {}
    drawn = new_classifier(classifier, config.stack(), jax.random.key(seed), checkpoint.dtype)
    weights.pop("head", None)
    return dataclasses.replace(
        checkpoint,
        model=checkpoint.model.clone(config=dataclasses.replace(config, head=None, classifier=classifier)),
        params={**checkpoint.params, "params": weights | {"classifier": drawn | kept}},
        untrained=tuple(f"classifier/{name}" for name in drawn if name not in kept),
    )
