"""The one inference loop: batches of few shapes, on all local devices, at full precision, in the weights' type."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jaxtyping import Float, Int

from geomjax.errors import InputError
from geomjax.mapping import map_rows, replicate
from geomjax.models import Tokens, Transformer
from geomjax.precision import computing_in, dtype_of

from ...checkpoints.bundle import Checkpoint
from .batching import Ids, check_fits, power_of_two_from
from .memory_budget import reporting_out_of_memory
from .packing import fill_batches, row_width, tokens_a_device

Item = TypeVar("Item")


@contextlib.contextmanager
def computing(checkpoint: Checkpoint) -> Iterator[None]:
    """The settings of every pass. A layout that `Inference.run` cannot split by rows enters this itself.

    By default GPUs and TPUs multiply float32 in fewer bits, which would spoil the sum of the terms.
    """
    with (
        computing_in(dtype_of(checkpoint.params)),
        jax.default_matmul_precision("highest"),
        reporting_out_of_memory("Lower --batch_size or --memory_gb, or give shorter texts."),
    ):
        yield


def is_traced(*trees: Any) -> bool:
    """Whether a call is under `jax.grad`, `jit` or `vmap` of any of these."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))  # pyright: ignore[reportAttributeAccessIssue]


def refuse_traced(*trees: Any) -> None:
    if is_traced(*trees):
        raise InputError(
            "this call cannot run under jax.grad or jit. Use model.logits, read or log_probability; or for terms, "
            "model.apply(batch, scheme=...)."
        )


class Job(NamedTuple):
    """One batch of one run."""

    rows: Any
    static: tuple = ()
    label: Any = None  # For the caller, to know the result by.


class Inference:
    """A model, placed on the devices once. Models of one shape share their compiled programs.

    Further runs of the same model may be given, which `run_each` computes in the same calls. The other methods use
    the first.
    """

    def __init__(self, checkpoint: Checkpoint, *others: Checkpoint) -> None:
        self.checkpoint, self.checkpoints = checkpoint, (checkpoint, *others)

    def run(self, function: Callable[..., Any], *by_row: Any, static: tuple = (), shared: tuple = ()) -> Any:
        """Calls `function(model, *static, params, *shared, *by_row)`, compiled, and returns NumPy arrays.

        Rows lead every array of `by_row` and of the result, and are dealt among the devices.
        """
        refuse_traced(shared)
        with computing(self.checkpoint):
            return map_rows(_call, (function, self.checkpoint.model, static), (self._params, shared), *by_row)

    def run_each(
        self, function: Callable[..., Any], jobs: Mapping[int, Iterable[Job]]
    ) -> Iterator[tuple[int, Job, Any]]:
        """Yields each run's number, job and `function(model, *static, params, rows)`.

        Runs whose next jobs have one shape share a call.
        """
        for turn in itertools.zip_longest(*jobs.values()):
            alike: dict[Any, dict[int, Job]] = {}
            for run, job in zip(jobs, turn, strict=True):
                if job is not None:
                    alike.setdefault((job.static, *map(np.shape, jax.tree.leaves(job.rows))), {})[run] = job
            for together in alike.values():
                yield from self._run_together(function, together)

    def _run_together(self, function: Callable[..., Any], jobs: dict[int, Job]) -> list[tuple[int, Job, Any]]:
        first = next(iter(jobs.values()))
        static = (function, self.checkpoint.model.clone(always_scan=True), first.static)
        if len(self.checkpoints) == 1:
            with computing(self.checkpoint):
                return [(0, first, map_rows(_call, static, (self._params, ()), first.rows))]
        # A run without a job repeats another's, so that one shape compiles.
        each = [jobs.get(run, first).rows for run in range(len(self.checkpoints))]
        rows = jax.tree.map(lambda *parts: np.stack(parts, 1), *each)
        with computing(self.checkpoint):
            found = map_rows(_call_each, static, self._stacked, rows)
        return [(run, job, jax.tree.map(lambda x, run=run: x[:, run], found)) for run, job in jobs.items()]

    def sum_by_text(self, function: Callable[..., Any], texts: Sequence[Ids]) -> tuple[np.ndarray, np.ndarray]:
        """Sums each text's values over its tokens, and counts those that are not NaN. Both are [texts, ...].

        `function(model, params, intervention, tokens)` gives [rows, tokens, ...] for packed rows. The intervention
        is the suppression that the model was trained with, or None.
        """
        longest = max(texts, key=len)
        opening = self.checkpoint.tokenizer.decode(longest[:8]).strip()
        check_fits(longest, self.checkpoint.model.config.stack(), f"the text that begins {opening!r}")
        found = [
            sum_by_sequence(self.run(function, tokens, shared=(self.checkpoint.intervention,)), tokens)
            for tokens in packed_rows(texts, packed_shape(texts, len(texts)))
        ]
        numbers, sums, counts = map(np.concatenate, zip(*found, strict=True))
        return sums[np.argsort(numbers)], counts[np.argsort(numbers)]

    @functools.cached_property
    def _params(self) -> Any:
        refuse_traced(self.checkpoint.params)
        return replicate(self.checkpoint.params)

    @functools.cached_property
    def _stacked(self) -> Any:
        each = [(one.params, ()) for one in self.checkpoints]
        return replicate(jax.tree.map(lambda *parts: np.stack(parts), *each))


def _call(function: Callable[..., Any], model: Transformer, static: tuple, weights: tuple, *by_row: Any) -> Any:
    params, shared = weights
    return function(model, *static, params, *shared, *by_row)


def _call_each(function: Callable[..., Any], model: Transformer, static: tuple, weights: tuple, rows: Any) -> Any:
    """Runs lead the weights, and follow the rows."""
    return jax.vmap(functools.partial(_call, function, model, static), (0, 1), 1)(weights, rows)


def packed_shape(texts: Sequence[Ids], batch_size: int) -> tuple[int, int]:
    """One shape for batches of that many of these texts, and likely for others of their kind."""
    lengths = [len(ids) for ids in texts]
    width, needed = row_width(max(lengths)), power_of_two_from(math.ceil(batch_size * np.mean(lengths)))
    return max(min(needed, tokens_a_device() * jax.local_device_count()) // width, 1), width


def packed_rows(texts: Sequence[Ids], shape: tuple[int, int], most: float = math.inf) -> Iterator[Tokens]:
    """Batches of at most so many texts, packed from the left. Text i has the sequence number i + 1."""
    lengths = [len(ids) for ids in texts]
    for placement in fill_batches(np.array([lengths, lengths]), lambda _: shape, most=most):
        tokens = placement.lay_out([texts[member] for member in placement.members])
        yield tokens._replace(sequences=np.append(0, placement.members + 1).astype(np.int32)[tokens.sequences])


def rows_at_once(width: int, batch_size: int | None) -> int:
    return batch_size or max(1, tokens_a_device() // width)


def padded_rows(
    items: Sequence[Item], ids_of: Callable[[Item], Ids], width: int, batch_size: int | None
) -> Iterator[tuple[Sequence[Item], Tokens]]:
    """Batches of one shape with an item a row, each beside its items. Rows after the last item are padding."""
    rows = min(rows_at_once(width, batch_size), len(items))
    for first in range(0, len(items), rows):
        some = items[first : first + rows]
        yield some, Tokens.pad([ids_of(item) for item in some], (rows, width))


def in_chunks(function: Callable[..., Any], rows: int, *arrays: np.ndarray) -> Any:
    """Applies a function of independent rows to so many at a time. The last chunk is padded, so one shape compiles."""
    count = len(arrays[0])
    padded = [np.pad(x, [(0, -count % rows), *[(0, 0)] * (x.ndim - 1)]) for x in arrays]
    found = [jax.device_get(function(*(x[first : first + rows] for x in padded))) for first in range(0, count, rows)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *found)


def sum_by_sequence(
    values: Float[np.ndarray, "B T ..."], tokens: Tokens
) -> tuple[Int[np.ndarray, " N"], Float[np.ndarray, "N ..."], Int[np.ndarray, "N ..."]]:
    """Each sequence's number, from 0, with the sum and the count of its values that are not NaN."""
    values, numbers = values[tokens.mask], np.asarray(tokens.sequences[tokens.mask]) - 1
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))  # A sequence's tokens lie together.
    sums = np.add.reduceat(np.where(np.isnan(values), 0, values), firsts, dtype=float)
    return numbers[firsts], sums, np.add.reduceat(~np.isnan(values), firsts, dtype=int)
