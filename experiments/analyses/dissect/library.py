"""The Python interface: importance, linearity, rank and anisotropy by layer, and their differences between models.

Each function runs the encoder over the text. `geomjax.analyse("dissect", ...)` gives all the tables from one pass.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import pandas as pd

from geomjax.errors import InputError

from ...data.sentences import Text
from ...inference.model import Model, ModelLike
from ...options import from_keywords
from .measuring import Measurement, choose_sentences, measure, tokenize_for, too_few_tokens
from .options import DissectOptions
from .tables import differences, estimates, linearity_table, rank_table


class _Options(TypedDict, total=False):
    sentences: int
    running_text: bool
    seed: int
    batch_size: int


def importance(model: ModelLike, text: Text, **options: Unpack[_Options]) -> pd.DataFrame:
    """The mean of z·e / ‖e‖² over all tokens, by layer and term, with 95% intervals over sentences.

    Args:
        model: What `geomjax.load` returns, or a name or folder for it to load.
        text: A file with a sentence a line, or a list of sentences.
        **options: `sentences`, `running_text`, `seed` and `batch_size`, as in `geomjax dissect --help`.
    """
    return estimates(_measured(model, text, options), "importance", _chosen(options).seed)


def linearity(model: ModelLike, text: Text, **options: Unpack[_Options]) -> pd.DataFrame:
    """The r² of a linear map from each feed-forward layer's standardised inputs to its standardised outputs.

    `fitted` is on the four fifths of the sentences that it was fitted to. `estimate` and its interval are on the
    rest. Too few tokens for a fit are refused. The arguments are those of `importance`.
    """
    measurement = _measured(model, text, options)
    if shortfall := too_few_tokens(measurement.facts):
        raise InputError(shortfall)
    return linearity_table(measurement, _chosen(options).seed)


def bias_rank(model: ModelLike, text: Text, **options: Unpack[_Options]) -> pd.DataFrame:
    """By layer: the `rank` of all tokens' `bias` terms, the `rank_99` directions that hold 99% of their squared
    length, and the `bound` that a post-norm stack sets. The arguments are those of `importance`."""
    return rank_table(_measured(model, text, options))


def anisotropy(model: ModelLike, text: Text, **options: Unpack[_Options]) -> pd.DataFrame:
    """The mean cosine between the tokens of randomly paired sentences, by layer, with intervals over pairs.

    `term` is `embedding`, a term, or `without_` and a term. The arguments are those of `importance`.
    """
    return estimates(_measured(model, text, options), "anisotropy", _chosen(options).seed)


def compare_models(
    models: Mapping[str, ModelLike] | Sequence[str], text: Text, **options: Unpack[_Options]
) -> pd.DataFrame:
    """Each later model's importance, linearity and anisotropy less the first's, paired by sentence.

    `models` is a list of names or folders, or a dict from labels to models. The rest is as in `importance`.
    """
    named = dict(models) if isinstance(models, Mapping) else {name: name for name in models}
    if isinstance(models, str) or len(named) < 2 or not all(isinstance(name, str) for name in named):
        raise InputError("give two or more different models: a list of names, or a dict from labels to models.")
    return differences(_measured_each(named, text, options), _chosen(options).seed)


def _chosen(options: _Options) -> DissectOptions:
    return from_keywords(DissectOptions, options, _Options.__annotations__)


def _measured(model: ModelLike, text: Text, options: _Options) -> Measurement:
    return _measured_each({"": model}, text, options)[""]


def _measured_each(models: Mapping[str, ModelLike], text: Text, options: _Options) -> dict[str, Measurement]:
    chosen = _chosen(options)
    sentences = choose_sentences(text, chosen)
    loaded = {name: Model.of(model).widened() for name, model in models.items()}
    ids = tokenize_for(loaded, sentences)
    return {name: measure(model, ids[name], chosen.batch_size) for name, model in loaded.items()}
