import dataclasses
import os
import shutil
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import geomjax
from geomjax.checkpoints.study import Run
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.reports.kit import style
from geomjax.experiments.training import feeds
from geomjax.experiments.training.own.data import source_of
from geomjax.experiments.training.sampling import stream_key, typed_key
from geomjax.experiments.training.settings import STREAMS, RunOptions
from geomjax.models import Batch, Transformer
from tests import own_task
from tests.feeds import batches_of
from tests.own_task import CONFIG, STACK, train
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

DEV = np.array([[a, b] for a in range(7) for b in range(7)])


@pytest.fixture(autouse=True)
def small_figures(monkeypatch):
    monkeypatch.setattr(style, "DPI", 30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    train(folder, evaluate={"dev": DEV}, checkpoint_start=True, tensorboard=True)
    return folder


@pytest.fixture
def again(folder, tmp_path):
    """Calls `train` once more, on a copy."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    return lambda **options: train(copy, **{"evaluate": {"dev": DEV}, "checkpoint_start": True} | options)


def weights(folder, run="task-s1", step=None):
    return geomjax.load(folder, run=run, step=step).checkpoint.params


def assert_close(first, second, atol=2e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=atol), first, second)


def by_hand(steps, optimiser, seed=1, dropout=0.1, **options):
    """A plain loop over one run, which shares only the random streams with the trainer."""
    start, order, noise = (typed_key(stream_key(Run("task", seed), stream, STREAMS)) for stream in STREAMS)
    model = Transformer(CONFIG, dropout)

    @jax.jit
    def step(params, state, number):
        batch, key = own_task.data(jax.random.fold_in(order, number)), jax.random.fold_in(noise, number)
        loss, gradients = jax.value_and_grad(lambda p: own_task.loss(model, p, batch, key, **options)[0])(params)
        updates, state = optimiser.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    params, losses = jax.jit(model.initial_params)(start), []
    state = optimiser.init(params)
    for number in range(1, steps + 1):
        params, state, loss = step(params, state, number)
        losses.append(float(loss))
    return params, losses


def test_a_run_is_what_a_plain_loop_gives_and_goes_on_with_more_steps_and_seeds(folder, again, tmp_path):
    runs = again(steps=50, seeds=4, tensorboard=True)
    expected, losses = by_hand(50, optax.adamw(1e-2))
    assert_close(weights(tmp_path / "copy"), expected)
    log = runs.log.query("run == 'task-s1'")
    assert list(log) == ["task", "run", "seed", "step", "loss", "accuracy", "dev_loss", "dev_accuracy"]
    assert log.step.tolist() == runs.table.query("seed == 3").step.tolist() == [0, 20, 40, 50]
    np.testing.assert_allclose(log.loss, [np.nan, *map(np.mean, np.split(losses, [20, 40]))], rtol=1e-4)

    def accuracy(model):
        return np.mean(model.apply(Batch.from_ids(DEV)).logits[:, -1].argmax(-1) == DEV.max(-1))

    np.testing.assert_allclose(runs.measure(accuracy).value, runs.log.dev_accuracy, atol=1e-6)
    assert log.dev_accuracy.iloc[-1] > 2 * log.dev_accuracy.iloc[0]
    curve = EventAccumulator(str(tmp_path / "copy/tensorboard/task-s1")).Reload().Scalars("training/dev_loss")
    assert [(point.step, point.value) for point in curve] == list(zip(log.step, log.dev_loss, strict=True))


def test_its_runs_are_analysed_and_reported_like_any(folder, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("3 5\n1 6\n")
    tables = geomjax.analyse("decompose", folder, run="all", input=tmp_path / "text.txt")
    assert set(tables["variance"].dropna(subset="estimate").n_runs) == {3}
    with pytest.raises(InputError, match="no word '35'"):
        geomjax.load(folder, run="task-s0").decompose("35")
    assert cli.run(["report", f"--study={folder}", f"--out={tmp_path / 'report'}"]) == 0
    assert "next seed give for dev_accuracy?" in (tmp_path / "report/report.html").read_text()
    assert cli.run(["measure", f"--study={folder}"]) == 2
    assert "runs.measure" in capsys.readouterr().err


def test_conditions_ride_the_run_axis_and_one_that_diverges_is_named_and_counted(tmp_path):
    def optimiser(learning_rate, weight_decay):
        return optax.adamw(learning_rate, weight_decay=weight_decay)

    conditions = {"learning_rate": [1e-2, 3e-3, 1e30], "weight_decay": 0.5, "dropout": [0.2], "label_smoothing": [0.3]}
    runs = train(tmp_path, optimiser=optimiser, conditions=conditions, run_mapping="vmap", keep_every=40)
    assert len(list(tmp_path.glob("checkpoints/group-*"))) == 1
    name = "task+learning_rate=0.003+weight_decay=0.5+dropout=0.2+label_smoothing=0.3-s1"
    expected, _ = by_hand(40, optimiser(3e-3, 0.5), dropout=0.2, label_smoothing=0.3)
    assert_close(weights(tmp_path, name), expected)
    assert set(runs.table.step) == {40}
    assert len(runs.diverged) == 3

    log = runs.log
    page = geomjax.variance_report(log, value="loss", out=tmp_path / "report").read_text()
    assert "3 of 3 runs failed (task+learning_rate=1e30" in page
    assert "Not final scores" in page
    variance = pd.read_csv(tmp_path / "report/variance.csv")
    assert set(zip(variance.n_runs, variance.n_failed, strict=True)) == {(3, 0), (0, 3)}  # No condition is a seed.
    fast, slow = (log.query("step == 40 and learning_rate == @rate").loss for rate in (1e-2, 3e-3))
    (paired,) = pd.read_csv(tmp_path / "report/paired.csv").dropna(subset="p").itertuples()
    assert (paired.estimate, paired.p) == pytest.approx(
        (slow.mean() - fast.mean(), scipy.stats.ttest_rel(slow, fast)[1])
    )


def test_a_planted_effect_of_data_order_is_told_from_initialisation(tmp_path):
    """The logged number depends on the batch alone, and the other on the initial weights alone."""

    def loss(model, params, batch, key):
        weight = params["extra"]["weight"]
        return weight.sum(), {"of_order": batch.mean(), "of_start": weight.mean()}

    options = {"seeds": 4, "steps": 2, "dropout": 0.0, "conditions": {"order_seed": range(4)}}
    extra = lambda key: {"weight": jax.random.normal(key, [3])}  # noqa: E731
    runs = train(
        tmp_path, data=lambda task, seed, step: np.full(2, seed**2.0), loss=loss, extra_params=extra, **options
    )
    assert weights(tmp_path, "task+order_seed=2-s1")["extra"]["weight"].shape == (3,)
    noisy = runs.log.assign(noise=np.random.default_rng(0).normal(0, 0.01, 16))
    for value, factor in (("of_order", "data order"), ("of_start", "initialisation")):
        geomjax.variance_report(noisy.eval(f"y = {value} + noise"), value="y", out=tmp_path / value)
        assert pd.read_csv(tmp_path / value / "crossed.csv").set_index("factor").share[factor] > 0.99


@pytest.mark.parametrize("on_device", [True, False])
def test_arrays_are_read_in_epochs_by_task_with_their_rows_together(on_device, monkeypatch):
    monkeypatch.setattr(feeds, "stays_on_device", lambda _: on_device)
    data = {task: {"x": rows, "y": -rows} for task, rows in (("b", np.arange(6)), ("a", np.arange(10, 19)))}
    source = source_of(data, ["b", "a"], 3, RunOptions())
    steps = batches_of(source.feed([Run("a", 0), Run("b", 0), Run("b", 1)], 1), range(1, 7))
    x, y = (np.concatenate([step[name] for step in steps], 1) for name in "xy")
    np.testing.assert_array_equal(x, -y)
    assert sorted(x[0, :9]) == sorted(x[0, 9:]) == list(range(10, 19))
    assert sorted(x[1, 6:12]) == list(range(6))
    assert x[1].tolist() != x[2].tolist()


def test_each_task_draws_from_its_own_function_and_a_python_one_is_told_its_run():
    runs = [Run("b", 1), Run("a", 0)]
    drawn = source_of({"a": lambda key: jnp.zeros(2), "b": lambda key: jnp.ones(2)}, None, None, RunOptions())
    assert batches_of(drawn.feed(runs, 1), range(1, 2))[0].tolist() == [[1, 1], [0, 0]]
    plain = source_of(lambda task, seed, step: [ord(task), seed, step], ["a", "b"], None, RunOptions())
    assert batches_of(plain.feed(runs, 1), range(4, 6))[1].tolist() == [[98, 1, 5], [97, 0, 5]]


def doubled(model, params, batch, key):
    loss, logs = own_task.loss(model, params, batch, key)
    return 2 * loss - jax.lax.stop_gradient(loss), logs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": lambda *given: own_task.loss(*given, label_smoothing=0.05)}, "the loss has changed"),
        ({"loss": doubled}, "another gradient"),
        ({"data": lambda key: own_task.data(key)[::-1]}, "data now gives other batches"),
        ({"optimiser": optax.adamw(1e-2, weight_decay=2e-4)}, "the optimiser has changed"),
        ({"optimiser": optax.adamw(lambda done: jnp.where(done < 35, 1e-2, 0)), "steps": 60}, "depends on the number"),
        ({"config": dataclasses.replace(CONFIG, decoder=dataclasses.replace(STACK, width=6))}, "width was 8, not 6"),
        ({"evaluate": {"dev": DEV[1:]}}, "evaluate has changed"),
        ({"dropout": 0.2}, ": dropout was 0.1, not 0.2"),
        ({"steps": 20}, "with steps=40, which may rise but not fall"),
    ],
)
def test_a_change_is_refused_on_resuming_and_nothing_is_touched(folder, again, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        again(**change)
    for name in ("manifest.json", "training.csv"):
        assert (tmp_path / "copy" / name).read_bytes() == (folder / name).read_bytes()


def returning(function):
    return {"loss": lambda *given: function(own_task.loss(*given)[0])}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (returning(lambda loss: loss * jnp.ones(16)), r"shape \(16,\), and is not a scalar"),
        (returning(lambda loss: (loss, {"each": jnp.ones(2)})), "the logged 'each' has the shape"),
        (returning(lambda loss: (loss, loss)), "the loss is a tuple"),
        (returning(lambda loss: (loss, {"step": loss})), "cannot be named 'step'"),
        ({"loss": lambda params, batch: 0.0}, r"loss\(model, params, batch, key\) cannot be called"),
        ({"loss": lambda model, params, batch, key: own_task.loss(model, params, batch, None)}, "would do nothing"),
        ({"data": lambda task, seed, step: np.zeros((step, 2), int)}, r"data\('task', 0, 2\) has int32\[2, 2\]"),
        ({"data": lambda task, seed, step: np.random.default_rng().integers(0, 7, (9, 2))}, "two different batches"),
        ({"data": lambda key: np.random.default_rng().integers(0, 7, (9, 2))}, "two different batches"),
        ({"data": lambda key: np.zeros((int(own_task.data(key)[0, 0]), 2))}, "cannot be compiled"),
        ({"data": lambda key: own_task.data(key) + 1}, "below the config's vocabulary_size"),
        ({"data": iter([DEV])}, "could read again"),
        ({"data": DEV}, "give batch_size"),
        ({"data": [[1, 2], [3]], "batch_size": 1}, "unequal lengths"),
        ({"data": {"x": DEV, "y": DEV[1:]}, "batch_size": 1}, "a row for each example"),
        ({"conditions": {"learning_rate": [1, 2]}}, "nothing takes the condition 'learning_rate'"),
        ({"optimiser": optax.adamw}, "learning_rate"),
        ({"seeds": 0}, "seeds=0 is out of range"),
        ({"vocabulary": "ab"}, "7 distinct words"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, mistake, message):
    with pytest.raises(InputError, match=message):
        train(tmp_path / "out", **mistake)
    assert not (tmp_path / "out").exists()


@pytest.mark.cluster
def test_a_seed_has_the_same_weights_alone_on_four_devices_and_after_a_kill(folder, tmp_path):
    def script(out, seeds, devices):
        environment = os.environ | {"PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": str(devices)}
        return subprocess.Popen([sys.executable, "-m", "tests.own_task", out, str(seeds)], env=environment)

    killed = script(tmp_path / "killed", 3, devices=4)
    while not any(tmp_path.glob("killed/checkpoints/group-0/15*")):
        assert killed.poll() is None
        time.sleep(0.002)
    killed.kill()
    killed.wait()
    assert not (tmp_path / "killed/checkpoints/group-0/40").exists()
    assert script(tmp_path / "killed", 3, devices=4).wait() == 0
    assert script(tmp_path / "alone", 1, devices=4).wait() == 0  # Its rows are split four ways.
    assert_close(weights(tmp_path / "killed"), weights(folder))
    assert_close(weights(tmp_path / "alone", "task-s0"), weights(folder, "task-s0"))
    assert geomjax.load_runs(tmp_path / "killed").log.step.tolist() == [*range(5, 41, 5)] * 3


def test_the_log_tells_means_over_steps_from_evaluations(folder):
    log = geomjax.load_runs(folder).log
    assert "dev_accuracy" in log
    assert set(log.attrs["means_over_steps"]) == {"loss", "accuracy"}
