"""A file that its holder keeps rewriting, which shows other hosts that it is alive. No clocks are compared."""

import _thread
import contextlib
import itertools
import logging
import os
import signal
import socket
import threading
import time
import uuid

from etils import epath

from geomjax.errors import InputError

_LOG = logging.getLogger(__name__)
_BEAT_SECONDS = 5
_SILENCE_SECONDS = 60  # After which a holder counts as dead.


def holder_of(file: epath.Path) -> str:
    """Names the holder, as in "process 12 on node3"."""
    return (_read(file) or "").partition("\n")[0] or "another process"


def is_held_on_this_host(file: epath.Path) -> bool:
    return holder_of(file).endswith(f" on {socket.gethostname()}")


def is_beating(file: epath.Path) -> bool:
    """Watches the file until it changes, goes, or has been silent for long enough."""
    first = _read(file)
    if first is None:
        return False
    _LOG.info(
        f"{file.parent} was left locked by {holder_of(file)}. Waiting up to {_SILENCE_SECONDS} s for a sign of it."
    )
    end = time.monotonic() + _SILENCE_SECONDS
    while time.monotonic() < end:
        time.sleep(_BEAT_SECONDS / 5)
        if (now := _read(file)) != first:
            return now is not None
    return False


class Heartbeat:
    """Keeps `file` changing within a `with` block, and stops the block if another process takes the file over."""

    def __init__(self, file: epath.Path) -> None:
        self._file, self._stop = file, threading.Event()
        self._name = f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}\n"
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._texts = (f"{self._name}{beat:010}" for beat in itertools.count())
        self._handles_sigint = False
        self.taken_by: str | None = None

    def __enter__(self) -> None:
        self._file.write_text(next(self._texts))
        # A script's background jobs ignore SIGINT, and so would not be stopped by the thread.
        is_main = threading.current_thread() is threading.main_thread()
        self._handles_sigint = is_main and signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        if self._handles_sigint:
            signal.signal(signal.SIGINT, self._stop_if_taken)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if self._handles_sigint:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        if self._is_taken():
            raise InputError(
                f"{self._file.parent} was taken over by {self.taken_by}, so this process stopped. Both may have "
                "written there for a few seconds: if their flags differ, start again in another folder."
            ) from None

    def _stop_if_taken(self, *_: object) -> None:
        if self.taken_by:
            raise KeyboardInterrupt

    def _beat(self) -> None:
        while not self._stop.wait(_BEAT_SECONDS):
            with contextlib.suppress(Exception):  # A full disk or a bucket's passing fault is for the work to report.
                if self._is_taken():
                    _thread.interrupt_main()
                    return
                self._file.write_text(next(self._texts))

    def _is_taken(self) -> bool:
        if not self.taken_by and (text := _read(self._file)) and not text.startswith(self._name):
            self.taken_by = text.partition("\n")[0]
        return self.taken_by is not None


def _read(file: epath.Path) -> str | None:
    try:
        return file.read_bytes().decode(errors="replace")
    except FileNotFoundError:
        return None
