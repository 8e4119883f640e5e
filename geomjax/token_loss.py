"""A head and its cross-entropy in one, so that on a CPU no logits leave the cache and none are computed in vain."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from geomjax.models.layers import widened
from geomjax.training import Scalar, cross_entropy

_LEAST_CHUNK = 128  # Tokens.

Logits = Callable[[Any, Array], Array]  # Of the head's weights, and some embeddings.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def total_loss(
    logits_of: Logits,
    weights: Any,
    embeddings: Float[Array, "B T D"],
    labels: Int[Array, "B T"],
    scored: Bool[Array, "B T"],
    smoothing: float | Scalar,
) -> Scalar:
    """The sum of `cross_entropy` over the scored tokens. It has gradients for `weights` and `embeddings`."""
    return _plain(logits_of, weights, embeddings, labels, scored, smoothing)


def _plain(logits_of: Logits, weights: Any, x: Array, labels: Array, scored: Array, smoothing: Any) -> Scalar:
    return jnp.where(scored, cross_entropy(logits_of(weights, x), labels, smoothing), 0).sum()


def _with_gradients(logits_of: Logits, *arguments: Any) -> tuple[Scalar, Any]:
    at_once = jax.value_and_grad(functools.partial(_plain, logits_of), (0, 1))
    # The number of chunks is traced, which would make a GPU wait for the host.
    return jax.lax.platform_dependent(*arguments, cpu=functools.partial(_in_chunks, logits_of), default=at_once)


def _in_chunks(logits_of: Logits, weights: Any, x: Array, labels: Array, scored: Array, smoothing: Any) -> Any:
    # Each chunk adds to the whole gradient of the weights, which is little beside its products if it is this long.
    size = min(max(_LEAST_CHUNK, x.shape[-1]), scored.size)
    count, x_ND, labels_N = scored.sum(), x.reshape(scored.size, -1), labels.ravel()
    (places,) = jnp.nonzero(scored.ravel(), size=-(-scored.size // size) * size, fill_value=scored.size)

    def add_chunk(number: Array, so_far: tuple[Scalar, Any, Array]) -> tuple[Scalar, Any, Array]:
        total, for_weights, for_x = so_far
        chunk = jax.lax.dynamic_slice_in_dim(places, number * size, size)
        own_x, own_labels = (array.at[chunk].get(mode="fill", fill_value=0) for array in (x_ND, labels_N))
        logits, backward = jax.vjp(logits_of, weights, own_x)
        is_real, pieces = chunk < scored.size, logits.shape[-1]
        # As `cross_entropy`, but the loss and its gradient share one exponential.
        highest = logits.max(-1)
        weights_NV = jnp.exp(logits - highest[:, None])
        totals, of_label = weights_NV.sum(-1), jnp.take_along_axis(logits, own_labels[:, None], -1)[:, 0]
        losses = highest + jnp.log(totals) - (1 - smoothing) * of_label - smoothing * logits.mean(-1)
        loss = jnp.where(is_real, losses, 0).sum()
        target = (1 - smoothing) * (own_labels[:, None] == jnp.arange(pieces)) + smoothing / pieces
        of_weights, of_x = backward(is_real[:, None] * (weights_NV * (1 / totals)[:, None] - target))
        return total + loss, jax.tree.map(jnp.add, for_weights, of_weights), for_x.at[chunk].set(of_x, mode="drop")

    zeros = jax.tree.map(lambda weight: widened(jnp.zeros_like(weight)), weights)
    nothing = widened(jnp.zeros((), x.dtype)), zeros, jnp.zeros_like(x_ND)
    total, for_weights, for_x = jax.lax.fori_loop(0, -(-count // size), add_chunk, nothing)
    return total, (jax.tree.map(lambda a, b: a.astype(b.dtype), for_weights, weights), for_x.reshape(x.shape))


def _backward(_: Logits, gradients: Any, scale: Scalar) -> tuple[Any, ...]:
    return *jax.tree.map(lambda gradient: (scale * gradient).astype(gradient.dtype), gradients), None, None, None


total_loss.defvjp(_with_gradients, _backward)
