"""Beam search over any number of sentences: encodes them packed, and queues them for each device."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from geomjax.beam_search import Hypotheses, Queue, Search, search_queue
from geomjax.errors import InputError
from geomjax.models import StackConfig, Tokens, Transformer
from geomjax.models.pages import PAGE, pages_for

from ...checkpoints.bundle import Checkpoint
from .batching import Ids, power_of_two_from, power_of_two_within
from .devices import on_cpu
from .loop import Inference, Job, packed_rows
from .packing import row_width, tokens_a_device


class _Shape(NamedTuple):
    """The sizes of one device's share of a call. They depend on the text only coarsely, so runs share a program."""

    search: Search
    rows: int  # Sentences decoded at a time.
    pages: int  # In the queue.
    source_length: int


class _Call(NamedTuple):
    shape: _Shape
    queues: list[list[int]]  # Each device's sentences, longest first, so that all rows end at about the same step.
    encoder_shape: tuple[int, int]


def translate(
    inference: Inference,
    sources: Sequence[Ids],
    search: Search | None = None,
    *,
    length_factor: float | None = None,
    max_rows: int | None = None,
) -> list[list[int]]:
    """Each source's best translation, with its end token, which is forced at its `length_limit`.

    `max_rows` is how many of the longest sentence fit in memory.
    """
    search = search or inference.checkpoint.search
    if search is None:
        raise InputError("only an encoder-decoder can translate.")
    (translations,) = translate_each(inference, [sources], search, length_factor=length_factor, max_rows=max_rows)
    check_translated(translations)
    return translations


def translate_each(
    inference: Inference,
    sources: Sequence[Sequence[Ids]],
    search: Search,
    *,
    length_factor: float | None = None,
    max_rows: int | None = None,
) -> list[list[list[int]]]:
    """For each run, the translations of its own sources. One is empty where the scores were not finite."""
    limit = functools.partial(length_limit, inference.checkpoint, search, length_factor)
    limits = [[limit(len(ids)) for ids in of_run] for of_run in sources]
    plans = [_calls(inference.checkpoint, search, *of_run, max_rows) for of_run in zip(sources, limits, strict=True)]
    translations: list[list[list[int]]] = [[[] for _ in of_run] for of_run in sources]
    for turn in itertools.zip_longest(*plans):
        calls = {run: call for run, call in enumerate(turn) if call}
        encoded = _encode(inference, calls, sources)
        jobs = {run: [_job(call, sources[run], encoded[run], limits[run])] for run, call in calls.items()}
        for run, job, found in inference.run_each(_search_queue, jobs):
            for device, queue in enumerate(job.label):
                for place, sentence in enumerate(queue):
                    translations[run][sentence] = found.ids[device, place, : found.lengths[device, place]].tolist()
    return translations


def check_translated(translations: Sequence[Ids]) -> None:
    if not all(translations):
        raise InputError("beam search found no translation: the model's scores are not finite.")


def length_limit(checkpoint: Checkpoint, search: Search, factor: float | None, source_length: int) -> int:
    """The most tokens of a translation. The factor stops a model that babbles; the 8 is for the shortest sources."""
    longest = min(search.max_length, checkpoint.model.config.stack().max_positions or search.max_length)
    shortest = max(search.rules.min_length, search.rules.min_new_tokens) if search.rules else 0
    return longest if factor is None else min(longest, shortest + int(factor * source_length) + 8)


def cache_slots(stack: StackConfig, beam_size: int) -> int:
    """The most tokens whose keys and values one device holds for a run: of the beams, and of the queue."""
    return _rows_a_device(stack) * (beam_size * _usual_size(stack) + _pages_a_row(stack) * PAGE)


def _usual_size(stack: StackConfig, longest: float = math.inf) -> int:
    """The tokens that the first shape allows. A small model's cache is cheap, and a second shape slow to compile."""
    return next((size for size in (128, 160, 192) if longest <= size), 256) if _is_small(stack) else 64


def _calls(
    checkpoint: Checkpoint, search: Search, sources: Sequence[Ids], limits: Sequence[int], max_rows: int | None
) -> Iterator[_Call]:
    """One shape serves all sentences up to a usual size, and one more each doubling of it."""
    stack, devices = checkpoint.model.config.stack(), jax.local_device_count()
    lengths = np.array(list(map(len, sources)))
    needed = list(map(max, zip(lengths, limits, strict=True)))
    usual = _usual_size(stack, max(needed, default=0))
    sizes = np.array([usual if size <= usual else power_of_two_from(size) for size in needed])
    for size in map(int, np.unique(sizes)):
        members = sorted(np.flatnonzero(sizes == size).tolist(), key=lambda one: -lengths[one])
        share = power_of_two_from(-(-len(members) // devices))
        longest = min(size, length_limit(checkpoint, search, None, size))
        rows = min(_rows_a_device(stack) * usual // max(longest, usual), share)
        if max_rows is not None:
            # That estimate allows for copies of the cache, so it covers one that is twice as long as needed.
            rows = min(rows, max_rows * 2 * max(limits) // longest // devices)
        rows = power_of_two_within(rows)
        pages = size // usual * max(min(2 * share, _pages_a_row(stack) * rows), usual // PAGE)
        shape = _Shape(dataclasses.replace(search, max_length=longest), rows, pages, size)
        width = row_width(lengths[members[0]])
        encoder_shape = (max(min(tokens_a_device(), pages * PAGE // 4) // width, 1) * devices, width)
        for queues in _dealt(members, [pages_for(lengths[one]) for one in members], pages, devices):
            yield _Call(shape, queues, encoder_shape)


def _rows_a_device(stack: StackConfig) -> int:
    """How many sentences a device decodes at a time. More multiply faster, but more lie idle at the end."""
    if not on_cpu():
        return 128
    return 16 if _is_small(stack) else 32


def _pages_a_row(stack: StackConfig) -> int:
    """How many pages of sources a queue holds for each row that is decoded."""
    return 16 if _is_small(stack) else 8


def _is_small(stack: StackConfig) -> bool:
    return stack.layers * stack.width <= 256


def _dealt(members: list[int], sizes: list[int], room: int, devices: int) -> Iterator[list[list[int]]]:
    """Deals sentences to the emptiest queue, and starts new queues when it has no room."""
    queues, used = [[] for _ in range(devices)], [0] * devices
    for member, size in zip(members, sizes, strict=True):
        if min(used) + size > room:
            yield queues
            queues, used = [[] for _ in range(devices)], [0] * devices
        emptiest = used.index(min(used))
        queues[emptiest].append(member)
        used[emptiest] += size
    yield queues


def _encode(
    inference: Inference, calls: dict[int, _Call], sources: Sequence[Sequence[Ids]]
) -> dict[int, dict[int, Float[np.ndarray, "S D"]]]:
    """The encoder's output, by run and sentence."""

    def jobs(run: int, call: _Call) -> Iterator[Job]:
        members = list(itertools.chain(*call.queues))
        for tokens in packed_rows([sources[run][one] for one in members], call.encoder_shape):
            yield Job(tokens, label=members)

    encoded: dict[int, dict[int, np.ndarray]] = {run: {} for run in calls}
    for run, job, output in inference.run_each(_run_encoder, {run: jobs(run, call) for run, call in calls.items()}):
        tokens = job.rows
        for row, column in np.argwhere(tokens.mask & (tokens.positions == 0)).tolist():
            sentence = job.label[tokens.sequences[row, column] - 1]
            encoded[run][sentence] = output[row, column : column + len(sources[run][sentence])]
    return encoded


def _job(call: _Call, sources: Sequence[Ids], encoded: dict[int, np.ndarray], limits: Sequence[int]) -> Job:
    """A row for each device, which holds its whole queue."""
    shape, like = call.shape, next(iter(encoded.values()))
    places = (len(call.queues), shape.pages)
    slots = np.zeros((len(call.queues), shape.pages * PAGE, like.shape[-1]), like.dtype)
    first_page, lengths, ends_at = np.zeros((3, *places), np.int32)
    ids = np.zeros((*places, shape.source_length), np.int32)
    for device, queue in enumerate(call.queues):
        page = 0
        for place, sentence in enumerate(queue):
            length = len(encoded[sentence])
            slots[device, page * PAGE : page * PAGE + length] = encoded[sentence]
            first_page[device, place], lengths[device, place], ends_at[device, place] = (
                page,
                length,
                limits[sentence],
            )
            ids[device, place, :length] = sources[sentence]
            page += pages_for(length)
    mask = np.arange(shape.source_length) < lengths[..., None]
    queues = Queue(slots.reshape(*places, PAGE, -1), first_page, mask, ends_at, ids)
    return Job(queues, static=(shape.search, shape.rows), label=call.queues)


def _run_encoder(model: Transformer, params: Any, tokens: Tokens) -> Any:
    output: Any = model.apply(params, tokens, method=Transformer.encode)
    return output.embedding


def _search_queue(model: Transformer, search: Search, rows: int, params: Any, queues: Queue) -> Hypotheses:
    found = search_queue(model, params, jax.tree.map(lambda x: x.squeeze(0), queues), search, rows)
    return jax.tree.map(lambda x: x[None], found)
