"""The figures of the reports on a dissection and on probes."""

import pandas as pd

from ...estimates.frames import stacked, where
from ...reports.kit import COLORS, GREY, INK, Curves, Figure, Intervals, Look, Names, palette
from ..probe.tables import SUBSETS, WHOLE
from .encoder import TERMS

_TERM_LOOKS = palette(TERMS) | {"embedding": Look(INK, "")}
_SHORT = {"self_attention": "attn", "feed_forward": "FF"}


def by_term(name: str, caption: str, tables: dict[str, pd.DataFrame], quantity: str) -> Figure:
    """A panel for each table, and a line for each term. `without_` a term has that term's look."""
    panels = [
        Curves(
            table.assign(series=table["term"].str.removeprefix("without_")),
            "layer",
            series="series",
            rules={0: ""},
            title=title,
            xlabel="layer",
            ylabel=quantity,
            sharey=True,
        )
        for title, table in tables.items()
    ]
    return Figure(name, caption, panels, looks=_TERM_LOOKS)


def linearity_and_rank(name: str, caption: str, linearity: pd.DataFrame, rank: pd.DataFrame) -> Figure:
    looks = {
        "held out": _TERM_LOOKS["feed_forward"],
        "fitted": _TERM_LOOKS["feed_forward"]._replace(marker="", linestyle=":"),
        "bound": Look(GREY, "", "--"),
        "rank": _TERM_LOOKS["bias"],
        "for 99% of squared length": Look(INK, "."),
    }
    fitted = linearity.loc[:, ["layer"]].assign(estimate=linearity["fitted"])
    fits = stacked({"held out": linearity.drop(columns="fitted"), "fitted": fitted}, "series").dropna(subset="estimate")
    ranks = rank.rename(columns={"rank_99": "for 99% of squared length"})
    ranks = ranks.melt("layer", list(looks)[2:], "series", "estimate").dropna()
    title = "Linearity of the feed-forward layer" + ("" if len(fits) else ": too few tokens")
    panels = [
        Curves(fits, "layer", series="series", title=title, xlabel="layer", ylabel="r²"),
        Curves(
            ranks, "layer", series="series", title="Directions of the bias term", xlabel="layer", ylabel="directions"
        ),
    ]
    return Figure(name, caption, panels, looks=looks)


def probe_scores(name: str, caption: str, scores: pd.DataFrame, differences: pd.DataFrame, metric: str) -> Figure:
    """A row for each subset of the terms: its score, and its difference from the whole."""
    looks = {"probe": Look(COLORS[0]), "shuffled labels": Look(GREY, "x")}
    labels = [" + ".join(_SHORT.get(term, term) for term in subset.split("+")) for subset in SUBSETS]
    subsets = pd.DataFrame({"subset": SUBSETS, "terms": labels})
    real = where(scores, condition="real")
    both = stacked(dict(zip(looks, (real, where(scores, condition="shuffled")), strict=True)), "series")
    whole, majority = (
        where(real, subset=WHOLE)["estimate"].item(),
        where(scores, condition="majority")["estimate"].item(),
    )
    names, rules = Names("subset", "terms"), {whole: "", majority: "majority baseline"}
    panels = [
        Intervals(subsets.merge(both), names, series="series", dodge=0.3, rules=rules, title="Score", xlabel=metric),
        Intervals(
            subsets.merge(differences, "left"),
            names,
            rules={0: ""},
            title="Less the whole embedding's",
            xlabel=f"difference in {metric}",
        ),
    ]
    return Figure(name, caption, panels, looks=looks)


def terms_alone(caption: str, scores: pd.DataFrame, metric: str) -> Figure:
    """One probe's score on each term, and on their sum."""
    real = where(scores, condition="real").set_index("subset").loc[[WHOLE, *TERMS]]
    rows = real.rename(index={WHOLE: "embedding"}).reset_index()
    rules = {where(scores, condition="majority")["estimate"].item(): "majority baseline"}
    panel = Intervals(rows, Names("subset"), rules=rules, xlabel=metric)
    return Figure("terms-alone", caption, [panel])
