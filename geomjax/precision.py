"""A model computes in the type of its weights, unless it widens them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def dtype_of(params: Any) -> np.dtype:
    """The type that weights are stored in. A few of them may be wider, and an edit that they carry has its own."""
    weights = jax.tree.leaves(params.get("params", params))
    return min((np.dtype(weight.dtype) for weight in weights), key=lambda dtype: dtype.itemsize)


def computing_type(model: Any, params: Any) -> np.dtype:
    return np.dtype(jnp.promote_types(dtype_of(params), np.float32)) if model.widens else dtype_of(params)


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Multiplies float32 in all its bits, unless the user's program has chosen a precision. Also a decorator.

    Left alone, a GPU rounds the factors to TF32 and a TPU to bfloat16.
    """
    with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
        yield


def computing_in(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Allows float64 for a while if that is the type, and not otherwise, whatever the user's program has set."""
    return jax.enable_x64(bool(np.dtype(dtype) == np.float64))
