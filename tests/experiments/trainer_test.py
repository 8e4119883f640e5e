"""However the trainer lays its work out, a seed trains alike."""

import dataclasses
import gc
import os
import subprocess
import sys
import types
import weakref

import jax
import numpy as np
import optax
import pytest

from geomjax.checkpoints.study import Run
from geomjax.errors import InputError
from geomjax.experiments.inference import devices
from geomjax.experiments.inference.hardware import Hardware
from geomjax.experiments.training import groups
from geomjax.experiments.training.feeds import ArrayFeed
from geomjax.experiments.training.settings import RunOptions
from geomjax.experiments.training.trainer import Trainer
from geomjax.models import Batch, HeadConfig, Transformer, TransformerConfig
from geomjax.training import Objective
from tests import own_task
from tests.tiny_models import stack
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

CONFIG = TransformerConfig(decoder=stack(layers=6), head=HeadConfig())
MODEL, IDS = Transformer(CONFIG, 0.1), np.random.default_rng(0).integers(0, 5, (40, 24), np.int32)


def trainer(hardware):
    def loss(params, ids, key, _):
        logits = MODEL.apply(params, Batch.from_ids(ids), dropout_key=key).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids).mean(), {}

    objective, plan = (
        Objective(initial=MODEL.initial_params, loss=loss, optimiser=lambda _: optax.sgd(0.1)),
        RunOptions(),
    )
    runs = [Run("task", seed) for seed in range(2)]
    return Trainer(objective, lambda runs, _: ArrayFeed({"task": IDS}, runs, plan, 16), runs, plan, hardware)


def test_single_steps_and_rematerialising_train_alike_and_the_latter_in_less_memory(monkeypatch):
    usual = trainer(Hardware())
    monkeypatch.setattr(devices, "on_cpu", lambda: False)
    saving = trainer(Hardware(run_mapping="loop", rematerialise=True))
    expected, found = (list(one.train(usual.start(), 0, [3, 21])) for one in (usual, saving))
    for first, second in zip(expected, found, strict=True):
        np.testing.assert_allclose(second.scalars["loss"], first.scalars["loss"], rtol=1e-5)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), first.state, second.state)
    whole, less = (one.traced(0)[0].lower().compile().memory_analysis().temp_size_in_bytes for one in (usual, saving))
    assert less < whole / 2


@pytest.mark.parametrize(("memory", "rematerialises"), [(2000, False), (1000, True), (500, None)])
def test_a_run_that_would_not_fit_is_rematerialised_before_it_is_refused(memory, rematerialises, monkeypatch):
    monkeypatch.setattr(devices, "device_memory", lambda: memory)
    description = types.SimpleNamespace(config=CONFIG, start=None)
    sizes = {"weight_bytes": 10, "working_bytes": 1000, "shared_bytes": 0}
    data = types.SimpleNamespace(description=description, runs=["one"], **sizes)
    hardware = groups.fitted(Hardware(), data)
    if rematerialises is None:
        with pytest.raises(InputError, match="one run needs"):
            groups.runs_that_fit(data, hardware)
    else:
        assert hardware == dataclasses.replace(Hardware(), rematerialise=rematerialises)
        assert groups.runs_that_fit(data, hardware) >= 1


@pytest.mark.parametrize(("host", "devices_used", "together"), [(40_000, 8, 16), (8_000, 3, 3), (2_500, 1, 1)])
def test_cores_that_cannot_each_hold_a_run_pool_their_memory(host, devices_used, together, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    monkeypatch.setattr(jax, "devices", lambda: list(range(8)))
    monkeypatch.setattr(devices, "device_memory", lambda: host // 8)
    sizes = {"weight_bytes": 100, "working_bytes": 300, "shared_bytes": 0}
    data = types.SimpleNamespace(description=types.SimpleNamespace(config=CONFIG, start=None), runs=[0] * 99, **sizes)
    assert groups.fitted(Hardware(), data) == Hardware()
    assert groups.runs_that_fit(data, Hardware()) == together
    assert len(groups._devices_for(None, data, Hardware())) == devices_used


def test_a_checkpoints_copy_is_let_go_once_it_is_saved():
    one = trainer(Hardware())
    snapshots = one.train(one.start(), 0, [1, 2, 3])
    first = weakref.ref(jax.tree.leaves(next(snapshots).state)[0])
    next(snapshots)
    assert first() is None


def test_a_finished_training_holds_nothing_until_garbage_is_collected(tmp_path, monkeypatch, request):
    trainers, start = [], Trainer.start
    monkeypatch.setattr(Trainer, "start", lambda self: trainers.append(weakref.ref(self)) or start(self))
    gc.disable()
    request.addfinalizer(gc.enable)
    own_task.train(tmp_path / "out", steps=2)
    assert [one() for one in trainers] == [None]


def test_from_python_all_cores_train_and_programs_are_cached_but_jax_is_left_as_it_was(tmp_path):
    script = """
import jax
from geomjax.experiments.inference import devices
from geomjax.experiments.training import groups
from tests import own_task

jax.numpy.zeros(1)
before, events, used, trainer = dict(jax.config.values), [], [], groups.Trainer
devices.cpu_devices = lambda runs: 2
groups.Trainer = lambda *given: used.append(len(given[-1])) or trainer(*given)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
first = own_task.train("first", seeds=2, steps=2).log
compiled = events.count("cache_misses")
assert own_task.train("second", seeds=2, steps=2).log.equals(first)
assert events.count("cache_misses") == compiled >= events.count("cache_hits") >= 2
assert (used, jax.device_count(), dict(jax.config.values)) == ([2, 2], 1, before)
"""
    unset = ("JAX_NUM_CPU_DEVICES", "JAX_COMPILATION_CACHE_DIR")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"PYTHONPATH": str(ROOT), "GEOMJAX_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "SIGILL" not in done.stderr
