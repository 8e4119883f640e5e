"""How many checkpoints are measured in one call, and how many calls are prepared and scored at a time."""

import concurrent.futures
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from geomjax.models import TransformerConfig

from ....checkpoints.references import ModelReference
from ....checkpoints.study import StudyCheckpoints
from ...inference.batching import power_of_two_from, power_of_two_within
from ...inference.devices import device_memory, on_cpu
from ...inference.memory_budget import BlockSize
from ...inference.packing import tokens_a_device
from ...inference.translate import cache_slots
from .options import MeasureOptions

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = 3  # While the devices compute for one, another loads and a third scores.
_MOST_RUNS_A_CALL = 16
_ROOM_ON_CPU = 256 << 20  # Larger models keep the cores busy alone, so more at a time would only take memory.


class Schedule(NamedTuple):
    runs: int  # In a call.
    threads: int


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Does the work for each item, and yields the results in order. The first failure stops it."""
    if threads == 1:
        yield from map(work, items)
        return
    pool = concurrent.futures.ThreadPoolExecutor(threads, "measuring")
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def plan_for(models: Sequence[ModelReference], settings: MeasureOptions) -> Schedule:
    """Only a study's runs are known to be of one model, and of a known size, before they are loaded."""
    if not all(model.in_study for model in models) or len({model.location for model in models}) != 1:
        return Schedule(1, 1)
    stored = StudyCheckpoints(models[0].location)
    config = stored.description.config
    need = _numbers_a_run(config, settings) * np.dtype(settings.dtype).itemsize
    if on_cpu():  # It gains nothing from several runs in a call.
        return Schedule(1, min(max(_ROOM_ON_CPU // need, 1), _THREADS))
    fitting = max(device_memory() // 4 // need, 1)  # Training may be using the rest.
    # By the study and not by the work that is left, so that a later call or a resumed one has the same shape.
    most = min(power_of_two_from(max(len(group.runs) for group in stored.groups())), _MOST_RUNS_A_CALL)
    return Schedule(min(power_of_two_within(fitting // _THREADS), most), min(fitting, _THREADS))


def _numbers_a_run(config: TransformerConfig, settings: MeasureOptions) -> int:
    """Roughly, on one device: the weights, and the larger of a batch and the cache of beam search."""
    stack, stacks = config.stack(), 2 if config.is_encoder_decoder else 1
    block = BlockSize.of(stack)
    weights = stacks * (stack.layers * block.weights(stacks) // 2 + stack.vocabulary_size * stack.width)
    keys = 128 if config.is_encoder_decoder else stack.max_positions or 128
    batch = tokens_a_device() * (2 * len(settings.scheme) * block.a_token(keys) + 2 * stack.vocabulary_size)
    cache = cache_slots(stack, settings.beam_size) * 2 * stack.layers * block.width if config.is_encoder_decoder else 0
    return weights + max(batch, cache)
