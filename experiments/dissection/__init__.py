"""The experiments of "How to Dissect a Muppet" (Mickus, Paperno and Constant, 2022), on any encoder.

Each function is imported when first used, so that the commands' help loads no JAX.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
    from .geometry import anisotropy, bias_rank, compare_models, importance, linearity
    from .tasks import probe_labels, probe_masked_words, probe_senses

__all__ = [
    "anisotropy",
    "bias_rank",
    "compare_models",
    "importance",
    "linearity",
    "probe_labels",
    "probe_masked_words",
    "probe_senses",
]


def __getattr__(name: str) -> typing.Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".tasks" if name.startswith("probe_") else ".geometry", __name__), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
