"""How much to compute at a time within a memory budget. The factors count the copies that XLA keeps."""

import math

import jax

from geomjax.models import StackConfig

from ...inference.batching import power_of_two_within
from ...inference.memory_budget import BlockSize, Memory


class Budget:
    """Working memory, beside the weights. It is fixed at the start, so that shapes are too."""

    def __init__(self, stack: StackConfig, itemsize: int, gigabytes: float | None) -> None:
        self._stack, self._itemsize, self._memory = stack, itemsize, Memory(gigabytes, "memory_gb")
        self._bytes, self._block = self._memory.allowed(), BlockSize.of(stack)

    def jacobian_rows(self, tokens: int, prefix: int, layers: int) -> int:
        """Rows of a Jacobian to carry back together, in chunks of equal size."""
        width = self._stack.width
        operators = 3 * layers * width**2  # The sum so far, this example's, and the next sum.
        a_row = tokens * self._block.a_token(prefix + tokens)
        fitting = self._fitting(a_row, operators + self._held(prefix), "a Jacobian")
        if jax.default_backend() == "cpu":  # More would only fall out of the processor's cache.
            fitting = min(fitting, max(1, 2048 // tokens))
        return math.ceil(width / math.ceil(width / fitting))

    def packed_rows(self, tokens: int, prefix: int) -> int:
        states = 3 * (self._stack.layers + 1) * self._stack.width
        a_row = tokens * (self._block.a_token(prefix + tokens) + states) + 2 * prefix * self._block.width
        return power_of_two_within(self._fitting(a_row, self._held(prefix), "a row of prompts"))

    def decoded_rows(self) -> int:
        return min(128, self._fitting(4 * self._stack.vocabulary_size, 0, "one state's logits"))

    def _held(self, prefix: int) -> int:
        """A copy of one block's weights, and the prefix's keys and values."""
        stack = self._stack
        return self._block.weights() + 4 * stack.layers * prefix * stack.groups * stack.head_width

    def _fitting(self, each: int, fixed: int, what: str) -> int:
        fitting = int((self._bytes / self._itemsize - fixed) // each)
        if fitting < 1:
            self._memory.require((fixed + each) * self._itemsize, what, ["take fewer layers or examples"])
        return max(fitting, 1)
