"""JAX's default random bits, Threefry-2x32 (Salmon et al., 2011), in a form that a CPU makes in one pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def random_words(key: Array, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """What `jax.random.bits` gives for a default key. On a CPU, that makes five passes over two arrays."""
    size, words = math.prod(shape), jax.random.key_data(key)
    half = -(-size // 2)
    # XLA stores what leaves a loop. Anything else it would draw again for each use.
    halves = lax.map(
        lambda first: _encrypted(words, first + lax.iota(jnp.uint32, half)), np.array([0, half], np.uint32)
    )
    return halves.ravel()[:size].reshape(shape)


@jax.jit
def _encrypted(key: UInt32[Array, " K"], counters: UInt32[Array, " N"]) -> UInt32[Array, " N"]:
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = jnp.full_like(counters, keys[0]), counters + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = (right << bits | right >> (32 - bits)) ^ left
        left, right = left + keys[group % 3], right + (keys[(group + 1) % 3] + np.uint32(group))
    return left ^ right
