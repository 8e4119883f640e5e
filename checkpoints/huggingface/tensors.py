"""Named tensors in safetensors or PyTorch files, whole or sharded, read one at a time."""

import functools
import importlib
import pathlib
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp  # Importing JAX also teaches NumPy, and so safetensors, about bfloat16.
import numpy as np
import safetensors

from geomjax.errors import InputError

from .files import ModelFiles
from .settings import Settings

_FLOATS = ("F16", "BF16", "F32", "F64")
EXTRA_FILE = "extra_params.npz"  # Of a run that was exported. Some servers would load any .safetensors as the model's.
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


class Tensor(NamedTuple):
    name: str  # As the file spells it.
    shape: tuple[int, ...]
    is_float: bool  # Of 16 bits or more. Anything else is quantised, or no weight.
    read: Callable[[], np.ndarray]
    is_adapted: bool = False  # An adapter changed it, perhaps by less than bfloat16 can hold.
    low_rank: "LowRank | None" = None


class LowRank(NamedTuple):
    """The parts of a tensor that reads as W + B A."""

    base: Tensor
    factors: Callable[[], tuple[np.ndarray, np.ndarray]]  # A [rank, inputs], and B [outputs, rank] with its scale.


def has_weights(files: ModelFiles) -> bool:
    return any(file in files or f"{file}.index.json" in files for file in _WEIGHTS)


def open_tensors(files: ModelFiles, names: tuple[str, str] = _WEIGHTS) -> list[Tensor]:
    """Safetensors are preferred, and then the other format is never downloaded."""
    for file, open_file in zip(names, (_open_safetensors, _open_pytorch), strict=True):
        index = f"{file}.index.json"
        if file not in files and index not in files:
            continue
        if open_file is _open_pytorch:
            _torch()  # Fails before the download, rather than after it.
        shards = [file] if file in files else Settings(files.json(index), index).section("weight_map").values.values()
        return [tensor for path in files.paths(sorted(set(map(str, shards)))) for tensor in open_file(path)]
    raise InputError(f"it has neither {names[0]} nor {names[1]}. Save it with save_pretrained.")


def extra_params(files: ModelFiles, dtype: np.dtype) -> dict[str, Any]:
    """The entry `extra` of an exported run's `params`, or no entry."""
    if EXTRA_FILE not in files:
        return {}
    path = files.path(EXTRA_FILE)
    try:
        with np.load(path) as stored:
            return {"extra": {name: jnp.asarray(stored[name], dtype) for name in stored.files}}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from error


def _open_safetensors(path: pathlib.Path) -> list[Tensor]:
    try:
        file: Any = safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error

    def read_alone(name: str) -> np.ndarray:
        """A file that stays mapped would count in full towards the process's memory."""
        with safetensors.safe_open(path, "numpy") as opened:
            return opened.get_tensor(name)

    def describe(name: str) -> Tensor:
        header = file.get_slice(name)
        read = functools.partial(read_alone, name)
        return Tensor(name, tuple(header.get_shape()), header.get_dtype() in _FLOATS, read)

    return list(map(describe, file.keys()))


def _open_pytorch(path: pathlib.Path) -> list[Tensor]:
    torch = _torch()
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # Unpickling fails in many ways, and PyTorch's advice is to run the code.
        raise _damaged(path, "it is cut short, or holds more than weights") from error
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise _damaged(path, "it is not a table of named tensors")

    def read(tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
        return tensor.detach().numpy()

    return [
        Tensor(name, tuple(x.shape), x.is_floating_point() and x.itemsize > 1, functools.partial(read, x))
        for name, x in state.items()
    ]


def _torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError as error:
        raise InputError(
            "its weights are only in a .bin file, which needs PyTorch. Run `pip install torch`."
        ) from error


def _damaged(path: pathlib.Path, cause: object) -> InputError:
    return InputError(f"{path.name} cannot be read: {cause}. Copy or download it again.")
