"""Every analysis, killed by SIGKILL at a random moment and resumed, gives the unbroken result."""

import itertools
import multiprocessing
import os
import random
import shutil
import signal

import pytest

from geomjax.experiments.analyses.decompose import reading
from tests.experiments import every_analysis
from tests.experiments.every_analysis import ANALYSES, change_weights, contents, run, tables
from tests.listing import check_listed

pytestmark = pytest.mark.slow

# Each process is forked from one that has made the slow imports, and has not started JAX.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["geomjax.experiments.analyses.library", "orbax.checkpoint"])


def prepare(patch, folder, flags, moment=None):
    """Kills this process just before that many files have been put in place. Returns the count."""
    replace, count = os.replace, itertools.count()

    def watched(source, target):
        if os.path.abspath(target).startswith(str(folder)) and next(count) == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    patch.setattr(os, "replace", watched)
    patch.setattr(reading, "WINDOW", 3)
    if "--overwrite" in flags:
        change_weights(patch)
    return count


def run_until_killed(folder, command, flags, moment):
    patch = pytest.MonkeyPatch()
    every_analysis.enter(folder, patch)
    patch.setenv("GEOMJAX_CACHE", str(folder / "cache"))
    prepare(patch, folder, flags, moment)
    run(command, *flags)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        *((command, ()) for command in ANALYSES),
        ("evaluate", ("--run=none-s0,none-s1",)),
        ("decompose", ("--run=all", "--overwrite")),
        ("edit", ("--overwrite",)),
    ],
)
def test_a_kill_at_a_random_moment_changes_no_result(command, flags, tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)
    monkeypatch.setenv("GEOMJAX_CACHE", str(tmp_path / "cache"))
    if "--overwrite" in flags:
        assert run(command, *flags) == 0
        shutil.copytree("out", "unbroken")
    count = prepare(monkeypatch, tmp_path, flags)
    assert run(command, *flags, "--out=unbroken") == 0
    moment = random.Random(f"{command} {flags}").randrange(next(count))
    shutil.rmtree("cache", ignore_errors=True)

    process = PROCESSES.Process(target=run_until_killed, args=(tmp_path, command, flags, moment))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL, moment
    assert run(command, *flags) == 0, moment
    assert tables() == tables("unbroken"), moment
    assert set(contents()) == set(contents("unbroken")), moment
    check_listed("out")
