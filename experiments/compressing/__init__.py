"""Compresses a language model, and splits the error of each block into its parallel and perpendicular parts."""

from typing import TYPE_CHECKING

from ..lazy import on_first_use

if TYPE_CHECKING:
    from .library import compress, load_compressed, split_errors

__all__ = ["compress", "load_compressed", "split_errors"]

__getattr__, __dir__ = on_first_use(__name__, {"library": ["compress", "load_compressed", "split_errors"]})
