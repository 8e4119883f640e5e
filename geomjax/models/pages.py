"""Keys and values in pages, for beam search. A CPU reads only the pages in use, however many are set aside.

So one compiled program serves short sentences and long ones, and a step costs what its sentences need.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from geomjax.models.config import StackConfig

PAGE = 16  # Slots; the axis P.


def pages_for(slots: int) -> int:
    return -(-slots // PAGE)


class Pages(NamedTuple):
    """N pages for each layer. Those of a row follow one another."""

    keys: Float[Array, "L N G C P"]  # Slots last: a CPU would otherwise transpose every page that it reads.
    values: Float[Array, "L N G P C"]
    first: Int[Array, " B"]  # Each row's first page.
    in_use: Int[Array, ""]  # No row sees a slot beyond this many pages.

    def read(self, layer: Int[Array, ""], number: Int[Array, ""]) -> tuple[Array, Array]:
        """The keys and values of each row's page with this number. Layers count from 1."""
        index = (layer - 1, self.first + number)
        return self.keys.at[index].get(mode="clip"), self.values.at[index].get(mode="clip")

    def whole(self, layer: Int[Array, ""], slots: int) -> tuple[Float[Array, "B G S C"], Float[Array, "B G S C"]]:
        """The keys and values in each row's first so many slots."""
        keys_BGNCP, values_BGNPC = jax.vmap(self.read, (None, 0), 2)(layer, jnp.arange(pages_for(slots)))
        shape = (*values_BGNPC.shape[:2], slots, -1)
        return keys_BGNCP.swapaxes(-1, -2).reshape(shape), values_BGNPC.reshape(shape)


def pages_seen(visible: Bool[Array, "... S"]) -> Int[Array, ""]:
    """How many pages reach to the last visible slot."""
    return jnp.max(jnp.where(visible, jnp.arange(visible.shape[-1], dtype=jnp.int32) // PAGE + 1, 0))


class PagedCache(NamedTuple):
    """S slots a row, of which one is taken again as soon as no token descends from it.

    The beams of a sentence share a row, and most of their ancestors. Reordering them moves a mask, never the cache.
    """

    stored: Pages
    positions: Int[Array, "B S"]
    slots: Int[Array, "B T"]  # Where the next T tokens go.
    ancestors: Bool[Array, "B T S"]  # The slots that each of them descends from.

    @classmethod
    def empty(cls, config: StackConfig, rows: int, step: int, slots: int, dtype: DTypeLike) -> "PagedCache":
        """A cache that takes `step` tokens a row at a time."""
        pages = pages_for(slots)
        shape = (config.layers, rows * pages, config.groups)
        stored = Pages(
            jnp.zeros((*shape, config.head_width, PAGE), dtype),
            jnp.zeros((*shape, PAGE, config.head_width), dtype),
            jnp.arange(rows, dtype=jnp.int32) * pages,
            jnp.int32(0),
        )
        positions, ancestors = jnp.zeros((rows, pages * PAGE), jnp.int32), jnp.zeros((rows, step, pages * PAGE), bool)
        return cls(stored, positions, jnp.zeros((rows, step), jnp.int32), ancestors)

    def with_free_slots(self) -> "PagedCache":
        """Gives the next tokens the lowest slots that are free, which keeps the pages in use few."""
        _, step, size = self.ancestors.shape
        every_S = jnp.arange(size, dtype=jnp.int32)
        _, slots_BT = jax.lax.top_k(jnp.where(self.ancestors.any(1), -size, -every_S).astype("float32"), step)
        ancestors = self.ancestors | (every_S == slots_BT[..., None])
        return PagedCache(self.stored._replace(in_use=pages_seen(ancestors)), self.positions, slots_BT, ancestors)

    def with_positions(self, positions: Int[Array, "B T"]) -> "PagedCache":
        row = jnp.arange(len(positions))[:, None]
        return self._replace(positions=self.positions.at[row, self.slots].set(positions.astype(jnp.int32)))

    def write(self, layer: Int[Array, ""], new: tuple[Array, Array]) -> tuple["PagedCache", Pages]:
        """Stores the new tokens' keys and values, both [B, G, T, C], and returns the pages."""
        page, slot = self.stored.first[:, None] + self.slots // PAGE, self.slots % PAGE
        keys_BTGC, values_BTGC = (x.swapaxes(1, 2) for x in new)
        stored = self.stored._replace(
            keys=self.stored.keys.at[layer - 1, page, :, :, slot].set(keys_BTGC, unique_indices=True),
            values=self.stored.values.at[layer - 1, page, :, slot].set(values_BTGC, unique_indices=True),
        )
        return self._replace(stored=stored), stored
