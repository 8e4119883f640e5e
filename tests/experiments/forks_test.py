"""Forks of a run, from Python and from the command line."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats

import geomjax
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.commands import training
from tests import own_task, tiny_study
from tests.listing import check_listed

pytestmark = pytest.mark.slow

EVERY_PAIR = np.array([(a, b) for a in range(7) for b in range(7)])
OPTIONS = {"steps": 40, "checkpoint_every": 10, "evaluate": {"test": EVERY_PAIR}, "optimiser": optax.adamw(1e-2)}


def fork(parents, out, step=10, **options):
    runs = geomjax.load_runs(parents, steps=step)
    return geomjax.train(runs, own_task.data, own_task.loss, out=out, **OPTIONS | options)


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    own_task.train(out := tmp_path_factory.mktemp("parents"), seeds=4, keep_optimiser=[10], **OPTIONS)
    return out


@pytest.fixture(scope="module")
def forks(parents, tmp_path_factory):
    two = geomjax.load_runs(parents, runs=["task-s1", "task-s2"], steps=10)
    geomjax.train(two, own_task.data, own_task.loss, out=(out := tmp_path_factory.mktemp("forks")), seeds=2, **OPTIONS)
    return out


def test_a_fork_with_its_parents_streams_is_its_parent(parents, tmp_path):
    again, first = fork(parents, tmp_path, seeds=1, vary=[]), geomjax.load_runs(parents)
    np.testing.assert_equal(*jax.device_get([runs.stacked(40) for runs in (again, first)]))
    later = first.log.query("step > 10").reset_index(drop=True)
    pd.testing.assert_frame_equal(again.log, later.assign(run=later["run"] + "-fork0"))


def test_forks_go_their_own_ways(parents, forks):
    last = geomjax.load_runs(forks).log.query("step == 40")
    assert list(last["run"]) == ["task-s1-fork0", "task-s1-fork1", "task-s2-fork0", "task-s2-fork1"]
    assert list(last["seed"]) == [1, 1, 2, 2]
    assert len({*last["test_loss"], *geomjax.load_runs(parents).log.query("step == 40")["test_loss"]}) == 8
    check_listed(forks)


def test_the_barrier_is_the_highest_loss_between_two_forks(forks):
    table = geomjax.load_runs(forks).barriers
    assert table.groupby("parent")["data"].agg(tuple).to_dict() == dict.fromkeys(
        ["task-s1", "task-s2"], ("training", "test")
    )
    first, second = (geomjax.load(forks, run=f"task-s2-fork{n}") for n in (0, 1))
    loss = jax.jit(lambda params: own_task.loss(first.transformer, params, EVERY_PAIR, None)[0])
    line = [
        loss(jax.tree.map(lambda a, b, t=t: (1 - t) * np.asarray(a) + t * np.asarray(b), first.params, second.params))
        for t in np.linspace(0, 1, 11).tolist()
    ]
    assert table["barrier"].iloc[-1] == pytest.approx(float(max(line) - (line[0] + line[-1]) / 2), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 20}, "did not keep the optimiser of step 20, only of 10, 30, 40.*keep_optimiser=20"),
        ({"step": "all"}, "forks begin at one"),
        ({"optimiser": optax.sgd(0.1)}, "another kind of optimiser"),
        ({"step": 40}, "steps=40 is the step to train up to"),
        ({"vary": ["initialisation"]}, "nothing would differ"),
        ({"freeze": ["head"]}, "Forks train what their parents did"),
    ],
)
def test_mistakes_are_refused(parents, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fork(parents, tmp_path, **options)
    assert not (tmp_path / "checkpoints").exists()


def test_the_default_optimiser_does_not_replace_the_parents(parents, tmp_path):
    with pytest.raises(InputError, match="Give optimiser"):
        geomjax.train(geomjax.load_runs(parents, steps=10), own_task.data, own_task.loss, out=tmp_path)


def test_forks_go_on_only_from_where_they_began(parents, forks):
    with pytest.raises(InputError, match=r"began as forks of .* at step 10, not as forks of .* at step 30"):
        fork(parents, forks, step=30, seeds=2)


def test_a_report_counts_parents_and_pairs_forks_across_conditions(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.MultiIndex.from_product([["a", "b"], range(4), range(3), [1, 2]], names=["variant", "seed", "n", "step"])
    table = table.to_frame(index=False)
    table["run"] = table["variant"] + "-s" + table["seed"].astype(str) + "-fork" + table.pop("n").astype(str)
    table["y"] = 5 * table["seed"] + table["step"] + rng.normal(size=len(table))
    page = geomjax.variance_report(table, value="y", out=tmp_path)
    last = table.query("step == 2").pivot_table("y", "seed", "variant")
    paired = pd.read_csv(tmp_path / "paired.csv").iloc[0]
    assert (paired["n_runs"], paired["p"]) == pytest.approx((4, scipy.stats.ttest_rel(last["b"], last["a"]).pvalue))
    assert set(pd.read_csv(tmp_path / "variance.csv")["n_runs"]) == {4}
    assert pd.read_csv(tmp_path / "shares.csv").groupby("factor")["share"].min()["seed"] > 0.9
    assert "forks count as their" in page.read_text()


def test_a_translation_study_is_forked_from_the_command_line(tmp_path):
    tiny_study.write_corpora(tmp_path)
    first, again = tmp_path / "first", tmp_path / "again"
    flags = [flag for flag in tiny_study.training_flags(tmp_path) if "far" not in flag]
    cli.dispatch(["train", *flags, f"--out={first}", "--keep_optimiser=20"])
    cli.dispatch(["train", f"--fork={first}", "--fork_step=20", "--vary=initialisation", "--seeds=1", f"--out={again}"])
    np.testing.assert_equal(*jax.device_get([geomjax.load_runs(one).stacked(40) for one in (again, first)]))
    with pytest.raises(InputError, match="--holdout_one_in differs from the parents'"):
        cli.dispatch(["train", f"--fork={first}", "--fork_step=20", "--holdout_one_in=3", f"--out={tmp_path / 'leak'}"])

    # The parents' rate holds until step 31 of 40, and then falls.
    for step, steps, rates in ((40, 80, "0.0005 to 0.005"), (20, 22, "0.005 to 0.00273")):
        with pytest.raises(InputError, match=f"would jump from {rates} where the forks begin"):
            cli.dispatch(["train", f"--fork={first}", f"--fork_step={step}", f"--steps={steps}", f"--out={again}2"])
    with pytest.raises(InputError, match=r"With steps=80, it would jump from 0\.0005 to 0\.005"):
        geomjax.train(
            geomjax.load_runs(first, steps=40), {"near": own_task.data}, own_task.loss, steps=80, out=tmp_path / "own"
        )
    for flags in (["--fork_step=20", "--steps=30"], ["--steps=50", "--decay=constant"]):
        assert training.read(cli.parse(["train", f"--fork={first}", "--out=new", *flags])[1], {}).design()
