"""Linear relations in a causal language model: estimate an operator, predict and edit with it, and look through it."""

from typing import TYPE_CHECKING

from ..lazy import on_first_use

if TYPE_CHECKING:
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

__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "api": ["attribute_lens", "estimate_operator", "generate_edited", "predict_objects"],
        "facts": ["Relation", "read_relation"],
        "lens": ["Lens"],
    },
)
