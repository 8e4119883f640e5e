"""A folder's lock where the system's own does not hold. A local folder stands in for each such place."""

import errno
import fcntl
import signal
import socket
import time

import pytest
from etils import epath

from geomjax.errors import InputError
from geomjax.experiments.store import folders, heartbeat
from geomjax.experiments.store.folders import locking


@pytest.fixture(params=["locks kept to each host", "no lock daemon", "no flock", "bucket"])
def folder(request, tmp_path, monkeypatch):
    def flock(*_):
        if code := {"no lock daemon": errno.ENOLCK, "no flock": errno.ENOSYS}.get(request.param):
            raise OSError(code, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(folders, "is_url", lambda _: request.param == "bucket")
    monkeypatch.setattr(heartbeat, "_BEAT_SECONDS", 0.02)
    monkeypatch.setattr(socket, "gethostname", lambda: "node1")
    return epath.Path(tmp_path)


def test_a_holder_on_another_host_keeps_the_folder_until_it_leaves(folder, monkeypatch):
    with locking(folder):
        monkeypatch.setattr(socket, "gethostname", lambda: "node2")
        with pytest.raises(InputError, match=r"in use by process \d+ on node1"), locking(folder):
            pass
    with locking(folder):
        assert "node2" in (folder / ".holder").read_text()
    assert not (folder / ".holder").exists()


def test_a_killed_holder_is_replaced_after_its_silence(folder, monkeypatch):
    monkeypatch.setattr(heartbeat, "_SILENCE_SECONDS", 0.2)
    (folder / ".holder").write_text("process 7 on node9")
    start = time.monotonic()
    with locking(folder):
        assert time.monotonic() - start >= 0.2
        assert "node1" in (folder / ".holder").read_text()


@pytest.fixture(params=[signal.default_int_handler, signal.SIG_IGN], ids=["at a terminal", "in the background"])
def sigint(request):
    before = signal.signal(signal.SIGINT, request.param)
    yield request.param
    signal.signal(signal.SIGINT, before)


def test_a_holder_that_was_taken_for_dead_stops(folder, sigint):
    def work():
        for _ in range(500):
            (folder / ".holder").write_text("process 7 on node9\n")
            time.sleep(0.01)
        finished.append(True)

    finished = []
    with pytest.raises(InputError, match="taken over by process 7 on node9"), locking(folder):
        work()
    assert not finished
    assert signal.getsignal(signal.SIGINT) == sigint
    assert (folder / ".holder").exists()


def test_a_holder_killed_on_this_host_is_replaced_at_once(tmp_path, monkeypatch):
    monkeypatch.delattr(folders, "is_beating")
    (tmp_path / ".holder").write_text(f"process 0 on {socket.gethostname()}\n")
    with locking(epath.Path(tmp_path)):
        assert "process 0 " not in (tmp_path / ".holder").read_text()
