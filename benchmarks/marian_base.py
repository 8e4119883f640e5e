"""A model of Marian base's size that translates, made by enlarging a small trained one.

With random weights no translation would end, and a search is fast or slow by what it does with those that have.
The new weights are copies and zeros, which take as long to multiply as any others.
"""

import dataclasses
import json
import math
import pathlib
from typing import Any, cast

import jax
import numpy as np
from flax import traverse_util

from geomjax.beam_search import Search
from geomjax.checkpoints import Checkpoint
from geomjax.checkpoints.study import Description
from geomjax.models import StackConfig, Transformer, TransformerConfig
from geomjax.models.positions import sinusoids

WIDTH, LAYERS, HEADS, HEAD_WIDTH, FEED_FORWARD, VOCABULARY = 512, 6, 8, 64, 2048, 32_000
_NEVER = -30.0  # The logit of each new piece.


def enlarged(small: Checkpoint) -> Checkpoint:
    """The stream holds several copies of the small model's, and the new heads, units and layers add nothing."""
    config, params = small.model.config, jax.device_get(small.params["params"])
    stacks = {name: _stack(config.stack(name), params[name]) for name in ("encoder", "decoder")}
    bias = _padded(params["head"]["bias"], VOCABULARY, fill=_NEVER)
    weights = {name: stack for name, (_, stack) in stacks.items()} | {"head": {"bias": bias}}
    model = Transformer(dataclasses.replace(config, **{name: stack for name, (stack, _) in stacks.items()}))
    return dataclasses.replace(small, model=model, params={"params": jax.tree.map(np.float32, weights)})


def _stack(small: StackConfig, params: Any) -> tuple[StackConfig, Any]:
    copies = WIDTH // small.width
    # Each says, for one axis, where the small model's channels lie among the large one's.
    stream = _padded(np.tile(np.eye(small.width), copies), small.width, WIDTH)
    heads = np.kron(np.eye(small.heads, HEADS), np.eye(small.head_width, HEAD_WIDTH))
    units = np.eye(small.feed_forward_width, FEED_FORWARD)

    def linear(layer: Any, inputs: np.ndarray, outputs: np.ndarray, scale: float = 1) -> Any:
        kernel = (inputs / inputs.sum(1, keepdims=True)).T @ layer["kernel"] @ outputs
        grown = {"kernel": kernel, "bias": layer["bias"] @ outputs}
        return {name: _padded(scale * x, LAYERS, *x.shape[1:]) for name, x in grown.items()}

    def attention(layer: Any) -> Any:
        return {
            "query": linear(layer["query"], stream, heads, math.sqrt(HEAD_WIDTH / small.head_width)),
            "key": linear(layer["key"], stream, heads),
            "value": linear(layer["value"], stream, heads),
            "output": linear(layer["output"], heads, stream),
        }

    def norm(layer: Any, *, is_last: bool) -> Any:
        """The new layers only normalise again, so the small model's last gain and offset must come after them."""
        gain = _padded(layer["gain"], LAYERS, small.width, fill=1) * math.sqrt(copies * small.width / WIDTH)
        offset, order = _padded(layer["offset"], LAYERS, small.width), np.arange(LAYERS)
        if is_last:
            order[[small.layers - 1, -1]] = order[[-1, small.layers - 1]]
        return {"gain": gain[order] @ stream, "offset": offset[order] @ stream}

    blocks = {}
    for name, layer in params["blocks"].items():
        if name.startswith("norm"):
            blocks[name] = norm(layer, is_last=name.endswith("feed_forward"))
        elif name == "feed_forward":
            blocks[name] = {"up": linear(layer["up"], stream, units), "down": linear(layer["down"], units, stream)}
        else:
            blocks[name] = attention(layer)
    config = dataclasses.replace(
        small,
        vocabulary_size=VOCABULARY,
        width=WIDTH,
        layers=LAYERS,
        heads=HEADS,
        head_width=HEAD_WIDTH,
        feed_forward_width=FEED_FORWARD,
        embedding_scale=small.embedding_scale * copies,
        absolute_positions="learned",
    )
    return config, {
        "token_embedding": _padded(params["token_embedding"] @ stream / copies, VOCABULARY, WIDTH),
        "position_embedding": sinusoids(small.max_positions or 0, small.width) @ stream,
        "blocks": blocks,
    }


def _padded(x: np.ndarray, *shape: int, fill: float = 0) -> np.ndarray:
    return np.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)], constant_values=fill)


def save(checkpoint: Checkpoint, folder: pathlib.Path) -> None:
    """In files that need only NumPy, for a peer."""
    folder.mkdir(exist_ok=True)
    (folder / "model.json").write_text(json.dumps(Description(checkpoint.model.config, checkpoint.search).stored))
    np.savez(folder / "weights.npz", **traverse_util.flatten_dict(checkpoint.params["params"], sep="."))


def load(folder: pathlib.Path) -> Checkpoint:
    """Without a tokenizer."""
    facts, nothing = json.loads((folder / "model.json").read_text()), cast(Any, None)
    search = Search(**facts["search"] | {"banned_ids": tuple(facts["search"]["banned_ids"])})
    weights = {name: jax.device_put(x) for name, x in np.load(folder / "weights.npz").items()}
    params = {"params": traverse_util.unflatten_dict(weights, sep=".")}
    model = Transformer(TransformerConfig.from_dict(facts["config"]))
    return Checkpoint(model=model, params=params, tokenizer=nothing, search=search)
