"""Times a whole command, in a process of its own."""

import os
import pathlib
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from benchmarks.racing import ROOT


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def run_command(*arguments: object, checkout: pathlib.Path = ROOT) -> Cost:
    start = time.perf_counter()
    command = [sys.executable, "-P", "-m", "geomjax.experiments", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as messages:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        process, together = psutil.Popen(command, stdout=messages, stderr=messages, env=environment), 0
        next_look = start
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            if time.perf_counter() > next_look:  # Listing processes takes from the cores that are being timed.
                together, next_look = max(together, _with_workers(process)), time.perf_counter() + 0.5
            time.sleep(0.05)
        _, status, usage = ended
        if status:
            messages.seek(0)
            raise SystemExit(messages.read())
    return Cost(time.perf_counter() - start, max(usage.ru_maxrss / 2**10, together / 2**20))


def _with_workers(process: psutil.Process) -> int:
    """The bytes that a process and its children hold now. The system's own peak is that of the largest alone."""
    try:
        # Until it runs its own program, a child shows its parent's memory.
        workers = [child for child in process.children() if child.cmdline() != process.cmdline()]
        return sum(one.memory_info().rss for one in (process, *workers))
    except psutil.Error:  # One has just ended.
        return 0
