"""The attribute lens: what an operator reads from every layer and token of a prompt, beside the logit lens."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from geomjax.errors import InputError
from geomjax.relations import Operator

from ....checkpoints.bundle import added_tokens
from ...estimates.frames import long_table, stacked
from ...inference.batching import check_fits
from ...inference.language_model import encode_open
from ...reports import notebook
from .runner import Runner


class Reading(NamedTuple):
    """The k likeliest tokens of each cell, for layers 0 to L and T positions."""

    tokens: Int[np.ndarray, "L+1 T k"]
    probabilities: Float[np.ndarray, "L+1 T k"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Lens:
    """Shows itself in a notebook. `to_frame` has the numbers, and `to_html` the same picture for a page.

    Attributes:
        prompt: The text.
        tokens: Its tokens, without any start token that the tokenizer adds.
    """

    prompt: str
    tokens: Sequence[str]
    _readings: Mapping[str, Reading]
    _texts: Mapping[int, str]

    def to_frame(self) -> pd.DataFrame:
        """A row for each lens ("attribute" or "logit"), layer, position and place among the likeliest tokens."""
        tables, positions = {}, {"position": range(len(self.tokens)), "token": self.tokens}
        for name, (tokens_LTK, probabilities) in self._readings.items():
            axes = [{"layer": range(len(tokens_LTK))}, positions, {"top": range(1, tokens_LTK.shape[-1] + 1)}]
            texts = np.vectorize(self._texts.get, [object])(tokens_LTK)
            tables[name] = long_table(axes, prediction=texts, probability=probabilities).to_pandas()
        return stacked(tables, "lens")

    def to_html(self) -> str:
        tables = "".join(self._table(name, reading) for name, reading in self._readings.items())
        return f'{notebook.paragraph(self.prompt)}<div style="display:flex;flex-wrap:wrap;gap:0 2em">{tables}</div>'

    def _repr_html_(self) -> str:
        return self.to_html()

    def __repr__(self) -> str:
        return f"<Lens: {' and '.join(self._readings)}, {len(self.tokens)} tokens of {self.prompt!r}>"

    def _table(self, name: str, reading: Reading) -> str:
        layers = [str(layer) for layer in range(len(reading.tokens))]
        by_token = zip(self._best(reading).T, reading.probabilities[..., 0].T, strict=True)
        cells = [
            [notebook.cell(text, notebook.BLUE, 0.85 * p, f"probability {p:.3f}") for text, p in zip(*row, strict=True)]
            for row in by_token
        ]
        return notebook.table(f"The {name} lens", cells, list(map(notebook.visible, self.tokens)), layers, "layer")

    def _best(self, reading: Reading) -> np.ndarray:
        return np.array([[token_label(self._texts[token]) for token in row] for row in reading.tokens[..., 0]], object)


def look(runner: Runner, operator: Operator | None, prompt: str, top: int) -> Lens:
    """The logit lens reads the prompt as `Model.logits` does. An operator reads it as its relation's were read."""
    (ids,), (opening, _) = encode_open(runner.checkpoint, [prompt]), added_tokens(runner.checkpoint.tokenizer)
    if len(ids) == len(opening):
        raise InputError(f"the prompt {prompt!r} has no tokens. Give another.")
    check_fits(ids, runner.stack, f"the prompt that ends {prompt[-50:]!r}")
    shown, views = ids[len(opening) :], {}
    if operator is not None:
        start = runner.tokenizer.start if operator.relation else ()
        started = ids if tuple(ids[: len(start)]) == start else [*start, *ids]
        check_fits(started, runner.stack, f"the prompt that ends {prompt[-50:]!r}")
        views["attribute"] = runner.apply(operator, _states(runner, started, with_positions=operator.layer > 0))
    views["logit"] = _states(runner, ids, with_positions=True)
    readings = {
        name: Reading(*runner.top_with_probabilities(states_LTD[:, -len(shown) :], top))
        for name, states_LTD in views.items()
    }
    seen = {*ids, *(token for reading in readings.values() for token in reading.tokens.ravel().tolist())}
    texts = {token: runner.tokenizer.label(token) for token in seen}
    return Lens(prompt=prompt, tokens=[texts[token] for token in shown], _readings=readings, _texts=texts)


def _states(runner: Runner, ids: Sequence[int], *, with_positions: bool) -> Float[np.ndarray, "L+1 T D"]:
    """The stream. An operator of layer 0 is estimated on token embeddings, which lack the positions."""
    states_LTD, first_input_TD = runner.every_state(ids)
    return np.concatenate([first_input_TD[None], states_LTD[1:]]) if with_positions else states_LTD


def token_label(text: str) -> str:
    return notebook.visible(text.strip(" ") or text)
