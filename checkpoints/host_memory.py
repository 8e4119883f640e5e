"""How much of the host's memory this process may use: a container or a Slurm job may allow less than there is."""

import ctypes
import os
import pathlib
import platform

import psutil

_GROUPS = pathlib.Path("/sys/fs/cgroup")
_MEMBERSHIP = pathlib.Path("/proc/self/cgroup")


def total_memory() -> int:
    return min([psutil.virtual_memory().total, *_limits()])


def free_memory() -> int:
    return min(psutil.virtual_memory().available, total_memory() - psutil.Process().memory_info().rss)


def _limits() -> list[int]:
    """The memory limits of this process's control group and those above it, under cgroup version 1 or 2."""
    files = []
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = pathlib.PurePath(path.lstrip("/"))
        if not controllers:
            files += [_GROUPS / part / "memory.max" for part in (group, *group.parents)]
        elif controllers == "memory":
            files += [_GROUPS / "memory" / part / "memory.limit_in_bytes" for part in (group, *group.parents)]
    return [int(limit) for file in files if file.exists() and (limit := file.read_text().strip()).isdecimal()]


def return_freed_memory() -> None:
    """glibc would keep freed buffers, such as those that weights passed through, if they lie between others."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
