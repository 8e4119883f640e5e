"""Joining hosts, their GPUs, and meetings between two processes over loopback."""

import os
import socket
import subprocess
import sys
import types

import jax
import pytest

from geomjax.checkpoints import host_memory
from geomjax.errors import InputError
from geomjax.experiments.inference import hosts
from geomjax.experiments.inference.gpus import own_gpus
from geomjax.experiments.inference.hardware import Hardware
from tests.tiny_study import ROOT

EIGHT = "0,1,2,3,4,5,6,7"


def slurm(tasks, visible=None, node=0, task=0, **more):
    names = {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_NODEID": str(node), "SLURM_LOCALID": str(task), **more}
    return names if visible is None else names | {"CUDA_VISIBLE_DEVICES": visible}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (slurm("1(x4)", EIGHT, node=3), "all"),
        (slurm("1"), "all"),
        (slurm("8", EIGHT, task=5), "5"),
        (slurm("8", task=5), "5"),
        (slurm("4(x2),2", EIGHT, node=2, task=1), "4,5,6,7"),
        (slurm("2", "2,3", task=1), "1"),  # CUDA numbers the visible ones from 0.
        (slurm("8", "5", task=5), "all"),
        (slurm("2", "4,5,6,7", task=1, SLURM_GPUS_PER_TASK="4"), "all"),
        (slurm("1", EIGHT, JAX_LOCAL_DEVICE_IDS="3"), None),
        (slurm("1", EIGHT, OMPI_COMM_WORLD_LOCAL_RANK="2", OMPI_COMM_WORLD_LOCAL_SIZE="4"), "4,5"),
        ({"CUDA_VISIBLE_DEVICES": EIGHT}, None),
    ],
)
def test_the_tasks_of_a_node_share_all_its_gpus(environment, expected):
    assert own_gpus(environment) == expected


def test_gpus_that_do_not_divide_are_refused():
    with pytest.raises(InputError, match="3 tasks cannot share a node's 8 GPUs"):
        own_gpus(slurm("3", EIGHT))


def test_one_task_on_a_node_undoes_the_single_gpu_that_jax_gives_it(monkeypatch):
    for name, value in slurm("1(x2)", EIGHT).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax.distributed, "initialize", lambda: jax.config.update("jax_cuda_visible_devices", "0"))
    hosts.join(Hardware(coordinator="auto"))
    assert jax.config.values["jax_cuda_visible_devices"] == "all"


@pytest.mark.parametrize(
    ("backend", "count", "cache", "is_used"),
    [("gpu", 2, "home/cache", False), ("gpu", 2, "gs://b", True), ("gpu", 1, "home", True), ("tpu", 2, "home", True)],
)
def test_hosts_with_gpus_use_no_cache_that_only_the_first_might_see(monkeypatch, backend, count, cache, is_used):
    settings = {"jax_compilation_cache_dir": cache, "jax_enable_compilation_cache": True}
    joined = types.SimpleNamespace(
        distributed=types.SimpleNamespace(is_initialized=lambda: True),
        config=types.SimpleNamespace(values=settings, update=settings.__setitem__),
        process_count=lambda: count,
        default_backend=lambda: backend,
    )
    monkeypatch.setattr(hosts, "jax", joined)
    hosts.join(Hardware())
    assert settings["jax_enable_compilation_cache"] == is_used


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"coordinator": "127.0.0.1", "process_count": 2, "process_index": 0}, "has no port"),
        ({"coordinator": "127.0.0.1:1"}, "needs --process_count"),
        ({"coordinator": "127.0.0.1:1", "process_count": 2, "process_index": 2}, "from 0"),
    ],
)
def test_a_bad_address_is_refused(monkeypatch, flags, message):
    monkeypatch.delattr(jax.distributed, "initialize")
    with pytest.raises(InputError, match=message):
        hosts.join(Hardware(**flags))


@pytest.mark.parametrize(
    ("line", "file"), [("0::/job/step", "job/memory.max"), ("5:memory:/job/step", "memory/job/memory.limit_in_bytes")]
)
def test_a_jobs_memory_limit_is_read_under_either_version_of_cgroups(tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"3:cpu,cpuacct:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("123456\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.total_memory() == 123456


HOST = """
import pathlib, signal, sys, time
from geomjax.experiments.inference import hosts
from geomjax.experiments.inference.hardware import Hardware

index, note = int(sys.argv[2]), pathlib.Path(sys.argv[3])
signal.signal(signal.SIGTERM, lambda *_: print("told to stop"))
hosts.join(Hardware(coordinator=sys.argv[1], process_count=2, process_index=index))

def attempt(failing, others_take=0):
    try:
        with hosts.sharing_failure():
            if index == failing:
                raise ValueError("the disk is füll")
            time.sleep(others_take)
    except ValueError as error:
        print(error)

with hosts.sharing_failure(), hosts.leader_first():
    if hosts.is_leader():
        time.sleep(1)
        note.write_text("written")
    print(note.read_text())
attempt(failing=0)
attempt(failing=1)
hosts._FAILED_HOST_WAITS_SECONDS = 1
attempt(failing=1, others_take=3)
signal.raise_signal(signal.SIGTERM)
"""


def run_on_two_hosts(script, *arguments):
    """The lines that each printed. Both must end well."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    options = {"env": os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}, "stdout": subprocess.PIPE}
    processes = [subprocess.Popen([sys.executable, "-c", script, address, n, *arguments], **options) for n in "01"]
    try:
        said = [process.communicate(timeout=120)[0].decode().splitlines() for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [[line for line in lines if not line.startswith("[Gloo]")] for lines in said]


@pytest.mark.cluster
def test_hosts_wait_for_the_leader_and_learn_of_each_others_failures(tmp_path):
    first, second = run_on_two_hosts(HOST, tmp_path / "note")
    own, late = "the disk is füll", "another host has stopped. Its own messages say why."
    assert first == ["written", own, f"on host 1: {own}", late, "told to stop"]
    assert second == ["written", f"on host 0: {own}", own, own, "told to stop"]


STUDY = """
import pathlib, sys, time
from geomjax.experiments import cli
from geomjax.experiments.analyses import driver
from geomjax.experiments.commands import training
from geomjax.experiments.inference import hosts
from geomjax.experiments.training import stages

address, index, folder = sys.argv[1:]
note = pathlib.Path(folder, "analysed")
training.Request.design = lambda _: None
stages.run_study = lambda out, design, measuring, hardware, paper: (hosts.join(hardware), hosts.wait_for_all())
driver.run_analysis = lambda *_: (time.sleep(2), note.touch())
cluster = [f"--coordinator={address}", "--process_count=2", f"--process_index={index}"]
print(cli.run(["pretrain", f"--out={folder}", "--input=text.txt", "--analysis=edit", *cluster]), note.exists())
"""


@pytest.mark.cluster
def test_no_host_leaves_before_the_leaders_analyses_have_ended(tmp_path):
    """JAX would end the leader five minutes later."""
    assert run_on_two_hosts(STUDY, tmp_path) == [["0 True"], ["0 True"]]
