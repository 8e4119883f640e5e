"""One folder for each analysis, named as its command is; and what an analysis of your own extends."""

import lazy_loader

# The names in __init__.pyi are imported when first used, so that help loads no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
