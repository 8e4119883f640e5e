"""A model computes in the type of its weights."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike


def dtype_of(params: Any) -> np.dtype:
    return np.dtype(jax.tree.leaves(params)[0].dtype)


def computing_in(dtype: DTypeLike) -> contextlib.AbstractContextManager[Any]:
    """Allows float64 for a while if that is the type, and not otherwise, whatever the user's program has set."""
    return jax.enable_x64(bool(np.dtype(dtype) == np.float64))
