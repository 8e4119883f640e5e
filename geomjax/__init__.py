"""Exact decompositions of Transformer embeddings, over many seeds, with honest intervals."""

import importlib as _importlib
import os as _os
import typing as _typing

__version__ = "0.2.0"

# In a checkout, `stats`, `checkpoints` and `experiments` lie beside this folder; a wheel has them inside it.
_here = _os.path.dirname(_os.path.abspath(__file__))
if not _os.path.isdir(_os.path.join(_here, "stats")):
    __path__.append(_os.path.dirname(_here))


_HOMES = {
    "load": "inference.model",
    "Model": "inference.model",
    "train": "training.own.library",
    "load_runs": "analyses.library",
    "analyse": "analyses.library",
    "variance_report": "reports.variance",
}


def __getattr__(name: str) -> _typing.Any:
    """These names are imported when first used, so that `import geomjax.stats` loads no JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module 'geomjax' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"geomjax.experiments.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
