"""Maps a function written for one run over many runs, on many devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_BY_RUN = PartitionSpec("runs")


@dataclasses.dataclass(frozen=True)
class RunMesh:
    """Devices as a grid: runs along one axis and, where devices outnumber runs, each batch's rows along the other."""

    mesh: Mesh
    runs: int

    @classmethod
    def over(cls, runs: int, devices: Sequence[Any]) -> "RunMesh":
        count = len(devices)
        for_runs = next(size for size in range(min(runs, count), count + 1) if count % size == 0)
        return cls(Mesh(np.array(devices).reshape(for_runs, -1), ("runs", "rows")), runs)

    @property
    def slots(self) -> list[int]:
        """The run in each place of the run axis. The last is repeated until the devices have equal shares."""
        shares = self.mesh.shape["runs"]
        return [min(slot, self.runs - 1) for slot in range(math.ceil(self.runs / shares) * shares)]

    @property
    def row_multiple(self) -> int:
        return self.mesh.shape["rows"]

    def place(self, tree: Any, *, rows: bool = False) -> Any:
        """Spreads host arrays with a leading run axis over the devices; with `rows`, their second axis too."""
        sharding = NamedSharding(self.mesh, PartitionSpec("runs", "rows") if rows else _BY_RUN)

        def place(array: np.ndarray) -> jax.Array:
            padded = array if len(self.slots) == self.runs else array[self.slots]
            return jax.make_array_from_callback(padded.shape, sharding, lambda index: padded[index])

        return jax.tree.map(place, tree)

    def fetch(self, array: jax.Array) -> np.ndarray:
        """A small array with a leading run axis, whole, on every host."""
        if not array.is_fully_addressable:
            array = jax.jit(lambda x: x, out_shardings=NamedSharding(self.mesh, PartitionSpec()))(array)
        return np.asarray(array)[: self.runs]

    def map(self, function: Callable[..., Any], *, loop: bool, donate: bool = False) -> Callable[..., Any]:
        """Compiles `function` over a leading run axis of all its arguments and results.

        Each device takes its runs one after another if `loop`, else together. `donate` reuses the memory of
        the first argument.
        """

        def in_turn(*arguments: Any) -> Any:
            return jax.lax.map(lambda of_run: function(*of_run), arguments)

        if loop and self.row_multiple == 1:
            mapped = jax.shard_map(in_turn, mesh=self.mesh, in_specs=_BY_RUN, out_specs=_BY_RUN, check_vma=False)
        else:
            mapped = jax.vmap(function)
        by_run = NamedSharding(self.mesh, _BY_RUN)
        return jax.jit(mapped, out_shardings=by_run, donate_argnums=(0,) if donate else ())
