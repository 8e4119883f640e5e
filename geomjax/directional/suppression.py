"""Training without the parallel part of attention: the edit that each variant makes in every layer.

| variant  | edit                                                                                         |
| none     |                                                                                              |
| residual | attention's output loses its part along the stream                                           |
| value    | each head's whole mixture o_t loses its part along the token's own value                     |
| gated    | as residual, but keeps the share 1 − sigmoid(w·x + b) of that part, with w and b learned     |

Gradients flow through the reference too.
"""

from typing import Any

import jax.numpy as jnp

from geomjax.directional.edits import Edit, Gate
from geomjax.models import StackConfig

_SITE_OF_VARIANT = {"residual": "attention", "value": "value", "gated": "attention"}


def with_gate(params: Any, variant: str, stack: StackConfig) -> Any:
    """The model's weights, and beside them any that the variant adds.

    A gate starts at zero, and so half open. It draws no random numbers, so all variants start from the same model.
    """
    if variant != "gated":
        return params
    gate = {"weights": jnp.zeros((stack.layers, stack.width), "float32"), "bias": jnp.zeros(stack.layers, "float32")}
    return {**params, "gate": gate}


def split_off_edit(weights: Any, variant: str, stack: StackConfig) -> tuple[Any, Edit | None]:
    """Undoes `with_gate`: the model's weights, and the edit to run it with."""
    if variant == "none":
        return weights, None
    edit = Edit.of(_SITE_OF_VARIANT[variant], stack.layers, parallel=0, perpendicular=1, heads_per_group=1)
    return {"params": weights["params"]}, edit.replace(parallel=Gate(**weights["gate"])) if variant == "gated" else edit
