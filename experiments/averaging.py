"""Indicators summed over each sentence's real tokens, and a tally of how exactly the terms summed."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from geomjax.decomposition import Decomposition, decompose
from geomjax.indicators import INDICATORS, Indicator
from geomjax.ledger import Scheme
from geomjax.models import Batch, Transformer

_LOG = logging.getLogger(__name__)

_LARGE_CANCELLATION = 100.0


class SentenceSums(NamedTuple):
    """I is the indicators, in the order given. A mean is `sums / counts`; undefined values are in neither."""

    sums: Float[Any, "B L+1 K I"]
    counts: Int[Any, "B L+1 K I"]
    # The largest over each sentence's tokens and layers; infinite where the model gave NaN.
    error: Float[Any, " B"]
    error_over_terms: Float[Any, " B"]
    cancellation: Float[Any, " B"]


def sentence_sums(
    model: Transformer,
    params: Any,
    batch: Batch,
    scheme: str | Scheme,
    *,
    stack: str | None = None,
    chunk: int | None = None,
    indicators: Mapping[str, Indicator] = INDICATORS,
) -> SentenceSums:
    """For batches of one sentence a row. Pure: call it under `jit`, or through `geomjax.mapping.map_rows`."""

    def reduce(z: Any, e: Any) -> Any:
        return jnp.stack([indicator(z, e) for indicator in indicators.values()], -1)

    split = decompose(model, params, batch, scheme, reduce=reduce, stack=stack, chunk=chunk)
    tokens = batch.source if stack == "encoder" and batch.source else batch.tokens
    return sum_over_tokens(split, split.values, tokens.mask)


def sum_over_tokens(split: Decomposition, values: Float[Any, "L+1 K B T I"], mask: Any) -> SentenceSums:
    defined = mask[:, :, None] & ~jnp.isnan(values)
    sums, counts = jnp.where(defined, values, 0).sum(3), defined.sum(3)

    def worst(by_token: Any) -> Any:
        return jnp.where(jnp.isnan(by_token), jnp.inf, by_token).max((0, 2))

    checks = worst(split.error), worst(split.error_over_terms), worst(split.cancellation)
    return SentenceSums(jnp.moveaxis(sums, 2, 0), jnp.moveaxis(counts, 2, 0), *checks)


def mean(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """NaN where nothing was counted."""
    return np.divide(sums, counts, out=np.full(np.shape(sums), np.nan), where=counts > 0)


@dataclasses.dataclass
class Exactness:
    """The worst seen so far. The names are the manifest's."""

    max_reconstruction_error: float = 0.0
    max_reconstruction_error_over_terms: float = 0.0
    max_cancellation: float = 0.0

    def add(self, sums: SentenceSums) -> None:
        worst = (float(np.max(check)) for check in (sums.error, sums.error_over_terms, sums.cancellation))
        self.merge(Exactness(*worst))

    def merge(self, other: "Exactness") -> None:
        for name, value in dataclasses.asdict(other).items():
            setattr(self, name, max(getattr(self, name), value))

    def warn(self, mend: str = "--dtype=float64") -> str | None:
        """Logs and returns a warning, where terms are so large that their sum loses digits."""
        if self.max_cancellation < _LARGE_CANCELLATION or self.max_reconstruction_error < 1e-5:
            return None
        message = (
            f"Terms cancel: together they are up to {self.max_cancellation:.0f} times as long as their sum. The "
            f"reconstruction error reaches {self.max_reconstruction_error:.1e} of the embedding, and "
            f"{self.max_reconstruction_error_over_terms:.1e} of the terms. For more digits, use {mend}."
        )
        _LOG.warning(message)
        return message
