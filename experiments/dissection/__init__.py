"""The experiments of "How to Dissect a Muppet" (Mickus, Paperno and Constant, 2022), on any encoder."""

import lazy_loader

# The names in __init__.pyi are imported when first used, so that help and reports load no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
