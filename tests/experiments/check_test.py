import dataclasses
import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from geomjax.experiments import cli
from geomjax.experiments.checking import checks
from geomjax.experiments.checking.workload import Workload
from geomjax.experiments.inference.hardware import Hardware
from geomjax.experiments.inference.loop import Inference
from geomjax.experiments.training import trainer
from geomjax.ledger import Ledger
from tests.tiny_study import ROOT, finish, start, two_hosts


def read(folder):
    return json.loads((folder / "check.json").read_text())


def assert_passed(folder, devices):
    found = read(folder)
    assert (found["passed"], len(found["checks"]), len(found["devices"])) == (True, 7, devices)
    assert {path.name for path in folder.iterdir()} <= {"check.json", "manifest.json", ".lock"}
    return found


@pytest.mark.cluster
def test_it_passes_and_times_on_four_devices(tmp_path):
    finish(start("check", f"--out={tmp_path}", "--runs=8", devices=4))
    (timing,) = assert_passed(tmp_path, 4)["timings"]
    assert timing["step_ms"] == pytest.approx(8 * timing["step_of_a_run_ms"])
    assert 0 <= timing["idle_share"] < 1


@pytest.mark.cluster
def test_it_passes_on_two_processes(tmp_path):
    with two_hosts("check", f"--out={tmp_path}", "--runs=") as processes:
        for process in processes:
            finish(process)
    assert assert_passed(tmp_path, 2)["hosts"] == 2


@pytest.mark.cluster
def test_it_passes_on_one_device_and_every_check_fails_once_its_fault_is_planted(tmp_path, monkeypatch, capsys):
    assert cli.run(["check", f"--out={tmp_path}", "--runs="]) == 0
    assert_passed(tmp_path, 1)
    through_norm, run, keys, restore = Ledger.through_norm, Inference.run, trainer.stream_keys, trainer.Trainer.restore

    def in_fewer_bits(self, *given, **options):
        params = jax.tree.map(lambda x: x.astype("bfloat16").astype(x.dtype), self.checkpoint.params)
        return run(Inference(dataclasses.replace(self.checkpoint, params=params)), *given, **options)

    def by_place(runs, stream, plan):
        """Dropout depends on a run's place on the axis, and not on its seed."""
        return keys([run._replace(seed=n) for n, run in enumerate(runs)] if stream == "dropout" else runs, stream, plan)

    def without_moments(self, *given):
        state = restore(self, *given)
        return state._replace(optimiser=jax.tree.map(lambda x: 0 * x if x.ndim > 1 else x, state.optimiser))

    jax.clear_caches()
    monkeypatch.setattr(
        Ledger,
        "through_norm",
        lambda self, norm: through_norm(self, dataclasses.replace(norm, scale=norm.scale * 1.001)),
    )
    monkeypatch.setattr(Inference, "run", in_fewer_bits)
    monkeypatch.setattr(trainer, "stream_keys", by_place)
    monkeypatch.setattr(trainer.Trainer, "restore", without_moments)
    try:
        assert cli.run(["check", f"--out={tmp_path}", "--runs="]) == 2
    finally:
        jax.clear_caches()
    assert "these checks failed: terms sum" in capsys.readouterr().err
    assert [check["passed"] for check in read(tmp_path)["checks"]] == [True] + [False] * 6


def test_the_installed_compiler_sums_products_rightly():
    """In a process of its own, since these tests turn the compiler's optimisations off."""
    code = "from geomjax.experiments.checking.checks import compiler_check; assert compiler_check().passed"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"XLA_FLAGS": ""}, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_the_compilers_check_fails_if_the_last_rows_are_wrong(monkeypatch):
    jit = jax.jit
    monkeypatch.setattr(jax, "jit", lambda function: jit(lambda rows: function(rows).at[-1].set(function(rows)[0])))
    assert not checks.compiler_check().passed


def test_the_accelerators_training_program_lowers_for_cuda_and_tpu():
    settings = dataclasses.replace(checks._TRAINING, train_dtype="bfloat16")
    own = Workload(settings, Hardware(run_mapping="vmap")).trainer(range(3))
    keys = np.zeros((3, 2), np.uint32)
    state, _ = jax.eval_shape(jax.vmap(own._start_one, (0, 0, None)), keys, {}, None)
    traced = own.program.trace(state, *next(own.dispatches(0, 4))[1])
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "xbf16>" in text
        assert "callback" not in text
