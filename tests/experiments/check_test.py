import dataclasses
import json
import os
import re
import subprocess
import sys

import jax
import pytest

from geomjax.experiments import cli
from geomjax.experiments.checking import checks
from geomjax.experiments.checking.workload import Workload
from geomjax.experiments.inference import devices
from geomjax.experiments.inference.hardware import Hardware
from geomjax.experiments.inference.loop import Inference
from geomjax.experiments.training import trainer
from geomjax.ledger import Ledger
from tests.tiny_study import ROOT, finish, two_hosts


def read(folder):
    return json.loads((folder / "check.json").read_text())


def assert_passed(folder, count, checks=7):
    found = read(folder)
    assert (found["passed"], len(found["checks"]), len(found["devices"])) == (True, checks, count)
    assert {path.name for path in folder.iterdir()} <= {"check.json", "manifest.json", ".lock"}
    return found


@pytest.mark.cluster
def test_it_passes_and_times_on_two_hosts_with_two_devices_each(tmp_path):
    with two_hosts("check", f"--out={tmp_path}", "--runs=8", devices=2) as processes:
        for process in processes:
            finish(process)
    found = assert_passed(tmp_path, 4)
    assert found["hosts"] == 2
    (timing,) = found["timings"]
    assert timing["step_ms"] == pytest.approx(8 * timing["step_of_a_run_ms"])
    assert 0 <= timing["idle_share"] < 1


@pytest.mark.cluster
def test_it_passes_on_one_device_and_every_check_fails_once_its_fault_is_planted(tmp_path, monkeypatch, capsys):
    command = ["check", f"--out={tmp_path}", "--runs=", "--train_dtype=bfloat16", "--run_mapping=vmap"]
    assert cli.run(command) == 0
    assert_passed(tmp_path, 1, checks=11)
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
        assert cli.run(command) == 2
    finally:
        jax.clear_caches()
    assert "these checks failed: terms sum" in capsys.readouterr().err
    assert [check["passed"] for check in read(tmp_path)["checks"]] == [True] + [False] * 10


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


def traced_loops(text):
    """The loops of a lowered program whose condition compares with anything but a constant."""
    conditions = re.findall(r"stablehlo\.while\((.*?)\).*?cond \{(.*?)\} do", text, re.DOTALL)
    return [condition for _, condition in conditions if "stablehlo.constant" not in condition]


def lowered(platform, hardware, **changes):
    own = Workload(dataclasses.replace(checks._TRAINING, **changes), hardware).trainer(range(3))
    return own.traced(0)[0].lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("platform", "mapping"), [("cuda", "auto"), ("cuda", "loop"), ("tpu", "auto")])
def test_an_accelerators_dispatch_has_no_loop_with_a_traced_count(platform, mapping, monkeypatch):
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    text = lowered(platform, Hardware(run_mapping=mapping), train_dtype="bfloat16", layers=3)
    assert "xbf16>" in text
    assert "stablehlo.while" in text  # Over layers.
    assert traced_loops(text) == []
    assert "callback" not in text


def test_a_cpus_dispatch_has_loops_of_any_length():
    assert len(traced_loops(lowered("cpu", Hardware()))) == 2  # Over steps, and over the loss's chunks.


def test_neither_checking_nor_training_imports_babel():
    modules = "geomjax.experiments.checking.check, geomjax.experiments.training.own.library"
    code = f"import sys; sys.modules['babel'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_training_from_python_imports_nothing_that_draws_or_scores():
    code = "import sys; sys.modules.update(matplotlib=None, sacrebleu=None); import geomjax; geomjax.train"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
