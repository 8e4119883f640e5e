"""From what was measured on each window and question to tidy tables with intervals."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from geomjax.compression.errors import MEASURES, SITES, isotropic_shares

from ...estimates.estimate import ABOUT, estimate, keys_of, make_sums
from ...estimates.frames import ENDS, stacked, where
from ..evaluate.perplexity import independent_units, perplexity_sums, summarise_perplexity
from ..evaluate.tables import by_task, score_sums, scores_table, without_change
from .correlations import FEWEST_MODELS, PARTS, Sums, correlate_parts
from .measuring import POSITIONS

DENSE = "dense"
_OTHER_QUALITIES = {  # The kind of task, its column, and the sign of a change for the worse.
    "accuracy": ("choice", "correct", -1),
    "answer_loss": ("choice", "answer_nll", 1),
    "retrieval": ("retrieval", "correct", -1),
}
_CORRELATION_KEYS = ["quality", "site", "positions", "coefficient", "statistic", "over"]
_CORRELATION_COLUMNS = [*_CORRELATION_KEYS, *ENDS, "p", "n_runs", "n_units", "note"]

Measurements = dict[str, pd.DataFrame]
"""One model's raw results: a table for each kind of task that was asked for, and "errors" unless it is dense."""


class Tables(NamedTuple):
    """The results, each of which is saved as NAME.csv."""

    compression: pd.DataFrame
    scores: pd.DataFrame
    errors: pd.DataFrame
    layers: pd.DataFrame
    correlations: pd.DataFrame


def make_tables(
    dense: Measurements, models: Mapping[str, Measurements], width: int, seed: int
) -> tuple[Tables, list[pd.DataFrame]]:
    """The tables, and the sums behind them."""
    every = {DENSE: dense, **models}
    units = {kind: stacked({name: one[kind] for name, one in every.items()}, "method") for kind in dense}
    scores = score_sums(by_task(units, "method", list(every)), "method")
    scores = scores.sort_values("method", key=_methods_as_given, kind="stable", ignore_index=True)
    of_errors = stacked({name: _mean_sums(one["errors"]) for name, one in models.items()}, "method")
    of_layers = stacked({name: _layer_sums(one["errors"]) for name, one in models.items()}, "method")
    errors = _with_control(of_errors, width, seed)
    quality = pd.DataFrame(
        {"method": name, **summarise_perplexity(one["text"], dense["text"], seed=seed)} for name, one in every.items()
    )
    means = errors.set_index(["positions", "site", "measure", "method"])["estimate"].to_dict()
    for site in SITES:
        for part in PARTS:
            values = [means.get(("all", site, part, name), np.nan) for name in every]
            quality.insert(quality.shape[1] - len(ABOUT), f"{site}_{part}", np.array(values))
    tables = Tables(
        compression=quality,
        scores=scores_table(scores, "method", seed),
        errors=errors,
        layers=_with_control(of_layers, width, seed),
        correlations=_correlations(dense, list(models.values()), seed),
    )
    sums = [perplexity_sums(one["text"], dense["text"], table="compression", method=n) for n, one in models.items()]
    return tables, [*sums, without_change(scores, "method", DENSE), of_errors, of_layers]


def layer_errors(errors: pd.DataFrame, width: int, seed: int) -> pd.DataFrame:
    """The mean errors by site and layer, over all positions."""
    return _with_control(_layer_sums(errors), width, seed)


def _layer_sums(errors: pd.DataFrame) -> pd.DataFrame:
    ratios = {measure: (measure, "tokens") for measure in MEASURES}
    return _ratios(errors.loc[errors["positions"] == "all"], ["site", "layer"], ratios, "layers")


def _mean_sums(errors: pd.DataFrame) -> pd.DataFrame:
    """The sums by positions and site, over all layers. A share is a part's mean over the total's."""
    ratios = {measure: (measure, "tokens") for measure in MEASURES}
    ratios |= {f"{part}_share": (part, "total") for part in ("parallel", "perpendicular")}
    return _ratios(errors, ["positions", "site"], ratios, "errors")


def _sums(errors: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Each measure summed over tokens, beside the count of those."""
    summed = errors.assign(**{measure: errors[measure] * errors["tokens"] for measure in MEASURES})
    return pd.DataFrame(summed.groupby(list(by), sort=False)[[*MEASURES, "tokens"]].sum())


def _ratios(errors: pd.DataFrame, by: list[str], ratios: Mapping[str, tuple[str, str]], table: str) -> pd.DataFrame:
    units = independent_units(errors)
    sums = _sums(errors.assign(unit=units), [*by, "unit"])
    rows = pd.concat(
        pd.DataFrame({"measure": name, "total": sums[above], "weight": sums[below]}).reset_index()
        for name, (above, below) in ratios.items()
    )
    return make_sums(rows.reset_index(drop=True), f"{units.name}s", table=table)


def _with_control(sums: pd.DataFrame, width: int, seed: int) -> pd.DataFrame:
    """The estimates, with the parts that an error of the same size would have if its direction were random."""
    keys = [name for name in keys_of(sums) if name not in ("table", "metric")]
    table = estimate(sums, seed=seed).loc[:, [*keys, *ENDS, *ABOUT]]
    total = table.loc[table["measure"] == "total"]
    controls = [
        total.assign(measure=f"isotropic_{part}", **{end: share * total[end] for end in ENDS})
        for part, share in isotropic_shares(width).items()
    ]
    return pd.concat([table, *controls]).sort_values(keys, key=_methods_as_given, ignore_index=True)


def _methods_as_given(column: pd.Series) -> pd.Series:
    """A key for sorting, under which the methods stay in their order."""
    return pd.Series(pd.factorize(column)[0], column.index) if column.name == "method" else column


def _correlations(dense: Measurements, models: Sequence[Measurements], seed: int) -> pd.DataFrame:
    if len(models) < FEWEST_MODELS:
        return pd.DataFrame(columns=_CORRELATION_COLUMNS)
    tables = [
        correlate_parts(sums, seed=seed).assign(quality=quality, site=site, positions=positions, n_runs=len(models))
        for site in SITES
        for positions in POSITIONS
        for quality, sums in _qualities(dense, models, site, positions)
    ]
    return pd.concat(tables).loc[:, _CORRELATION_COLUMNS]


def _qualities(
    dense: Measurements, models: Sequence[Measurements], site: str, positions: str
) -> Iterator[tuple[str, Sums]]:
    """Each loss of quality, signed so that more is worse."""
    units = independent_units(dense["text"])
    baseline = pd.DataFrame(dense["text"].groupby(units)[["nll", "tokens"]].sum())
    chosen = [where(one["errors"], site=site, positions=positions) for one in models]
    chosen = [errors.assign(unit=independent_units(errors, dense["text"])) for errors in chosen]
    sums = [_sums(errors, ["unit"]).reindex(baseline.index, fill_value=0) for errors in chosen]
    errors_UPM = np.stack([one.loc[:, list(PARTS)] for one in sums], -1)
    counts_UM = np.stack([one["tokens"] for one in sums], -1)
    unit_of_window = baseline.index.get_indexer(pd.Index(units))
    nll_UM = np.stack([np.bincount(unit_of_window, one["text"]["nll"]) for one in models], -1)
    tokens_UM = np.broadcast_to(baseline[["tokens"]], nll_UM.shape)
    yield "loss", Sums(f"{units.name}s", errors_UPM, counts_UM, nll_UM - baseline[["nll"]].to_numpy(), tokens_UM)

    for quality, (kind, column, sign) in _OTHER_QUALITIES.items():
        if kind in dense:
            losses_UM = sign * np.stack([one[kind][column] - dense[kind][column] for one in models], -1)
            # The errors were measured on other text, so every question carries the same.
            errors, counts = (np.repeat(x.sum(0, keepdims=True), len(losses_UM), 0) for x in (errors_UPM, counts_UM))
            yield quality, Sums("questions", errors, counts, losses_UM, np.ones(losses_UM.shape))
