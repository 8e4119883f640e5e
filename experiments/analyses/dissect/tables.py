"""From a measurement's sums to its tables, and to the differences between models."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from geomjax.anisotropy import vector_names
from geomjax.errors import InputError

from ....stats import FromSums, adjust_p_values, bootstrap
from ...estimates.estimate import NO_UNITS, estimate, make_sums
from ...estimates.frames import ENDS
from .encoder import TERMS
from .measuring import Measurement, too_few_tokens

_KEYS = ["measure", "layer", "term"]
_ORDER = {name: place for place, name in enumerate(("importance", "linearity", "anisotropy", *vector_names(TERMS)))}
_UNITS = {"importance": "sentences", "linearity": "sentences", "anisotropy": "pairs of sentences"}
_ROUNDING = 1e-6
_CHANGE = FromSums(lambda a, m, b, n: a / m - b / n, ["total", "weight", "total_before", "weight_before"])


def sums_of(measurement: Measurement, name: str) -> pd.DataFrame:
    rows = _in_order(measurement.sums.loc[measurement.sums["measure"] == name])
    if rows.empty:
        raise InputError(f"{name} is undefined on these sentences. Check that they hold words.")
    return make_sums(rows.drop(columns="measure"), _UNITS[name], table=name)


def all_sums(measurement: Measurement) -> list[pd.DataFrame]:
    layers = measurement.layers
    rows = {"layer": layers["layer"], "unit": NO_UNITS, "weight": 1}
    ranks = [make_sums(rows | {"total": layers[name]}, "", metric=name, table="rank") for name in ("rank", "rank_99")]
    measured = [name for name in _UNITS if name != "linearity" or not too_few_tokens(measurement.facts)]
    return [*(sums_of(measurement, name) for name in measured), *ranks]


def estimates(measurement: Measurement, name: str, seed: int) -> pd.DataFrame:
    table = estimate(sums_of(measurement, name), seed=seed, by_label=True)
    return table.loc[:, ["layer", "term", *ENDS, "n_units", "note", "generalises_over"]]


def linearity_table(measurement: Measurement, seed: int) -> pd.DataFrame:
    if note := too_few_tokens(measurement.facts):
        empty = dict.fromkeys(ENDS, np.nan) | {"n_units": 0, "note": note, "generalises_over": ""}
        return measurement.layers.loc[1:, ["layer", "fitted"]].assign(**empty).reset_index(drop=True)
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
    columns = ["model", "baseline", *_KEYS, *ENDS, "p", "p_adjusted", "n_units", "note", "generalises_over"]
    return table.assign(baseline=baseline).loc[:, columns]


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(
        _KEYS, key=lambda x: x if x.name == "layer" else x.map(_ORDER), kind="stable", ignore_index=True
    )
