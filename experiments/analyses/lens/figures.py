"""A lens, drawn for a page."""

from collections.abc import Iterator

import pandas as pd

from ...inference.lens import token_label
from ...reports.kit import Figure, HeatMap, Names, drawable, shortened

_TOKENS_A_FIGURE = 16
_LAYERS_A_COLUMN = 5  # Of a paper.
_LONGEST_LABEL = 9


def figures(table: pd.DataFrame, name: str) -> Iterator[Figure]:
    """Draws the table of `Lens.to_frame`. Tokens run down and layers across. A long prompt takes several figures."""
    table = table.query("top == 1").copy()
    table["token_label"] = table["token"].map(token_label)
    table["prediction_label"] = [shortened(drawable(token_label(text)), _LONGEST_LABEL) for text in table["prediction"]]
    stretches = table.groupby(table["position"] // _TOKENS_A_FIGURE)
    for number, (_, rows) in enumerate(stretches, 1):
        stem = f"{name}-part-{number}" if len(stretches) > 1 else name
        first, last = rows["position"].agg(["min", "max"])
        caption = f"The likeliest token of each state, shaded by its probability, at positions {first} to {last}."
        parts = [
            Figure(f"{stem}-layers-{some['layer'].min()}-{some['layer'].max()}", caption, _panels(some))
            for _, some in rows.groupby(rows["layer"] // _LAYERS_A_COLUMN)
        ]
        yield Figure(stem, caption, _panels(rows), parts=parts)


def _panels(table: pd.DataFrame) -> list[HeatMap]:
    return [
        HeatMap(
            rows,
            Names("position", "token_label"),
            Names("layer"),
            value="probability",
            text="prediction_label",
            scale="probability",
            limits=(0, 1),
            title=f"The {lens} lens",
            xlabel="layer",
        )
        for lens, rows in table.groupby("lens", sort=False)
    ]
