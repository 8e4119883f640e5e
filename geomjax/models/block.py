"""One Transformer block. Each line that changes the stream is followed by its twin for the ledger."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, Int

from geomjax.ledger import Branch, Ledger, Stream

from .attention import Attention, KeysValues, View
from .cache import Cache
from .config import StackConfig
from .layers import FeedForward, Norm, dropout


class Surroundings(NamedTuple):
    """All that a block reads besides the stream."""

    layer: Int[Array, ""]  # From 1.
    view: View
    source: tuple[KeysValues, View] | None = None
    dropout_key: Array | None = None


class Block(nn.Module):
    config: StackConfig
    attends_to_source: bool
    dropout_rate: float = 0.0

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("self_attention", *["cross_attention"] * self.attends_to_source, "feed_forward")

    def setup(self) -> None:
        self.self_attention = Attention(self.config, "self_attention")
        self.cross_attention = Attention(self.config, "cross_attention")
        self.feed_forward = FeedForward(self.config)
        self.norm = {kind: Norm(self.config) for kind in self.kinds}
        self.output_norm = {kind: Norm(self.config) for kind in self.kinds}

    def project_source(self, encoded: Stream) -> KeysValues:
        return self.cross_attention.project(encoded)

    def __call__(
        self, x: Stream, ledger: Ledger, cache: Cache | None, around: Surroundings
    ) -> tuple[Stream, Ledger, Cache | None]:
        def run_branch(kind: str, x: Stream) -> Branch:
            nonlocal cache
            if kind == "feed_forward":
                return self.feed_forward(x, around.layer)
            if kind == "cross_attention":
                assert around.source is not None
                return self.cross_attention(x, *around.source, around.layer)
            offered = self.self_attention.project(x, around.view)
            if cache is not None:
                cache, offered = cache.write(around.layer, offered)
            return self.self_attention(x, offered, around.view, around.layer)

        block_input = x, ledger
        for number, kind in enumerate(self.kinds):
            branch_input = block_input if self.config.parallel_branches else (x, ledger)
            update, update_terms = self._branch(kind, run_branch, *branch_input)
            key = None if around.dropout_key is None else jax.random.fold_in(around.dropout_key, number)
            x = x + dropout(update, self.dropout_rate, key)
            ledger = ledger + update_terms
            if self.config.norm_placement == "after":
                x, ledger = normalise(self.norm[kind], x, ledger)
        return x, ledger, cache

    def _branch(
        self, kind: str, run_branch: Callable[[str, Stream], Branch], x: Stream, ledger: Ledger
    ) -> tuple[Stream, Ledger]:
        """What a branch adds to the stream. Its own norms act on a copy of the terms."""
        if self.config.norm_placement != "after":
            x, ledger = normalise(self.norm[kind], x, ledger)
        branch = run_branch(kind, x)
        x, ledger = branch.output, ledger.through_branch(branch)
        if self.config.norm_placement == "both":
            x, ledger = normalise(self.output_norm[kind], x, ledger)
        return x, ledger


def normalise(norm: Norm, x: Stream, ledger: Ledger) -> tuple[Stream, Ledger]:
    x, rescaling = norm(x)
    return x, ledger.through_norm(rescaling)
