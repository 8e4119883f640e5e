"""Shares a report's slow loops with other processes, since pandas and matplotlib keep threads waiting for each other.

`multiprocessing` will not do: forking is unsafe once JAX has started, and spawning runs the user's script again.
"""

import collections
import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pyarrow

from ....checkpoints import host_memory

Result = TypeVar("Result")

_SECONDS_BETWEEN_STARTS = 0.5  # A worker takes a second or two to import, so a short loop is better off alone.
_MOST_WORKERS = 7
_ROOM_A_WORKER = 1 << 30
# Ctrl-C is the caller's to answer.
_WORKER = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import _serve; _serve()"


def in_parallel(function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]) -> list[Result]:
    """`[function(*arguments) for arguments in calls]`, for a function without side effects.

    This process works through the calls too, and makes any that a worker could not. So a failure is raised as usual,
    and nothing has to be picklable.
    """
    shared = _SharedLoop(function, list(calls))
    feeders = [threading.Thread(target=shared.feed_a_worker, args=[n], daemon=True) for n in range(_spare_cores())]
    for feeder in feeders:
        feeder.start()
    try:
        while (number := shared.take()) is not None:
            shared.results[number] = function(*shared.calls[number])
        with shared.changed:
            shared.changed.wait_for(lambda: not shared.lent)
    finally:
        shared.end()
        for feeder in feeders:
            feeder.join()
    return [shared.results[n] if n in shared.results else function(*one) for n, one in enumerate(shared.calls)]


def _spare_cores() -> int:
    if not sys.executable or getattr(sys, "frozen", False):  # There is no Python to start.
        return 0
    cores = host_memory.usable_cores()
    return min(cores - 1, _MOST_WORKERS, host_memory.free_memory() // _ROOM_A_WORKER)


class _SharedLoop:
    def __init__(self, function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> None:
        self.calls, self.results, self.changed = calls, {}, threading.Condition()
        self.lent = 0  # Calls that workers are making.
        self._function, self._waiting = function, collections.deque(range(len(calls)))
        self._workers: list[subprocess.Popen[bytes]] = []

    def take(self) -> int | None:
        with self.changed:
            return self._waiting.popleft() if self._waiting else None

    def end(self) -> None:
        with self.changed:
            self._waiting.clear()
            self.changed.notify_all()
            for worker in self._workers:
                worker.kill()

    def feed_a_worker(self, rank: int) -> None:
        with contextlib.suppress(Exception):  # Whatever it was, the caller makes the call again and sees for itself.
            with self.changed:
                self.changed.wait_for(lambda: not self._waiting, (rank + 1) * _SECONDS_BETWEEN_STARTS)
                if len(self._waiting) <= rank + 1:
                    return
                self._workers.append(worker := _start_worker())
            with worker:
                _ask(worker, self._function)  # It answers once it has imported what that needs.
                while self._lend(worker):
                    pass

    def _lend(self, worker: "subprocess.Popen[bytes]") -> bool:
        with self.changed:
            if (number := self.take()) is None:
                return False
            self.lent += 1
        try:
            self.results[number] = _ask(worker, self.calls[number])
        finally:
            with self.changed:
                self.lent -= 1
                self.changed.notify_all()
        return True


def _start_worker() -> "subprocess.Popen[bytes]":
    host_memory.return_freed_memory()  # After a study, this frees more than a worker takes.
    pyarrow.default_memory_pool().release_unused()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", "-c", _WORKER]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _ask(worker: Any, message: Any) -> Any:
    worker.stdin.write(pickle.dumps(message))
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def _serve() -> None:
    """A worker's life: it reads a function, then the arguments of each call. It ends at the first failure."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    with contextlib.suppress(Exception), replies:
        function, result = pickle.load(sys.stdin.buffer), None
        while True:
            replies.write(pickle.dumps(result))
            replies.flush()
            result = function(*pickle.load(sys.stdin.buffer))
