"""The states of a group of runs, one Orbax checkpoint a step. No other module touches Orbax.

A checkpoint has two items: `weights`, and `optimiser`, which only the last two steps and those in kept.json keep, if
it has a state. A schedule-free optimiser has a third beside its state: `stepped`, the weights before they are averaged.
Each is a flat dictionary of arrays with a leading run axis, stored a run to a chunk so that one run is read alone.
Orbax checks its index but not the arrays, so each part of an item (`params`, `record`...) has a CRC-32 for each run.
"""

import functools
import logging
import pathlib
import re
import sys
import zlib
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore
from etils import epath

from geomjax.errors import InputError

from .host_memory import return_freed_memory
from .paths import is_url
from .storage import read_json, save_json

_RESUMABLE_STEPS = 2  # The older is there in case the newer gets damaged.
_FOR_RESUMING = ("optimiser", "stepped")
_KEPT = "kept.json"
_ECHOES = ("asyncio", "concurrent.futures")  # Loggers that repeat a failed save, once for each write in flight.


def saved_steps(folder: epath.Path) -> list[int]:
    """Lists the whole checkpoints: Orbax renames a finished folder, or on a bucket marks it with a file."""
    steps = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    if is_url(folder):
        steps = [path for path in steps if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in steps)


def has_item(folder: epath.Path, step: int, item: str) -> bool:
    return (folder / str(step) / item).exists()


def holds(folder: epath.Path, step: int, item: str, like: Any) -> bool:
    """Whether the item has arrays of just these names."""
    keys = (
        tensorstore.KvStore.open(_store(folder, step, item)).result().list().result()
        if has_item(folder, step, item)
        else []
    )
    names = {key.decode().removesuffix("/zarr.json") for key in keys if key.endswith(b"/zarr.json")}
    return names - set(_parts(names)) == set(_stored(like))


def kept_steps(folder: epath.Path) -> list[int]:
    """The steps whose checkpoints are to be kept whole, so that they can be forked."""
    return read_json(folder / _KEPT) if (folder / _KEPT).exists() else []


def keep_steps(folder: epath.Path, steps: Iterable[int]) -> None:
    """Adds to `kept_steps`. A later call that does not name them loses none."""
    if (kept := sorted({*kept_steps(folder), *steps})) and jax.process_index() == 0:
        save_json(kept, folder / _KEPT)


def read(folder: epath.Path, step: int, item: str, like: Any, runs: int | slice) -> Any:
    """A pytree shaped as `like`, of NumPy arrays for the given runs, whatever devices wrote it.

    `like` may leave out parts of the item, but nothing within a part.
    """
    arrays = _read(folder, step, item, list(_stored(like)), runs) if _stored(like) else {}
    leading = () if isinstance(runs, int) else (runs.stop,)

    def restored(name: str, leaf: Any) -> Any:
        if name not in arrays:
            return np.zeros((*leading, *leaf.shape), leaf.dtype)
        return jax.random.wrap_key_data(jnp.asarray(arrays[name])) if _is_key(leaf) else arrays[name]

    return jax.tree.unflatten(jax.tree.structure(like), [restored(*one) for one in _flat(like).items()])


def _read(folder: epath.Path, step: int, item: str, names: list[str], runs: int | slice) -> dict[str, np.ndarray]:
    store, context = _store(folder, step, item), tensorstore.Context()
    parts = _parts(names)
    try:
        index = tensorstore.KvStore.open(store, context=context).result()
        checked = [part for part in parts if f"{part}/zarr.json" in index]  # They are optional.
        opening = {
            name: tensorstore.open({"driver": "zarr3", "kvstore": store, "path": name}, read=True, context=context)
            for name in [*names, *checked]
        }
        reading = {name: array.result()[runs].read() for name, array in opening.items()}
        arrays = {name: array.result() for name, array in reading.items()}
        for part in checked:
            for run, stored in np.ndenumerate(arrays[part]):
                if _crc(arrays[name][run] for name in parts[part]) != stored:
                    raise ValueError(f"its {item} do not match their checksum")
        return arrays
    except (ValueError, IndexError) as error:
        cause = _cause(error)
        raise InputError(
            f"the checkpoint {folder / str(step)} is damaged ({cause}). Restore it from a copy; or, if it is "
            "the last one, remove that folder and train again from the one before."
        ) from error


def _store(folder: epath.Path, step: int, item: str) -> dict[str, Any]:
    place = _absolute(folder / str(step) / item)
    return {"driver": "ocdbt", "base": f"{place}/" if is_url(place) else {"driver": "file", "path": f"{place}/"}}


def remove_step(folder: epath.Path, step: int) -> None:
    """Removes a checkpoint. It first ceases to count, so that a stop leaves no half of one."""
    path = folder / str(step)
    if is_url(path):
        (path / "commit_success.txt").unlink()
    else:
        (folder / ".removing").rmtree(missing_ok=True)
        path = path.replace(folder / ".removing")
    path.rmtree()


def check_writable(folder: epath.Path) -> None:
    """Refuses a path that reads as a pattern, where Orbax's `glob` would silently leave checkpoints unreadable."""
    if signs := sorted(set("[*?") & set(str(_absolute(folder)))):
        raise InputError(
            f"checkpoints cannot be saved in {_absolute(folder)}, as Orbax takes the {signs[0]} in that path for a "
            "pattern. Choose another --out. The finished study may be moved anywhere."
        )


class Writer:
    """Saves in the background. A failure surfaces at the next save, or on leaving the `with` block."""

    def __init__(self, folder: epath.Path) -> None:
        import orbax.checkpoint as ocp  # Slow to import, and reading does without it.

        _quieten_orbax()
        self._ocp: Any = ocp
        self._folder = _absolute(folder)
        self._resumable = [step for step in saved_steps(folder) if has_item(folder, step, "optimiser")]
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        # Replicas may differ by rounding, so only the first is written: the one that `_checksums` reads.
        of_first_replica = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
        registry = ocp.type_handlers.create_type_handler_registry((jax.Array, of_first_replica))
        handlers = {
            item: ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True, type_handler_registry=registry)
            for item in ("weights", *_FOR_RESUMING)
        }
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        self._wait()
        # Orbax refuses an item without arrays, such as the state of plain SGD.
        arguments = {item: self._arguments(_stored(tree)) for item, tree in items.items() if _stored(tree)}
        try:
            self._manager.save(step, args=self._ocp.args.Composite(**arguments), force=True)
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        self._resumable.append(step)

    def __enter__(self) -> "Writer":
        for name in _ECHOES:
            logging.getLogger(name).addFilter(_never)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if not isinstance(error, OSError):
            self._wait()
            self._manager.close()
            for name in _ECHOES:
                logging.getLogger(name).removeFilter(_never)

    def _arguments(self, arrays: dict[str, Any]) -> Any:
        def one_run_a_chunk(array: Any) -> Any:
            return self._ocp.SaveArgs(chunk_byte_size=array.nbytes // len(array), shard_axes=(0,))

        arrays = {name: jax.random.key_data(array) if _is_key(array) else array for name, array in arrays.items()}
        arrays = arrays | {part: _checksums([arrays[name] for name in names]) for part, names in _parts(arrays).items()}
        return self._ocp.args.PyTreeSave(arrays, save_args=jax.tree.map(one_run_a_chunk, arrays))

    def _wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        return_freed_memory()  # Or each checkpoint would leave most of its size behind, in its threads' heaps.
        while len(self._resumable) > _RESUMABLE_STEPS:
            step = self._resumable.pop(0)
            if jax.process_index() == 0 and step not in kept_steps(self._folder):
                for item in _FOR_RESUMING:
                    (self._folder / str(step) / item).rmtree(missing_ok=True)

    def _failure(self, error: Exception) -> OSError:
        cause = _cause(error)
        return OSError(
            f"cannot save a checkpoint in {self._folder}: {cause}. Earlier ones are kept: mend that, and run the same "
            "command again."
        )


@functools.cache
def _quieten_orbax() -> None:
    """Stops Orbax from logging a failed save, which is raised too. A user's script may share its absl logger."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in pathlib.PurePath(record.pathname).parts)
    usual = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else usual(event)


def _never(record: logging.LogRecord) -> bool:
    return False


def _flat(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator=".") or "array": leaf for path, leaf in leaves}


def _stored(tree: Any) -> dict[str, Any]:
    """The arrays that hold anything."""
    return {name: leaf for name, leaf in _flat(tree).items() if getattr(leaf, "size", 1)}


def _is_key(leaf: Any) -> bool:
    """Whether it is a random key, as in a noisy optimiser's state. A key is stored as its numbers."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _parts(names: Iterable[str]) -> dict[str, list[str]]:
    """The arrays of each part, by the name that its checksums are stored under."""
    parts: dict[str, list[str]] = {}
    for name in sorted(names):
        parts.setdefault(f"checksums.{name.partition('.')[0]}", []).append(name)
    return parts


def _checksums(arrays: list[jax.Array]) -> jax.Array:
    """Computes a CRC-32 for each run, on its devices. The arrays are sharded alike, along their run axis only."""
    shape, sharding = arrays[0].shape[:1], arrays[0].sharding
    on_devices = []
    for shards in zip(*(array.addressable_shards for array in arrays), strict=True):
        sums = np.zeros(len(shards[0].data), np.uint32)
        if shards[0].replica_id == 0:
            sums[:] = [_crc(of_run) for of_run in zip(*(np.asarray(shard.data) for shard in shards), strict=True)]
        on_devices.append(jax.device_put(sums, shards[0].device))
    return jax.make_array_from_single_device_arrays(shape, sharding, on_devices)


def _crc(arrays: Iterable[Any]) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, crc)
    return crc


def _absolute(path: epath.Path) -> epath.Path:
    return path if is_url(path) else path.resolve()


def _cause(error: Exception) -> str:
    """An error's message, less the details that TensorStore appends, as [name='value']."""
    return re.split(r" \[[\w.]+[=\[]", str(error))[0]
