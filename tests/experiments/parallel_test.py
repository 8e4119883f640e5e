"""A report's loops, shared with other processes."""

import os
import subprocess
import sys
import time

import pandas as pd
import psutil
import pytest

from geomjax.experiments.reports.kit import Curves, Figure, parallel, style
from tests.tiny_study import ROOT

SCRIPT = """
import os, subprocess
import jax
from geomjax.experiments.reports.kit import parallel

print(jax.device_put(1.0))
parallel._spare_cores = lambda: 1
commands = ["for n in $(seq 2000); do [ -e seen ] || sleep 0.05; done", "touch seen; echo $PPID", "true"]
_, other, _ = parallel.in_parallel(subprocess.getoutput, zip(commands))
print(int(other) != os.getpid())
"""


def test_a_script_without_a_main_guard_runs_once_though_jax_has_started(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("1.0\nTrue\n", "", 0)


def after_a_worker(flag, caller, function, *arguments):
    """The calling process waits until a worker has made a call."""
    if os.getpid() != caller:
        flag.touch()
    for _ in range(2000):
        if flag.exists():
            return os.getpid(), function(*arguments)
        time.sleep(0.05)
    raise TimeoutError("no worker came")


@pytest.fixture
def share(tmp_path, monkeypatch):
    """Makes the first call here and the second in a worker. No process may be left."""
    monkeypatch.setattr(parallel, "_spare_cores", lambda: 1)
    before = psutil.Process().children()
    yield lambda *calls: parallel.in_parallel(after_a_worker, [(tmp_path / "flag", os.getpid(), *x) for x in calls])
    assert psutil.Process().children() == before


@pytest.mark.drawing
def test_a_worker_draws_the_same_bytes_and_what_cannot_be_sent_is_done_here(share):
    figure = Figure("f", "", [Curves(pd.DataFrame({"step": [1, 2], "estimate": [3.0, 1.0]}), "step", title="$é猫")])
    here, there, unsent = share((style.render, figure), (style.render, figure), (lambda: 7,))
    assert here[0] == unsent[0] == os.getpid() != there[0]
    assert (here[1], unsent[1]) == (there[1], 7)


def test_a_failure_in_a_worker_is_raised_here(share, capfd):
    with pytest.raises(ValueError, match="'two'"):
        share((int, "1"), (int, "two"), (int, "3"))
    assert capfd.readouterr().err == ""


def test_loops_share_a_worker_that_is_kept(share, tmp_path):
    with parallel.keeping_workers():
        first = share(*[(int, "1")] * 3)
        (tmp_path / "flag").unlink()
        second = share(*[(int, "2")] * 3)
    assert {pid for pid, _ in first + second} == {os.getpid(), first[1][0]} != {os.getpid()}
    assert [value for _, value in first + second] == [1, 1, 1, 2, 2, 2]


def test_a_call_may_hold_a_loop_of_its_own(share):
    with parallel.keeping_workers():
        (inner,) = parallel.in_parallel(share, [[(int, "1"), (int, "2"), (int, "3")]])
    assert [value for _, value in inner] == [1, 2, 3]
    assert inner[0][0] == os.getpid() != inner[1][0]


def test_a_short_loop_starts_no_process(monkeypatch):
    started = []
    monkeypatch.setattr(parallel, "_start_worker", lambda: started.append(1))
    monkeypatch.setattr(parallel, "_SECONDS_BETWEEN_STARTS", 60)
    assert (parallel.in_parallel(pow, [(2, 3), (3, 2), (4, 2)]), started) == ([8, 9, 16], [])


def test_matplotlib_waits_until_a_figure_is_drawn():
    code = "import sys; from geomjax.experiments.reports.kit import *; print('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "False\n"
