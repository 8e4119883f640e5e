"""The experiments of "How to Dissect a Muppet" (Mickus, Paperno and Constant, 2022), on any encoder."""

from typing import TYPE_CHECKING

from ..lazy import on_first_use

if TYPE_CHECKING:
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

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "geometry": ["anisotropy", "bias_rank", "compare_models", "importance", "linearity"],
        "tasks": ["probe_labels", "probe_masked_words", "probe_senses"],
    },
)
