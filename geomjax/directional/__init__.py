"""Directional decomposition (arXiv 2609.15975): the parts of an update along and across the vector that it updates."""

from geomjax.directional.diagonal import RemoveDiagonal, residual_shift, value_shift
from geomjax.directional.edits import Edit, Gate
from geomjax.directional.measuring import measure_parts
from geomjax.directional.parts import Parts, split
from geomjax.models.sites import chain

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
