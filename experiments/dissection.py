"""The public names of the dissection of encoders, and of its probes."""

from .analyses.dissect.library import anisotropy, bias_rank, compare_models, importance, linearity
from .analyses.probe.library import probe_labels, probe_masked_words, probe_senses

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
