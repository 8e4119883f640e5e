"""Times a whole command, in a process of its own."""

import os
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks.racing import ROOT


class Cost(NamedTuple):
    seconds: float
    peak_mb: float


def run_command(*arguments: object, checkout: pathlib.Path = ROOT) -> Cost:
    start = time.perf_counter()
    command = [sys.executable, "-P", "-m", "geomjax.experiments", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as messages:
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=messages, stderr=messages, env=environment).pid, 0)
        if status:
            messages.seek(0)
            raise SystemExit(messages.read())
    return Cost(time.perf_counter() - start, usage.ru_maxrss / 1024)
