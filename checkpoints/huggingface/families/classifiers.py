"""The heads that transformers puts on each family to classify sentences or tokens."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from geomjax.errors import InputError
from geomjax.models import ClassifierConfig, TransformerConfig

from ..plan import Conversion, Table
from ..settings import Settings

ARCHITECTURES = {"ForSequenceClassification": False, "ForTokenClassification": True}  # And whether it is per token.
POOLER = "pooler.dense"

# The layers of a sentence's head, by family. A decoder has one, "score".
_ENCODERS = {
    "bert": (POOLER, "classifier"),
    "roberta": ("classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("classifier.dense", "classifier.out_proj"),
    "distilbert": ("pre_classifier", "classifier"),
}


def classifier_of(
    config: TransformerConfig, settings: Settings, labels: Sequence[str], per_token: bool
) -> ClassifierConfig:
    """The head of the family that `settings` name. Any other encoder gets BERT's, and any other decoder Llama's."""
    family, fields = settings.text("model_type", ""), dict[str, Any](labels=tuple(labels))
    if family == "distilbert":
        fields["dropout"] = None if per_token else settings.number("seq_classif_dropout", 0.2)
    elif "classifier_dropout" in settings:
        fields["dropout"] = settings.number("classifier_dropout")
    elif config.decoder:
        fields["dropout"] = settings.number("hidden_dropout", 0.1)
    if per_token:
        return ClassifierConfig(reads="each", bias=settings.flag("token_classification_bias", True), **fields)
    if config.decoder:
        pad_id = settings.with_defaults(**settings.section("text_config").values).values.get("pad_token_id")
        return ClassifierConfig(labels=tuple(labels), reads="last", bias=False, dropout=0.0, pad_id=pad_id)
    hidden = "relu" if family == "distilbert" else "tanh"
    return ClassifierConfig(reads="first", hidden=hidden, drops_input="roberta" in family, **fields)


def with_classifier(plan: Conversion, settings: Settings, per_token: bool) -> Conversion:
    """The plan of a model that was saved with such a head. That of an encoder-decoder stays set aside."""
    family = settings.text("model_type")
    if plan.config.encoder and family not in _ENCODERS:
        return plan
    labels = _labels(settings)
    is_one_of = settings.text("problem_type", "single_label_classification") == "single_label_classification"
    classifier = classifier_of(plan.config, settings, labels, per_token)
    classifier = dataclasses.replace(classifier, softmax=is_one_of and len(labels) > 1)
    if per_token:
        table: Table = {"classifier/output": "classifier" if family in (*_ENCODERS, "gpt2", "gpt_neox") else "score"}
    elif family in _ENCODERS:
        table = dict(zip(["classifier/hidden", "classifier/output"], _ENCODERS[family], strict=True))
    else:
        table = {"classifier/output": "score"}
    config = dataclasses.replace(plan.config, classifier=classifier)
    return dataclasses.replace(plan, config=config, table=plan.table | table)


def _labels(settings: Settings) -> list[str]:
    named = {str(number): str(label) for number, label in settings.section("id2label").values.items()}
    if not named:
        return [f"LABEL_{number}" for number in range(settings.integer("num_labels", 2))]
    numbers = [str(number) for number in range(len(named))]
    if set(named) != set(numbers):
        raise InputError(f"id2label in {settings.file} should number its labels from 0 to {len(named) - 1}.")
    return [named[number] for number in numbers]
