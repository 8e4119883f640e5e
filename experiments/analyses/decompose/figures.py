"""The report's figures."""

import pandas as pd

from ...reports.kit import Curves, Figure


def shares(caption: str, table: pd.DataFrame) -> Figure:
    panel = Curves(table, "layer", series="term", rules={0: ""}, xlabel="layer", ylabel="share (mean importance)")
    return Figure("shares", caption, [panel])


def indicators(caption: str, geometry: pd.DataFrame) -> Figure:
    panels = [
        Curves(rows, "layer", value="value", series="term", xlabel="layer", ylabel=str(indicator))
        for indicator, rows in geometry.groupby("indicator", sort=False)
    ]
    return Figure("indicators", caption, panels)
