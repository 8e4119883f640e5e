"""Compresses a language model, and splits the error of each block into its parallel and perpendicular parts."""

import lazy_loader

# The names in __init__.pyi are imported when first used, so that help and reports load no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
