"""A relation's operator in one safetensors file: the tensors weight, bias and beta, and the rest as metadata."""

import json
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from geomjax.errors import InputError
from geomjax.relations import Operator

from .bundle import Checkpoint
from .digests import digest
from .paths import locate
from .storage import DamagedFileError, check_format, save_bytes

FORMAT_VERSION = 1
_KIND = "geomjax relation operator"
_TENSORS = ("weight", "bias", "beta")
_SETTINGS = ("layer", "rank", "relation", "model", "weights_checksum")


def save_operator(operator: Operator, path: str | os.PathLike[str]) -> None:
    """Writes a safetensors file, which takes the place of `path` only once it is whole."""
    dtype = np.asarray(operator.weight).dtype
    tensors = {name: np.array(getattr(operator, name), dtype, order="C") for name in _TENSORS}
    settings = json.dumps({name: getattr(operator, name) for name in _SETTINGS}, default=int)
    metadata = {"kind": _KIND, "format_version": str(FORMAT_VERSION), "settings": settings}
    metadata["checksum"] = _checksum(tensors, settings)
    save_bytes(safetensors.numpy.save(tensors, metadata), path)


def load_operator(path: str | os.PathLike[str]) -> Operator:
    """Reads what `save_operator` wrote."""
    try:
        content = locate(path).read_bytes()
        tensors = safetensors.numpy.load(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (safetensors.SafetensorError, KeyError) as error:
        raise InputError(f"{path} is damaged, or is not an operator's safetensors file: {error}.") from error
    # The library reads metadata from local files only. It lies in the JSON header, which follows its own length.
    metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
    if metadata.get("kind") != _KIND:
        raise InputError(f"{path} is not an operator. Give a file from the operators folder of geomjax relations.")
    check_format(path, metadata, str(FORMAT_VERSION))  # Safetensors' metadata can only be text.
    if "settings" not in metadata or set(_TENSORS) - set(tensors):
        raise DamagedFileError(path, "it lacks a part of the operator")
    if metadata.get("checksum") not in (None, _checksum(tensors, metadata["settings"])):
        raise DamagedFileError(path, "it does not match its checksum")
    settings = json.loads(metadata["settings"])
    return Operator(
        weight=jnp.asarray(tensors["weight"]),
        bias=jnp.asarray(tensors["bias"]),
        beta=tensors["beta"].item(),
        **{name: settings[name] for name in _SETTINGS if name in settings},
    )


def weights_checksum(checkpoint: Checkpoint) -> str:
    """Tells one model's weights from another's, in whichever type they were loaded. It is stored in operators.

    It is computed where the weights lie, and so is quick enough for every call.
    """
    return digest(np.asarray(_sums_of_bits(checkpoint.params["params"])))[:16]


@jax.jit
def _sums_of_bits(params: Any) -> jax.Array:
    """Sums each array's bits in bfloat16. Sums of integers are the same in any order, and so on any device."""
    bits = (jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16) for x in jax.tree.leaves(params))
    return jnp.stack([x.sum(dtype=jnp.uint32) for x in bits])


def _checksum(tensors: dict[str, np.ndarray], settings: str) -> str:
    return digest(settings, *(tensors[name] for name in _TENSORS))
