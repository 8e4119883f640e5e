"""A model computes in the type of its weights, unless it widens them."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def dtype_of(params: Any) -> np.dtype:
    return np.dtype(jax.tree.leaves(params)[0].dtype)


def computing_type(model: Any, params: Any) -> np.dtype:
    return np.dtype(jnp.promote_types(dtype_of(params), np.float32)) if model.widens else dtype_of(params)


def computing_in(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Allows float64 for a while if that is the type, and not otherwise, whatever the user's program has set."""
    return jax.enable_x64(bool(np.dtype(dtype) == np.float64))
