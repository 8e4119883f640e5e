"""The figures of a report on relations."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ...estimates.frames import stacked, where
from ...reports.kit import COLORS, Curves, Figure, Intervals, Look, Names, Points

_SHARES = (-0.03, 1.03)
_CURVES = (("faithfulness", "layer"), ("causality", "layer"), ("faithfulness", "beta"), ("causality", "rank"))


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
            panels.append(Curves(rows, varied, run=run, title=metric, xlabel=varied, settings={"ylim": _SHARES}))
    return Figure("sweeps", caption, panels)


def known(caption: str, screening: Any) -> Figure:
    looks = {"evaluated": Look(COLORS[0]), "known, not evaluated": Look(COLORS[5]), "too few known": Look("#D5D8DE")}
    rows = screening.sort_values("estimate", ascending=False)
    rows["kind"] = np.select([rows["trials_evaluated"] > 0, rows["trials_known"] > 0], list(looks)[:2], "too few known")
    label = "share of test facts that the model knows"
    panel = Intervals(rows, Names("relation"), series="kind", has_bars=True, xlabel=label, settings={"xlim": (0, 1)})
    return Figure("known", caption, [panel], looks=looks)
