"""The logit lens: the tokens that a model's head reads from every layer and token of a text."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from geomjax.errors import InputError
from geomjax.models import Intervention, Transformer
from geomjax.relations.decoding import top_tokens

from ...checkpoints.bundle import Checkpoint, Tokenizer
from ..estimates.frames import long_table, stacked
from ..reports import notebook
from .activations import read_sentences, whole_sentences
from .batching import decoder_input
from .language_model import token_text
from .loop import Inference, in_chunks, refuse_traced
from .terms.request import Request

_STATES_AT_ONCE = 128  # Each has a logit for the whole vocabulary.


class Reading(NamedTuple):
    """The k likeliest tokens of each cell, for layers 0 to L and T positions."""

    tokens: Int[np.ndarray, "L+1 T k"]
    probabilities: Float[np.ndarray, "L+1 T k"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Lens:
    """Shows itself in a notebook. `to_frame` has the numbers, and `to_html` the same picture for a page.

    Attributes:
        prompt: The text.
        tokens: Its tokens. The attribute lens leaves out any start token that the tokenizer adds.
    """

    prompt: str
    tokens: Sequence[str]
    _readings: Mapping[str, Reading]
    _texts: Mapping[int, str]

    @classmethod
    def of(cls, tokenizer: Tokenizer, prompt: str, ids: Sequence[int], readings: Mapping[str, Reading]) -> "Lens":
        seen = {*ids, *(token for reading in readings.values() for token in reading.tokens.ravel().tolist())}
        texts = {token: token_text(tokenizer, token) for token in seen}
        return cls(prompt=prompt, tokens=[texts[token] for token in ids], _readings=readings, _texts=texts)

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


def logit_lens(
    checkpoint: Checkpoint, text: str, target: str | None, top: int, intervention: Intervention | None
) -> Lens:
    config = checkpoint.model.config
    if config.head is None:
        raise InputError("this model has no language-model head, and so no logit lens.")
    if not isinstance(top, int) or not 1 <= top <= config.stack().vocabulary_size:
        raise InputError(f"top is how many tokens to keep, from 1 to the vocabulary's size, not {top!r}.")
    refuse_traced(checkpoint.params, intervention)
    request = Request.of(config, "sublayer")
    (sentence,) = whole_sentences(checkpoint, request, text, target)
    (states_LTD,) = read_sentences(checkpoint, request, [sentence], "stream", intervention)
    decode = functools.partial(Inference(checkpoint).run, _top_tokens, static=(top,))
    found = in_chunks(decode, _STATES_AT_ONCE, np.concatenate(states_LTD))
    reading = Reading(*(x.reshape(*states_LTD.shape[:2], top) for x in found))
    return Lens.of(checkpoint.tokenizer, sentence.text, decoder_input(checkpoint, sentence.ids), {"logit": reading})


def token_label(text: str) -> str:
    return notebook.visible(text.strip(" ") or text)


def _top_tokens(model: Transformer, top: int, params: Any, states_ND: Any) -> Any:
    return top_tokens(model, params, states_ND, top)
