"""Training without the parallel part of attention: the edit that each variant makes in every layer.

| variant  | edit                                                                                         |
| none     |                                                                                              |
| residual | attention's output loses its part along the stream                                           |
| value    | each head's whole mixture o_t loses its part along the token's own value                     |
| gated    | as residual, but keeps the share 1 − sigmoid(w·x + b) of that part, with w and b learned     |

Gradients flow through the reference too.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import struct

from geomjax.directional.edits import Edit, Gate
from geomjax.errors import InputError
from geomjax.models import Intervention, StackConfig
from geomjax.models.trained_under import TRAINED_UNDER

_SITE_OF_VARIANT = {"residual": "attention", "value": "value", "gated": "attention"}


class Suppression(Edit):
    """The edit that a run was trained under. By its class, a model tells it from an edit that is made on top."""

    def intervention(self) -> Edit:
        return self


class Variant(struct.PyTreeNode):
    """A suppression as weights carry it. Only a gate is a leaf, so arithmetic on the weights cannot change the rest."""

    name: str = struct.field(pytree_node=False)
    layers: int = struct.field(pytree_node=False)
    gate: dict[str, Any] | None = None

    def intervention(self) -> Edit:
        edit = Suppression.of(_SITE_OF_VARIANT[self.name], self.layers, parallel=0, perpendicular=1, heads_per_group=1)
        return edit if self.gate is None else edit.replace(parallel=Gate(**self.gate))


def carrying(params: Any, edit: Intervention | None) -> Any:
    """The weights, as if trained under this edit. Those that carry a suppression already do not take another's."""
    if edit is None or (isinstance(edit, Suppression) and TRAINED_UNDER in params):
        return params
    if not isinstance(edit, Edit):
        raise InputError(f"weights cannot carry a {type(edit).__name__}. Give it to each call, as intervention.")
    fields = {field.name: getattr(edit, field.name) for field in dataclasses.fields(edit) if field.name != "_class"}
    return {**params, TRAINED_UNDER: {"edit": Suppression(**fields)}}


def with_gate(params: Any, variant: str, stack: StackConfig) -> Any:
    """The model's weights, and beside them any that the variant adds.

    A gate starts at zero, and so half open. It draws no random numbers, so all variants start from the same model.
    """
    if variant != "gated":
        return params
    gate = {"weights": jnp.zeros((stack.layers, stack.width), "float32"), "bias": jnp.zeros(stack.layers, "float32")}
    return {**params, "gate": gate}


def split_off_edit(weights: Any, variant: str, stack: StackConfig) -> tuple[Any, Edit | None]:
    """Undoes `with_gate`: the model's weights, which carry the edit that they are run with, and that edit."""
    if variant == "none":
        return weights, None
    carried = Variant(variant, stack.layers, weights.get("gate"))
    return {"params": weights["params"], TRAINED_UNDER: {"edit": carried}}, carried.intervention()
