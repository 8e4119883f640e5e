"""The log-probability of continuations, under an intervention.

Sequences are packed into rows of one shape, each row a tree: tokens that several sequences open with, such as a
question before each of its choices, are read once. Logits are computed only where a token is scored.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from geomjax.errors import InputError
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.cache import Cache
from geomjax.models.sites import Intervention
from geomjax.precision import computing_type

from ....checkpoints.bundle import Checkpoint
from ...inference.language_model import check_language_model
from ...inference.loop import Inference, in_chunks, rows_at_once

_LOGITS_AT_ONCE = 128  # Tokens; each has a logit for the whole vocabulary.
_ROOT = -1


class Continuation(NamedTuple):
    """`ids[start:]` are scored, each given all before it. `start` is at least 1."""

    ids: Sequence[int]
    start: int


class Likelihoods(NamedTuple):
    sums: Float[np.ndarray, " N"]  # Of each continuation's log-probabilities.
    is_greedy: Bool[np.ndarray, " N"]  # Whether each of its tokens was the likeliest.


def log_likelihoods(
    checkpoint: Checkpoint,
    continuations: Sequence[Continuation],
    *,
    intervention: Intervention | None = None,
    width: int = 1,
    batch_size: int | None = None,
) -> Likelihoods:
    """Scores each continuation.

    Args:
        checkpoint: A decoder-only model. The suppression that it was trained with always applies.
        continuations: What to score. Neighbours that open alike share those tokens.
        intervention: Applied after that suppression.
        width: Rows have this many tokens, or as many as the longest sequence needs.
        batch_size: Rows at a time.
    """
    check_language_model(checkpoint)
    inference = Inference(checkpoint)
    score = functools.partial(inference.run, _log_probabilities)
    width = max(width, *(len(one.ids) - 1 for one in continuations))
    trees = _pack(continuations, width)
    rows, totals = rows_at_once(width, batch_size), np.zeros((len(continuations), 2))
    for first in range(0, len(trees), rows):
        batch = trees[first : first + rows]
        scored = [(row, *entry) for row, tree in enumerate(batch) for entry in tree.scored]
        row, column, ids, owner = np.array(scored, np.int32).T
        embedding_BTD = inference.run(_read, *_arrays(batch, (rows, width)), shared=(intervention,))
        np.add.at(totals, owner, in_chunks(score, _LOGITS_AT_ONCE, embedding_BTD[row, column], ids))
    return Likelihoods(totals[:, 0], totals[:, 1] == 0)


@dataclasses.dataclass
class _Tree:
    """One row. A node is a token after a parent node, and its number is its column."""

    nodes: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)  # (parent, id) -> column
    scored: list[tuple[int, int, int]] = dataclasses.field(default_factory=list)  # (column, next id, continuation)

    def size_with(self, ids: Sequence[int]) -> int:
        node, shared = _ROOT, 0
        while shared < len(ids) - 1 and (node, ids[shared]) in self.nodes:
            node, shared = self.nodes[node, ids[shared]], shared + 1
        return len(self.nodes) + len(ids) - 1 - shared

    def add(self, continuation: Continuation, number: int) -> None:
        ids, node = continuation.ids, _ROOT
        for following in range(1, len(ids)):
            node = self.nodes.setdefault((node, ids[following - 1]), len(self.nodes))
            if following >= continuation.start:
                self.scored.append((node, ids[following], number))


def _pack(continuations: Sequence[Continuation], width: int) -> list[_Tree]:
    trees = [_Tree()]
    for number, continuation in enumerate(continuations):
        if not 0 < continuation.start < len(continuation.ids):
            raise InputError(f"continuation {number} needs a token of context, and a token to score.")
        if trees[-1].size_with(continuation.ids) > width:
            trees.append(_Tree())
        trees[-1].add(continuation, number)
    return trees


def _arrays(trees: Sequence[_Tree], shape: tuple[int, int]) -> tuple[Tokens, Bool[np.ndarray, "B T T"]]:
    ids, ancestors = np.zeros(shape, np.int32), np.zeros((*shape, shape[1]), bool)
    for row, tree in enumerate(trees):
        for (parent, token), column in tree.nodes.items():
            if parent != _ROOT:
                ancestors[row, column] = ancestors[row, parent]
            ids[row, column], ancestors[row, column, column] = token, True
    depth = ancestors.sum(-1, dtype=np.int32)
    return Tokens(ids, np.maximum(depth - 1, 0), np.minimum(depth, 1)), ancestors


def _read(
    model: Transformer, params: Any, intervention: Intervention | None, tokens: Tokens, ancestors: Bool[Array, "B T T"]
) -> Float[Array, "B T D"]:
    """One step of a cache reads a whole tree, since the caller says which slots each token descends from."""
    rows, width = tokens.ids.shape
    cache = Cache.empty(model.config.stack(), rows, width, width, computing_type(model, params))
    apply: Any = functools.partial(model.apply, params, method="run")
    return apply(Batch(tokens), intervention=intervention, cache=cache._replace(ancestors=ancestors)).embedding


def _log_probabilities(model: Transformer, params: Any, x_ND: Array, ids: Int[Array, " N"]) -> Float[Array, "N 2"]:
    """Each id's log-probability, beside 1 if another token is likelier and otherwise 0."""
    logits_NV: Any = model.apply(params, x_ND, method="logits")
    chosen_N = jnp.take_along_axis(logits_NV, ids[:, None], -1)[:, 0]
    return jnp.stack([chosen_N - jax.nn.logsumexp(logits_NV, -1), chosen_N < logits_NV.max(-1)], -1)
