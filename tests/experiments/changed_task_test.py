"""`geomjax.train` goes on with an unchanged script, and never returns runs that other functions trained."""

import json
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import geomjax
from geomjax.errors import InputError
from geomjax.experiments.training.own import design
from geomjax.experiments.training.own.programs import program_digest
from tests import own_task
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

START = np.array([1.0, -2.0], np.float32)


def data(task, seed, step):
    return np.array([seed + step, step % 3], np.float32)


def loss(model, params, batch, key):
    return ((params["extra"]["a"] - batch) ** 2).sum() + ((params["extra"]["b"] - batch) ** 2).sum()


def frozen(name):
    return optax.chain(optax.sgd(0.1), optax.freeze({"params": False, "extra": {"a": name == "a", "b": name == "b"}}))


def train(out, **changes):
    usual = {"data": data, "loss": loss, "optimiser": frozen("b"), "seeds": 2, "steps": 6, "checkpoint_every": 2}
    usual |= {"extra_params": lambda key: {"a": START, "b": START}, "dropout": 0.0}
    return own_task.train(out, **usual | changes)


def weight(folder, seed):
    return geomjax.load(folder, run=f"task-s{seed}").checkpoint.params["extra"]["a"]


def by_hand(seed, steps):
    value = START
    for step in range(1, steps + 1):
        value = value - 0.1 * 2 * (value - data("task", seed, step))
    return value


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("sgd"))
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def forget_programs(folder):
    """As commit 0e4ba47 left a study."""
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["programs"], manifest["traced_with"]
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    (folder / "checkpoints/group-0/batches.json").unlink()


def other_at(seed, step):
    return lambda task, own_seed, own_step: data(task, own_seed, own_step) + ((own_seed, own_step) == (seed, step))


def test_an_optimiser_without_state_is_saved_and_goes_on_with_data_that_differ_only_later(folder):
    train(folder, steps=7, seeds=3)
    train(folder, steps=9, seeds=3, data=other_at(1, 9))
    for seed in (0, 2):
        np.testing.assert_allclose(weight(folder, seed), by_hand(seed, 9), rtol=1e-5)
    with pytest.raises(InputError, match="within steps 9 to 9"):
        train(folder, steps=9, seeds=3)


def test_a_state_of_random_keys_and_empty_arrays_resumes_as_if_unbroken(tmp_path):
    empty = optax.GradientTransformation(lambda params: jnp.zeros(0), lambda updates, state, _: (updates, state))
    optimiser = optax.chain(optax.noisy_sgd(0.1, key=0), empty)
    for name, steps in (("whole", 4), ("resumed", 2), ("resumed", 4)):
        train(tmp_path / name, optimiser=optimiser, steps=steps)
    np.testing.assert_array_equal(weight(tmp_path / "resumed", 1), weight(tmp_path / "whole", 1))


CHANGES = [
    ({"optimiser": optax.chain(frozen("b"), optax.scale(-1))}, "the optimiser has changed"),
    ({"optimiser": frozen("a")}, "the optimiser has changed"),
    ({"data": other_at(1, 3)}, "other batches, within steps 3 to 4"),
    ({"loss": lambda *given: jnp.minimum(loss(*given), 25.0)}, "the loss has changed"),
    ({"extra_params": lambda key: {"a": START, "b": START + 1e-6}}, "the initial weights have changed"),
]


@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_a_change_is_refused_until_it_is_vouched_for(folder, change, message):
    with pytest.raises(InputError, match=message):
        train(folder, **change)
    train(folder, **change, verify=False)
    assert len(train(folder, **change)) == 6


def test_a_study_without_programs_is_checked_by_training_again_once(folder, monkeypatch):
    forget_programs(folder)
    for change in (CHANGES[0][0], {"data": other_at(0, 3)}):
        with pytest.raises(InputError, match="when it is trained again, loss of task-s0 at step"):
            train(folder, **change)
    train(folder, steps=8)
    np.testing.assert_allclose(weight(folder, 1), by_hand(1, 8), rtol=1e-5)
    monkeypatch.delattr(design, "first_difference")
    with pytest.raises(InputError, match="within steps 3 to 4"):
        train(folder, steps=8, data=other_at(1, 3))


def test_after_an_upgrade_another_program_goes_on_only_if_it_trains_alike(folder, monkeypatch):
    environment = design.tracing_environment()
    monkeypatch.setattr(design, "tracing_environment", lambda: environment | {"optax": "99"})
    last_is_skipped = optax.chain(frozen("b"), optax.scale_by_schedule(lambda done: 1.0 * (done < 5)))
    with pytest.raises(InputError, match=r"other weights at step 6.*optax changed"):
        train(folder, optimiser=last_is_skipped)
    train(folder, optimiser=optax.chain(optax.scale(2), frozen("b"), optax.scale(0.5)), steps=7)
    np.testing.assert_allclose(weight(folder, 1), by_hand(1, 7), rtol=1e-5)


def test_a_program_is_known_by_what_it_computes():
    table = np.arange(5000.0)

    def plain(x):
        return jnp.sin(x) + (x * table).sum()

    def rewritten(value):
        total, _ = jax.jit(lambda y: (y * table).sum())(value), jnp.cos(value)
        jax.debug.print("{}", total)
        return jnp.sin(value) + total

    before = program_digest(plain, 1.0)
    assert program_digest(rewritten, 1.0) == before
    table[2500] += 1
    assert program_digest(plain, 1.0) != before

    def calling(scale):
        return lambda x: jax.pure_callback(lambda y: y * scale, x, x)

    one, same, other = (program_digest(calling(scale), np.float32(1)) for scale in (2, 2, 3))
    assert one == same != other


def test_programs_are_the_same_in_another_process_on_other_devices():
    script = """
import jax, optax
from geomjax.experiments.training.own import objective, programs
from geomjax.checkpoints.study import Description
from geomjax.experiments.training.start import Beginning
from tests import own_task
batch, rate = own_task.data(jax.random.key(0)), {"learning_rate": jax.numpy.float32(0.1)}
loss = lambda model, *given: jax.checkpoint(lambda *given: own_task.loss(model, *given))(*given)
make = lambda learning_rate: optax.MultiSteps(optax.contrib.muon(learning_rate), 2)
found = objective.objective_of(Beginning(Description(own_task.CONFIG)), loss, make, 0.1, None, rate, batch)
print(programs.programs_of(found, batch, rate, {"dev": batch}))
"""

    def printed(count):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": count, "PYTHONHASHSEED": count}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)

    assert "optimiser" in (first := printed("1"))
    assert printed("3") == first


def test_after_an_upgrade_rounding_that_training_magnifies_is_not_taken_for_a_change(tmp_path, monkeypatch, caplog):
    def chaotic(rate):
        """Under this loss, a step of gradient descent is the logistic map."""

        def own(model, params, batch, key):
            a = params["extra"]["a"].sum()
            return 0.5 + a**2 / 2 - rate * (a**2 / 2 - a**3 / 3)

        start = {"a": np.float32([0.3])}
        return {"loss": own, "optimiser": optax.sgd(1.0), "extra_params": lambda key: start, "steps": 40, "seeds": 1}

    train(tmp_path / "often", **chaotic(3.9), checkpoint_every=8)
    train(tmp_path / "seldom", **chaotic(3.9), checkpoint_every=40)
    environment = design.tracing_environment()
    monkeypatch.setattr(design, "tracing_environment", lambda: environment | {"geomjax": "next"})
    with pytest.raises(InputError, match="loss of task-s0 at step 8"):
        train(tmp_path / "often", **chaotic(3.89), checkpoint_every=8)
    train(tmp_path / "often", **chaotic(3.9000003), checkpoint_every=8)
    assert "too much to compare them beyond step" in caplog.text
    with pytest.raises(InputError, match=r"beyond step 0.*verify=False"):
        train(tmp_path / "seldom", **chaotic(3.9000003), checkpoint_every=40)


@pytest.mark.parametrize(("factor", "message"), [(np.nan, "not finite before any"), (0.0, "has no gradient")])
def test_a_loss_that_trains_no_run_is_refused_and_leaves_the_folder_free(tmp_path, factor, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path, loss=lambda *given: factor * loss(*given), checkpoint_start=True)
    assert [path.name for path in tmp_path.iterdir() if path.name[0] != "."] == []
