"""Maps a function over a batch's rows, on all of this host's devices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def map_rows(function: Callable[..., Any], static: tuple[Any, ...], params: Any, *by_row: Any) -> Any:
    """Calls `function(*static, params, *by_row)`, compiled, with rows shared among this host's devices.

    Rows lead every array of `by_row` and of the result, and must not interact. Returns NumPy arrays.
    """
    rows, devices = len(jax.tree.leaves(by_row)[0]), jax.local_device_count()
    # Dealt like cards, so that rows sorted by length load the devices evenly. Extra rows repeat real ones.
    dealt = np.arange(math.ceil(rows / devices) * devices).reshape(-1, devices).T.ravel()
    result = _compiled_by_row(function, static)(params, jax.tree.map(lambda x: x[dealt % rows], by_row))
    return jax.tree.map(lambda x: np.asarray(x)[np.argsort(dealt)[:rows]], result)


def replicate(params: Any) -> Any:
    """Copies weights to this host's devices once, which `map_rows` would otherwise do at every call."""
    if jax.default_backend() == "cpu":  # Its devices share a NumPy array's memory, but copy one another's.
        params = jax.device_get(params)
    return jax.device_put(params, NamedSharding(_local_mesh(), PartitionSpec()))


@functools.lru_cache(maxsize=64)
def _compiled_by_row(function: Callable[..., Any], static: tuple[Any, ...]) -> Callable[..., Any]:
    def call(params: Any, by_row: Any) -> Any:
        return function(*static, params, *by_row)

    if jax.local_device_count() == 1:
        return jax.jit(call)
    rows = PartitionSpec("rows")
    shared = jax.shard_map(call, mesh=_local_mesh(), in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False)
    return jax.jit(shared)


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("rows",))
