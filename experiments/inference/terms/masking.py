"""What a model predicts with some of its input tokens masked, and gradient × input: for packed rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geomjax.models import Batch, Intervention, State, Transformer, Visit
from geomjax.models.sites import chain
from geomjax.models.stack import rematerialising

from ..loop import Inference, packed_shape
from ..packing import fill_batches
from .backward import Query

_LONGEST_KEPT = 256  # Tokens. The gradient of a longer row computes each layer again, to save memory.


class Masked(NamedTuple):
    """A query, and the tokens of its given text that are masked. Those are the source's, if there is one."""

    query: Query
    positions: Sequence[int] = ()


class _Rows(NamedTuple):
    batch: Batch
    factors: Any  # Of the given text's embeddings.
    chosen: Any  # The id that is asked for at each position, or -1.


class _Scaled(Intervention):
    """Multiplies each token's embedding, at layer 0."""

    factors: Float[Array, "B T"]

    def at_state(self, site: State) -> Visit:
        return Visit(site.value * jnp.where(site.layer == 0, self.factors, 1)[..., None].astype(site.value.dtype))


def predictions(inference: Inference, queries: Sequence[Query], intervention: Any = None) -> list[np.ndarray]:
    """The likeliest id at each of a query's positions."""
    found = _by_position(inference, _predicted, list(map(Masked, queries)), intervention)
    return [each[list(query.positions)] for query, each in zip(queries, found, strict=True)]


def probabilities(inference: Inference, masked: Sequence[Masked]) -> np.ndarray:
    """The mean probability of each query's ids. A masked token becomes the mask token, or else loses its embedding."""
    found = _by_position(inference, _probabilities, masked, None)
    return np.array([each[list(one.query.positions)].mean() for one, each in zip(masked, found, strict=True)], float)


def gradient_times_input(inference: Inference, queries: Sequence[Query]) -> list[np.ndarray]:
    """For each token of the stack that reads the given text: its embedding times the gradient of the logits' sum."""
    return _by_position(inference, _gradients, list(map(Masked, queries)), None, of_source=True)


def _by_position(
    inference: Inference, function: Callable[..., Any], masked: Sequence[Masked], edit: Any, *, of_source: bool = False
) -> list[np.ndarray]:
    if not masked:
        return []
    checkpoint, sentences = inference.checkpoint, [one.query.sentence for one in masked]
    lengths_2N = np.array([(len(one.source_ids or one.ids), len(one.ids)) for one in sentences]).T
    shape = packed_shape([max(one.ids, one.source_ids or (), key=len) for one in sentences], len(sentences))
    found, side = {}, int(not of_source)
    for placement in fill_batches(lengths_2N, lambda _: shape):
        given, is_kept, read, types, chosen = [], [], [], [], []
        for query, positions in (masked[number] for number in placement.members):
            ids = np.array(query.sentence.source_ids or query.sentence.ids)
            is_masked = np.isin(np.arange(len(ids)), positions)
            given.append(ids if checkpoint.mask_id is None else np.where(is_masked, checkpoint.mask_id, ids))
            is_kept.append(~is_masked | (checkpoint.mask_id is not None))
            read.append(query.read(checkpoint))
            types.append(query.sentence.types or [0] * len(read[-1]))
            chosen.append(np.zeros(len(read[-1]), int))
            chosen[-1][list(query.positions)] = np.add(query.ids, 1)  # So that padding asks for nothing.
        tokens = placement.lay_out(given, source=True)
        if checkpoint.model.config.is_encoder_decoder:
            batch = Batch(placement.lay_out(read), tokens)
        else:
            batch = Batch(tokens._replace(types=placement.lay_out(types).ids))
        factors = placement.lay_out(is_kept, source=True).ids.astype(checkpoint.dtype)
        values = inference.run(function, _Rows(batch, factors, placement.lay_out(chosen).ids - 1), shared=(edit,))
        for number, row, column in zip(placement.members, placement.rows, placement.columns[side], strict=True):
            found[number] = values[row, column : column + lengths_2N[side, number]].copy()
    return [found[number] for number in range(len(masked))]


def _logits(model: Transformer, params: Any, edit: Any, rows: _Rows) -> Float[Array, "B T V"]:
    scaled = _Scaled(rows.factors, stack="encoder" if model.config.encoder else None)
    output: Any = model.apply(params, rows.batch, intervention=chain(scaled, edit))
    return output.logits


def _predicted(model: Transformer, params: Any, edit: Any, rows: _Rows) -> Array:
    return _logits(model, params, edit, rows).argmax(-1)


def _probabilities(model: Transformer, params: Any, edit: Any, rows: _Rows) -> Array:
    normalised = jax.nn.softmax if model.config.has_softmax else jax.nn.sigmoid
    return _of_chosen(normalised(_logits(model, params, edit, rows)), rows)


def _gradients(model: Transformer, params: Any, edit: Any, rows: _Rows) -> Array:
    def total(factors: Array) -> Array:
        logits_BTV = _logits(model, params, edit, rows._replace(factors=factors))
        return _of_chosen(logits_BTV - model.config.has_softmax * logits_BTV.mean(-1, keepdims=True), rows).sum()

    with rematerialising(model.widens or rows.factors.shape[1] > _LONGEST_KEPT):
        return jax.grad(total)(rows.factors)


def _of_chosen(values_BTV: Array, rows: _Rows) -> Float[Array, "B T"]:
    return jnp.where(rows.chosen >= 0, jnp.take_along_axis(values_BTV, rows.chosen[..., None], -1)[..., 0], 0)
