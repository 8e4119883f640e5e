"""The figures of `geomjax similarity`."""

import pandas as pd

from ...estimates.frames import where
from ...reports.kit import Curves, Figure, HeatMap, Names

OF_SPACES = ("cka", "cka_in_context", "procrustes", "neighbours")
_TITLES = {"cka": "CKA", "cka_in_context": "CKA in context", "procrustes": "Procrustes"}
_BANDS = "Bands are 95% intervals over seeds, and dashed lines are the floors of untrained models."


def at_a_glance(means: pd.DataFrame) -> Figure | None:
    rows = where(means, measure="cka")
    caption = f"The CKA of two runs' embeddings, by layer: 1 means the same space. {_BANDS}"
    return _curves("cka", caption, rows, "layer") if len(rows) else None


def universal(shares: pd.DataFrame) -> Figure:
    kinds = shares["kind"].where(shares["attention"] != "cross_attention", "cross-attention head")
    panels = [
        Curves(
            rows,
            "layer",
            value="universal",
            series="condition",
            title=f"{kind}s",
            xlabel="layer",
            ylabel="share that is universal",
            sharey=True,
            settings={"ylim": (-0.03, 1.03)},
        )
        for kind, rows in shares.groupby(kinds, sort=False)
    ]
    return Figure("universal", "The share of each layer's units that most other runs have too.", panels)


def by_layer(means: pd.DataFrame) -> Figure:
    rows = means.loc[means["measure"].isin(OF_SPACES)]
    return _curves("layers", f"How alike two runs' embeddings are, by layer. {_BANDS}", rows, "layer")


def by_step(means: pd.DataFrame) -> Figure:
    return _curves("steps", f"How alike two runs are over training, in the last layer. {_BANDS}", means, "step")


def by_term(means: pd.DataFrame) -> Figure:
    """For each condition, a heat map of the score and one of its lead over the floor."""
    panels = []
    for condition, rows in means.groupby("condition", sort=False):
        grid = pd.MultiIndex.from_product([rows["term"].unique(), sorted(set(rows["layer"]))], names=["term", "layer"])
        rows = rows.set_index(["term", "layer"]).reindex(grid).reset_index()
        opening = f"{condition}: " if means.loc[:, "condition"].nunique() > 1 else ""
        for title, values in (("CKA", rows["estimate"]), ("CKA less its floor", rows["estimate"] - rows["floor"])):
            cells = rows.loc[:, ["term", "layer"]].assign(estimate=values)
            axes = Names("term"), Names("layer")
            panels.append(HeatMap(cells, *axes, has_numbers=True, scale="CKA", title=opening + title, xlabel="layer"))
    caption = "Which terms' spaces the runs share: the mean over pairs. A term that does not vary is hatched."
    return Figure("terms", caption, panels)


def history(rows: pd.DataFrame) -> Figure:
    rules = {float(rows.loc[:, "floor"].mean()): "two untrained models"}
    curves = rows.loc[:, ["condition", "run", "step", "value"]]
    panel = Curves(
        curves, "step", value="value", series="condition", run="run", rules=rules, xlabel="step", ylabel="CKA"
    )
    return Figure("history", "Each run's last layer against that of its own last checkpoint.", [panel])


def _curves(name: str, caption: str, means: pd.DataFrame, along: str) -> Figure:
    panels = []
    for measure in means["measure"].unique():
        rows = where(means, measure=measure)
        scores = rows.loc[:, ["condition", along, "estimate", "low", "high"]].assign(untrained=False)
        floors = rows.loc[:, ["condition", along]].assign(estimate=rows["floor"], untrained=True)
        both, title = pd.concat([scores, floors], ignore_index=True), _TITLES.get(measure) or str(measure).capitalize()
        panels.append(Curves(both, along, series="condition", hollow="untrained", xlabel=along, ylabel=title))
    return Figure(name, caption, panels)
