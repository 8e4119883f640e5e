"""Divides a trained model's weights into those that each run trains and those that all runs share.

A weight is named by its path, such as `encoder/blocks/3/self_attention/query/kernel`, with its block counted from 1.
The blocks of a weight are stored as one array, whose path has no number.
"""

import dataclasses
import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array

from geomjax.directional.suppression import split_off_edit
from geomjax.errors import InputError
from geomjax.models import StackConfig
from geomjax.models.layers import LORA_FACTORS

Weights = dict[str, Any]  # Arrays by path, from the top of `params`.


def by_path(tree: Any) -> Weights:
    flat: Any = traverse_util.flatten_dict(tree or {}, sep="/")
    return flat


def as_tree(weights: Weights) -> Any:
    return traverse_util.unflatten_dict(weights, sep="/")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Division:
    """How the trained and the frozen weights make up a model.

    Attributes:
        trained: The paths that are trained, in some blocks or in all.
        frozen_blocks: For a path that is trained only in some, the places of the others.
        tied: For a path that has no array of its own, the path whose array it shares.
        adapter_scale: An adapter adds this multiple of A B to its kernel.
        variant: The suppression that the model runs under.
    """

    trained: Sequence[str] = ()
    frozen_blocks: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    tied: Mapping[str, str] = dataclasses.field(default_factory=dict)
    adapter_scale: float = 1.0
    variant: str = "none"

    def whole(self, stack: StackConfig, trained: Any, frozen: Any) -> Any:
        """The `params` of a model with this last stack. Adapters stay beside their kernels."""
        shared = by_path(frozen)
        weights = shared | by_path(trained)
        for path, places in self.frozen_blocks.items():
            joined = jnp.concatenate([shared[path], weights[path]])
            order = np.argsort([*places, *sorted(set(range(len(joined))) - set(places))])
            weights[path] = joined if (np.diff(order) == 1).all() else joined[order]
        weights |= {path: self.adapter_scale * x for path, x in weights.items() if path.endswith(LORA_FACTORS[1])}
        params = as_tree(weights | {copy: weights[path] for copy, path in self.tied.items()})
        beside = {name: part for name, part in params.items() if name != "gate"}
        return beside | split_off_edit(params, self.variant, stack)[0]


def chosen(weights: Weights, patterns: Sequence[str], tied: Mapping[str, str], option: str) -> dict[str, np.ndarray]:
    """For each path, a mask of the blocks that the patterns choose. A weight outside the blocks has one entry.

    A pattern is some consecutive parts of a name. A part may have wildcards, or be a range of blocks such as 1-4.
    With ! before it, a pattern takes back what earlier ones chose. A tied weight answers to all its names.
    """
    names = {path: _names(path, weight) for path, weight in weights.items()}
    masks = {path: np.zeros(len(own), bool) for path, own in names.items() if path not in tied}
    for pattern in patterns:
        wanted = pattern.removeprefix("!").strip("/").split("/")
        found = {path: np.array([_matches(wanted, name) for name in own]) for path, own in names.items()}
        if not any(mask.any() for mask in found.values()):
            shown = (
                "/".join(own[-1]).rpartition("/")[0] if len(own[-1]) > 2 else "/".join(own[-1])
                for own in names.values()
            )
            raise InputError(
                f"{option} has {pattern!r}, which names no weight. The model has {', '.join(dict.fromkeys(shown))}."
            )
        for path, mask in found.items():
            masks[tied.get(path, path)][mask] = not pattern.startswith("!")
    return masks


def adapters_for(weights: Weights, masks: Mapping[str, np.ndarray], rank: int) -> tuple[Weights, dict[str, np.ndarray]]:
    """Factors of zeros beside the chosen kernels of the blocks, and for each the blocks in which it is trained."""
    factors, blocks = {}, {}
    for path, mask in masks.items():
        if mask.any() and "/blocks/" in path and path.endswith("/kernel"):
            depth, inputs, outputs = weights[path].shape
            for name, shape in zip(LORA_FACTORS, [(depth, inputs, rank), (depth, rank, outputs)], strict=True):
                factor = path.removesuffix("kernel") + name
                factors[factor], blocks[factor] = np.zeros(shape, np.float32), mask
    return factors, blocks


def drawn_adapters(shapes: Mapping[str, tuple[int, ...]], key: Array) -> Weights:
    """Each A is uniform within ±1/√inputs, and each B is zero, so that a run begins as the model itself."""
    factors = {}
    for number, (path, shape) in enumerate(sorted(shapes.items())):
        bound = shape[-2] ** -0.5 if path.endswith(LORA_FACTORS[0]) else 0
        factors[path] = bound * jax.random.uniform(jax.random.fold_in(key, number), shape, jnp.float32, -1, 1)
    return factors


def divided(weights: Weights, frozen: Mapping[str, np.ndarray]) -> tuple[Weights, Weights, dict[str, list[int]]]:
    """The trained weights in float32, the frozen ones as they are, and `Division.frozen_blocks`."""
    trained, shared, blocks = {}, {}, {}
    for path, mask in frozen.items():
        if mask.any():
            shared[path] = weights[path] if mask.all() else weights[path][mask]
        if not mask.all():
            trained[path] = (weights[path][~mask] if mask.any() else weights[path]).astype(np.float32)
        if path in trained and path in shared:
            blocks[path] = np.flatnonzero(mask).tolist()
    return trained, shared, blocks


def _names(path: str, weight: Any) -> list[list[str]]:
    stack, in_blocks, rest = path.removeprefix("params/").partition("/blocks/")
    if not in_blocks:
        return [stack.split("/")]
    return [[stack, "blocks", str(block), *rest.split("/")] for block in range(1, len(weight) + 1)]


def _matches(wanted: Collection[str], name: Sequence[str]) -> bool:
    def fits(pattern: str, part: str) -> bool:
        if part.isdecimal() and (blocks := re.fullmatch(r"(\d+)-(\d+)", pattern)):
            return int(blocks[1]) <= int(part) <= int(blocks[2])
        return fnmatch.fnmatchcase(part, pattern)

    return any(all(map(fits, wanted, name[first:])) for first in range(len(name) - len(wanted) + 1))
