"""How many sentences, and how many terms, to carry at a time within a memory budget."""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from geomjax.errors import InputError
from geomjax.models.attention import LONGEST_WHOLE, QUERY_BLOCK

from ....checkpoints.host_memory import free_memory as free_host_memory
from ..batching import padded_length, power_of_two_within
from ..devices import GIGABYTE
from ..memory_budget import BlockSize, Memory
from .request import Request, Sentence

_MOST_BY_DEFAULT_ON_CPU = 2 * GIGABYTE  # Larger batches are no faster there.


class Chunking(NamedTuple):
    rows: int
    chunk: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Budget:
    """Working memory, beside the weights."""

    request: Request
    itemsize: int
    gigabytes: float | None = None  # None for most of what is free.
    batch_size: int = 256
    option_prefix: str = ""  # "--" on the command line.

    @property
    def memory(self) -> Memory:
        return Memory(self.gigabytes, f"{self.option_prefix}memory_gb")

    @property
    def float64_option(self) -> str:
        return "--dtype=float64" if self.option_prefix else 'geomjax.load(..., dtype="float64")'

    def check(self, sentence: Sentence, length: int | None = None) -> None:
        """Refuses a sentence that does not fit even alone, and a term at a time."""
        length, prefix = length or sentence.longer_side, self.option_prefix
        hints = [f"leave out {prefix}vectors"] if self.request.vectors else []
        if len(self.request.names(length, length)) > 5:
            hints.append(f"choose {prefix}scheme=sublayer")
        what = f"{sentence.where}, at {length} tokens,"
        self.memory.require(self._least(padded_length(length)), what, [*hints, "split the text"])

    def check_results(self, sentences: Sequence[Sentence]) -> None:
        """Refuses sentences whose results would not all fit in memory."""
        request, free = self.request, free_host_memory()
        need = sum(self._values(one) * len(request.indicators) * self.itemsize for one in sentences)
        if request.vectors:
            need += sum(map(self.vector_bytes, sentences))
        if need > 0.8 * free:
            raise InputError(
                f"the results would take {need / GIGABYTE:.3g} GB, but {free / GIGABYTE:.3g} GB is free. "
                f"Pass fewer texts{', leave out vectors' if request.vectors else ''}, or use geomjax decompose."
            )

    def vector_bytes(self, sentence: Sentence) -> int:
        return self._values(sentence) * self.request.config.stack(self.request.stack).width * self.itemsize

    def beam_rows(self, sentence: Sentence, limit: int, beam_size: int) -> int:
        """How many sources of this length may be translated at a time."""
        stack, length = self.request.config.stack(), padded_length(sentence.longer_side)
        cache = 4 * stack.layers * (2 * beam_size * limit + length) * stack.groups * stack.head_width
        scores = 4 * stack.heads * (length**2 + 2 * beam_size**2 * limit) + 6 * beam_size * stack.vocabulary_size
        need = self.itemsize * (cache + scores + 6 * length * stack.feed_forward_width)
        hints = [f"lower {self.option_prefix}beam_size", "split the text"]
        self.memory.require(need, f"translating {sentence.where}", hints)
        return min(self.batch_size, power_of_two_within(int(self.memory.allowed() // need)))

    def holds_whole(self, length: int) -> bool:
        """Whether a row of this length fits with all its terms at once."""
        return self.needed(length, Chunking(1, len(self.request.names(length, length)))) <= self._allowed(length)

    def plan(self, length: int, rows: int) -> Chunking:
        """At most so many rows. All terms at once if one row allows it: each further chunk repeats the forward pass."""
        allowed = self._allowed(length)
        terms = len(self.request.names(length, length))
        allowed = max(allowed, self._least(length))  # `check` let it through; free memory may since have fallen.
        if self.needed(length, Chunking(1, terms)) > allowed:
            most = bisect.bisect(range(1, terms), allowed, key=lambda n: self.needed(length, Chunking(1, n)))
            chunks = -(-terms // power_of_two_within(most))
            return Chunking(1, -(-terms // chunks))
        # Powers of two, so that like calls share a compiled shape.
        choices = sorted({min(1 << power, self.batch_size) for power in range(rows.bit_length())})
        return Chunking(max(n for n in choices if self.needed(length, Chunking(n, terms)) <= allowed), terms)

    def needed(self, length: int, plan: Chunking) -> int:
        """Bytes for one batch, from above. The factors count the copies that XLA keeps."""
        request, config = self.request, self.request.config
        stack = config.stack(request.stack)
        terms, layers = len(request.names(length, length)), stack.layers + 1
        block = BlockSize.of(stack)
        width = block.width

        # A long row holds one block of attention's weights at a time, unless an intervention wants them whole.
        keys = length if length <= LONGEST_WHOLE or request.is_edited or stack.relative_bias else QUERY_BLOCK
        per_token = block.a_token(keys) + length  # The forward pass and its mask,
        per_token += plan.chunk * (6 * width + 2 * block.inner)  # the ledger,
        per_token += 4 * layers * terms * len(request.indicators)  # and the indicators that are kept.
        if request.has_source:
            per_token += 3 * layers * width + (plan.chunk * stack.heads * length if request.terms_vary else 0)
        if plan.chunk < terms:
            per_token += (4 * layers + stack.heads) * width
        if request.vectors:
            per_token += 4 * layers * terms * width
        if request.logits:
            per_token += 2 * stack.vocabulary_size
        return self.itemsize * (plan.rows * length * per_token + block.weights(2 if request.has_source else 1))

    def _values(self, sentence: Sentence) -> int:
        """Layers times terms times tokens, and as if the embedding were one more term."""
        length = len(sentence.ids) or sentence.longer_side
        terms = self.request.names(length, len(sentence.source_ids or ()))
        return (self.request.config.stack(self.request.stack).layers + 1) * (len(terms) + 1) * length

    def _least(self, length: int) -> int:
        all_terms = len(self.request.names(length, length))
        return min(self.needed(length, Chunking(1, chunk)) for chunk in (1, all_terms))

    def _allowed(self, length: int) -> float:
        allowed = self.memory.allowed()
        if self.gigabytes is None and jax.default_backend() == "cpu":
            return min(allowed, max(_MOST_BY_DEFAULT_ON_CPU, 2 * self._least(length)))
        return allowed
