"""Linear relational embeddings: the operator, its Jacobians and its baselines.

`geomjax.experiments.relating` applies them to text.
"""

from geomjax.relations.operator import Operator

__all__ = ["Operator"]
