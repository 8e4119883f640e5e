"""Importance, linearity, rank and anisotropy by layer, and their differences between models.

The functions share one cached pass of the encoder, so that asking a second question of the same text is quick.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

import numpy as np
import pandas as pd

from geomjax.anisotropy import vector_names
from geomjax.errors import InputError

from ...stats import FromSums, adjust_p_values, bootstrap
from ..decomposing.model import ModelLike
from ..options import checked
from .corpora import Sentence, Text, read_text
from .encoder import TERMS, Encoder
from .measuring import Measurement, measure
from .options import Dissecting
from .splits import sample

_KEYS = ["measure", "layer", "term"]
_ORDER = {name: place for place, name in enumerate(("importance", "linearity", "anisotropy", *vector_names(TERMS)))}
_ROUNDING = 1e-6
_RATIO = FromSums(np.divide, ["total", "weight"])
_CHANGE = FromSums(lambda a, m, b, n: a / m - b / n, ["total", "weight", "total_before", "weight_before"])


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
    rest. The arguments are those of `importance`.
    """
    return linearity_table(_measured(model, text, options), _chosen(options).seed)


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
    chosen = _chosen(options)
    sentences = choose_sentences(text, chosen)
    encoders = {name: Encoder.of(model, chosen.batch_size) for name, model in named.items()}
    return differences(measure_all(encoders, sentences), chosen.seed)


def choose_sentences(text: Text, options: Dissecting) -> list[Sentence]:
    return sample(read_text(text, running=options.running_text), options.sentences, options.seed)


def measure_all(encoders: Mapping[str, Encoder], sentences: Sequence[Sentence]) -> dict[str, Measurement]:
    """Refuses what it can before any model has run."""
    depths = {name: encoder.stack.layers for name, encoder in encoders.items()}
    if len(set(depths.values())) > 1:
        listed = ", ".join(f"{name} has {depth}" for name, depth in depths.items())
        raise InputError(f"layers cannot be paired: {listed}. Compare models of one depth, or dissect each alone.")
    for encoder in encoders.values():
        encoder.tokenize(sentences)
    return {name: measure(encoder, sentences) for name, encoder in encoders.items()}


def estimates(measurement: Measurement, name: str, seed: int) -> pd.DataFrame:
    rows = measurement.sums.loc[measurement.sums["measure"] == name]
    if rows.empty:
        raise InputError(f"{name} is undefined on these sentences. Check that they hold words.")
    table = _in_order(bootstrap(rows, statistic=_RATIO, sentence="unit", by=_KEYS, seed=seed))
    return table.loc[:, ["layer", "term", "estimate", "low", "high", "n_units", "note"]]


def linearity_table(measurement: Measurement, seed: int) -> pd.DataFrame:
    held_out = estimates(measurement, "linearity", seed).drop(columns="term")
    return measurement.layers.loc[:, ["layer", "fitted"]].merge(held_out)


def rank_table(measurement: Measurement) -> pd.DataFrame:
    return measurement.layers.drop(columns="fitted")


def differences(measurements: Mapping[str, Measurement], seed: int) -> pd.DataFrame:
    (baseline, before), *later = measurements.items()
    paired = [
        after.sums.merge(before.sums, on=[*_KEYS, "unit"], suffixes=("", "_before")).assign(model=name)
        for name, after in later
    ]
    table = bootstrap(pd.concat(paired), statistic=_CHANGE, sentence="unit", by=["model", *_KEYS], seed=seed)
    table = pd.concat([_in_order(table.loc[table["model"] == name]) for name, _ in later], ignore_index=True)
    # Rounding differs alike in every sentence, so it would pass for a significant change.
    rounding = (table[["low", "high"]].abs() < _ROUNDING).all(axis=1)
    table.loc[rounding, ["p", "note"]] = np.nan, "no more than rounding"
    table = adjust_p_values(table.drop(columns="p_adjusted"))
    columns = ["model", "baseline", *_KEYS, "estimate", "low", "high", "p", "p_adjusted", "n_units", "note"]
    return table.assign(baseline=baseline).loc[:, columns]


def _chosen(options: _Options) -> Dissecting:
    return Dissecting(**checked(Dissecting, options, _Options.__annotations__))


def _measured(model: ModelLike, text: Text, options: _Options) -> Measurement:
    chosen = _chosen(options)
    sentences = choose_sentences(text, chosen)
    return measure(Encoder.of(model, chosen.batch_size), sentences)


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(_KEYS, key=lambda x: x if x.name == "layer" else x.map(_ORDER), ignore_index=True)
