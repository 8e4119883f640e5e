"""Linear relations in a causal language model: estimate an operator, predict and edit with it, and look through it."""

import lazy_loader

# The names in __init__.pyi are imported when first used, so that help and reports load no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
