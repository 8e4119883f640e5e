"""The report's figures."""

import pandas as pd

from geomjax.compression.errors import SITES

from ...estimates.frames import where
from ...reports.kit import Curves, Figure, Intervals, Names, Points, scale_for
from .correlations import PARTS


def cost(models: pd.DataFrame) -> Figure:
    panel = Intervals(
        models.sort_values("perplexity_ratio"),
        Names("method"),
        value="perplexity_ratio",
        rules={1: ""},
        xlabel="perplexity ÷ the dense model's",
        settings={"xscale": scale_for(models["perplexity_ratio"], 10)},
    )
    return Figure("cost", "What each compressed model loses in perplexity, with paired 95% intervals.", [panel])


def tracking(caption: str, models: pd.DataFrame, errors: pd.DataFrame) -> Figure:
    """The rise in loss against each part of the error. `errors` holds one site's means."""
    points = models.loc[:, ["method", "loss_change", "loss_change_low", "loss_change_high"]].merge(errors)
    points["isotropic control"] = points["measure"] == "isotropic_parallel"
    panels = []
    for part in PARTS:
        rows = points.loc[points["measure"].replace("isotropic_parallel", "parallel") == part]
        panel = Points(
            rows,
            "estimate",
            value="loss_change",
            series="method",
            hollow="isotropic control",
            has_intervals=True,
            xlabel=f"{part} error",
            ylabel="rise in loss (nats a token)",
            sharey=True,
            settings={"xscale": scale_for(rows["estimate"]), "yscale": scale_for(models["loss_change"])},
        )
        panels.append(panel)
    return Figure("tracking", caption, panels)


def layers(caption: str, errors: pd.DataFrame) -> Figure:
    panels = [
        Curves(
            where(errors, measure=part, site=site),
            "layer",
            series="method",
            title=site,
            xlabel="layer",
            ylabel=f"{part} error",
            sharey=True,
            settings={"yscale": scale_for(where(errors, measure=part)["estimate"])},
        )
        for part in ("perpendicular", "parallel")
        for site in SITES
    ]
    return Figure("layers", caption, panels, abreast=len(SITES))


def direction(caption: str, errors: pd.DataFrame, isotropic: float) -> Figure:
    shares = where(errors, measure="parallel_share")
    panels = [
        Intervals(
            where(shares, site=site),
            Names("method"),
            rules={isotropic: "isotropic control"},
            title=site,
            xlabel="parallel error over total error",
            settings={"xlim": (0, 1.05 * max(isotropic, shares["estimate"].max(), shares["high"].max()))},
        )
        for site in SITES
    ]
    return Figure("direction", caption, panels)
