"""The attribute lens: what an operator reads from every layer and token of a prompt, beside the logit lens."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib.figure
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from geomjax.relations import Operator

from ..decomposing import display
from ..reporting import INK, Figure
from .prompts import Prompt
from .runner import Runner

_TOKENS_A_FIGURE = 16
_LONGEST_LABEL = 9
_DARK = 0.6  # From this probability on, a cell's text is white.


class Reading(NamedTuple):
    """The k likeliest tokens of each cell, for layers 0 to L and T positions."""

    tokens: Int[np.ndarray, "L+1 T k"]
    probabilities: Float[np.ndarray, "L+1 T k"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Lens:
    """Shows itself in a notebook. `to_frame` has the numbers, and `to_html` the same picture for a page.

    Attributes:
        prompt: The text.
        tokens: Its tokens, without the start token.
    """

    prompt: str
    tokens: Sequence[str]
    _readings: Mapping[str, Reading]
    _texts: Mapping[int, str]

    def to_frame(self) -> pd.DataFrame:
        """A row for each lens ("attribute" or "logit"), layer, position and place among the likeliest tokens."""
        rows = [
            (
                name,
                layer,
                position,
                self.tokens[position],
                place + 1,
                self._texts[token],
                probabilities[layer, position, place],
            )
            for name, (tokens, probabilities) in self._readings.items()
            for (layer, position, place), token in np.ndenumerate(tokens)
        ]
        return pd.DataFrame(rows, columns=["lens", "layer", "position", "token", "top", "prediction", "probability"])

    def to_html(self) -> str:
        tables = "".join(self._table(name, reading) for name, reading in self._readings.items())
        return f'{display.paragraph(self.prompt)}<div style="display:flex;flex-wrap:wrap;gap:0 2em">{tables}</div>'

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return f"<Lens: {' and '.join(self._readings)}, {len(self.tokens)} tokens of {self.prompt!r}>"

    def _table(self, name: str, reading: Reading) -> str:
        layers = [str(layer) for layer in range(len(reading.tokens))]
        lines = ["".join(map(display.heading, ["layer", *layers]))]
        for position, token in enumerate(self.tokens):
            cells = zip(self._best(reading)[:, position], reading.probabilities[:, position, 0], strict=True)
            lines.append(display.heading(display.visible(token)) + "".join(_cell(*cell) for cell in cells))
        body = "".join(f"<tr>{line}</tr>" for line in lines)
        return (
            f'<div {display.PLAIN} style="overflow-x:auto;margin-bottom:1em"><b>The {name} lens</b>'
            f'<table style="border-collapse:collapse;font-size:85%;table-layout:auto">{body}</table></div>'
        )

    def _best(self, reading: Reading) -> np.ndarray:
        return np.array([[_label(self._texts[token]) for token in row] for row in reading.tokens[..., 0]], object)


def look(runner: Runner, operator: Operator | None, prompt: str, top: int) -> Lens:
    speller = runner.speller
    ids, start = speller.encode(Prompt(prompt, len(prompt))).ids, len(speller.start)
    states_LTD = runner.every_state(ids)[:, start:]
    views = {"attribute": runner.apply(operator, states_LTD)} if operator is not None else {}
    readings = {
        name: Reading(*runner.top_with_probabilities(states, top))
        for name, states in (views | {"logit": states_LTD}).items()
    }
    seen = {*ids, *(token for reading in readings.values() for token in reading.tokens.ravel().tolist())}
    texts = {token: speller.label(token) for token in seen}
    return Lens(prompt=prompt, tokens=[texts[token] for token in ids[start:]], _readings=readings, _texts=texts)


def figures(lens: Lens, name: str) -> list[Figure]:
    """Tokens run down and layers across. A long prompt takes several figures."""
    layers, starts = len(lens._readings["logit"].tokens), range(0, len(lens.tokens), _TOKENS_A_FIGURE)
    found = []
    for number, start in enumerate(starts, 1):
        shown = range(start, min(start + _TOKENS_A_FIGURE, len(lens.tokens)))
        found.append(
            Figure(
                f"{name}-part-{number}" if len(starts) > 1 else name,
                f"The likeliest token of each state, shaded by its probability, at positions {start} to {shown[-1]}.",
                functools.partial(_draw, lens, shown),
                width=max(9.0, 1.4 + 0.58 * layers),
                height=len(lens._readings) * (0.75 + 0.2 * len(shown)),
            )
        )
    return found


def _draw(lens: Lens, shown: range, canvas: matplotlib.figure.Figure) -> None:
    panels, image = canvas.subplots(len(lens._readings), squeeze=False)[:, 0], None
    for axes, (name, reading) in zip(panels, lens._readings.items(), strict=True):
        probabilities_TL = reading.probabilities[:, shown, 0].T
        image = axes.imshow(probabilities_TL, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, layer), text in np.ndenumerate(lens._best(reading)[:, shown].T):
            short = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
            color = "white" if probabilities_TL[row, layer] >= _DARK else INK
            axes.text(layer, row, short, ha="center", va="center", fontsize=6.5, color=color, in_layout=False)
        axes.set(title=f"The {name} lens", xlabel="layer", xticks=range(len(reading.tokens)))
        axes.set_yticks(range(len(shown)), [_label(lens.tokens[position]) for position in shown])
        axes.grid(False)
    assert image is not None
    canvas.colorbar(image, ax=panels, label="probability", shrink=0.6, aspect=30, pad=0.01)


def _label(text: str) -> str:
    return display.visible(text.strip(" ") or text)


def _cell(text: str, probability: float) -> str:
    style = f"{display.CELL};background:rgba(67,147,195,{0.85 * probability:.2f})"
    return f'<td style="{style}" title="probability {probability:.3f}">{display.escaped(text)}</td>'
