"""The one Transformer. A model family is a config and a table of weight names.

Axis letters, in shapes and as suffixes of names: B rows of a batch, T positions in this stack, S positions
attended to, D width, F feed-forward width, H heads, G key-value heads, R heads that share one of those,
C channels of a head, V vocabulary, L layers, K terms.
"""

from geomjax.models.config import (
    ClassifierConfig,
    Experts,
    HeadConfig,
    RelativeBias,
    Rotary,
    StackConfig,
    TransformerConfig,
)
from geomjax.models.inputs import Batch, Tokens
from geomjax.models.sites import Heads, Intervention, Neurons, Projection, State, Update, Values, Visit, Weights
from geomjax.models.transformer import Transformer

__all__ = [
    "Batch",
    "ClassifierConfig",
    "Experts",
    "HeadConfig",
    "Heads",
    "Intervention",
    "Neurons",
    "Projection",
    "RelativeBias",
    "Rotary",
    "StackConfig",
    "State",
    "Tokens",
    "Transformer",
    "TransformerConfig",
    "Update",
    "Values",
    "Visit",
    "Weights",
]
