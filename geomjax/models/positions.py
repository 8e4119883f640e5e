"""Ways of telling a Transformer where its tokens are."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geomjax.models.config import RelativeBias


def sinusoids(positions: int, width: int) -> Float[np.ndarray, "positions D"]:
    """The table that transformers gives Marian's models: all sines, then all cosines."""
    angles = np.arange(positions)[:, None] / 10_000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], -1)


def timing_signal(first: int, positions: int, width: int) -> Float[np.ndarray, "positions D"]:
    """The table of Marian itself and of fairseq. Unlike in `sinusoids`, the last frequency is exactly 1 / 10,000."""
    angles = np.arange(first, first + positions)[:, None] / 10_000 ** np.linspace(0, 1, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles), np.zeros((positions, width % 2))], -1)


def rotate(
    x: Float[Array, "B H T C"],
    positions: Int[Array, "B T"],
    frequencies: Float[Array, " P"],
    interleaved: bool,
) -> Float[Array, "B H T C"]:
    """Rotates the first P pairs of channels. Pairs end half apart in either case: only dot products matter."""
    pairs = len(frequencies)
    angles = positions[:, None, :, None] * frequencies
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    if interleaved:
        first, second = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    else:
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, x[..., 2 * pairs :]], -1)


def relative_buckets(behind: Int[Array, "B T S"], config: RelativeBias, causal: bool) -> Int[Array, "B T S"]:
    """T5's bucket for a key that lies `behind` positions before its query: exact when near, logarithmic far off."""
    count = config.buckets if causal else config.buckets // 2
    exact = count // 2
    distances = np.arange(config.max_distance + 1)
    # A table made on the host, because a device's logarithm may round across a bucket's edge.
    logarithmic = np.log(np.maximum(distances, 1) / exact) / np.log(config.max_distance / exact)
    far = exact + np.floor(logarithmic * (count - exact) + 1e-9).astype(int)
    table = jnp.asarray(np.where(distances < exact, distances, np.minimum(far, count - 1)))
    if causal:
        return table[jnp.clip(behind, 0, config.max_distance)]
    return table[jnp.minimum(jnp.abs(behind), config.max_distance)] + count * (behind < 0)
