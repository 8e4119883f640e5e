"""Fills our weights from stored tensors. Every weight is filled, and every tensor accounted for."""

import fnmatch
import functools
import itertools
import logging
import math
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import DTypeLike

from geomjax import mapping
from geomjax.errors import InputError
from geomjax.models import StackConfig, Transformer, TransformerConfig
from geomjax.models.layers import LORA_FACTORS

from ..host_memory import free_memory, return_freed_memory
from .plan import Conversion, Shape, Stored
from .tensors import Tensor

_LOG = logging.getLogger(__name__)
_BASE_MODEL = re.compile(r"^((model|language_model|transformer|bert|roberta|distilbert|gpt_neox)\.)+")
_OLD_NORMS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_HALF_PRECISION_ROUNDING = 2**-8
_MOST_NAMED = 5
# By identity, since a user may well write a config that equals a pretrained model's.
_PRETRAINED: weakref.WeakValueDictionary[int, StackConfig] = weakref.WeakValueDictionary()


class _Part(NamedTuple):
    """One layer of one of our weights, or one expert's share of that."""

    names: list[str]  # Any of these holds it.
    shape: Shape  # As stored.
    layer: int = 0
    place: Any = ...  # Its index in our weight.


def plain_name(name: str) -> str:
    """The name that a base model of today would give a tensor."""
    name = _BASE_MODEL.sub("", name)
    for old, new in _OLD_NORMS.items():
        name = name.replace(old, new)
    return name


def by_plain_name(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        name = plain_name(tensor.name)
        if name in named:
            raise InputError(f"one tensor is stored twice, as {named[name].name} and {tensor.name}.")
        named[name] = tensor
    return named


@functools.cache
def weight_shapes(config: TransformerConfig) -> dict[str, Shape]:
    params = jax.eval_shape(Transformer(config).initial_params, jax.random.key(0))["params"]
    by_path: Any = traverse_util.flatten_dict(params, sep="/")
    return {path: x.shape for path, x in by_path.items()}


def weights_type(dtype: DTypeLike) -> np.dtype:
    dtype = np.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise InputError(f"weights cannot be {dtype}. Ask for float32, float64 or bfloat16.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError("JAX would round float64 to float32. Load and run inside `with jax.enable_x64():`.")
    return dtype


def check_memory(config: TransformerConfig, dtype: np.dtype, shard: bool = False) -> None:
    sizes = [math.prod(shape) * dtype.itemsize for shape in weight_shapes(config).values()]
    ways = {2: [], 4: ["dtype bfloat16"]}.get(dtype.itemsize, ["dtype float32 or bfloat16"])
    if device := jax.local_devices()[0].memory_stats():
        devices = jax.local_device_count()
        needed, free = sum(sizes), (device["bytes_limit"] - device["bytes_in_use"]) * (devices if shard else 1)
        if devices > 1 and not shard:
            ways.append(f"shard, to split them among the {devices} devices")
    else:  # Each weight is assembled, then copied.
        needed, free = sum(sizes) + max(sizes), free_memory()
    if needed > free:
        raise InputError(
            f"its weights need {needed / 2**30:.1f} GiB in {dtype}, but {free / 2**30:.1f} GiB is free. "
            f"Use {', '.join([*ways, 'a smaller model'])} or a machine with more memory."
        )


def convert(plan: Conversion, tensors: Mapping[str, Tensor], dtype: np.dtype, shard: bool = False) -> Any:
    """The `params` of `network(plan.config, dtype)`. Names and shapes are checked before anything is read.

    Only stored values are rounded to a narrow type. What is computed from them, such as Gemma's 1 + gain, stays in
    float32, and an adapter's factors stay beside their kernel.
    """
    shapes = weight_shapes(plan.config)
    parts = {path: _parts(plan, path, shape) for path, shape in shapes.items() if path not in plan.computed}
    _check(plan, tensors, [part for layers in parts.values() for part in layers])
    wide = jnp.promote_types(dtype, np.float32)
    made: dict[Any, jax.Array] = {}  # So that a table which both stacks share is held once.
    factors: dict[str, jax.Array] = {}

    def placed(weight: np.ndarray, path: str) -> jax.Array:
        array = mapping.shard(weight, is_stacked="/blocks/" in path) if shard else jnp.asarray(weight)
        return array.block_until_ready()  # Until then, `weight` is held too.

    def fill(path: str) -> jax.Array:
        if path in plan.computed:
            return jnp.asarray(plan.computed[path], wide)
        stored = plan.stored(path)
        if stored in made:
            return made[stored]
        return_freed_memory()
        copies = [[tensors[name] for name in part.names if name in tensors] for part in parts[path]]
        if dtype != wide and _takes_factors(path, stored) and any(one.low_rank for (one,) in copies):
            for name, factor in zip(LORA_FACTORS, _factors(stored, shapes[path], copies, wide), strict=True):
                factors[path.removesuffix("kernel") + name] = placed(factor, path)
            copies = [[one.low_rank.base if one.low_rank else one] for (one,) in copies]
        is_narrow = stored.is_copy and not any(tensor.is_adapted for of_part in copies for tensor in of_part)
        weight = np.empty(shapes[path], dtype if is_narrow else wide)
        for part, of_part in zip(parts[path], copies, strict=True):
            weight[part.place] = stored.convert(_read(of_part).astype(wide, copy=False), part.layer)
        made[stored] = placed(weight, path)
        return made[stored]

    # The largest first, so that their passing copies do not come on top of all the rest.
    filled = {path: fill(path) for path in sorted(shapes, key=lambda path: -math.prod(shapes[path]))}
    return {"params": traverse_util.unflatten_dict({path: filled[path] for path in shapes} | factors, sep="/")}


def network(config: TransformerConfig, dtype: np.dtype) -> Transformer:
    """The model for weights of this type. It computes in float32 at least."""
    note_pretrained(config)
    return Transformer(config, widens=dtype.itemsize < 4)


def note_pretrained(config: TransformerConfig) -> None:
    _PRETRAINED.update({id(stack): stack for stack in (config.encoder, config.decoder) if stack})


def is_pretrained(config: TransformerConfig) -> bool:
    """Whether a stack of it was taken from a pretrained model that this process loaded."""
    return any(id(stack) in _PRETRAINED for stack in (config.encoder, config.decoder))


def ties_of(plan: Conversion) -> dict[str, Any]:
    """The fields `tied` and `constants` of a `Checkpoint`."""
    firsts: dict[Stored, str] = {}
    tied, constants = {}, []
    for path in weight_shapes(plan.config):
        if path in plan.computed or plan.stored(path).name == "final_logits_bias":  # In PyTorch, no parameter.
            constants.append(f"params/{path}")
        elif (first := firsts.setdefault(plan.stored(path), path)) != path:
            tied[f"params/{path}"] = f"params/{first}"
    return {"tied": tied, "constants": tuple(constants)}


def _takes_factors(path: str, stored: Stored) -> bool:
    """Whether an adapter's factors can stay beside this weight. Those of experts would be larger than it."""
    return "/blocks/" in path and path.endswith("/kernel") and stored.experts == 1


def _factors(
    stored: Stored, shape: Shape, layers: Sequence[Sequence[Tensor]], dtype: np.dtype
) -> tuple[np.ndarray, np.ndarray]:
    """The low-rank factors of each layer's change to our kernel, padded with zeros to the highest rank."""
    found = {layer: one.low_rank.factors() for layer, (one,) in enumerate(layers) if one.low_rank}
    (depth, inputs, outputs), rank = shape, max(len(a) for a, _ in found.values())
    first, second = np.zeros((depth, inputs, rank), dtype), np.zeros((depth, rank, outputs), dtype)
    for layer, (a, b) in found.items():
        first[layer, :, : len(a)] = a.T
        second[layer, : len(a)] = stored.convert(b if stored.transposed else b.T, layer)  # It acts on outputs alone.
    return first, second


def _parts(plan: Conversion, path: str, shape: Shape) -> list[_Part]:
    stored = plan.stored(path)
    if "/blocks/" not in path:
        return [_Part([stored.name, *stored.copies], stored.shape(shape))]
    axis, ours = stored.expert_axis, list(shape[1:])
    share = ours[axis] = ours[axis] // stored.experts
    parts = []
    for layer, expert in itertools.product(range(shape[0]), range(stored.experts)):
        name = stored.name.format(plan.first_layer + layer, expert)
        place = (layer, *[slice(None)] * axis, slice(expert * share, (expert + 1) * share))
        parts.append(_Part([name], stored.shape(tuple(ours)), layer, place))
    return parts


def _check(plan: Conversion, tensors: Mapping[str, Tensor], parts: Sequence[_Part]) -> None:
    missing = {part.names[0] for part in parts if not any(name in tensors for name in part.names)}
    used = {name: part.shape for part in parts for name in part.names if name in tensors}
    spare = [name for name in tensors if name not in used and name not in plan.fixed]
    spare = [name for name in spare if not _matches(name, plan.redundant)]
    unknown = [tensors[name].name for name in spare if not _matches(name, plan.set_aside)]
    faults = [
        f"{fault} {_some(names)}" for fault, names in (("lack", missing), ("have unknown tensors", unknown)) if names
    ]
    if faults:
        raise InputError(f"the weights {', and '.join(faults)}. Check that {plan.described_by} belongs with them.")
    for name, shape in used.items():
        tensor = tensors[name]
        if tensor.shape != shape:
            raise InputError(
                f"{tensor.name} has shape {tensor.shape}, but {plan.described_by} implies {shape}. "
                "Check that they belong together."
            )
        if not tensor.is_float:
            raise InputError(f"{tensor.name} is quantised. Use the model's floating-point weights.")
    for name, values in plan.fixed.items():
        if name in tensors and not _about_equal(tensors[name].read().astype(np.float32), values):
            raise InputError(f"{tensors[name].name} is not this family's fixed table, and no other is implemented.")
    if spare:
        _LOG.info("Setting aside what is no part of the stacks: %s.", _some(tensors[name].name for name in spare))


def _read(copies: Sequence[Tensor]) -> np.ndarray:
    first, *others = copies
    x = first.read()
    for other in others:
        if not np.array_equal(x, other.read(), equal_nan=True):
            raise InputError(
                f"config.json ties {first.name} to {other.name}, but they differ. "
                "Set tie_word_embeddings to false if they were trained apart."
            )
    return x


def _about_equal(x: np.ndarray, y: np.ndarray) -> bool:
    return x.shape == y.shape and np.allclose(x, y, rtol=0, atol=_HALF_PRECISION_ROUNDING)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _some(names: Iterable[str]) -> str:
    names = sorted(names)
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
