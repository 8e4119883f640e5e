"""The public names of linear relation decoding."""

from .analyses.relations.library import attribute_lens, estimate_operator, generate_edited, predict_objects
from .data.facts import Relation, read_relation
from .inference.lens import Lens

__all__ = [
    "Lens",
    "Relation",
    "attribute_lens",
    "estimate_operator",
    "generate_edited",
    "predict_objects",
    "read_relation",
]
