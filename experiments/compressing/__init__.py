"""Compresses a language model, and splits the error of each block into its parallel and perpendicular parts."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .library import compress, load_compressed, split_errors

__all__ = ["compress", "load_compressed", "split_errors"]


def __getattr__(name: str) -> Any:
    """On first use, since the command's help imports this package and must not load JAX."""
    if name in __all__:
        return getattr(importlib.import_module(".library", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
