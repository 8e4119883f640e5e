"""What a model of one stack holds on the way: the stream around each block, and what each branch read and wrote.

Under `jit`, whatever goes unused costs nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from geomjax.ledger import Stream
from geomjax.models import Batch, Tokens, Transformer
from geomjax.models.sites import Intervention, State, Update, Visit, chain
from geomjax.models.stack import Source

_BRANCHES = ("self_attention", "feed_forward")


class BranchPass(NamedTuple):
    input: Stream  # Of the branch's first linear maps.
    hidden: Float[Array, "B T _"]  # The input of its last.
    update: Stream  # What joined the stream.


class BlockPass(NamedTuple):
    input: Stream
    output: Stream
    branches: dict[str, BranchPass]


class _Watch(Intervention):
    def at_state(self, site: State) -> Visit:
        return Visit(site.value, (site.before, site.value))

    def at_update(self, site: Update) -> Visit:
        assert site.branch.hidden is not None
        return Visit(site.value, BranchPass(site.branch.input, site.branch.hidden, site.value))


def watch_blocks(
    model: Transformer, params: Any, tokens: Tokens, prefix: Source | None = None
) -> tuple[Stream, BlockPass]:
    """The token embedding, and blocks 1 to L stacked. Block 1 reads that embedding plus any positions."""
    output: Any = model.apply(params, Batch(tokens), intervention=_Watch(), prefix=prefix, method="run")
    inputs, outputs = output.readings["state"]
    return inputs[0], BlockPass(inputs[1:], outputs[1:], {kind: output.readings[kind] for kind in _BRANCHES})


def run_block(
    model: Transformer,
    params: Any,
    x: Stream,
    tokens: Tokens,
    layer: Int[Array, ""],
    intervention: Intervention | None = None,
    prefix: Source | None = None,
) -> BlockPass:
    """Block `layer`, from 1, on the stream x."""
    watching, layers = chain(intervention, _Watch()), jnp.reshape(layer, 1)
    output: Any = model.apply(params, x, tokens, layers, intervention=watching, prefix=prefix, method="resume")
    branches = {kind: jax.tree.map(lambda stacked: stacked[0], output.readings[kind]) for kind in _BRANCHES}
    return BlockPass(x, output.state, branches)
