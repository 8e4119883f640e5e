"""From each trial's outcomes to tidy tables, with intervals over trials and facts. Needs no model."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pandas as pd

from .... import stats
from ....stats.bounds import Bounds
from ...estimates.estimate import ABOUT, estimate, make_sums
from ...estimates.frames import ENDS, group_numbers, last, where
from . import selection
from .selection import SETTING, Part

DISTRACTIONS = ("repetition", "instruction")
READERS = ("model", "lens", "logit_lens")

_CORRELATED = ("estimate", "low", "high", "p", "n_relations", "note", "generalises_over")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Summariser:
    selection: str
    beta: float
    seed: int

    def tables(self, outcomes: pd.DataFrame, *, in_depth: bool) -> dict[str, pd.DataFrame]:
        """The tables of one relation, template and number of examples, by their files' names."""
        parts = selection.parts(outcomes, self.selection)
        tables = {"variants": self._scores(parts), "settings": _settings(parts), "grid": _grid(outcomes)}
        if in_depth:
            curves = [
                rows.assign(varied=varied, value=value)
                for part in parts
                for _, varied, value, rows in selection.curves(part)
            ]
            tables["curves"] = self.shares(curves, ["metric", "varied", "value"])
            tables["distraction"] = self.shares(_distracted(parts), ["metric", "method", "top"]).rename(
                columns={"metric": "distraction"}
            )
        return tables

    def shares(self, pieces: Sequence[pd.DataFrame], by: list[str], value: str = "hit") -> Any:
        """The share of each trial's facts, averaged over trials. Both are resampled for its interval."""
        columns = [*by, *ENDS, "n_trials", "n_facts", "note", "generalises_over"]
        if not any(len(piece) for piece in pieces):
            return pd.DataFrame(columns=columns)
        rows = pd.concat(pieces, ignore_index=True)
        group = group_numbers(rows, by)
        cells = {"row": group, "trial": rows["trial"], "unit": rows["fact"], "total": rows[value], "weight": 1}
        found = estimate(make_sums(cells, "facts", bounds=(0, 1)), seed=self.seed, repeats="trial")
        counts = rows.groupby(group).agg(n_trials=("trial", "nunique"), n_facts=("fact", "nunique"))
        labels = rows.loc[:, by].groupby(group).first()
        return pd.concat([labels, counts, found.drop(columns=["row", "metric"])], axis=1)[columns]

    def sums(self, outcomes: pd.DataFrame) -> list[pd.DataFrame]:
        """The sums behind relations.csv."""
        rows = pd.concat(self._headlines(selection.parts(outcomes, self.selection)))
        groups: Any = rows.groupby(["metric", "method"], sort=False)
        return [fact_sums(one, "hit", table="relations", score=score, method=method) for (score, method), one in groups]

    def _headlines(self, parts: Sequence[Part]) -> list[pd.DataFrame]:
        return [rows.assign(method=method) for part in parts for _, method, rows in selection.headline(part, self.beta)]

    def _scores(self, parts: Sequence[Part]) -> pd.DataFrame:
        by, pieces = ["metric", "method"], self._headlines(parts)
        by_trial: Any = pd.concat(pieces).groupby([*by, "trial"])["strict"].mean()
        strict = by_trial.groupby(by).mean()
        return last(self.shares(pieces, by).join(strict, on=by).assign(selection=self.selection), ["generalises_over"])


def fact_sums(rows: pd.DataFrame, value: str, **keys: Any) -> pd.DataFrame:
    """Sums by fact in which trials count equally, so that they are averaged within the run."""
    weight = 1 / rows.groupby("trial")["fact"].transform("size").to_numpy()
    cells = {"unit": rows["fact"].to_numpy(), "total": rows[value].to_numpy(float) * weight, "weight": weight}
    return make_sums(cells, "facts", bounds=(0, 1), **keys)


def operator_settings(outcomes: pd.DataFrame, how: str) -> tuple[int, float, int | None]:
    """For later use, chosen on all facts: the layer and rank that edit best, and the most faithful beta there."""
    part = Part("all", outcomes, outcomes, how == "paper")
    causal = part.choose("causality")
    faithful = part.choose("faithfulness", causal and causal.layer)
    assert faithful is not None
    return faithful.layer, float(faithful.value), int(causal.value) if causal else None


def correlations(scores: pd.DataFrame, curves: pd.DataFrame, others: Mapping[str, Any], seed: int) -> pd.DataFrame:
    """Across relations: faithfulness with causality, also at each beta; and this model with each of `others`."""
    causality, found = _column(scores, "causality", "lre"), []

    def add(x: Any, y: Any, methods: Iterable[str] = ("pearson", "spearman"), /, **labels: Any) -> None:
        points = pd.concat({"x": x, "y": y}, axis=1).dropna()
        for method in methods:
            row = {"note": "fewer than 3 relations have both"}
            if len(points) >= 3:
                row = stats.correlate(points, x="x", y="y", method=method, seed=seed).iloc[0].to_dict()
                row["generalises_over"] = "new relations"
            found.append(row | labels | {"coefficient": method, "n_relations": len(points)})

    for method in ("lre_fixed_beta", "lre"):
        add(_column(scores, "faithfulness", method), causality, x=f"faithfulness of {method}", y="causality of lre")
    for beta, rows in where(curves, varied="beta").groupby("value"):
        faithfulness = rows.set_index("relation")["estimate"]
        add(faithfulness, causality, ["pearson"], x="faithfulness at this beta", y="causality of lre", beta=beta)
    for name, other in others.items():
        for metric in SETTING:
            label = f"{metric} of lre"
            add(_column(scores, metric, "lre"), _column(other, metric, "lre"), x=label, y=label, other_model=name)
    return pd.DataFrame(found).reindex(columns=["x", "y", "beta", "other_model", "coefficient", *_CORRELATED])


def over_relations(table: pd.DataFrame, by: list[str], seed: int) -> Any:
    """The mean of the relations' estimates, with an interval over relations."""
    found = Bounds(0, 1).cut(stats.mean_interval(table, value="estimate", run="relation", by=by, seed=seed))
    ordered = table[by].drop_duplicates().merge(found, on=by).rename(columns={"n_runs": "n_relations"})
    ordered["generalises_over"] = "new relations"
    ordered["note"] = ordered["note"].str.replace("seed", "relation").str.replace(r"\brun", "relation", regex=True)
    return ordered[[*by, *ENDS, "n_relations", *ABOUT]]


def _column(scores: pd.DataFrame, metric: str, method: str) -> Any:
    return where(scores, metric=metric, method=method).set_index("relation")["estimate"]


def _settings(parts: Sequence[Part]) -> pd.DataFrame:
    rows = [
        {"metric": metric, "reported_facts": part.name, "layer": choice.layer, setting: choice.value}
        for metric, setting in SETTING.items()
        for part in parts
        if (choice := part.choose(metric))
    ]
    return pd.DataFrame(rows, columns=["metric", "reported_facts", "layer", "beta", "rank"]).astype({"rank": "Int64"})


def _grid(outcomes: Any) -> Any:
    """Every swept cell, on all facts."""
    by, rows = ["metric", "method", "layer", "beta", "rank"], outcomes[outcomes["metric"].isin(SETTING)]
    by_trial = rows.groupby([*by, "trial"], dropna=False)["hit"].mean().reset_index()
    means = by_trial.groupby(by, dropna=False)["hit"].mean().reset_index(name="estimate")
    return means.astype({"layer": "Int64", "rank": "Int64"})


def _distracted(parts: Sequence[Part]) -> list[pd.DataFrame]:
    """The outcomes under distraction, with the lens of lre_fixed_beta."""
    choices = [(part, part.choose("causality") or part.choose("faithfulness")) for part in parts]
    return [part.at(choice, kind, method) for kind in DISTRACTIONS for method in READERS for part, choice in choices]
