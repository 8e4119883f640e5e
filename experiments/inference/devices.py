"""Sets up JAX for a command, and says how much memory its devices have."""

import contextlib
import ctypes
import functools
import gc
import importlib
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from ...checkpoints import host_memory
from ..store.cache import cache_folder
from . import hosts
from .hardware import Hardware

GIGABYTE = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def start(hardware: Hardware | None = None, runs: int | None = None) -> None:
    """Call before JAX first computes; later, it keeps the devices that it has."""
    _share_one_heap()
    start_training(hardware, runs)


def start_training(hardware: Hardware | None = None, runs: int | None = None) -> None:
    """As `start`, but each thread keeps a heap of its own.

    A step's kernels make thousands of small allocations. In a heap that the compiler has left in pieces, those took a
    seventh of a small model's time.
    """
    hardware = hardware or Hardware()
    keep_freed_memory()
    _set_imports_aside()
    for name, value in _cache_settings().items():
        jax.config.update(name, value)
    if not _is_count_chosen() and not hardware.coordinator:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_devices(runs))
    hosts.join(hardware)
    _hide_false_alarms(True)


@functools.cache
def _set_imports_aside() -> None:
    """Every full collection of garbage would otherwise walk through all that is imported, with all threads stopped."""
    gc.freeze()


@contextlib.contextmanager
def as_in_a_command() -> Iterator[None]:
    """Gives a call from Python what `start_training` gives, but for its devices. JAX's settings are then restored."""
    keep_freed_memory()
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    before = {name: jax.config.values[name] for name in _cache_settings()}

    def apply(settings: dict[str, Any]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        if settings:
            compilation_cache.reset_cache()

    apply(_cache_settings())
    _hide_false_alarms(True)
    try:
        yield
    finally:
        apply(before)
        _hide_false_alarms(False)
        if not was_frozen:
            gc.unfreeze()


def _cache_settings() -> dict[str, Any]:
    """None where the user has chosen a folder, or where only the first of several hosts might find the programs."""
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.distributed.is_initialized():
        return {}
    name = "jax_persistent_cache_min_compile_time_secs"
    return {"jax_compilation_cache_dir": str(cache_folder() / "compiled"), name: min(jax.config.values[name], 0.2)}


def _hide_false_alarms(hide: bool) -> None:
    """On a CPU, XLA logs for each cached program that it may crash, since it takes a tuning hint for an instruction.

    See https://github.com/openxla/xla/issues/44565. The cache's key has the real instructions, and errors are raised.
    """
    is_usual = os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "1" and jax.config.values["jax_logging_level"] == "NOTSET"
    if is_usual and on_cpu():
        with contextlib.suppress(ImportError, AttributeError):
            importlib.import_module("jaxlib.utils").absl_set_min_log_level(3 if hide else 1)


def for_runs(runs: int, most: int) -> Sequence[Any]:
    """The devices that these runs train on. Where JAX has the whole CPU as one, up to `most` of its cores.

    Those belong to a client of our own, so it does not matter what the user's program has done with JAX, and its
    `jax.devices()` stay as they are.
    """
    count = min(cpu_devices(runs), most)
    if count > 1 and on_cpu() and jax.device_count() == 1 and not _is_count_chosen():
        with contextlib.suppress(ImportError, AttributeError, TypeError):  # jaxlib does not promise this function.
            return _cores_as_devices(count)
    return jax.devices()


@functools.cache
def _cores_as_devices(count: int) -> Sequence[Any]:
    return importlib.import_module("jaxlib.xla_client").make_cpu_client(num_devices=count).devices()


def _is_count_chosen() -> bool:
    by_flag = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    return by_flag or jax.config.values["jax_num_cpu_devices"] > 0


def cpu_devices(runs: int | None) -> int:
    """Small models keep a core busy each far better than they share several, so each core becomes a device."""
    cores = host_memory.usable_cores()
    if runs is None:
        return min(cores, 8)
    # A few more devices than cores beat padding the runs to equal shares.
    return next((count for count in range(cores, 2 * cores) if runs % count == 0), min(cores, runs))


@functools.cache
def keep_freed_memory() -> None:
    """XLA takes fresh scratch memory at every call. Left alone, glibc maps and faults it in again each time."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        jax.monitoring.register_event_duration_secs_listener(_trim_after_compiling)


def _share_one_heap() -> None:
    """Only the main heap keeps blocks of over 64 MB, and an analysis needs such a block for every batch."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _trim_after_compiling(event: str, duration_secs: float, **_: object) -> None:
    """The compiler leaves its memory in pieces too small for any array."""
    if event.endswith("backend_compile_duration"):
        host_memory.return_freed_memory()


def forget_programs() -> None:
    """A study's compiled programs hold over 100 MB, which its report can use."""
    jax.clear_caches()
    gc.collect()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def training_type(choice: str) -> str:
    """The type that a value of --train_dtype stands for on these devices."""
    return choice if choice != "auto" else "float32" if on_cpu() else "bfloat16"


def device_memory() -> int:
    """Bytes for each device. Totals, not what is free, so that every host finds the same."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    return host_memory.total_memory() // jax.local_device_count()


def free_memory() -> int:
    """Bytes free on the device; results pass through the host, so never more than there."""
    host, device = host_memory.free_memory(), jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in device:
        return host
    return min(host, device["bytes_limit"] - device.get("bytes_in_use", 0))
