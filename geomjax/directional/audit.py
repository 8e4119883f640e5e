"""The perturbation audit: how far an edit moves the update that joins the stream."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geomjax.indicators import norm_ratio
from geomjax.models import Tokens, Transformer
from geomjax.models.layers import widened
from geomjax.models.sites import Intervention
from geomjax.watching import run_block, watch_blocks

AUDIT_MEASURES = ("changed_norm", "removed_energy", "retained_norm")


class Unedited(NamedTuple):
    """A pass without the edit, at blocks 1 to L."""

    inputs: Float[Array, "L B T D"]
    updates: dict[str, Float[Array, "L B T D"]]  # By the branch's kind.


def perturbation(y: Float[Array, "... D"], edited: Float[Array, "... D"]) -> dict[str, Float[Array, "..."]]:
    """changed_norm ‖y' − y‖/‖y‖, removed_energy ‖y' − y‖²/‖y‖², and retained_norm ‖y'‖/‖y‖. NaN where y is zero."""
    y, edited = widened(y), widened(edited)
    changed = norm_ratio(edited - y, y)
    return {"changed_norm": changed, "removed_energy": changed**2, "retained_norm": norm_ratio(edited, y)}


def read_unedited(model: Transformer, params: Any, tokens: Tokens) -> Unedited:
    """Each block's input and updates, in a model of one stack."""
    _, blocks = watch_blocks(model, params, tokens)
    return Unedited(blocks.input, {kind: branch.update for kind, branch in blocks.branches.items()})


def audit(
    model: Transformer, params: Any, tokens: Tokens, unedited: Unedited, edited: Intervention, kind: str
) -> dict[str, Float[Array, "L B T"]]:
    """`perturbation` of the branch of this kind, in every block; NaN at padding.

    Each block gets the unedited model's input, so that edits are compared on the same vectors, and the damage done
    by earlier blocks is not counted.
    """

    def one_block(block: tuple[Array, Array, Array]) -> dict[str, Array]:
        layer, x, y = block
        found = perturbation(y, run_block(model, params, x, tokens, layer, edited).branches[kind].update)
        return {name: jnp.where(tokens.mask, value, jnp.nan) for name, value in found.items()}

    return jax.lax.map(one_block, (jnp.arange(1, len(unedited.inputs) + 1), unedited.inputs, unedited.updates[kind]))
