"""Linear relations in a causal language model: estimate an operator, predict and edit with it, and look through it.

The names load on first use, so that the command line's help loads no JAX.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from .api import attribute_lens, estimate_operator, generate_edited, predict_objects
    from .facts import Relation, read_relation
    from .lens import Lens

__all__ = [
    "Lens",
    "Relation",
    "attribute_lens",
    "estimate_operator",
    "generate_edited",
    "predict_objects",
    "read_relation",
]

_MODULES = {"Lens": "lens", "Relation": "facts", "read_relation": "facts"}


def __getattr__(name: str) -> typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
