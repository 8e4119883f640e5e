"""Maps a function over a batch's rows, on all of this host's devices, which hold copies or shards of the weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from geomjax.compiling import compiler_options


def map_rows(function: Callable[..., Any], static: tuple[Any, ...], params: Any, *by_row: Any) -> Any:
    """Calls `function(*static, params, *by_row)`, compiled, with rows shared among this host's devices.

    Rows lead every array of `by_row` and of the result, and must not interact. Returns NumPy arrays.
    """
    rows, devices, sharded = len(jax.tree.leaves(by_row)[0]), jax.local_device_count(), is_sharded(params)
    if sharded:
        devices = min(devices, rows)
    elif rows == 1:  # Other devices could only repeat it, and on a CPU would take its cores.
        devices, params = 1, jax.tree.map(lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, params)
    # Dealt like cards, so that rows sorted by length load the devices evenly. Extra rows repeat real ones.
    dealt = np.arange(math.ceil(rows / devices) * devices).reshape(-1, devices).T.ravel()
    compiled = _compiled_in_turn(function, static, devices) if sharded else _compiled_by_row(function, static, devices)
    result = compiled(params, jax.tree.map(lambda x: x[dealt % rows], by_row))
    return jax.tree.map(lambda x: np.asarray(x)[np.argsort(dealt)[:rows]], result)


def replicate(params: Any) -> Any:
    """Copies weights to this host's devices once, which `map_rows` would otherwise do at every call."""
    if is_sharded(params):
        return params
    if jax.default_backend() == "cpu":  # Its devices share a NumPy array's memory, but copy one another's.
        params = jax.device_get(params)
    return jax.device_put(params, NamedSharding(_local_mesh(), PartitionSpec()))


def shard(weight: Any, *, is_stacked: bool) -> jax.Array:
    """Splits a weight among this host's devices along its longest axis that they divide, or else copies it.

    An axis of layers is never split, since the scan takes one layer at a time.
    """
    devices = jax.local_device_count()
    axes = [axis for axis in range(int(is_stacked), weight.ndim) if weight.shape[axis] % devices == 0]
    spec = [None] * weight.ndim
    if axes and weight.ndim - is_stacked > 1:
        spec[max(axes, key=lambda axis: weight.shape[axis])] = "rows"
    return jax.device_put(weight, NamedSharding(_local_mesh(), PartitionSpec(*spec)))


def shard_all(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, x: shard(x, is_stacked="'blocks'" in jax.tree_util.keystr(path)), params)


def is_sharded(params: Any) -> bool:
    return any(isinstance(x, jax.Array) and not x.is_fully_replicated for x in jax.tree.leaves(params))


@functools.lru_cache(maxsize=64)
def _compiled_in_turn(function: Callable[..., Any], static: tuple[Any, ...], shares: int) -> Callable[..., Any]:
    """Where the weights are sharded, all devices work together on each device's share of the rows."""

    def call(params: Any, by_row: Any) -> Any:
        by_share = jax.tree.map(lambda x: x.reshape(shares, -1, *x.shape[1:]), by_row)
        results = jax.lax.map(lambda share: function(*static, params, *share), by_share)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)

    return jax.jit(call, compiler_options=compiler_options())


@functools.lru_cache(maxsize=64)
def _compiled_by_row(function: Callable[..., Any], static: tuple[Any, ...], devices: int) -> Callable[..., Any]:
    def call(params: Any, by_row: Any) -> Any:
        return function(*static, params, *by_row)

    if devices == 1:
        return jax.jit(call, compiler_options=compiler_options())
    rows = PartitionSpec("rows")
    shared = jax.shard_map(call, mesh=_local_mesh(), in_specs=(PartitionSpec(), rows), out_specs=rows, check_vma=False)
    return jax.jit(shared, compiler_options=compiler_options())


def _local_mesh() -> Mesh:
    return Mesh(np.array(jax.local_devices()), ("rows",))
