"""JAX's default random bits, Threefry-2x32 (Salmon et al., 2011), in a form that a CPU makes in one pass."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt32

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)


def random_words(key: Array, count: int, shape: tuple[int, ...]) -> UInt32[Array, "count ..."]:
    """`jax.random.bits(fold_in(key, n), shape)` for each n below `count`, which on a CPU makes five passes for each.

    They are drawn in one loop, since every loop is several kernels to compile.
    """
    keys = jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count)))
    size = math.prod(shape)
    half = -(-size // 2)

    def draw(turn: Array) -> Array:
        return _encrypted(keys[turn // 2], turn % 2 * half + lax.iota(jnp.uint32, half))

    # XLA stores what leaves a loop, so even one draw takes two turns. Anything else it would draw again for each use.
    halves = lax.map(draw, jnp.arange(2 * count, dtype=jnp.uint32))
    return halves.reshape(count, -1)[:, :size].reshape(count, *shape)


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
