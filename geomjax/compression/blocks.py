"""A decoder's blocks apart from the rest of it: their weights, and what enters the first."""

import dataclasses
from typing import Any

import jax

from geomjax.ledger import Stream
from geomjax.models import Tokens, Transformer
from geomjax.watching import watch_blocks


def first_input(model: Transformer, params: Any, tokens: Tokens) -> Stream:
    """What enters block 1, positions included. Under `jit` no block is computed."""
    shallow = dataclasses.replace(model.config, decoder=dataclasses.replace(model.config.stack(), layers=1))
    params = with_blocks(params, jax.tree.map(lambda stacked: stacked[:1], blocks_of(params)))
    # Without any edit that the weights carry: it is made for all the layers, and none acts before block 1.
    _, blocks = watch_blocks(model.clone(config=shallow), {"params": params["params"]}, tokens)
    return blocks.input[0]


def blocks_of(params: Any) -> Any:
    """A decoder's blocks: each weight stacked over layers."""
    return params["params"]["decoder"]["blocks"]


def with_blocks(params: Any, blocks: Any) -> Any:
    return {**params, "params": {**params["params"], "decoder": {**params["params"]["decoder"], "blocks": blocks}}}
