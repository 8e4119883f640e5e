"""--slurm, against the script that submitit writes for sbatch."""

import os
import shlex
import types

import pytest
import submitit

from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.training.sweeps import launching
from geomjax.experiments.training.sweeps.grid import expand
from geomjax.experiments.training.sweeps.launching import StudyJob, run_on_slurm, slurm_options
from tests.tiny_study import write_corpora


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Returns the lines of the script that reaches a mock sbatch."""
    script = tmp_path / "submitted"
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(f'#!/bin/bash\ncp "$1" {shlex.quote(str(script))}; echo Submitted batch job 7')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def submit(*texts, flags=(), wait=False):
        points = expand(str(tmp_path / "sweep"), ["dropout=0,0.1"], flags)
        run_on_slurm(StudyJob(len), points, str(tmp_path / "logs"), slurm_options(texts), wait=wait)
        return script.read_text().splitlines()

    return submit


def test_lists_and_dicts_reach_the_script(submit):
    lines = submit(
        *("setup=module load cuda/12,cudnn", "setup=[ -f env.sh ] && . env.sh", 'setup=["export A=1", "ulimit -l"]'),
        *("srun_args=--cpu-bind=none --comment='a b'", "srun_args=--label", "teardown=echo done"),
        *("additional_parameters=mail-type=END", "additional_parameters=requeue", 'additional_parameters={"nice": 5}'),
        *("gpus-per-node=1", "gpus_per_node=8", "account=007", "exclusive=true", "time=1-12"),
    )
    setup = lines[lines.index("# setup") + 1 :][:4]
    assert setup == ["module load cuda/12,cudnn", "[ -f env.sh ] && . env.sh", "export A=1", "ulimit -l"]
    flags = {"mail-type=END", "requeue", "nice=5", "gpus-per-node=8", "account=007", "exclusive", "time=2160"}
    assert {f"#SBATCH --{flag}" for flag in flags} <= set(lines)
    (command,) = (line for line in lines if line.startswith("srun"))
    assert " --cpu-bind=none '--comment=a b' --label " in command
    assert lines[-1] == "echo done"


def test_false_is_not_taken_for_true(submit):
    lines = submit("use_srun=false", "exclusive=False")
    assert not [line for line in lines if line.startswith(("srun", "#SBATCH --exclusive"))]


@pytest.mark.parametrize(
    ("text", "minutes"), [("90", 90), ("5:30", 6), ("04:00:00", 240), ("2-0", 2880), ("1-2:03", 1563), ("0-0:1:1", 2)]
)
def test_every_form_of_slurms_time_limit_becomes_minutes(text, minutes):
    assert slurm_options([f"time={text}"]) == {"time": minutes}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partition", "not KEY=VALUE"),
        ("time=4h", "give minutes"),
        ("nodes=two", "whole number"),
        ("use_srun=maybe", "true or false"),
        ("srun_args='open", "closing quotation"),
        ("additional_parameters={nice: 5}", "cannot be read"),
        ("partitoin=gpu", "partitoin"),
        ("nodes=2", "started 2 times. Add --coordinator=auto"),
    ],
)
def test_a_bad_option_is_refused(submit, text, message):
    with pytest.raises(InputError, match=message):
        submit(text)


def test_tasks_that_join_are_submitted(submit):
    assert "#SBATCH --nodes=2" in submit("nodes=2", flags=["--coordinator=auto"])


def test_the_command_passes_lists_on(submit, tmp_path):
    write_corpora(tmp_path)
    slurm = ["--executor=slurm", "--nowait", "--slurm=setup=module load cuda", "--slurm=time=02:00:00"]
    assert (
        cli.run(
            ["sweep", f"--out={tmp_path / 'out'}", f"--task=a={tmp_path / 'a.tsv'}", "--grid=dropout=0,0.1", *slurm]
        )
        == 0
    )
    assert {"module load cuda", "#SBATCH --time=120"} <= set((tmp_path / "submitted").read_text().splitlines())


@pytest.fixture
def preempted(submit, tmp_path, monkeypatch):
    """Two jobs that sacct calls PREEMPTED. Takes what squeue is to do."""
    monkeypatch.setattr(submitit.SlurmJob, "watcher", type(submitit.SlurmJob.watcher)())
    submit()
    (tmp_path / "submitted").write_text("nothing")

    def with_squeue(script):
        for name, text in {"squeue": script, "sacct": "echo 'JobID|State'; echo '7_[0-1]|PREEMPTED'"}.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{text}")
            (tmp_path / name).chmod(0o755)

    return with_squeue


def test_a_preempted_job_is_submitted_again_only_if_it_has_left_the_queue(submit, preempted):
    preempted("echo 7_0; echo 7_1")
    assert submit() == ["nothing"]
    preempted("exit 1")
    with pytest.raises(InputError, match="squeue does not say"):
        submit()
    preempted("echo 3_0")
    assert "#SBATCH --array=0-1%2" in submit()


def test_waiting_ends_when_a_preempted_job_has_left_the_queue(submit, preempted, monkeypatch):
    later = ["exit 1", "echo 7_1", "echo 3_0"]
    monkeypatch.setattr(launching, "time", types.SimpleNamespace(sleep=lambda _: preempted(later.pop(0))))
    preempted("echo 7_0; echo 7_1")
    assert (submit(wait=True), later) == (["nothing"], [])
