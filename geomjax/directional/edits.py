"""Interventions that keep a chosen share of an update's parallel part, and of its perpendicular part.

Scales are arrays, so a grid of them compiles once. The site is static, so the others cost nothing.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float

from geomjax.directional.diagonal import self_message
from geomjax.directional.parts import change_of, join_heads, part_heads
from geomjax.errors import InputError
from geomjax.indicators import length
from geomjax.models.config import StackConfig
from geomjax.models.layers import widened
from geomjax.models.sites import Intervention, Update, Values, Visit, check_depth

BRANCH_OF_SITE = {"attention": "self_attention", "mlp": "feed_forward"}
VALUE_SITES = ("value", "exclude_self")
SITES = (*BRANCH_OF_SITE, *VALUE_SITES)


class Gate(NamedTuple):
    """s_par = 1 − sigmoid(w·x + b), for each token and layer, where x is the stream before any norm."""

    weights: Float[Array, "L D"]
    bias: Float[Array, " L"]


class Edit(Intervention):
    """y becomes s_par · par(y) + s_perp · perp(y) at one site. Entry l − 1 of each array belongs to block l.

    | site         | y                                   | reference                   |
    | attention    | what self-attention adds            | the stream that it joins    |
    | mlp          | what the feed-forward branch adds   | the stream that it joins    |
    | value        | a head's mixture o_t, before W_O    | the token's own value v_t   |
    | exclude_self | o_t − A_tt v_t; A_tt v_t is kept    | the token's own value v_t   |
    """

    parallel: Float[Array, " L"] | Gate
    perpendicular: Float[Array, " L"]
    site: str = struct.field(pytree_node=False)
    heads_per_group: int | None = struct.field(pytree_node=False, default=1)  # That share one α; None for all.
    # With a key, this is the edit's control: each change keeps its length, but takes a random direction.
    random_key: Array | None = None

    def __post_init__(self) -> None:
        if self.site not in SITES:
            raise InputError(f"there is no site {self.site!r}. Choose from {', '.join(SITES)}.")

    @classmethod
    def of(
        cls,
        site: str,
        depth: int,
        *,
        parallel: float = 0.0,
        perpendicular: float = 1.0,
        layers: Collection[int] | None = None,
        heads_per_group: int | None = 1,
        random_key: Array | None = None,
    ) -> "Edit":
        """The same scales in the chosen blocks, by default all, of a stack of `depth`. The default removes par(y)."""
        chosen = chosen_layers(depth, layers)
        scales: Any = [np.where(chosen, scale, 1).astype(np.float32) for scale in (parallel, perpendicular)]
        return cls(scales[0], scales[1], site, heads_per_group, random_key)

    def check_stack(self, config: StackConfig) -> None:
        check_depth((self.parallel, self.perpendicular), config)

    def at_update(self, site: Update) -> Visit:
        if BRANCH_OF_SITE.get(self.site) != site.branch.kind:
            return Visit(site.value)
        change = self._change(site.value[:, None], site.stream[:, None], site)[:, 0]
        return Visit((site.value + change).astype(site.value.dtype))

    def at_values(self, site: Values) -> Visit:
        if self.site not in VALUE_SITES:
            return Visit(site.value)
        y = site.value - self_message(site) if self.site == "exclude_self" else site.value
        change = self._change(
            join_heads(y, self.heads_per_group), join_heads(site.own_value, self.heads_per_group), site
        )
        return Visit((site.value + part_heads(change, y.shape[1])).astype(site.value.dtype))

    def _change(self, y_BGTN: Array, reference_BGTN: Array, site: Update | Values) -> Float[Array, "B G T N"]:
        parallel, perpendicular = jax.tree.map(
            lambda every: jnp.asarray(every)[site.layer - 1], (self.parallel, self.perpendicular)
        )
        if isinstance(parallel, Gate):
            score_BT = jnp.sum(widened(site.stream) * parallel.weights, -1) + parallel.bias
            parallel = 1 - jax.nn.sigmoid(score_BT)[:, None, :, None]
        change = change_of(y_BGTN, reference_BGTN, parallel, perpendicular)
        if self.random_key is None:
            return change
        return length(change)[..., None] * _random_directions(self.random_key, site, change)


def chosen_layers(depth: int, layers: Collection[int] | None) -> Bool[Any, " L"]:
    """Whether each of blocks 1 to `depth` is among `layers`. None chooses all."""
    for layer in layers or ():
        if not 1 <= layer <= depth:
            raise InputError(f"layer {layer} cannot be edited: the blocks are numbered 1 to {depth}.")
    return np.ones(depth, bool) if layers is None else np.isin(np.arange(1, depth + 1), list(layers))


def _random_directions(key: Array, site: Update | Values, like: Float[Array, "B G T N"]) -> Float[Array, "B G T N"]:
    """Unit vectors drawn by layer, position and token, so that neither batching nor a cache changes them."""
    key = jax.random.fold_in(key, site.layer)

    def draw(position: Any, token: Any) -> Float[Array, "G N"]:
        token_key = jax.random.fold_in(jax.random.fold_in(key, position), token)
        return jax.random.normal(token_key, (like.shape[1], like.shape[3]), like.dtype)

    noise = jax.vmap(jax.vmap(draw, out_axes=1))(site.tokens.positions, site.tokens.ids)
    return noise / length(noise)[..., None]
