"""How fast many runs train, and how long the devices wait for the host."""

import time
from typing import Any

import jax

from ..inference import devices
from ..inference.hardware import Hardware
from ..training.trainer import STEPS_A_DISPATCH
from ..training.translation.settings import TranslationOptions
from .workload import Workload

_ROUNDS = 2


def timed_workload(hardware: Hardware, dtype: str) -> Workload:
    """A CPU gets a smaller model, or 128 runs would take it many minutes."""
    if devices.on_cpu():
        sizes: dict[str, Any] = {"layers": 1, "source_vocabulary": 200, "target_vocabulary": 200, "batch_size": 8}
        return Workload(
            TranslationOptions(size="tiny", **sizes, steps=2 * STEPS_A_DISPATCH, train_dtype=dtype), hardware
        )
    return Workload(TranslationOptions(size="small", steps=8 * STEPS_A_DISPATCH, train_dtype=dtype), hardware)


def time_runs(workload: Workload, runs: int) -> dict[str, float]:
    """Idle time is what training takes beyond the same dispatches with their batches already on the devices."""
    steps, trainer = workload.settings.steps, workload.trainer(range(runs))

    start = time.perf_counter()
    prepared = [arguments for _, arguments in trainer.dispatches(0, steps)]
    host = time.perf_counter() - start

    def with_host(state: Any) -> Any:
        return next(trainer.train(state, 0, [steps])).state

    def without_host(state: Any) -> Any:
        for arguments in prepared:
            state, _ = trainer.advance(state, *arguments)
        return state

    seconds: dict[Any, list[float]] = {with_host: [], without_host: []}
    start = time.perf_counter()
    state = jax.block_until_ready(without_host(trainer.start()))
    first = time.perf_counter() - start
    for work in [*seconds] * _ROUNDS:
        start = time.perf_counter()
        state = jax.block_until_ready(work(state))
        seconds[work].append(time.perf_counter() - start)
    whole, busy = min(seconds[with_host]), min(seconds[without_host])
    return {
        "runs": runs,
        "compile_s": max(first - busy, 0),
        "step_ms": 1e3 * whole / steps,
        "step_of_a_run_ms": 1e3 * whole / steps / runs,
        "host_ms": 1e3 * host / steps,
        "idle_share": max(1 - busy / whole, 0),
    }
