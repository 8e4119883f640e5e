"""Knows weights and data by their content, since a folder or a name on the Hub may come to hold others.

Manifests store these digests, so they must not change between versions.
"""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax.models.trained_under import TRAINED_UNDER

from .bundle import Checkpoint
from .huggingface.tokenizer.sides import SidedTokenizer
from .words import Words

_SAMPLE = "The quick brown fox, 1234 lazy dogs: über façade. Съешь ещё этих булок. 猫が好きです。"


class Listing(NamedTuple):
    """Digests as the tuple (name, list(items)) does, without ever holding the list or its `repr`."""

    name: str
    items: Iterable[Any]


def digest(*parts: Any) -> str:
    """The SHA-256 of arrays, and of values that their `repr` describes in full."""
    return digest_of(parts)


def digest_of(parts: Iterable[Any]) -> str:
    """`digest`, for more parts than fit in memory. The class and field names in a `repr` are thus a stored format."""
    hashed = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray | jax.Array):
            hashed.update(f"{part.dtype}{part.shape}".encode())
            hashed.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        elif isinstance(part, Listing):
            hashed.update(f"({part.name!r}, [".encode())
            for number, item in enumerate(part.items):
                hashed.update(f"{', ' if number else ''}{item!r}".encode())
            hashed.update(b"])\0")
        else:
            hashed.update(repr(part).encode() + b"\0")
    return hashed.hexdigest()


def model_digest(checkpoint: Checkpoint) -> str:
    """Hashes the config, the weights, any suppression that they were trained with, and any `decoding_rules`."""
    site = getattr(checkpoint.intervention, "site", None)
    return digest(_settings(checkpoint.model.config), site, *_weights(checkpoint), *decoding_rules(checkpoint))


def weights_digest(checkpoint: Checkpoint) -> str:
    return digest(*_weights(checkpoint))


def decoding_rules(checkpoint: Checkpoint) -> list[tuple[str, Any]]:
    """The rules of its search that are in force, which change its translations."""
    settings = _settings(checkpoint.search) or []
    return [(name, value) for name, value in settings if name in ("rules", "early_stopping", "word_penalty")]


def tokenizer_digest(checkpoint: Checkpoint) -> str:
    """Hashes the ids that its tokenizers give a text in several scripts. No two real vocabularies give the same."""
    if isinstance(checkpoint.tokenizer, Words):  # It has no ids for most text.
        return digest(checkpoint.tokenizer.words)
    tokenizer, count = checkpoint.tokenizer, 2 if checkpoint.model.config.is_encoder_decoder else 1
    if isinstance(tokenizer, SidedTokenizer):  # By its sides, which refuse no text.
        return digest(*(side.encode([_SAMPLE]) for side in (tokenizer.target, tokenizer.source)[:count]))
    return digest(*(tokenizer.encode([_SAMPLE], source=source) for source in (False, True)[:count]))


def _weights(checkpoint: Checkpoint) -> list[Any]:
    params = {name: part for name, part in checkpoint.params.items() if name != TRAINED_UNDER}
    return jax.tree.leaves((params, checkpoint.intervention))


def _settings(config: Any) -> Any:
    """Lists the fields that are not at their defaults, so that a field added later changes no digest."""
    if not dataclasses.is_dataclass(config):
        return config
    values = ((field, getattr(config, field.name)) for field in dataclasses.fields(config))
    return sorted((field.name, _settings(value)) for field, value in values if value != field.default)
