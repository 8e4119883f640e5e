"""One Transformer block. Each line that changes the stream is followed by its twin for the ledger."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from geomjax.ledger import Branch, Ledger, Stream
from geomjax.models.attention import Attention, KeysValues, Memory, Sites, View, behind
from geomjax.models.cache import Cache
from geomjax.models.config import StackConfig
from geomjax.models.inputs import Tokens
from geomjax.models.layers import FeedForward, Norm, dropout, dropout_masks
from geomjax.models.pages import PagedCache, Pages
from geomjax.models.sites import Heads, Intervention, Neurons, Projection, State, Update, Values, Weights


class BlockContext(NamedTuple):
    """All that a block reads besides the stream."""

    layer: Int[Array, ""]  # From 1.
    tokens: Tokens
    view: View
    source: tuple[KeysValues | Pages, View, Tokens] | None = None
    prefix: KeysValues | None = None
    intervention: Intervention = Intervention()
    dropout_key: Array | None = None


class BlockOutput(NamedTuple):
    stream: Stream
    ledger: Ledger
    cache: Cache | PagedCache | None
    keys_values: KeysValues  # Of these tokens, for the KV cache of later ones.
    readings: dict[str, Any]


class Block(nn.Module):
    config: StackConfig
    attends_to_source: bool
    dropout_rate: float = 0.0

    @property
    def kinds(self) -> tuple[str, ...]:
        if self.attends_to_source:
            return ("self_attention", "cross_attention", "feed_forward")
        return ("self_attention", "feed_forward")

    def setup(self) -> None:
        self.self_attention = Attention(self.config, "self_attention")
        self.cross_attention = Attention(self.config, "cross_attention")
        self.feed_forward = FeedForward(self.config)
        self.norm = {kind: Norm(self.config) for kind in self.kinds}
        self.output_norm = {kind: Norm(self.config) for kind in self.kinds}

    def project_source(self, encoded: Stream) -> KeysValues:
        return self.cross_attention.project(encoded)

    def __call__(
        self, x: Stream, ledger: Ledger, cache: Cache | PagedCache | None, around: BlockContext
    ) -> BlockOutput:
        intervention, where = around.intervention, {"layer": around.layer, "tokens": around.tokens}
        block_input, block_terms = x, ledger
        readings: dict[str, Any] = {}
        projected: Any = None

        def visit(name: str, site: Any) -> Array:
            value, readings[name] = getattr(intervention, f"at_{name}")(site)
            return value

        def visit_values(**site: Any) -> Array:
            own_value = jnp.repeat(projected.values, self.config.heads // self.config.groups, axis=1)
            diagonal = (around.view.visible & (behind(around.view) == 0))[:, None]
            return visit("values", Values(**where, **site, stream=block_input, own_value=own_value, diagonal=diagonal))

        def visit_projection(kind: str, part: str, tokens: Tokens, value: Array) -> Array:
            site = Projection(layer=around.layer, tokens=tokens, value=value, kind=kind, part=part)
            value, readings[f"{kind}.{part}"] = intervention.at_projection(site)
            return value

        def visit_keys_values(kind: str, tokens: Tokens, given: KeysValues) -> KeysValues:
            found = [visit_projection(kind, part, tokens, value) for part, value in given._asdict().items()]
            return given if all(map(operator.is_, found, given)) else KeysValues(*found)

        self_sites = Sites(
            functools.partial(visit_projection, "self_attention", "queries", around.tokens),
            lambda **site: visit("weights", Weights(**where, **site)),
            visit_values,
        )
        cross_sites = Sites(
            functools.partial(visit_projection, "cross_attention", "queries", around.tokens),
            lambda **site: visit("cross_weights", Weights(**where, **site)),
            lambda **site: visit("cross_values", Heads(**where, **site, stream=block_input)),
        )

        def own_memory(x: Stream) -> Memory:
            """A cache keeps the keys and values as edited, so each is edited once."""
            nonlocal cache, projected
            unedited = self.self_attention.project(x)
            edited = visit_keys_values("self_attention", around.tokens, unedited)
            held = projected = self.self_attention.with_positions(edited, around.view)
            if cache is not None:
                cache, held = cache.write(around.layer, projected)
            if isinstance(held, Pages):
                return Memory.in_pages(held, around.view, around.layer)
            if around.prefix is not None:
                return Memory([around.prefix, held])
            is_for_ledger = edited is not unedited and cache is None
            return Memory(
                [held], [self.self_attention.with_positions(unedited, around.view)] if is_for_ledger else None
            )

        def run_branch(kind: str, x: Stream) -> Branch:
            if kind == "feed_forward":
                return self.feed_forward(x, around.layer, lambda value: visit("neurons", Neurons(**where, value=value)))
            if kind == "self_attention":
                return self.self_attention(x, own_memory(x), around.view, around.layer, self_sites)
            assert around.source is not None
            source, view, source_tokens = around.source
            memory = Memory.in_pages(source, view, around.layer) if isinstance(source, Pages) else Memory([source])
            if (edited := visit_keys_values(kind, source_tokens, memory.parts[0])) is not memory.parts[0]:
                memory = Memory([edited], memory.parts)
            return self.cross_attention(x, memory, view, around.layer, cross_sites)

        masks = dropout_masks(self.dropout_rate, around.dropout_key, x.shape, len(self.kinds))
        for kind, kept in zip(self.kinds, masks, strict=True):
            branch_input = (block_input, block_terms) if self.config.parallel_branches else (x, ledger)
            branch, update, update_terms = self._branch(kind, functools.partial(run_branch, kind), *branch_input)
            edited, readings[kind] = intervention.at_update(Update(**where, value=update, stream=x, branch=branch))
            x = x + dropout(edited, self.dropout_rate, kept)
            ledger = ledger + update_terms.through_edit(update, edited)
            if self.config.norm_placement == "after":
                x, ledger = normalise(self.norm[kind], x, ledger)
        edited = visit("state", State(**where, value=x, before=block_input))
        x, ledger = edited, ledger.through_edit(x, edited)
        return BlockOutput(x, ledger, cache, projected, readings)

    def _branch(
        self, kind: str, run_branch: Callable[[Stream], Branch], x: Stream, ledger: Ledger
    ) -> tuple[Branch, Stream, Ledger]:
        """A branch, and what it adds to the stream. Its own norms act on a copy of the terms."""
        if self.config.norm_placement != "after":
            x, ledger = normalise(self.norm[kind], x, ledger)
        branch = run_branch(x)
        x, ledger = branch.output, ledger.through_branch(branch)
        if self.config.norm_placement == "both":
            x, ledger = normalise(self.output_norm[kind], x, ledger)
        return branch, x, ledger


def normalise(norm: Norm, x: Stream, ledger: Ledger) -> tuple[Stream, Ledger]:
    x, rescaling = norm(x)
    return x, ledger.through_norm(rescaling)
