"""How each token's updates lie against what they update, read beside the model's outputs. NaN means undefined."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float

from geomjax.directional.diagonal import remixed, without_diagonal
from geomjax.directional.parts import join_heads, split
from geomjax.indicators import length, ratio
from geomjax.ledger import Ledger
from geomjax.models import Batch, Transformer
from geomjax.models.layers import widened
from geomjax.models.sites import Intervention, State, Update, Values, Visit, chain
from geomjax.models.stack import Context

MEASURES = ("parallel_ratio", "parallel_energy", "update_ratio", "alpha")
SITES = ("attention", "cross_attention", "mlp", "block", "value", "exclude_self")

_SITE_OF_BRANCH = {"self_attention": "attention", "cross_attention": "cross_attention", "feed_forward": "mlp"}
_ROUNDING = 100  # A part shorter than this many machine epsilons of its whole is taken for zero.

Measures = dict[str, dict[str, Float[Array, "L B T"]]]  # By site, then by measure; for blocks 1 to L.


def measures(y: Float[Array, "... D"], reference: Float[Array, "... D"]) -> dict[str, Float[Array, "..."]]:
    """parallel_ratio ‖par‖/‖perp‖, parallel_energy ‖par‖²/‖y‖², update_ratio ‖y‖/‖r‖, and alpha.

    The first is undefined where y is wholly parallel, as a first token's mixture of values is.
    """
    parts = split(y, reference)
    whole, along, across = length(widened(y)), length(parts.parallel), length(parts.perpendicular)
    across = jnp.where(across > _ROUNDING * jnp.finfo(across.dtype).eps * whole, across, 0)
    return {
        "parallel_ratio": ratio(along, across),
        "parallel_energy": ratio(along, whole) ** 2,
        "update_ratio": ratio(whole, length(widened(reference))),
        "alpha": parts.alpha,
    }


class Measure(Intervention):
    """Changes nothing, and reads `measures` at every site. `by_site` names the readings.

    In value space, a token's figure is the mean over the groups of heads in which it is defined.
    """

    heads_per_group: int | None = struct.field(pytree_node=False, default=1)  # None for all.

    def at_update(self, site: Update) -> Visit:
        return Visit(site.value, _real({_SITE_OF_BRANCH[site.branch.kind]: measures(site.value, site.stream)}, site))

    def at_state(self, site: State) -> Visit:
        return Visit(site.value, _real({"block": measures(widened(site.value) - site.before, site.before)}, site))

    def at_values(self, site: Values) -> Visit:
        reference = join_heads(site.own_value, self.heads_per_group)
        # Mixed afresh: o_t − d_t would be rounding noise in a head that attends almost wholly to its own token.
        mixtures = {"value": site.value, "exclude_self": remixed(site, without_diagonal(site))}
        by_group = {name: measures(join_heads(y, self.heads_per_group), reference) for name, y in mixtures.items()}
        return Visit(site.value, _real(jax.tree.map(lambda x_BGT: jnp.nanmean(x_BGT, 1), by_group), site))


def by_site(readings: dict[str, Any]) -> Measures:
    """What `Measure` read in a whole pass, from the `readings` of the model's `run`."""
    found = {site: values for reading in readings.values() for site, values in (reading or {}).items()}
    found["block"] = jax.tree.map(lambda x: x[1:], found["block"])  # Layer 0 is no block.
    return {site: found[site] for site in SITES if site in found}


def measure_parts(
    model: Transformer,
    params: Any,
    batch: Batch,
    *,
    stack: str | None = None,
    heads_per_group: int | None = 1,
    intervention: Intervention | None = None,
) -> Measures:
    """The measures of every token in one stack, by default the last, after any `intervention` on that stack."""
    reader = chain(intervention, Measure(heads_per_group))
    model.config.stack(stack)  # Refuses a stack that the model lacks.
    apply: Any = model.apply
    if stack == "encoder" and batch.source is not None:
        output = apply(params, method=lambda bound: bound.encoder(batch.source, Ledger(), Context(intervention=reader)))
    else:
        output = apply(params, batch, intervention=reader, method="run")
    return by_site(output.readings)


def _real(readings: Any, site: Update | State | Values) -> Any:
    return jax.tree.map(lambda x_BT: jnp.where(site.tokens.mask, x_BT, jnp.nan), readings)
