"""Keys and values kept between the steps of generation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from geomjax.models.attention import KeysValues
from geomjax.models.config import StackConfig


class Cache(NamedTuple):
    """S slots a row, filled in order. The caller says which slots each new token descends from.

    Continuations of one text can so share a row. Attention keeps its weights, which interventions read.
    """

    stored: KeysValues
    positions: Int[Array, "B S"]
    filled: Int[Array, ""]
    ancestors: Bool[Array, "B T S"]  # For each of the next T tokens; its own slot included.

    @classmethod
    def empty(cls, config: StackConfig, rows: int, step: int, slots: int, dtype: DTypeLike) -> "Cache":
        """A cache that takes `step` tokens a row at a time."""
        zeros = jnp.zeros((config.layers, rows, config.groups, slots, config.head_width), dtype)
        positions = jnp.zeros((rows, slots), jnp.int32)
        return cls(KeysValues(zeros, zeros), positions, jnp.int32(0), jnp.zeros((rows, step, slots), bool))

    def with_positions(self, positions: Int[Array, "B T"]) -> "Cache":
        placed = jax.lax.dynamic_update_slice_in_dim(self.positions, positions.astype(jnp.int32), self.filled, 1)
        return self._replace(positions=placed)

    def write(self, layer: Int[Array, ""], new: KeysValues) -> tuple["Cache", KeysValues]:
        """Stores the new tokens' keys and values, and returns all that the layer (from 1) now holds."""
        corner = tuple(jnp.int32(index) for index in (layer - 1, 0, 0, self.filled, 0))
        stored = jax.tree.map(lambda old, x: jax.lax.dynamic_update_slice(old, x[None], corner), self.stored, new)
        return self._replace(stored=stored), jax.tree.map(lambda x: x[layer - 1], stored)
