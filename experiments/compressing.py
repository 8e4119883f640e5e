"""The public names of compression."""

from .analyses.compress.library import compress, load_compressed, split_errors

__all__ = ["compress", "load_compressed", "split_errors"]
