"""The figures of a report on relations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...estimates.frames import stacked, where
from ...reports.kit import COLORS, GREY, Curves, Figure, Intervals, Look, Names, Points

_SHARES = (-0.03, 1.03)
_CURVES = (("faithfulness", "layer"), ("causality", "layer"), ("faithfulness", "beta"), ("causality", "rank"))


def means(scores: pd.DataFrame) -> Figure:
    """A row for each method, under its metric."""
    rows = scores.assign(
        kind=np.where(
            scores["method"].str.fullmatch("lre(_fixed_beta|_zero_shot)?"), "the linear map", "to compare with"
        )
    )
    panel = Intervals(
        rows, Names("method", blocks="metric"), series="kind", xlabel="share of facts", settings={"xlim": _SHARES}
    )
    caption = (
        "Faithfulness is how often the linear map (lre) predicts the model's answer, and causality how often its edit "
        "changes that answer to the one intended. Lines are 95% intervals."
    )
    return Figure(
        "methods", caption, [panel], looks={"the linear map": Look(COLORS[0]), "to compare with": Look(GREY, "s")}
    )


def methods(metric: str, caption: str, scores: Any, baselines: Sequence[str]) -> Figure:
    """A row for each relation, with the operator and the baselines."""
    operator = where(scores, method="lre").sort_values("estimate", ascending=False)
    rows = pd.concat([operator, *(where(scores, method=name) for name in baselines)])
    panel = Intervals(rows, Names("relation"), series="method", dodge=0.14, xlabel=metric, settings={"xlim": _SHARES})
    return Figure(metric, caption, [panel])


def agreement(caption: str, scores: Any) -> Figure:
    """Faithfulness against causality, a numbered point for each relation."""
    x = where(scores, metric="faithfulness", method="lre_fixed_beta").rename(columns={"estimate": "faithfulness"})
    y = where(scores, metric="causality", method="lre").rename(columns={"estimate": "causality"})
    points = x[["relation", "group", "faithfulness"]].merge(y[["relation", "causality"]]).sort_values("faithfulness")
    panel = Points(
        points.replace({"group": {"": "no group"}}),
        "faithfulness",
        value="causality",
        series="group" if points["group"].nunique() > 1 else None,
        numbered="relation",
        has_diagonal=True,
        xlabel="faithfulness of lre_fixed_beta",
        ylabel="causality of lre",
        settings={"xlim": _SHARES, "ylim": _SHARES},
    )
    return Figure("agreement", caption, [panel])


def curves(caption: str, table: Any) -> Figure:
    """A thin line for each relation and their mean; or one relation with its interval."""
    panels = []
    for metric, varied in _CURVES:
        rows = where(table, metric=metric, varied=varied).rename(columns={"value": varied})
        if has_several := rows["relation"].nunique() > 1:
            mean = rows.groupby(varied, as_index=False)["estimate"].mean()
            rows = stacked({"one relation": rows.rename(columns={"estimate": "value"}), "mean": mean}, "mark")
        if len(rows):
            run = "relation" if has_several else None
            panels.append(Curves(rows, varied, run=run, xlabel=varied, ylabel=metric, settings={"ylim": _SHARES}))
    return Figure("sweeps", caption, panels)


def known(name: str, screening: Any, n_relations: int) -> Figure:
    looks = {"evaluated": Look(COLORS[0]), "known, not evaluated": Look(COLORS[5]), "too few known": Look("#D5D8DE")}
    rows = screening.sort_values("estimate", ascending=False)
    rows["kind"] = np.select([rows["trials_evaluated"] > 0, rows["trials_known"] > 0], list(looks)[:2], "too few known")
    label = "share of test facts that the model knows"
    panel = Intervals(rows, Names("relation"), series="kind", has_bars=True, xlabel=label, settings={"xlim": (0, 1)})
    caption = "The share of each relation's test facts that the model knows, with 95% intervals over trials and facts."
    caption += f" These are the best known {len(rows)} of {n_relations}." if len(rows) < n_relations else ""
    return Figure(name, caption, [panel], looks=looks)
