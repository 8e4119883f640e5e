"""Maps a function written for one run over many runs, on many devices."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geomjax.compiling import compiler_options

_BY_RUN, _WHOLE = PartitionSpec("runs"), PartitionSpec()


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

    def place(self, tree: Any) -> Any:
        """Spreads host arrays with a leading run axis over the devices."""
        if len(self.slots) > self.runs:
            tree = jax.tree.map(lambda array: array[self.slots], tree)
        return self._put(tree, _BY_RUN)

    def share(self, tree: Any) -> Any:
        """Gives every device a whole copy of host arrays."""
        return self._put(tree, _WHOLE)

    def as_if_shared(self, tree: Any) -> Any:
        """What `share` would give, as shapes to trace a program with."""
        sharding = NamedSharding(self.mesh, _WHOLE)
        return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), tree)

    def fetch(self, summary: Any) -> Any:
        """The summary that a mapped function returned, as NumPy arrays. Every host has all of it."""
        return jax.tree.map(lambda array: np.asarray(array)[: self.runs], summary)

    def split_rows(self, batch: Any) -> Any:
        """Inside a mapped function: shares a batch's rows among the devices of its run. No value changes."""
        if self.row_multiple == 1:
            return batch
        by_row = NamedSharding(self.mesh, PartitionSpec("rows"))

        def split(array: jax.Array) -> jax.Array:
            is_even = array.ndim > 0 and len(array) % self.row_multiple == 0
            return jax.lax.with_sharding_constraint(array, by_row) if is_even else array

        return jax.tree.map(split, batch)

    def map(
        self,
        function: Callable[[Any, Any, Any], tuple[Any, Any]],
        *,
        loop: bool,
        donate: bool = False,
        runs_once: bool = False,
    ) -> Any:
        """Compiles `function(state, by_run, shared) -> (state, summary)` over a run axis, which leads all but `shared`.

        Each device takes its runs one after another if `loop`, else together. `donate` reuses the state's memory.
        The summary should be small, as every host gets all of it. A program that `runs_once` is optimised less.
        """

        def in_turn(state: Any, by_run: Any, shared: Any) -> Any:
            return jax.lax.map(lambda of_run: function(of_run[0], of_run[1], shared), (state, by_run))

        if loop and self.row_multiple == 1:
            specs = (_BY_RUN, _BY_RUN, _WHOLE)
            mapped = jax.shard_map(in_turn, mesh=self.mesh, in_specs=specs, out_specs=_BY_RUN, check_vma=False)
        else:
            mapped = jax.vmap(function, (0, 0, None), spmd_axis_name="runs")
        summary = _WHOLE if self.mesh.is_multi_process else _BY_RUN  # One host's devices need not wait for each other.
        shardings = NamedSharding(self.mesh, _BY_RUN), NamedSharding(self.mesh, summary)
        options = compiler_options(runs_once=runs_once)
        return jax.jit(mapped, out_shardings=shardings, donate_argnums=(0,) if donate else (), compiler_options=options)

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        """Each host reads its own parts. `device_put` would first compare the hosts' arrays, and so wait for all."""
        sharding = NamedSharding(self.mesh, spec)
        return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, lambda index: x[index]), tree)
