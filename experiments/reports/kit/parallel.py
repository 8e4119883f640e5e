"""Shares a report's slow loops with other processes, since pandas and matplotlib keep threads waiting for each other.

`multiprocessing` will not do: forking is unsafe once JAX has started, and spawning runs the user's script again.
"""

import collections
import contextlib
import contextvars
import dataclasses
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pyarrow

from ....checkpoints import host_memory

Result = TypeVar("Result")

_SECONDS_BETWEEN_STARTS = 0.5  # A worker takes a second or two to import, so a short loop is better off alone.
_MOST_WORKERS = 7
_ROOM_A_WORKER = 1 << 30
# Ctrl-C is the caller's to answer.
_WORKER = f"import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); from {__name__} import _serve; _serve()"
_pool: contextvars.ContextVar["_Pool | None"] = contextvars.ContextVar("pool", default=None)


def in_parallel(function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]) -> list[Result]:
    """`[function(*arguments) for arguments in calls]`, for a function without side effects.

    This process works through the calls too, and makes any that a worker could not. So a failure is raised as usual,
    and nothing has to be picklable.
    """
    with keeping_workers() as pool:
        return pool.map(function, list(calls))


@contextlib.contextmanager
def keeping_workers() -> Iterator["_Pool"]:
    """The loops within share their workers, which therefore import only once. None outlives it."""
    if pool := _pool.get():
        yield pool
        return
    token = _pool.set(pool := _Pool())
    try:
        yield pool
    finally:
        _pool.reset(token)
        pool.close()


def _spare_cores() -> int:
    if not sys.executable or getattr(sys, "frozen", False):  # There is no Python to start.
        return 0
    cores = host_memory.usable_cores()
    return min(cores - 1, _MOST_WORKERS, host_memory.free_memory() // _ROOM_A_WORKER)


@dataclasses.dataclass(eq=False)
class _Loop:
    function: Callable[..., Any]
    calls: list[tuple[Any, ...]]
    waiting: collections.deque[int]
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    lent: int = 0  # Calls that workers are making.


class _Pool:
    """A thread for each spare core, which starts a worker once a loop proves slow, and then feeds it."""

    def __init__(self) -> None:
        self._changed, self._is_closed = threading.Condition(), False
        self._loops: list[_Loop] = []  # A call that this process makes may hold another loop.
        self._workers: list[subprocess.Popen[bytes]] = []
        self._feeders = [threading.Thread(target=self._feed, args=[n], daemon=True) for n in range(_spare_cores())]
        for feeder in self._feeders:
            feeder.start()

    def map(self, function: Callable[..., Result], calls: list[tuple[Any, ...]]) -> list[Result]:
        loop = _Loop(function, calls, collections.deque(range(len(calls))))
        with self._changed:
            number = self._take(loop)  # The first call is always this process's.
            self._loops.append(loop)
            self._changed.notify_all()
        while number is not None:
            loop.results[number] = function(*calls[number])
            number = self._take(loop)
        with self._changed:
            self._changed.wait_for(lambda: not loop.lent)
            self._loops.remove(loop)
        return [loop.results[n] if n in loop.results else function(*one) for n, one in enumerate(calls)]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for worker in self._workers:
                worker.kill()
        for feeder in self._feeders:
            feeder.join()

    def _take(self, loop: _Loop) -> int | None:
        with self._changed:
            return loop.waiting.popleft() if loop.waiting else None

    def _n_waiting(self) -> int:
        return sum(len(loop.waiting) for loop in self._loops)

    def _next_loop(self, *, more_than: int = 0) -> _Loop | None:
        """The outermost with work, once more calls wait than that. None when the pool is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._n_waiting() > more_than)
            return None if self._is_closed else next(loop for loop in self._loops if loop.waiting)

    def _feed(self, rank: int) -> None:
        with contextlib.suppress(Exception):  # Whatever it was, the caller makes the call again and sees for itself.
            if worker := self._worker_once_needed(rank):
                with worker:
                    while loop := self._next_loop():
                        _ask(worker, (loop.function, None))  # It answers once it has imported what that needs.
                        while self._lend(worker, loop):
                            pass

    def _worker_once_needed(self, rank: int) -> "subprocess.Popen[bytes] | None":
        with self._changed:
            while self._next_loop(more_than=rank + 1):
                self._changed.wait_for(lambda: self._is_closed, (rank + 1) * _SECONDS_BETWEEN_STARTS)
                if not self._is_closed and self._n_waiting() > rank + 1:
                    self._workers.append(_start_worker())
                    return self._workers[-1]
        return None

    def _lend(self, worker: "subprocess.Popen[bytes]", loop: _Loop) -> bool:
        with self._changed:
            if (number := self._take(loop)) is None:
                return False
            loop.lent += 1
        try:
            loop.results[number] = _ask(worker, (loop.function, loop.calls[number]))
        finally:
            with self._changed:
                loop.lent -= 1
                self._changed.notify_all()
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
    """A worker reads a function with its arguments, or with None to import it. It ends at the first failure."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not pass for a reply.
    with contextlib.suppress(Exception), replies:
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            replies.write(pickle.dumps(None if arguments is None else function(*arguments)))
            replies.flush()
