"""One sentence's terms, with their tokens."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float

from geomjax.errors import InputError

from ...estimates.frames import long_table
from ...reports import notebook
from ..averaging import Exactness


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LogitTerms:
    """What each last-layer term adds to one logit a position, less the mean logit or that of `versus`.

    Attributes:
        positions: The T positions, from 0: all of them, or the one that a classifier of sentences reads.
        tokens: The tokens that the stack read there.
        chosen: At each position, the token or label whose logit is split.
        terms: The K terms' names.
        term_tokens: The token that each term stands for, under the `tokens` scheme.
        contributions: They sum over terms to `logits`.
        logits: Those differences, from the ordinary forward pass.
    """

    positions: tuple[int, ...]
    tokens: tuple[str, ...]
    chosen: tuple[str, ...]
    terms: tuple[str, ...]
    term_tokens: Mapping[str, str]
    contributions: Float[np.ndarray, "K T"]
    logits: Float[np.ndarray, " T"]

    def to_frame(self) -> pd.DataFrame:
        """A row for each term and position: term, position, token, chosen, logit, contribution."""
        return logit_rows(self).to_pandas()

    def __repr__(self) -> str:
        return f"<LogitTerms: {len(self.terms)} terms at {len(self.tokens)} positions>"

    def _repr_html_(self) -> str:
        columns = [f"{token} → {chosen}" for token, chosen in zip(self.tokens, self.chosen, strict=True)]
        rows = _term_labels(self.terms, self.term_tokens)
        return notebook.shaded_table("Contribution to the difference of logits", self.contributions, rows, columns)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Result:
    """A sentence, split at every layer. Layer 0 is the embedding, and layer l the output of block l.

    Attributes:
        text: What the stack was given: for a decoder with an encoder, the target or the model's translation.
        source: That decoder's source text; otherwise None.
        tokens: The T tokens that the stack read. That decoder reads its start token first, and no end token.
        source_tokens: The source's tokens, or none.
        terms: The K terms' names.
        term_tokens: The token that each term stands for, under the `tokens` scheme.
        indicators: An array for each indicator's name. NaN is undefined.
        error: ‖Σz − e‖ / ‖e‖.
        error_over_terms: ‖Σz − e‖ / Σ‖z‖.
        cancellation: Σ‖z‖ / ‖e‖.
        vectors: The terms z themselves, on request.
        embeddings: With `vectors`, the embeddings e of the ordinary forward pass.
        logits: The terms' contributions to a logit, on request.
    """

    text: str
    source: str | None
    tokens: tuple[str, ...]
    source_tokens: tuple[str, ...]
    terms: tuple[str, ...]
    term_tokens: Mapping[str, str]
    indicators: Mapping[str, Float[np.ndarray, "L+1 K T"]]
    error: Float[np.ndarray, "L+1 T"]
    error_over_terms: Float[np.ndarray, "L+1 T"]
    cancellation: Float[np.ndarray, "L+1 T"]
    vectors: Float[np.ndarray, "L+1 K T D"] | None = None
    embeddings: Float[np.ndarray, "L+1 T D"] | None = None
    logits: LogitTerms | None = None

    def to_frame(self) -> pd.DataFrame:
        """A row for each value: layer, term, position, token, indicator, value."""
        return token_rows(self).to_pandas()

    def table(self, indicator: str = "importance", *, layer: int = -1) -> pd.DataFrame:
        """One indicator at one layer, by default the last: a row for each term, a column for each token."""
        if indicator not in self.indicators:
            raise InputError(f"there is no indicator {indicator!r}. Choose from {', '.join(self.indicators)}.")
        if not -len(self.error) <= layer < len(self.error):
            raise InputError(f"there is no layer {layer}: they run from 0 to {len(self.error) - 1}.")
        columns = pd.MultiIndex.from_tuples(list(enumerate(self.tokens)), names=["position", "token"])
        return pd.DataFrame(self.indicators[indicator][layer], pd.Index(self.terms, name="term"), columns)

    def __repr__(self) -> str:
        sizes = f"layers 0 to {len(self.error) - 1}, {len(self.terms)} terms, {len(self.tokens)} tokens"
        return f"<Result of {self.text[:60]!r}: {sizes}, reconstruction error {self.error.max():.1e}>"

    def _repr_html_(self) -> str:
        importance, rows = self.indicators["importance"], _term_labels(self.terms, self.term_tokens)
        by_layer = np.ma.masked_invalid(importance).mean(-1, dtype=np.float64).filled(np.nan)
        layers = [str(layer) for layer in range(len(importance))]
        heading = self.text if self.source is None else f"{self.source} → {self.text}"
        by_token = f"Importance at the last layer ({layers[-1]}), by token"
        parts = [
            notebook.paragraph(f"{heading} (reconstruction error {self.error.max():.1e})"),
            notebook.shaded_table(by_token, importance[-1], rows, self.tokens),
            notebook.shaded_table("Mean importance, by layer", by_layer.T, rows, layers),
            self.logits._repr_html_() if self.logits else "",
        ]
        return "".join(parts)


def exactness_of(result: Result) -> Exactness:
    return Exactness(*(float(x.max()) for x in (result.error, result.error_over_terms, result.cancellation)))


def token_rows(result: Result) -> pa.Table:
    axes = [
        {"layer": range(len(result.error))},
        {"term": result.terms},
        {"position": range(len(result.tokens)), "token": result.tokens},
        {"indicator": list(result.indicators)},
    ]
    return long_table(axes, value=np.stack(list(result.indicators.values()), -1))


def logit_rows(terms: LogitTerms) -> pa.Table:
    positions = {"position": terms.positions, "token": terms.tokens, "chosen": terms.chosen}
    axes = [{"term": terms.terms}, positions | {"logit": terms.logits}]
    return long_table(axes, contribution=terms.contributions)


def _term_labels(terms: Sequence[str], term_tokens: Mapping[str, str]) -> list[str]:
    return [f"{term} {notebook.visible(term_tokens[term])}" if term in term_tokens else term for term in terms]
