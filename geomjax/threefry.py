"""JAX's default random bits, Threefry-2x32 (Salmon et al., 2011), in a form that a CPU makes in one pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def random_words(key: Array, streams: Int[Array, " S"], shape: tuple[int, ...]) -> UInt32[Array, "S ..."]:
    """Independent draws of one shape, by number. Stream 0 is what `jax.random.bits` gives, in five passes on a CPU.

    The number is the counter's upper word. A key folded for each draw would cost the compiler a loop of its own.
    """
    size, words = math.prod(shape), jax.random.key_data(key)
    half = -(-size // 2)

    def draw(number: Array) -> Array:
        stream, first = streams[number // 2].astype(jnp.uint32), number % 2 * half
        return _encrypted(words, stream, first + lax.iota(jnp.uint32, half))

    # XLA stores what leaves a loop, so even one stream takes two turns. Anything else it would draw again for each use.
    halves = lax.map(draw, jnp.arange(2 * len(streams), dtype=jnp.uint32))
    return halves.reshape(len(streams), -1)[:, :size].reshape(len(streams), *shape)


@jax.jit
def _encrypted(key: UInt32[Array, " K"], upper: UInt32[Array, ""], lower: UInt32[Array, " N"]) -> UInt32[Array, " N"]:
    keys = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = jnp.full_like(lower, upper + keys[0]), lower + keys[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = (right << bits | right >> (32 - bits)) ^ left
        left, right = left + keys[group % 3], right + (keys[(group + 1) % 3] + np.uint32(group))
    return left ^ right
