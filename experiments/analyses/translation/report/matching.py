"""Reads every run's indicators where it first reaches a given quality, instead of at a given step."""

import numpy as np
import pandas as pd

from .study import SERIES

_LEVELS = 20
_FEWEST_CHECKPOINTS = 3


def at_matched_quality(geometry: pd.DataFrame, quality: pd.DataFrame, score: str) -> pd.DataFrame:
    """The series at equally spaced levels of quality, over the range that every run passes through.

    The result has task, run, the SERIES columns, level (from 0, in the direction of training), score and
    value. It is empty where some run spans that range in under three checkpoints, which leaves no shape.
    """
    values = geometry.pivot(index=["task", "run", "step"], columns=SERIES, values="value")
    scores = quality.set_index(["task", "run", "step"])[score].reindex(values.index).dropna()
    curves = [curve for _, curve in scores.groupby(["task", "run"])]
    if len(curves) < len(set(geometry["run"])):
        return pd.DataFrame()
    direction = 1 if sum(curve.iloc[-1] - curve.iloc[0] for curve in curves) >= 0 else -1  # A loss falls.
    low = max(direction * curve.iloc[0] for curve in curves)
    high = min((direction * curve).max() for curve in curves)
    if not low < high:
        return pd.DataFrame()

    levels, parts = np.linspace(low, high, _LEVELS), []
    for curve in curves:
        before, after, share = _first_crossings(direction * curve.to_numpy(float), levels)
        if after[-1] - before[0] + 1 < _FEWEST_CHECKPOINTS:
            return pd.DataFrame()
        own = values.loc[curve.index].to_numpy(float)
        between = own[before] + share[:, None] * (own[after] - own[before])
        series = values.columns.to_frame(index=False)
        task, run = (curve.index.get_level_values(name)[0] for name in ("task", "run"))
        level, place = np.indices(between.shape).reshape(2, -1)
        labels = series.iloc[place].assign(task=task, run=run, level=level, score=direction * levels[level])
        parts.append(labels.assign(value=between.ravel()))
    return pd.concat(parts, ignore_index=True)


def _first_crossings(curve: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The checkpoints on either side of where the curve first reaches each level, and how far between."""
    after = np.searchsorted(np.maximum.accumulate(curve), levels)
    before = np.maximum(after - 1, 0)
    rise = curve[after] - curve[before]
    return before, after, (levels - curve[before]) / np.where(rise > 0, rise, np.inf)
