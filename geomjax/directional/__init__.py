"""Directional decomposition (arXiv 2609.15975): the parts of an update along and across the vector that it updates."""

from geomjax.models.sites import chain

from .diagonal import RemoveDiagonal, residual_shift, value_shift
from .edits import Edit, Gate
from .measuring import measure_parts
from .parts import Parts, split

__all__ = [
    "Edit",
    "Gate",
    "Parts",
    "RemoveDiagonal",
    "chain",
    "measure_parts",
    "residual_shift",
    "split",
    "value_shift",
]
