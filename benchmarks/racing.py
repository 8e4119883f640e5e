"""Times contenders side by side: each in a process of its own, warm, and taking turns."""

import contextlib
import dataclasses
import json
import os
import pathlib
import statistics
import subprocess
import time
from collections.abc import Mapping, Sequence
from typing import Any

ROOT = pathlib.Path(__file__).resolve().parents[1]


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str
    python: str
    module: str
    setup: str
    arguments: Sequence[Mapping[str, Any]]  # One for each process. Several work at the same time.
    share: float = 1  # Times are divided by this: the runs and steps of training.
    checkout: pathlib.Path = ROOT  # Whose geomjax it imports.
    scripts: pathlib.Path = ROOT  # The checkout that has its module.


@dataclasses.dataclass(frozen=True)
class Timing:
    label: str
    seconds: list[float]
    compile_seconds: float  # What the first call took beyond the median.
    peak_mb: float | None  # While working.
    loading_mb: float | None
    result: Any
    first_seconds: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(contenders: Sequence[Contender], rounds: int) -> list[Timing]:
    with contextlib.ExitStack() as stack:
        teams, loading, firsts = [], [], []
        for contender in contenders:
            teams.append([stack.enter_context(_start(contender, arguments)) for arguments in contender.arguments])
            ready = list(map(_reply, teams[-1]))
            loading.append(ready[0]["loading_mb"])
            firsts.append(_time(teams[-1]))
        turns = [[_time(team) for team in teams] for _ in range(rounds)]
    timings = []
    for contender, first, loaded, replies in zip(contenders, firsts, loading, zip(*turns, strict=True), strict=True):
        seconds = [reply["seconds"] for reply in replies]
        extra = max(first["seconds"] - statistics.median(seconds), 0)
        each = [duration / contender.share for duration in seconds]
        peak, result = replies[-1]["peak_mb"], first["result"]
        timings.append(Timing(contender.label, each, extra, peak, loaded, result, first["seconds"]))
    return timings


def race_afresh(contenders: Sequence[Contender], rounds: int) -> tuple[list[Timing], list[Timing]]:
    """The first and the second call of each contender, in new processes at every round."""
    firsts, seconds = [], []
    for own in zip(*(race(contenders, 1) for _ in range(rounds)), strict=True):
        firsts.append(dataclasses.replace(own[0], seconds=[timing.first_seconds for timing in own]))
        seconds.append(dataclasses.replace(own[0], seconds=[timing.median for timing in own], compile_seconds=0))
    return firsts, seconds


def _start(contender: Contender, arguments: Mapping[str, Any]) -> subprocess.Popen[str]:
    script = contender.scripts / f"benchmarks/contenders/{contender.module}.py"
    command = [contender.python, "-P", str(script), contender.setup]
    # Contenders share the GPU, so JAX must not take most of it at the start.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": str(contender.checkout)}
    # Every contender gets the allocator settings that geomjax gives itself.
    environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, json.dumps(arguments)], env=environment, text=True, **pipes)


def _time(team: Sequence[subprocess.Popen[str]]) -> dict[str, Any]:
    time.sleep(0.3)  # The last contender's threads may still be spinning.
    for process in team:
        print(file=process.stdin, flush=True)
    replies = list(map(_reply, team))
    whole = {"peak_mb": sum(reply["peak_mb"] or 0 for reply in replies)} | ({"result": None} if team[1:] else {})
    return max(replies, key=lambda reply: reply["seconds"]) | whole


def _reply(process: Any) -> dict[str, Any]:
    if not (line := process.stdout.readline()):
        raise SystemExit(f"a contender failed, with the message above: {' '.join(process.args)}")
    return json.loads(line)
