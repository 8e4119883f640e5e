"""Knows weights and data by their content, since a folder or a name on the Hub may come to hold others.

Manifests store these digests, so they must not change between versions.
"""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from ..checkpoints.bundle import Checkpoint


def digest(*parts: Any) -> str:
    """Of arrays, and of values that their `repr` describes in full."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | jax.Array):
            hashed.update(f"{part.dtype}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            hashed.update(repr(part).encode() + b"\0")
    return hashed.hexdigest()


def model_digest(checkpoint: Checkpoint) -> str:
    """Of the config, the weights, and any suppression that they were trained with."""
    site = getattr(checkpoint.intervention, "site", None)
    return digest(
        _settings(checkpoint.model.config), site, *jax.tree.leaves((checkpoint.params, checkpoint.intervention))
    )


def _settings(config: Any) -> Any:
    """Without the fields that are at their defaults, so that a field added later changes nothing."""
    if not dataclasses.is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return sorted((field.name, _settings(value)) for field, value in values if value != field.default)
