"""The states of a group of runs, one Orbax checkpoint a step. No other module touches Orbax.

A checkpoint has two items: `weights`, and `optimiser`, which only the last two steps keep. Each is a flat
dictionary of arrays with a leading run axis, stored a run to a chunk so that one run is read alone.
"""

import functools
import logging
import pathlib
import re
import sys
from collections.abc import Mapping
from types import TracebackType
from typing import Any

import jax
import numpy as np
import tensorstore
from etils import epath

from geomjax.errors import InputError

from .paths import is_url

_RESUMABLE_STEPS = 2  # The older is there in case the newer gets damaged.
_ECHOES = ("asyncio", "concurrent.futures")  # Loggers that repeat a failed save, once for each write in flight.


def saved_steps(folder: epath.Path) -> list[int]:
    """Only whole ones: Orbax renames a finished folder, or on a bucket marks it with a file."""
    steps = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
    if is_url(folder):
        steps = [path for path in steps if (path / "commit_success.txt").exists()]
    return sorted(int(path.name) for path in steps)


def read(folder: epath.Path, step: int, item: str, like: Any, runs: int | slice) -> Any:
    """A pytree shaped as `like`, of NumPy arrays for the given runs, whatever devices wrote it."""
    place = _absolute(folder / str(step) / item)
    base = f"{place}/" if is_url(place) else {"driver": "file", "path": f"{place}/"}
    store, context = {"driver": "ocdbt", "base": base}, tensorstore.Context()
    try:
        opening = [
            tensorstore.open({"driver": "zarr3", "kvstore": store, "path": name}, read=True, context=context)
            for name in _flat(like)
        ]
        reading = [array.result()[runs].read() for array in opening]
        return jax.tree.unflatten(jax.tree.structure(like), [array.result() for array in reading])
    except (ValueError, IndexError) as error:
        cause = _cause(error)
        raise InputError(
            f"the checkpoint {folder / str(step)} is damaged ({cause}). Restore it from a copy; or, if it is "
            "the last one, remove that folder and train again from the one before."
        ) from error


def remove_step(folder: epath.Path, step: int) -> None:
    """First makes it cease to count, so that a stop leaves no half of a checkpoint."""
    path = folder / str(step)
    if is_url(path):
        (path / "commit_success.txt").unlink()
    else:
        (folder / ".removing").rmtree(missing_ok=True)
        path = path.replace(folder / ".removing")
    path.rmtree()


def check_writable(folder: epath.Path) -> None:
    """Orbax finds the parts of a checkpoint with `glob`, and silently leaves it unreadable if it finds none."""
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
        self._resumable = [step for step in saved_steps(folder) if (folder / str(step) / "optimiser").exists()]
        options = ocp.CheckpointManagerOptions(cleanup_tmp_directories=True)
        handlers = {
            item: ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=True) for item in ("weights", "optimiser")
        }
        self._manager = ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)

    def save(self, step: int, items: Mapping[str, Any]) -> None:
        self._wait()
        arguments = {item: self._arguments(_flat(tree)) for item, tree in items.items()}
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

        return self._ocp.args.PyTreeSave(arrays, save_args=jax.tree.map(one_run_a_chunk, arrays))

    def _wait(self) -> None:
        try:
            self._manager.wait_until_finished()
        except (OSError, ValueError) as error:
            raise self._failure(error) from error
        while len(self._resumable) > _RESUMABLE_STEPS:
            step = self._resumable.pop(0)
            if jax.process_index() == 0:
                (self._folder / str(step) / "optimiser").rmtree(missing_ok=True)

    def _failure(self, error: Exception) -> OSError:
        cause = _cause(error)
        return OSError(
            f"cannot save a checkpoint in {self._folder}: {cause}. Earlier ones are kept: mend that (is the disk "
            "full?) and run the same command again."
        )


@functools.cache
def _quieten_orbax() -> None:
    """A failed save is raised. Orbax also logs it, through the absl logger that a user's own script writes to."""
    logging.getLogger("absl").addFilter(lambda record: "orbax" not in pathlib.PurePath(record.pathname).parts)
    usual = sys.unraisablehook
    sys.unraisablehook = lambda event: None if str(event.exc_value) == "Event loop is closed" else usual(event)


def _never(record: logging.LogRecord) -> bool:
    return False


def _flat(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _absolute(path: epath.Path) -> epath.Path:
    return path if is_url(path) else path.resolve()


def _cause(error: Exception) -> str:
    """Less the details that TensorStore appends, as [name='value']."""
    return re.split(r" \[[\w.]+[=\[]", str(error))[0]
