"""`geomjax.train` from a trained model's weights."""

import dataclasses
import shutil
import types

import jax
import numpy as np
import optax
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints import orbax_store
from geomjax.checkpoints.references import find_models
from geomjax.checkpoints.study import Run, StudyCheckpoints
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses.numbering import numbering_of
from geomjax.experiments.inference import devices
from geomjax.experiments.training.sampling import stream_seed
from geomjax.experiments.training.settings import STREAMS, StartOptions
from geomjax.experiments.training.start import Start
from geomjax.experiments.training.trainer import Trainer
from geomjax.models import Batch
from geomjax.tuning import by_path
from tests.checkpoints.tiny_gpt2 import random_tensors, write_model
from tests.listing import check_listed
from tests.random_run import random_run

pytestmark = pytest.mark.slow

RATE, STEPS = 0.05, 4
OPTIMISER = optax.sgd(RATE, momentum=0.9)


def data(task, seed, step):
    return np.random.default_rng([seed, step]).integers(8, size=(6, 5))


def loss(model, params, ids, key):
    logits = model.apply(params, Batch.from_ids(ids)).logits[:, -1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 0] % 2).mean()


def train(model, out, **options):
    usual = {"seeds": 2, "steps": STEPS, "checkpoint_every": 2, "checkpoint_start": True, "optimiser": OPTIMISER}
    return geomjax.train(model, data, loss, out=out, **usual | {"freeze": ["*embedding", "blocks/2"]} | options)


def weights(study, run, step=None):
    return by_path(geomjax.load(study, run=run, step=step).params["params"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return geomjax.load(write_model(tmp_path_factory.mktemp("gpt2"))).with_labels(["even", "odd"])


@pytest.fixture(scope="module")
def study(model, tmp_path_factory):
    train(model, out := tmp_path_factory.mktemp("tuned") / "study")
    return out


def test_seeds_begin_at_the_model_and_each_draws_its_head(model, study):
    own, first, second = by_path(model.params["params"]), weights(study, "task-s0", 0), weights(study, "task-s1", 0)
    assert [path for path in own if not np.array_equal(own[path], first[path])] == ["classifier/output/kernel"]
    assert [path for path in own if not np.array_equal(first[path], second[path])] == ["classifier/output/kernel"]
    assert numbering_of(find_models(study, runs="all")).keeps_numbers
    check_listed(study)


def test_a_run_is_a_plain_loop_that_leaves_out_the_frozen_gradients(model, study):
    def unfrozen(path, gradient):
        name = jax.tree_util.keystr(path)
        return gradient * 0 if "embedding" in name else gradient.at[1].set(0) if "blocks" in name else gradient

    @jax.jit
    def step(params, state, ids):
        gradients = jax.tree.map_with_path(unfrozen, jax.grad(loss, 1)(model.transformer, params, ids, None))
        updates, state = OPTIMISER.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params = geomjax.load(study, run="task-s1", step=0).params
    state = OPTIMISER.init(params)
    for number in range(1, STEPS + 1):
        params, state = step(params, state, data("task", 1, number))
    found, first = weights(study, "task-s1"), weights(study, "task-s1", 0)
    for path, expected in by_path(params["params"]).items():
        np.testing.assert_allclose(found[path], expected, atol=1e-5, err_msg=path)
    value = "decoder/blocks/self_attention/value/kernel"
    assert [np.array_equal(found[value][block], first[value][block]) for block in (0, 1)] == [False, True]


def test_frozen_weights_are_stored_once(study):
    stored = StudyCheckpoints(study)
    (group,) = stored.groups()
    own, shared = by_path(stored.trained(group, group.runs[0], STEPS)), by_path(stored.frozen)
    assert orbax_store.holds(
        group.folder, STEPS, "weights", {**stored.trained(group, group.runs[0], STEPS), "record": group.record(STEPS)}
    )
    assert "params/decoder/token_embedding" in shared.keys() - own.keys()
    assert {len(one["params/decoder/blocks/feed_forward/up/kernel"]) for one in (own, shared)} == {1}


def test_no_weight_is_a_constant_of_the_step(model):
    start = Start(model, StartOptions(freeze=("blocks/1",)))
    objective = start.objective(lambda params, ids, key, _: (loss(start.transformer(), params, ids, key), {}), None)
    key = jax.random.key(0)

    def first_loss(inherited, frozen):
        return objective.loss_of(objective.first_params(key, inherited), frozen, data("", 0, 1), key, {})

    constants = jax.make_jaxpr(first_loss)(objective.inherited, objective.frozen).consts
    assert not [one for one in constants if one.dtype == np.float32 and np.any(one)]


def test_a_study_holds_its_tokenizer_and_can_be_analysed(model, study, tmp_path):
    moved = shutil.copytree(study, tmp_path / "moved")
    run = geomjax.load(moved, run="task-s0")
    assert (run.labels, run.end_ids) == (("even", "odd"), model.end_ids)
    assert run.tokenizer.encode(["a b"]) == [[0, 3]]
    assert run.logits("a b").shape == (2,)
    (moved / "checkpoints/start/merges.txt").write_text("a b\n")
    with pytest.raises(InputError, match=r"merges.txt is damaged"):
        geomjax.load(moved, run="task-s0")
    frozen = moved / "checkpoints/start/frozen.npz"
    frozen.write_bytes(frozen.read_bytes()[:300] + b"????" + frozen.read_bytes()[304:])
    with pytest.raises(InputError, match=r"frozen.npz is damaged"):
        geomjax.load(moved, run="task-s0")


def test_a_stopped_fine_tuning_resumes_exactly(model, study, tmp_path, monkeypatch):
    def stopping(trainer, writer, snapshot, save=Trainer.save):
        if snapshot.step == STEPS:
            raise KeyboardInterrupt
        save(trainer, writer, snapshot)

    monkeypatch.setattr(Trainer, "save", stopping)
    with pytest.raises(KeyboardInterrupt):
        train(model, tmp_path)
    monkeypatch.undo()
    train(model, tmp_path)
    assert (tmp_path / "training.csv").read_text() == (study / "training.csv").read_text()
    np.testing.assert_equal(*(jax.device_get(weights(one, "task-s1")) for one in (tmp_path, study)))


def test_other_starting_weights_are_refused_on_resuming(model, study, tmp_path):
    other = geomjax.load(write_model(tmp_path, random_tensors(1))).with_labels(model.labels)
    with pytest.raises(InputError, match="the model now has other weights"):
        train(other, study, steps=6)
    with pytest.raises(InputError, match="freeze was"):
        train(model, study, freeze=["blocks/1"])


def test_adapters_change_their_kernels_by_a_low_rank(model, tmp_path):
    train(
        model,
        tmp_path,
        freeze=(),
        adapter_rank=1,
        adapter_alpha=2,
        adapt=["blocks/2/*/value"],
        evaluate={"dev": data("", 9, 1)},
    )
    own, first, last = by_path(model.params["params"]), weights(tmp_path, "task-s0", 0), weights(tmp_path, "task-s0")
    value = "decoder/blocks/self_attention/value/kernel"
    np.testing.assert_array_equal(first[value], own[value])
    assert {path for path in last if not np.array_equal(own[path], last[path])} == {value, "classifier/output/kernel"}
    assert [np.linalg.matrix_rank(change, 1e-6) for change in last[value] - own[value]] == [0, 1]
    # What is loaded, with its adapter merged, is what was trained, with it apart.
    run, log = geomjax.load(tmp_path, run="task-s0"), geomjax.load_runs(tmp_path, runs="task-s0").log
    assert jax.jit(loss, static_argnums=0)(run.transformer, run.params, data("", 9, 1), None) == pytest.approx(
        log["dev_loss"].iloc[-1], abs=1e-5
    )
    assert (
        "lora_a"
        in geomjax.load(tmp_path, run="task-s0", dtype="bfloat16").params["params"]["decoder"]["blocks"][
            "self_attention"
        ]["value"]
    )


def test_an_export_keeps_the_extra_params(model, tmp_path):
    def scaled(model, params, ids, key):
        return loss(model, params, ids, key) * params["extra"]["file"].sum() ** 2

    def drawn(key):
        return {"file": jax.random.normal(key, (3,))}

    study, out = tmp_path / "study", tmp_path / "model"
    geomjax.train(model, data, scaled, out=study, seeds=1, steps=2, extra_params=drawn)
    cli.dispatch(["export", f"--study={study}", "--run=task-s0", f"--out={out}"])
    trained = geomjax.load(study, run="task-s0").params
    np.testing.assert_array_equal(np.load(out / "extra_params.npz")["file"], trained["extra"]["file"])
    jax.tree.map(np.testing.assert_array_equal, geomjax.load(out).params, trained)
    (out / "extra_params.npz").write_bytes((out / "extra_params.npz").read_bytes()[:-30])
    with pytest.raises(InputError, match=r"extra_params\.npz"):
        geomjax.load(out)


def test_a_report_tells_the_head_from_the_order_and_from_dropout(study, tmp_path):
    runs = [Run("task", seed, None, (("order_seed", a), ("dropout_seed", b))) for seed, a, b in np.ndindex(3, 3, 3)]
    table = pd.DataFrame([{"run": run.name, "seed": run.seed, "variant": run.label} for run in runs])
    table.attrs = geomjax.load_runs(study).log.attrs
    noise = np.random.default_rng(0).normal(0, 0.01, len(runs))
    for stream, factor in [("initialisation", "new head"), ("order", "data order"), ("dropout", "dropout")]:
        table["y"] = noise + [stream_seed(run, stream, STREAMS) for run in runs]
        geomjax.variance_report(table, value="y", out=tmp_path / stream)
        assert pd.read_csv(tmp_path / stream / "crossed.csv").set_index("factor")["share"][factor] > 0.99


def test_tied_weights_stay_one_array():
    run = random_run()
    stacks = run.params["params"]
    stacks["encoder"]["token_embedding"] = stacks["decoder"]["token_embedding"]
    tied = dataclasses.replace(run, tied={"params/decoder/token_embedding": "params/encoder/token_embedding"})
    objective = Start(tied, StartOptions()).objective(None, None)
    assert "token_embedding" not in objective.inherited["params"]["decoder"]
    whole = objective.whole(jax.tree.map(lambda x: x + 1, objective.inherited), objective.frozen)["params"]
    np.testing.assert_array_equal(whole["decoder"]["token_embedding"], stacks["decoder"]["token_embedding"] + 1)
    assert (
        "token_embedding"
        in Start(tied, StartOptions(freeze=("decoder",))).objective(None, None).frozen["params"]["encoder"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"freeze": ["blocks/3"]},
            "freeze has 'blocks/3', which names no weight. The model has .*decoder/token_embedding",
        ),
        ({"adapter_rank": 2, "adapt": ["token_embedding"]}, "adapt names no kernel"),
        ({"adapt": ["key"]}, "Give adapter_rank too"),
        ({"vocabulary": list("abcdefgh")}, "its own tokenizer"),
    ],
)
def test_mistakes_are_refused(model, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(model, tmp_path, **options)


def test_a_pretrained_config_alone_is_refused(model, tmp_path):
    with pytest.raises(InputError, match=r"give the model itself.*from_scratch=True"):
        train(dataclasses.replace(model.transformer.config), tmp_path, freeze=())


def test_seeds_that_cannot_differ_or_fit_are_refused_before_training(model, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="nothing would differ between seeds, as no weight is drawn"):
        train(dataclasses.replace(model, untrained=()), tmp_path, vary=["initialisation"])
    monkeypatch.setattr(devices, "device_memory", lambda: 2**16)
    with pytest.raises(InputError, match=r"200 runs at once need over .* freeze more weights"):
        train(model, tmp_path, seeds=200, runs_at_once=200)
    monkeypatch.undo()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=100))
    with pytest.raises(InputError, match="3 checkpoints of 2 runs need"):
        train(model, tmp_path)
    assert not (tmp_path / "checkpoints").exists()
