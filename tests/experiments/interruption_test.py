"""A study stopped from outside, in a process of its own."""

import os
import random
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest

from tests.tiny_study import ROOT, finish, start, table, training_flags, write_corpora

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    write_corpora(data)
    return [*training_flags(data), "--steps=60"]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, flags):
    folder = tmp_path_factory.mktemp("unbroken")
    finish(start("study", f"--out={folder}", *flags))
    return folder


def files_in(folder):
    return {os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names}


def signal_when_grown(folder, flags, files, number, delay=0.0):
    """Signals a study once it has written something new, and has this many files. Returns its status and messages.

    It is also signalled when measuring begins, since that stage writes too few files for a draw to be sure of it.
    """
    was_measuring = (folder / "measurements").exists()
    before, process = files_in(folder), start("study", f"--out={folder}", *flags)
    while (now := files_in(folder)) <= before or len(now) < files:
        if not was_measuring and (folder / "measurements").exists():
            break
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    time.sleep(delay)
    process.send_signal(number)
    _, messages = process.communicate(timeout=120)
    return process.returncode, messages


def assert_resumes_to(unbroken, folder, flags):
    finish(start("study", f"--out={folder}", *flags))
    for name in ("training", "quality", "geometry", "correlations"):
        pd.testing.assert_frame_equal(table(folder, name), table(unbroken, name), check_exact=True)
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "sentences"), pd.read_parquet(unbroken / "sentences"))


def test_kills_at_random_moments_change_no_table(unbroken, flags, tmp_path):
    """Moments are drawn by the number of files, so that they fall in every stage however fast the machine is."""
    draw, stages = random.Random(0), set()
    for files in [1, *sorted(draw.sample(range(len(files_in(unbroken)) - 15), 7))]:
        status, messages = signal_when_grown(tmp_path, flags, files, signal.SIGKILL, draw.uniform(0, 0.03))
        assert status == -signal.SIGKILL, messages
        stages.add(((tmp_path / "measurements").exists(), (tmp_path / "quality.csv").exists()))
    assert stages >= {(False, False), (True, False)}
    assert_resumes_to(unbroken, tmp_path, flags)


def test_ctrl_c_during_a_save_says_how_to_resume(unbroken, flags, tmp_path, request):
    # A shell's background job ignores Ctrl-C, and would pass that on. A handler is not inherited.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    status, messages = signal_when_grown(tmp_path, flags, 25, signal.SIGINT)
    assert status == 130, messages
    assert "the same command resumes" in messages
    assert "Traceback" not in messages
    assert_resumes_to(unbroken, tmp_path, flags)


def test_a_ctrl_c_that_lands_in_a_finaliser_still_stops_the_command():
    code = """
import signal, time
from geomjax.experiments import cli
class Doomed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
def work(_):
    Doomed()
    for _ in range(1000):
        time.sleep(0.01)
signal.signal(signal.SIGINT, signal.default_int_handler)
cli.dispatch = work
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr
