"""A lens, drawn for a page."""

import dataclasses
import functools
from collections.abc import Iterator

import matplotlib.figure
import numpy as np

from ...reports.kit import INK, Figure, drawable, is_column, shortened
from ..relations.lens import Lens, token_label

_TOKENS_A_FIGURE = 16
_LAYERS_A_COLUMN = 5  # Of a paper.
_LONGEST_LABEL = 9
_DARK = 0.6  # From this probability on, a cell's text is white.


def figures(lens: Lens, name: str) -> list[Figure]:
    """Tokens run down and layers across. A long prompt takes several figures."""
    layers, starts = len(lens._readings["logit"].tokens), range(0, len(lens.tokens), _TOKENS_A_FIGURE)
    found = []
    for number, start in enumerate(starts, 1):
        shown = range(start, min(start + _TOKENS_A_FIGURE, len(lens.tokens)))
        whole = Figure(
            f"{name}-part-{number}" if len(starts) > 1 else name,
            f"The likeliest token of each state, shaded by its probability, at positions {start} to {shown[-1]}.",
            functools.partial(_draw, lens, shown, range(layers)),
            width=max(9.0, 1.4 + 0.58 * layers),
            height=len(lens._readings) * (0.75 + 0.2 * len(shown)),
        )
        found.append(dataclasses.replace(whole, parts=functools.partial(_parts, whole, lens, shown, range(layers))))
    return found


def _parts(whole: Figure, lens: Lens, shown: range, layers: range) -> Iterator[Figure]:
    table = lens.to_frame()
    table = table.loc[(table["top"] == 1) & table["position"].isin(shown)]
    for some in (layers[start : start + _LAYERS_A_COLUMN] for start in layers[::_LAYERS_A_COLUMN]):
        yield dataclasses.replace(
            whole,
            name=f"{whole.name}-layers-{some[0]}-{some[-1]}",
            draw=functools.partial(_draw, lens, shown, some),
            data=table.loc[table["layer"].isin(some)],
        )


def _draw(lens: Lens, shown: range, layers: range, canvas: matplotlib.figure.Figure) -> None:
    panels, image = canvas.subplots(len(lens._readings), squeeze=False)[:, 0], None
    size = 5.5 if is_column(canvas) else 6.5
    for axes, (name, reading) in zip(panels, lens._readings.items(), strict=True):
        probabilities_TL = reading.probabilities[:, shown, 0][layers].T
        image = axes.imshow(probabilities_TL, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, layer), text in np.ndenumerate(lens._best(reading)[:, shown][layers].T):
            short = shortened(drawable(text), _LONGEST_LABEL)
            color = "white" if probabilities_TL[row, layer] >= _DARK else INK
            axes.text(layer, row, short, ha="center", va="center", fontsize=size, color=color, in_layout=False)
        axes.set(title=f"The {name} lens", xlabel="layer")
        axes.set_xticks(range(len(layers)), list(map(str, layers)))
        axes.set_yticks(range(len(shown)), [token_label(lens.tokens[position]) for position in shown])
        axes.grid(False)
    assert image is not None
    canvas.colorbar(image, ax=panels, label="probability", shrink=0.6, aspect=30, pad=0.01)
