"""Round-to-nearest, and AWQ (Lin et al., 2024). Weights come back as floats that lie on the grid.

N counts the groups of inputs, and J the inputs of one group.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Kernel = Float[Array, "I O"]
Gram = Float[Array, "I I"]  # XᵀX over the calibration tokens.

EXPONENTS = np.arange(20) / 20
CLIPPINGS = 1 - np.arange(10) / 20  # Of a group's largest magnitude, how much is kept.
_SMALLEST_STEP = 1e-12
_SMALLEST_MAGNITUDE = 1e-8  # An input that never fires would give k = 0.


def round_to_nearest(kernel: Kernel, *, bits: int, group: int) -> Kernel:
    """Q: each output's weights, `group` inputs at a time, on 2^bits even levels, one of which is zero."""
    return _joined(_rounded(_grouped(kernel, group), bits), len(kernel))


def scaled_rounding(kernel: Kernel, scales: Float[Array, " I"], *, bits: int, group: int) -> Kernel:
    """Q(W diag(k)) diag(1 / k)."""
    return round_to_nearest(kernel * scales[:, None], bits=bits, group=group) / scales[:, None]


def awq(
    kernel: Kernel, magnitudes: Float[Array, " I"], gram: Gram, *, bits: int, group: int, clip: bool = False
) -> tuple[Kernel, Float[Array, ""]]:
    """Rounds with k = magnitudes^g, for the g of least output error. Returns the kernel and that g.

    `magnitudes` is each input's mean |x|. With `clip`, each group's range is then searched as well.
    """

    def scales(exponent: Array) -> Float[Array, " I"]:
        return jnp.maximum(magnitudes, _SMALLEST_MAGNITUDE) ** exponent

    def output_error(exponent: Array) -> Float[Array, ""]:
        change = scaled_rounding(kernel, scales(exponent), bits=bits, group=group) - kernel
        return jnp.sum(change * (gram @ change))  # |X ΔW|²

    exponents = jnp.asarray(EXPONENTS, kernel.dtype)
    best = exponents[jnp.argmin(jax.lax.map(output_error, exponents))]
    k = scales(best)
    if not clip:
        return scaled_rounding(kernel, k, bits=bits, group=group), best
    return clipped_rounding(kernel * k[:, None], gram / jnp.outer(k, k), bits=bits, group=group) / k[:, None], best


def clipped_rounding(kernel: Kernel, gram: Gram, *, bits: int, group: int) -> Kernel:
    """Q after clipping each group to the range that least changes that group's contribution to its output."""
    weights_NJO = _grouped(kernel, group)
    groups, size, _ = weights_NJO.shape
    padded = jnp.pad(gram, (0, groups * size - len(gram)))  # Zeros, so that padded weights add no error.
    gram_NJJ = jnp.einsum("njnk->njk", padded.reshape(groups, size, groups, size))
    largest_N1O = jnp.abs(weights_NJO).max(1, keepdims=True)

    def rounded(share: Array) -> Float[Array, "N J O"]:
        return _rounded(jnp.clip(weights_NJO, -share * largest_N1O, share * largest_N1O), bits)

    def output_error(share: Array) -> Float[Array, "N 1 O"]:
        change_NJO = rounded(share) - weights_NJO
        return jnp.sum(change_NJO * (gram_NJJ @ change_NJO), 1, keepdims=True)

    clippings = jnp.asarray(CLIPPINGS, kernel.dtype)
    return _joined(rounded(clippings[jnp.argmin(jax.lax.map(output_error, clippings), 0)]), len(kernel))


def _rounded(weights_NJO: Array, bits: int) -> Float[Array, "N J O"]:
    top = 2**bits - 1
    low, high = weights_NJO.min(1, keepdims=True), weights_NJO.max(1, keepdims=True)
    step = jnp.maximum((high - low) / top, _SMALLEST_STEP)
    zero = jnp.clip(jnp.round(-low / step), 0, top)
    return (jnp.clip(jnp.round(weights_NJO / step) + zero, 0, top) - zero) * step


def _grouped(kernel: Kernel, group: int) -> Float[Array, "N J O"]:
    """A shorter last group is filled with its last weight, which leaves its range as it is."""
    size = min(group, len(kernel))
    return jnp.pad(kernel, ((0, -len(kernel) % size), (0, 0)), "edge").reshape(-1, size, kernel.shape[1])


def _joined(weights_NJO: Array, inputs: int) -> Kernel:
    return weights_NJO.reshape(-1, weights_NJO.shape[-1])[:inputs]
