"""From a measurement's sums to its tables, and to the differences between models."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from geomjax.anisotropy import vector_names
from geomjax.errors import InputError

from ...estimates.differences import with_adjusted_p
from ...estimates.estimate import NO_UNITS, estimate, estimate_statistic, make_sums
from ...estimates.frames import ENDS
from .encoder import TERMS
from .measuring import Measurement, too_few_tokens

_KEYS = ["measure", "layer", "term"]
_ORDER = {name: place for place, name in enumerate(("importance", "linearity", "anisotropy", *vector_names(TERMS)))}
_UNITS = {"importance": "sentences", "linearity": "sentences", "anisotropy": "pairs of sentences"}
_ROUNDING = 1e-6
_PAIRED = ["total", "weight", "total_before", "weight_before"]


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
    """Each later model less the first, paired by unit."""
    (baseline, before), *later = measurements.items()
    rows = []
    for model, after in later:
        paired = _in_order(after.sums.merge(before.sums, on=[*_KEYS, "unit"], suffixes=("", "_before")))
        for _, units in paired.groupby(_KEYS, sort=False):
            change = estimate_statistic(_change, units[_PAIRED].to_numpy(float), ["sentence"], seed=seed)
            rows.append({"model": model, "baseline": baseline, **units.iloc[0][_KEYS], **change})
    table = pd.DataFrame(rows)
    # Rounding differs alike in every sentence, so it would pass for a significant change.
    rounding = (table[["low", "high"]].abs() < _ROUNDING).all(axis=1)
    table.loc[rounding, ["p", "note"]] = np.nan, "no more than rounding"
    columns = ["model", "baseline", *_KEYS, *ENDS, "p", "p_adjusted", "n_units", "note", "generalises_over"]
    return with_adjusted_p(table).loc[:, columns]


def _change(sums: np.ndarray) -> np.ndarray:
    total, weight, total_before, weight_before = sums.T
    return total / weight - total_before / weight_before


def _in_order(table: pd.DataFrame) -> pd.DataFrame:
    return table.sort_values(
        _KEYS, key=lambda x: x if x.name == "layer" else x.map(_ORDER), kind="stable", ignore_index=True
    )
