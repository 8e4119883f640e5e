"""From what was measured on each window and question to tidy tables with intervals."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.compression.errors import MEASURES, SITES, isotropic_shares

from ... import stats
from ..evaluating.perplexity import independent_unit, summarise_perplexity
from ..evaluating.tasks import ALL_CHOICE, KINDS, level_and_change
from ..frames import ENDS, stacked, where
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


Measured = dict[str, pd.DataFrame]
"""One model's raw results: a table for each kind of task that was asked for, and "errors" unless it is dense."""


class Tables(NamedTuple):
    """Each is saved as NAME.csv."""

    compression: pd.DataFrame
    scores: pd.DataFrame
    errors: pd.DataFrame
    layers: pd.DataFrame
    correlations: pd.DataFrame


def make_tables(dense: Measured, models: Mapping[str, Measured], width: int, seed: int) -> Tables:
    errors = stacked({name: mean_errors(one["errors"], width, seed) for name, one in models.items()}, "method")
    every = {DENSE: dense, **models}
    quality = pd.DataFrame(
        {"method": name, **summarise_perplexity(one["text"], dense["text"], seed=seed)} for name, one in every.items()
    )
    means = errors.set_index(["positions", "site", "measure", "method"])["estimate"].to_dict()
    for site in SITES:
        for part in PARTS:
            quality[f"{site}_{part}"] = [means.get(("all", site, part, name), np.nan) for name in every]
    return Tables(
        compression=quality,
        scores=stacked({name: pd.DataFrame(_scores(one, dense, seed)) for name, one in every.items()}, "method"),
        errors=errors,
        layers=stacked({name: layer_errors(one["errors"], width, seed) for name, one in models.items()}, "method"),
        correlations=_correlations(dense, list(models.values()), seed),
    )


def layer_errors(errors: pd.DataFrame, width: int, seed: int) -> pd.DataFrame:
    """By site and layer, over all positions."""
    ratios = {measure: (measure, "tokens") for measure in MEASURES}
    table = _ratios(errors.loc[errors["positions"] == "all"], ["site", "layer"], ratios, seed)
    return _with_control(table, width)


def mean_errors(errors: pd.DataFrame, width: int, seed: int) -> pd.DataFrame:
    """By positions and site, over all layers. A share is a part's mean over the total's."""
    ratios = {measure: (measure, "tokens") for measure in MEASURES}
    ratios |= {f"{part}_share": (part, "total") for part in ("parallel", "perpendicular")}
    return _with_control(_ratios(errors, ["positions", "site"], ratios, seed), width)


def _sums(errors: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Each measure summed over tokens, beside the count of those."""
    summed = errors.assign(**{measure: errors[measure] * errors["tokens"] for measure in MEASURES})
    return pd.DataFrame(summed.groupby(list(by), sort=False)[[*MEASURES, "tokens"]].sum())


def _ratios(errors: pd.DataFrame, by: list[str], ratios: Mapping[str, tuple[str, str]], seed: int) -> pd.DataFrame:
    sums = _sums(errors, [*by, independent_unit(errors)])
    rows = pd.concat(
        pd.DataFrame({"measure": name, "value": sums[above] / sums[below], "weight": sums[below]}).reset_index()
        for name, (above, below) in ratios.items()
    )
    table = stats.mean_interval(rows, value="value", weight="weight", by=[*by, "measure"], seed=seed)
    return table.loc[:, [*by, "measure", *ENDS]]


def _with_control(table: pd.DataFrame, width: int) -> pd.DataFrame:
    """Adds the parts that an error of the same size would have, if its direction were random."""
    total = table.loc[table["measure"] == "total"]
    controls = [
        total.assign(measure=f"isotropic_{part}", **{end: share * total[end] for end in ENDS})
        for part, share in isotropic_shares(width).items()
    ]
    keys = list(table.columns[: -len(ENDS)])
    return pd.concat([table, *controls]).sort_values(keys, ignore_index=True)


def _scores(model: Measured, dense: Measured, seed: int) -> Iterator[dict[str, Any]]:
    for kind in filter(dense.__contains__, KINDS):
        tasks = list(dict.fromkeys(dense[kind]["task"]))
        for task in tasks + [ALL_CHOICE] * (kind == "choice" and len(tasks) > 1):
            own, before = (one[kind].loc[(one[kind]["task"] == task) | (task == ALL_CHOICE)] for one in (model, dense))
            for metric in KINDS[kind].metrics:
                yield {"task": task, "metric": metric} | level_and_change(kind, metric, own, before, seed)


def _correlations(dense: Measured, models: Sequence[Measured], seed: int) -> pd.DataFrame:
    tables = [
        correlate_parts(sums, seed=seed).assign(quality=quality, site=site, positions=positions, n_runs=len(models))
        for site in SITES * (len(models) >= FEWEST_MODELS)
        for positions in POSITIONS
        for quality, sums in _qualities(dense, models, site, positions)
    ]
    return pd.concat(tables).loc[:, _CORRELATION_COLUMNS] if tables else pd.DataFrame(columns=_CORRELATION_COLUMNS)


def _qualities(dense: Measured, models: Sequence[Measured], site: str, positions: str) -> Iterator[tuple[str, Sums]]:
    """Each loss of quality, signed so that more is worse."""
    unit = independent_unit(dense["text"])
    baseline = pd.DataFrame(dense["text"].groupby(unit)[["nll", "tokens"]].sum())
    chosen = [where(one["errors"], site=site, positions=positions) for one in models]
    sums = [_sums(errors, [unit]).reindex(baseline.index, fill_value=0) for errors in chosen]
    errors_UPM = np.stack([one.loc[:, list(PARTS)] for one in sums], -1)
    counts_UM = np.stack([one["tokens"] for one in sums], -1)
    unit_of_window = baseline.index.get_indexer(pd.Index(dense["text"][unit]))
    nll_UM = np.stack([np.bincount(unit_of_window, one["text"]["nll"]) for one in models], -1)
    tokens_UM = np.broadcast_to(baseline[["tokens"]], nll_UM.shape)
    yield "loss", Sums(f"{unit}s", errors_UPM, counts_UM, nll_UM - baseline[["nll"]].to_numpy(), tokens_UM)

    for quality, (kind, column, sign) in _OTHER_QUALITIES.items():
        if kind in dense:
            losses_UM = sign * np.stack([one[kind][column] - dense[kind][column] for one in models], -1)
            # The errors were measured on other text, so every question carries the same.
            errors, counts = (np.repeat(x.sum(0, keepdims=True), len(losses_UM), 0) for x in (errors_UPM, counts_UM))
            yield quality, Sums("questions", errors, counts, losses_UM, np.ones(losses_UM.shape))
