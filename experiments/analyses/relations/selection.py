"""Chooses a layer, a beta and a rank, and picks the outcomes that were measured with them.

`outcomes` are those of one relation, template and number of examples, over its trials: see `evaluation.py`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ...estimates.frames import where
from .trials import FOLDS

SETTING = {"faithfulness": "beta", "causality": "rank"}  # What is swept beside the layer.


@dataclasses.dataclass(frozen=True)
class Choice:
    layer: int
    value: float  # The beta or the rank.
    by_trial: dict[int, float] | None = None  # The paper lets each trial have its own best rank.


@dataclasses.dataclass(frozen=True)
class Part:
    """Outcomes to report, and the outcomes that choose their settings."""

    name: str
    choosing: Any
    reported: Any
    as_in_paper: bool

    def choose(self, metric: str, layer: int | None = None) -> Choice | None:
        """The operator's best settings, at this layer or at any. None if no fact can choose."""
        rows, setting = where(self.choosing, metric=metric, method="lre"), SETTING[metric]
        rows = rows if layer is None else where(rows, layer=layer)
        if rows.empty:
            return None
        scores = rows.groupby(["layer", setting, "trial"])["hit"].mean()
        if self.as_in_paper and metric == "causality":
            by_rank = scores.unstack(setting)
            layer = int(by_rank.max(axis=1).groupby("layer").mean().round(9).idxmax())
            ranks = by_rank.loc[layer].idxmax(axis=1)
            return Choice(layer, math.floor(ranks.mean()), ranks.to_dict())
        means = scores.groupby(["layer", setting]).mean().round(9)
        # Few facts give many ties, and the middle of a plateau carries over to other facts better than its edge.
        best = means[means == means.max()].index
        layer = int(_middle(sorted({at for at, _ in best})))
        return Choice(layer, _middle(sorted(value for at, value in best if at == layer)))

    def at(self, choice: Choice | None, metric: str, method: str) -> Any:
        """A method's reported outcomes at these settings, as far as it has them."""
        rows = where(self.reported, metric=metric, method=method)
        if choice is None:
            return rows.iloc[:0]
        rows = rows[rows["layer"].isna() | (rows["layer"] == choice.layer)]
        if metric not in SETTING:
            return rows
        values = rows[SETTING[metric]]
        return rows[
            values.isna() | (values == (rows["trial"].map(choice.by_trial) if choice.by_trial else choice.value))
        ]


def parts(outcomes: pd.DataFrame, selection: str) -> list[Part]:
    """Held out, each half of the facts is reported with the settings that the other half prefers."""
    if selection == "paper":
        return [Part("all", outcomes, outcomes, True)]
    halves = [outcomes["fold"] == fold for fold in range(FOLDS)]
    return [Part(f"half {fold}", outcomes[~half], outcomes[half], False) for fold, half in enumerate(halves)]


def headline(part: Part, beta: float) -> Iterator[tuple[str, str, Any]]:
    """Each metric and method with its outcomes. Baselines are read at the layer that was chosen for the operator."""
    faithful, causal = part.choose("faithfulness"), part.choose("causality")
    yield "faithfulness", "lre", part.at(faithful, "faithfulness", "lre")
    yield "faithfulness", "lre_fixed_beta", part.at(causal and Choice(causal.layer, beta), "faithfulness", "lre")
    yield "faithfulness", "lre_zero_shot", part.at(faithful, "faithfulness", "lre_zero_shot")
    yield "faithfulness", "lre_embedding", part.at(part.choose("faithfulness", layer=0), "faithfulness", "lre")
    for method in ("identity", "translation", "regression", "majority"):
        yield "faithfulness", method, part.at(faithful, "faithfulness", method)
    for method in ("lre", "oracle", "object_state", "unembedding", "unedited"):
        yield "causality", method, part.at(causal, "causality", method)


def curves(part: Part) -> Iterator[tuple[str, str, float, Any]]:
    """Metric, what is varied, its value, and the operator's outcomes there."""
    for metric in SETTING:
        for layer in sorted(where(part.reported, metric=metric, method="lre")["layer"].unique()):
            yield metric, "layer", layer, part.at(part.choose(metric, layer=layer), metric, "lre")
    # As in the paper, beta and rank are both varied at the layer where edits work best.
    if causal := part.choose("causality"):
        for metric, setting in SETTING.items():
            rows = where(part.reported, metric=metric, method="lre", layer=causal.layer)
            yield from ((metric, setting, value, some) for value, some in rows.groupby(setting))


def _middle(ordered: list[Any]) -> Any:
    return ordered[(len(ordered) - 1) // 2]
