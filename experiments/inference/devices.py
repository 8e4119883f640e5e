"""Sets up JAX for a command, and says how much memory its devices have."""

import contextlib
import ctypes
import functools
import os
import platform

import jax

from ...checkpoints import host_memory
from ..store.cache import cache_folder
from . import hosts
from .hardware import Hardware

GIGABYTE = 2**30
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # From glibc's malloc.h.


def start(hardware: Hardware | None = None, runs: int | None = None) -> None:
    """Call before JAX first computes; later, it keeps the devices that it has."""
    hardware = hardware or Hardware()
    keep_freed_memory()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
    chosen = jax.config.values["jax_num_cpu_devices"] > 0
    chosen |= "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if not chosen and not hardware.coordinator:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", cpu_devices(runs))
    hosts.join(hardware)


def cpu_devices(runs: int | None) -> int:
    """Small models keep a core busy each far better than they share several, so each core becomes a device."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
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
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
        mallopt(_M_ARENA_MAX, 1)
        jax.monitoring.register_event_duration_secs_listener(_trim_after_compiling)


def _trim_after_compiling(event: str, duration_secs: float, **_: object) -> None:
    """The compiler leaves its memory in pieces too small for any array."""
    if event.endswith("backend_compile_duration"):
        ctypes.CDLL(None).malloc_trim(0)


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
