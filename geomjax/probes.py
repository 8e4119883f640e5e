"""Classifiers that read the sum of a subset of terms: linear probes, and nearest neighbours.

Axis letters: N examples, K terms, D width, C classes, P subsets, R seeds. An example may take only the classes of
its own group, as a word takes only the senses of its lemma.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

Integers = Int[Array | np.ndarray, " N"]


class Inputs(NamedTuple):
    terms: Float[Array | np.ndarray, "N K D"]
    groups: Integers


class Hyperparameters(NamedTuple):
    """Each is an array with a value for every subset."""

    learning_rate: Any
    weight_decay: Any
    dropout: Any


class Features(NamedTuple):
    """How each subset's probe reads the terms: their sum, standardised as on the training examples."""

    subset: Float[Array | np.ndarray, "P K"]
    mean: Float[Array | np.ndarray, "P D"]
    scale: Float[Array | np.ndarray, "P D"]

    @classmethod
    def of(cls, terms: Float[np.ndarray, "N K D"]) -> "Features":
        chosen, means, scales = subsets(terms.shape[1]), [], []
        for subset in chosen:
            x = subset @ terms
            mean, spread = x.mean(0, dtype=np.float64), x.std(0, dtype=np.float64)
            means.append(mean)
            # Where only rounding varies, standardising would blow it up into a feature.
            scales.append(np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-6 * np.abs(mean)))
        return cls(chosen, np.array(means, np.float32), np.array(scales, np.float32))


def subsets(terms: int) -> Float[np.ndarray, "P K"]:
    """Every non-empty subset as a row of 0s and 1s: single terms first, the whole embedding last."""
    members = [some for size in range(terms) for some in itertools.combinations(range(terms), size + 1)]
    return np.array([[term in some for term in range(terms)] for some in members], np.float32)


@functools.partial(jax.jit, static_argnames=("epochs", "batch_size", "at_once"))
def train_and_predict(
    keys: Array,
    features: Features,
    hyperparameters: Hyperparameters,
    train: Inputs,
    classes: Int[Array | np.ndarray, "R N"],
    group_of_class: Int[Array | np.ndarray, " C"],
    queries: Inputs,
    *,
    epochs: int,
    batch_size: int,
    at_once: tuple[int, int],
) -> Int[Array, "R P queries"]:
    """Trains a softmax regression for each seed and subset with AdamW, and returns their classes for `queries`.

    The probes are one `vmap` over seeds and subsets, or as many of each as `at_once` allows. The probes of one seed
    share their batches and dropout draws, so that their differences are paired.
    """
    count, _, width = train.terms.shape
    batch_size = min(batch_size, count)
    steps = epochs * math.ceil(count / batch_size)

    def one_probe(key: Array, classes: Array, features: Features, chosen: Hyperparameters) -> Array:
        def read(terms: Array) -> Any:
            total = sum(features.subset[term] * terms[..., term, :] for term in range(terms.shape[-2]))
            return (total - features.mean) * features.scale

        def logits(params: Any, x: Array, groups: Array) -> Array:
            return jnp.where(groups[..., None] == group_of_class, x @ params["kernel"] + params["bias"], -1e30)

        optimiser = optax.adamw(
            lambda step: chosen.learning_rate * (1 - step / steps),
            weight_decay=chosen.weight_decay,
            mask={"kernel": True, "bias": False},
        )

        def step(carry: Any, batch: Any) -> tuple[Any, None]:
            (params, state), (rows, key) = carry, batch
            is_read = jax.random.uniform(key, (batch_size, width), jnp.float32) >= chosen.dropout
            x = jnp.where(is_read, read(jnp.asarray(train.terms)[rows]) / (1 - chosen.dropout), 0)

            def loss(params: Any) -> Array:
                scores = logits(params, x, jnp.asarray(train.groups)[rows])
                return optax.softmax_cross_entropy_with_integer_labels(scores, classes[rows]).mean()

            updates, state = optimiser.update(jax.grad(loss)(params), state, params)
            return (optax.apply_updates(params, updates), state), None

        order_key, dropout_key = jax.random.split(key)
        orders = jax.vmap(lambda key: jax.random.permutation(key, count))(jax.random.split(order_key, epochs))
        batches = jnp.resize(orders, (steps, batch_size)), jax.random.split(dropout_key, steps)
        # A probe starts as the majority baseline.
        prior = jnp.log(jnp.bincount(classes, length=len(group_of_class)) / count).astype(jnp.float32)
        params = {"kernel": jnp.zeros((width, len(prior)), jnp.float32), "bias": prior}
        (params, _), _ = jax.lax.scan(step, (params, optimiser.init(params)), batches)
        return jax.lax.map(
            lambda query: logits(params, read(query.terms), query.groups).argmax(), queries, batch_size=batch_size
        )

    def one_seed(seed: tuple[Array, Array]) -> Array:
        return jax.lax.map(
            lambda of_probe: one_probe(*seed, *of_probe), (features, hyperparameters), batch_size=at_once[1]
        )

    with jax.default_matmul_precision("highest"):
        return jax.lax.map(one_seed, (keys, classes), batch_size=at_once[0])


def nearest_neighbours(
    train: Inputs, classes: Int[np.ndarray, "R N"], queries: Inputs, neighbours: Sequence[int]
) -> Int[np.ndarray, "R P queries"]:
    """The commonest class among each query's nearest examples of its group, by cosine. The nearer wins a tie.

    `neighbours` says how many vote, for each subset.
    """
    chosen = subsets(train.terms.shape[1])
    predicted = np.empty((len(classes), len(chosen), len(queries.groups)), int)
    for group in np.unique(queries.groups):
        known, asked = np.flatnonzero(train.groups == group), np.flatnonzero(queries.groups == group)
        known_terms, asked_terms = train.terms[known], queries.terms[asked]
        for number, (subset, voters) in enumerate(zip(chosen, neighbours, strict=True)):
            cosines = _unit(subset @ asked_terms) @ _unit(subset @ known_terms).T
            votes_RQV = classes[:, known[np.argsort(-cosines, axis=-1, kind="stable")[:, :voters]]]
            winner_RQ1 = (votes_RQV[..., None] == votes_RQV[..., None, :]).sum(-1).argmax(-1)[..., None]
            predicted[:, number, asked] = np.take_along_axis(votes_RQV, winner_RQ1, -1)[..., 0]
    return predicted


def _unit(x: Any) -> np.ndarray:
    x = np.asarray(x, np.float64)
    return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), np.finfo(float).tiny)
