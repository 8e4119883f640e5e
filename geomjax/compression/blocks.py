"""One block at a time, on a given stream: what its linear maps read, and what it writes."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.ledger import Stream
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.sites import Intervention, State, Update, Values, Visit
from geomjax.models.stack import StackOutput

BRANCHES = ("self_attention", "feed_forward")


class Reading(NamedTuple):
    input: Stream  # Of the branch's first linear maps.
    hidden: Float[Array, "B T _"]  # The input of its last.
    update: Stream  # What joined the stream.


class BlockPass(NamedTuple):
    output: Stream
    branches: dict[str, Reading]


class _Reader(Intervention):
    """Reads the branches, while the intervention that the model was trained with still acts."""

    inner: Intervention

    def at_state(self, site: State) -> Visit:
        return Visit(self.inner.at_state(site).value, site.before)

    def at_values(self, site: Values) -> Visit:
        return Visit(self.inner.at_values(site).value)

    def at_update(self, site: Update) -> Visit:
        assert site.branch.hidden is not None
        update = self.inner.at_update(site).value
        return Visit(update, Reading(site.branch.input, site.branch.hidden, update))


def first_input(model: Transformer, params: Any, tokens: Tokens, intervention: Intervention | None) -> Stream:
    """What enters block 1, positions included. Under `jit` no block is computed."""
    shallow = dataclasses.replace(model.config, decoder=dataclasses.replace(model.config.stack(), layers=1))
    params = with_blocks(params, jax.tree.map(lambda stacked: stacked[:1], blocks_of(params)))
    reader = _Reader(intervention or Intervention())
    output = Transformer(shallow).apply(params, Batch(tokens), intervention=reader, method=Transformer.run)
    return cast(StackOutput, output).readings["state"][1]


def run_block(
    model: Transformer, params: Any, x: Stream, tokens: Tokens, layer: Int[Array, ""], intervention: Intervention | None
) -> BlockPass:
    """Block `layer`, from 1, on the stream x."""
    reader, layers = _Reader(intervention or Intervention()), jnp.reshape(layer, 1)
    output = cast(StackOutput, model.apply(params, x, tokens, layers, intervention=reader, method=Transformer.resume))
    branches = {kind: jax.tree.map(lambda stacked: stacked[0], output.readings[kind]) for kind in BRANCHES}
    return BlockPass(output.state, branches)


def blocks_of(params: Any) -> Any:
    """A decoder's blocks: each weight stacked over layers."""
    return params["params"]["decoder"]["blocks"]


def with_blocks(params: Any, blocks: Any) -> Any:
    return {**params, "params": {**params["params"], "decoder": {**params["params"]["decoder"], "blocks": blocks}}}
