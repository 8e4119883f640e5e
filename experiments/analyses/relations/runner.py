"""Runs prompts through one model: shared demonstrations once, queries packed, in few shapes and bounded memory.

N counts prompts, K the chosen layers and E the edits of each prompt; D is the width.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from geomjax.errors import InputError
from geomjax.models import Tokens
from geomjax.models.stack import Source
from geomjax.precision import dtype_of
from geomjax.relations import Operator, decoding, streams
from geomjax.relations.operator import tangent

from ....checkpoints.bundle import Checkpoint, refuse_suppressed
from ...inference.batching import padded_length, power_of_two_from, shared_start
from ...inference.loop import in_chunks
from ...inference.packing import Placement, fill_batches, row_width, tokens_a_device
from .budget import Budget
from .prompts import Encoded, PromptTokenizer

_SHORTEST_PREFIX = 128  # Padding keys costs far less than compiling for another length.


class States(NamedTuple):
    s: Float[np.ndarray, "K N D"]  # At each subject's last token.
    o: Float[np.ndarray, "N D"]  # The last block's output at each prompt's last token.


class _Group(NamedTuple):
    """Prompts that continue one prefix."""

    members: list[int]
    prefix: Source
    start: int  # The prefix's length.
    queries: list[Sequence[int]]
    subjects: Int[np.ndarray, " N"]  # Within the queries.


class Runner:
    def __init__(self, checkpoint: Checkpoint, *, memory_gb: float | None = None) -> None:
        config = checkpoint.model.config
        if config.encoder is not None or config.head is None:
            raise InputError("relations are read from a causal language model with its head, such as gpt2.")
        if config.stack().embedding_norm or config.head.transform:
            raise InputError("relations are not implemented for a model with a norm on its embedding or in its head.")
        refuse_suppressed(checkpoint, "relations")
        self.stack, self.dtype = config.stack(), dtype_of(checkpoint.params)
        self.tokenizer = PromptTokenizer(checkpoint)
        self.checkpoint, self._model = checkpoint, (checkpoint.model, checkpoint.params)
        self._budget = Budget(self.stack, self.dtype.itemsize, memory_gb)
        self._last_prefix: tuple[Sequence[int], Source] | None = None

    def check_layer(self, layer: int) -> None:
        if not 0 <= layer <= self.stack.layers:
            raise InputError(f"this model has no layer {layer}. Choose from 0 to {self.stack.layers}.")

    def read(self, prompts: Sequence[Encoded], layers: Sequence[int]) -> States:
        width = self.stack.width
        s, o = np.zeros((len(layers), len(prompts), width), self.dtype), np.zeros((len(prompts), width), self.dtype)
        for group in self._groups(prompts):
            for index, found in self._streams(group):
                member = group.members[index]
                s[:, member], o[member] = found.states[list(layers), group.subjects[index]], found.states[-1, -1]
        return States(s, o)

    def every_state(self, ids: Sequence[int]) -> Any:
        """The `Streams` of one text, without an axis of rows."""
        found = streams.read(*self._model, None, Tokens.pad([ids], (1, padded_length(len(ids)))))
        return jax.tree.map(lambda x: np.asarray(x)[..., 0, : len(ids), :], found)

    def estimate(self, prompts: Sequence[Encoded], layers: Sequence[int]) -> tuple[list[Operator], States]:
        """For each layer the mean of the prompts' tangents, and their states."""
        total, s, o = None, [], []
        for prompt in prompts:
            prefix, tail = self._prefix(prompt.ids[: prompt.subject]), Tokens.pad([prompt.ids[prompt.subject :]])
            tail = _after(tail, prompt.subject)
            found = streams.read(*self._model, prefix, tail)
            chunk = self._budget.jacobian_rows(tail.ids.shape[1], prefix.tokens.ids.shape[1], len(layers))
            jacobians = streams.jacobians(*self._model, prefix, tail, found, layers, chunk)
            states = np.asarray(found.states)[:, 0]
            s.append(states[list(layers), 0])
            o.append(states[-1, -1])
            tangents = [tangent(jacobians.pop(n), s_D, o[-1], n) for n, s_D in zip(layers, s[-1], strict=True)]
            total = tangents if total is None else jax.tree.map(jnp.add, total, tangents)
        return jax.tree.map(lambda x: x / len(prompts), total), States(np.stack(s, 1), np.stack(o))

    def patched(
        self, prompts: Sequence[Encoded], layers: Sequence[int], new: Float[np.ndarray, "K N E D"]
    ) -> Float[np.ndarray, "K N E D"]:
        """o for each prompt, with s replaced at one layer. Only the blocks above that layer are run again."""
        o, edits = np.zeros_like(new), new.shape[2]
        for group in self._groups(prompts):
            unedited = dict(self._streams(group))
            copies = [query for query in group.queries for _ in range(edits)]
            for placement, tokens in self._batches(copies, group):
                indices, edit = np.divmod(placement.members, edits)
                members, rows, first = np.array(group.members)[indices], placement.rows, placement.columns[1]
                last = first + [len(copies[copy]) - 1 for copy in placement.members]
                for k, layer in enumerate(layers):
                    x_BTD = np.zeros((*placement.shape, self.stack.width), self.dtype)
                    for index, row, column, s_D in zip(indices, rows, first, new[k, members, edit], strict=True):
                        found, subject = unedited[index], group.subjects[index]
                        leaving_TD = found.leaving(layer)
                        x_BTD[row, column : column + len(leaving_TD)] = leaving_TD
                        # The difference is the position's embedding at layer 0, and nothing above.
                        x_BTD[row, column + subject] = s_D + (leaving_TD[subject] - found.states[layer, subject])
                    finished = streams.finish(*self._model, group.prefix, tokens, x_BTD, layer)
                    o[k, members, edit] = np.asarray(finished)[rows, last]
        return o

    def top(self, states: Float[np.ndarray, "... D"], k: int = 1) -> Int[np.ndarray, "... k"]:
        return self.top_with_probabilities(states, k)[0]

    def top_with_probabilities(self, states: Float[np.ndarray, "... D"], k: int) -> tuple[np.ndarray, np.ndarray]:
        k = min(k, self.stack.vocabulary_size)
        return self._by_rows(lambda x_ND: decoding.top_tokens(*self._model, x_ND, k), states)

    def top_over_betas(self, operator: Operator, s: np.ndarray, betas: Sequence[float]) -> Int[np.ndarray, "... A"]:
        def tokens(s_ND: np.ndarray) -> Any:
            betas_A = np.array(betas, self.dtype)
            return decoding.top_over_betas(*self._model, operator.linear(jnp.asarray(s_ND)), operator.bias, betas_A)

        return self._by_rows(tokens, s)

    def apply(self, operator: Operator, s: Float[np.ndarray, "... D"]) -> Float[np.ndarray, "... D"]:
        return self._by_rows(operator, s)

    def unembedding(self, tokens: Sequence[int]) -> Float[np.ndarray, "N D"]:
        return self._by_rows(lambda x_N1: decoding.unembedding_rows(*self._model, x_N1[:, 0]), np.c_[list(tokens)])

    def _by_rows(self, function: Callable[[Any], Any], x: np.ndarray) -> Any:
        """Applies a function of independent rows over any leading axes, in batches of few sizes."""
        flat = x.reshape(-1, x.shape[-1])
        found = in_chunks(function, min(self._budget.decoded_rows(), math.ceil(len(flat) / 32) * 32), flat)
        return jax.tree.map(lambda y: y.reshape(*x.shape[:-1], -1), found)

    def _groups(self, prompts: Sequence[Encoded]) -> Iterator[_Group]:
        sharing, groups = collections.Counter(one.demonstrations for one in prompts), collections.defaultdict(list)
        for member, prompt in enumerate(prompts):
            groups[prompt.demonstrations if sharing[prompt.demonstrations] > 1 else None].append(member)
        for members in groups.values():
            # Shared as tokens, not as text: a query's first word may merge with what precedes it.
            openings = [prompts[n].ids[: prompts[n].subject] for n in members]
            shared = openings[0][: shared_start(openings)]
            queries: list[Sequence[int]] = [prompts[n].ids[len(shared) :] for n in members]
            subjects = np.array([prompts[n].subject - len(shared) for n in members])
            yield _Group(members, self._prefix(shared), len(shared), queries, subjects)

    def _prefix(self, ids: Sequence[int]) -> Source:
        if self._last_prefix is None or self._last_prefix[0] != ids:
            length = padded_length(max(len(ids), 1))
            tokens, keys_values = streams.read_prefix(*self._model, Tokens.pad([ids], (1, length)))
            more = (0, max(_SHORTEST_PREFIX, power_of_two_from(length)) - length)
            tokens = jax.tree.map(lambda x_BS: np.pad(x_BS, [(0, 0), more]), tokens)
            keys_values = jax.tree.map(lambda x_LBGSC: jnp.pad(x_LBGSC, [(0, 0)] * 3 + [more, (0, 0)]), keys_values)
            self._last_prefix = ids, Source(tokens, keys_values)
        return self._last_prefix[1]

    def _streams(self, group: _Group) -> Iterator[tuple[int, Any]]:
        """Each query's streams, without an axis of rows, by its place in the group."""
        for placement, tokens in self._batches(group.queries, group):
            states, first_input = jax.device_get(streams.read(*self._model, group.prefix, tokens))
            for index, row, column in zip(placement.members, placement.rows, placement.columns[1], strict=True):
                columns = slice(column, column + len(group.queries[index]))
                yield int(index), streams.Streams(states[:, row, columns], first_input[row, columns])

    def _batches(self, queries: Sequence[Sequence[int]], group: _Group) -> Iterator[tuple[Placement, Tokens]]:
        def shape_for(lengths: np.ndarray) -> tuple[int, int]:
            width = row_width(int(lengths[0]))
            fitting = self._budget.packed_rows(width, group.prefix.tokens.ids.shape[1])
            wanted = power_of_two_from(math.ceil(lengths.sum() / width))
            return max(1, min(wanted, fitting, tokens_a_device() // width)), width

        for placement in fill_batches(np.array([list(map(len, queries))] * 2), shape_for):
            yield placement, _after(placement.lay_out([queries[n] for n in placement.members]), group.start)


def _after(tokens: Tokens, start: int) -> Tokens:
    return tokens._replace(positions=(tokens.positions + start) * tokens.mask)
