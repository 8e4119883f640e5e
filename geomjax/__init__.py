"""Exact decompositions of Transformer embeddings, over many seeds, with honest intervals."""

import os as _os

__version__ = "0.1.0"

# In a checkout, `stats`, `checkpoints` and `experiments` lie beside this folder; a wheel has them inside it.
_here = _os.path.dirname(_os.path.abspath(__file__))
if not _os.path.isdir(_os.path.join(_here, "stats")):
    __path__.append(_os.path.dirname(_here))
