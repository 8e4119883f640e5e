"""Does a part of the error go with the loss of quality? Each compressed model is one point.

Two things could have been otherwise, and each gets its own interval: which models were compared, and on which text.
M counts the models, U the units of text (windows, documents or questions), and P the parts.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from .... import stats
from ....stats.coefficients import Coefficient, ResampledCorrelation, from_unit_scores
from ...estimates.estimate import estimate_statistic

PARTS = ("parallel", "perpendicular", "total")
COEFFICIENTS = ("spearman", "pearson_of_logs")
# The columns of each correlation: x, y, and perhaps one to partial out.
CORRELATIONS = {part: (part, "loss") for part in PARTS} | {"parallel given total": ("parallel", "loss", "total")}
DIFFERENCES = {f"perpendicular less {other}": ("perpendicular", other) for other in ("parallel", "total")}
OVER_MODELS = "models"
FEWEST_MODELS = 3

_FEWEST_FOR_AN_INTERVAL = 8
_COLUMNS = ("estimate", "low", "high", "p", "n_units", "note")

Points = dict[str, Float[np.ndarray, "... M"]]


class Sums(NamedTuple):
    """What each unit of text adds to each model's mean error and mean loss of quality."""

    unit: str  # In the plural.
    errors: Float[np.ndarray, "U P M"]
    error_counts: Float[np.ndarray, "U M"]
    losses: Float[np.ndarray, "U M"]
    loss_counts: Float[np.ndarray, "U M"]


def correlate_parts(sums: Sums, *, seed: int = 0) -> pd.DataFrame:
    """A row for each coefficient, statistic and thing resampled (`over`), with estimate, low, high, p and a note."""
    by_unit = np.concatenate([sums.errors, np.stack([sums.error_counts, sums.losses, sums.loss_counts], 1)], 1)
    rows = [
        {"coefficient": coefficient, "statistic": statistic, "over": over, **{name: found[name] for name in _COLUMNS}}
        for coefficient in COEFFICIENTS
        for over, results in [
            (OVER_MODELS, _over_models(by_unit, coefficient, seed)),
            (sums.unit, _over_text(by_unit, coefficient, seed)),
        ]
        for statistic, found in results
    ]
    table = pd.DataFrame(rows)
    if np.isnan(_points(by_unit.sum(0), "pearson_of_logs")["loss"]).any():
        of_logs = table["coefficient"] == "pearson_of_logs"
        table.loc[of_logs, "note"] = "a model lost nothing, or has no error, so there is no logarithm"
    return table


def _points(sums: Float[np.ndarray, "... columns M"], coefficient: str) -> Points:
    """Each model's means. Where one is undefined all are, so that no model is left out unseen."""
    *errors, error_counts, losses, loss_counts = np.moveaxis(sums, -2, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        points = np.array([*(one / error_counts for one in errors), losses / loss_counts])
        points = points if coefficient == "spearman" else np.log(points)
    points = np.where(np.isfinite(points).all((0, -1), keepdims=True), points, np.nan)
    return dict(zip((*PARTS, "loss"), points, strict=True))


def _coefficient(statistic: str, coefficient: str) -> Coefficient:
    return Coefficient(CORRELATIONS[statistic], coefficient.removesuffix("_of_logs"), "levels")


def _correlation(points: Points, statistic: str, coefficient: str) -> Float[np.ndarray, "..."]:
    if statistic in DIFFERENCES:
        first, second = (_correlation(points, part, coefficient) for part in DIFFERENCES[statistic])
        return first - second
    of = _coefficient(statistic, coefficient)
    if points["loss"].shape[-1] <= len(of.columns):
        return np.full(points["loss"].shape[:-1], np.nan)
    # Undefined points become constant, which has no correlation.
    return from_unit_scores([of.unit_scores(np.nan_to_num(points[name])) for name in of.columns])


def _over_models(by_unit: np.ndarray, coefficient: str, seed: int) -> Iterator[tuple[str, Any]]:
    """Intervals as if the models were drawn at random from ways to compress, and measured exactly."""
    points = _points(by_unit.sum(0), coefficient)
    table, models = pd.DataFrame(points), len(points["loss"])
    for statistic, (x, y, *third) in CORRELATIONS.items():
        method, partial = _coefficient(statistic, coefficient).method, third[0] if third else None
        yield statistic, stats.correlate(table, x=x, y=y, partial=partial, method=method, seed=seed).iloc[0]

    for statistic, parts in DIFFERENCES.items():
        estimate = _correlation(points, statistic, coefficient).item()
        if models < _FEWEST_FOR_AN_INTERVAL or math.isnan(estimate):
            note = "" if math.isnan(estimate) else f"under {_FEWEST_FOR_AN_INTERVAL} models: no interval"
            yield statistic, dict.fromkeys(_COLUMNS, math.nan) | {"estimate": estimate, "n_units": models, "note": note}
            continue
        first, second = (
            ResampledCorrelation(np.array([points[part], points["loss"]]), _coefficient(part, coefficient))
            for part in parts
        )
        # The sums of the identity's rows say how often each model is drawn.
        found = estimate_statistic(lambda n, a=first, b=second: a(n) - b(n), np.eye(models), ["row"], seed=seed)
        yield statistic, found


def _over_text(by_unit: np.ndarray, coefficient: str, seed: int) -> Iterator[tuple[str, Any]]:
    """Intervals for these very models on fresh text. A correlation's is found on Fisher's scale."""
    models = by_unit.shape[-1]
    for statistic in (*CORRELATIONS, *DIFFERENCES):

        def of_sums(sums: np.ndarray, statistic: str = statistic) -> np.ndarray:
            return _correlation(_points(sums, coefficient), statistic, coefficient)

        if statistic in DIFFERENCES:
            yield statistic, estimate_statistic(of_sums, by_unit, ["row"], seed=seed)
            continue
        estimate = of_sums(by_unit.sum(0)).item()
        # Ranks often agree perfectly, so their z is capped as it is for short series.
        points = models if coefficient == "spearman" else 10**4
        on_z = estimate_statistic(lambda x, of=of_sums, n=points: stats.fisher_z(of(x), n), by_unit, ["row"], seed=seed)
        low, high = np.minimum(np.tanh(on_z["low"]), estimate), np.maximum(np.tanh(on_z["high"]), estimate)
        yield statistic, on_z | {"estimate": estimate, "low": low, "high": high}
