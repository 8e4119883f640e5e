"""Renumbers a model's heads, neurons and experts, and permutes its stream, without changing what it computes."""

import dataclasses

import jax
import numpy as np

from geomjax.models.positions import sinusoids
from geomjax.models.trained_under import TRAINED_UNDER

# Weights whose last axis is the stream, and matrices that read it.
_WRITING = ("token_embedding", "position_embedding", "type_embedding", "unembedding", "output", "down")
_READING = ("query", "key", "value", "up", "gate", "router")


def renumbered(checkpoint, seed):
    """A copy with the same logits, and the orders: its unit j in layer l + 1 is the original's `order[l, j]`.

    The orders have the keys "stream", and (stack, kind) for "self_attention", "cross_attention", "neurons" and
    "experts". Sinusoidal positions become a learned table, since they are tied to the stream's axes.
    """
    generator, config = np.random.default_rng(seed), checkpoint.model.config
    params = jax.tree.map(np.array, checkpoint.params)
    weights, orders = params["params"], {"stream": generator.permutation(config.stack().width)}
    for name in ("encoder", "decoder"):
        if (stack := getattr(config, name)) is None:
            continue
        orders |= {(name, kind): order for kind, order in _renumber(weights[name], stack, generator).items()}
        if stack.absolute_positions == "sinusoidal":
            table = sinusoids(stack.max_positions, stack.width)
            weights[name]["position_embedding"] = np.asarray(table, weights[name]["token_embedding"].dtype)
            config = dataclasses.replace(config, **{name: dataclasses.replace(stack, absolute_positions="learned")})
    params["params"] = jax.tree.map_with_path(lambda path, x: _permuted(path, x, orders["stream"]), weights)
    if gate := TRAINED_UNDER in params and params[TRAINED_UNDER]["edit"].gate:
        gate["weights"] = gate["weights"][:, orders["stream"]]
    return dataclasses.replace(checkpoint, model=checkpoint.model.clone(config=config), params=params), orders


def _renumber(weights, stack, generator):
    def within_groups(count, groups):
        size = count // groups
        return np.concatenate([group * size + generator.permutation(size) for group in generator.permutation(groups)])

    blocks, orders = weights["blocks"], {}
    for kind in (kind for kind in ("self_attention", "cross_attention") if kind in blocks):
        heads = orders[kind] = np.array([within_groups(stack.heads, stack.groups) for _ in range(stack.layers)])
        if stack.relative_bias and kind == "self_attention":  # One table serves every layer.
            heads[:] = heads[0]
            weights["relative_bias"] = weights["relative_bias"][:, heads[0]]
        groups = _groups(heads, stack.groups)
        for name, order in {"query": heads, "key": groups, "value": groups}.items():
            blocks[kind][name] = {part: _reordered(x, order, -1) for part, x in blocks[kind][name].items()}
        blocks[kind]["output"]["kernel"] = _reordered(blocks[kind]["output"]["kernel"], heads, 0)

    branch, experts = blocks["feed_forward"], stack.experts.count if stack.experts else 1
    neurons = np.array([within_groups(stack.feed_forward_width, experts) for _ in range(stack.layers)])
    orders |= {"neurons": neurons, "experts": _groups(neurons, experts)}
    for name, order in {"up": neurons, "gate": neurons, "router": orders["experts"]}.items():
        if name in branch:
            branch[name] = {part: _reordered(x, order, -1) for part, x in branch[name].items()}
    branch["down"]["kernel"] = _reordered(branch["down"]["kernel"], neurons, 0)
    return orders


def _groups(order, count):
    size = order.shape[1] // count
    return order[:, ::size] // size


def _reordered(by_layer, order, axis):
    """Cuts an axis of each layer's weights into equal parts, and puts them in that layer's order."""
    parts = [np.split(x, order.shape[1], axis) for x in by_layer]
    return np.stack([np.concatenate([x[n] for n in own], axis) for x, own in zip(parts, order, strict=True)])


def _permuted(path, x, order):
    *_, module, name = (step.key for step in path)
    if module == "transform":
        return x[order][:, order] if name == "kernel" else x[order]
    is_stream_norm = name in ("gain", "offset") and module not in ("query_norm", "key_norm")
    if is_stream_norm or name in _WRITING or module in _WRITING:
        return x[..., order]
    return x[:, order] if module in _READING and name == "kernel" else x
