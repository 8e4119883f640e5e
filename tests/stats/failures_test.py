"""A failed run is an outcome: it is named and counted, and bars claims about the next seed."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from geomjax import stats

INPUTS = pathlib.Path(__file__).parents[1] / "fixtures/inputs"
CLAIMS = ["p", "p_adjusted", "next_low", "next_high"]
CURVES = {"run": "seed", "along": "step"}


@pytest.fixture
def curves():
    """Seed 2 of task b turns to NaN at step 8."""
    index = pd.MultiIndex.from_product([list("ab"), range(6), range(1, 11)], names=["task", "seed", "step"])
    rows = index.to_frame(index=False)
    rows[["x", "y"]] = np.random.default_rng(0).normal(size=(len(rows), 2))
    rows.loc[(rows.task == "b") & (rows.seed == 2) & (rows.step >= 8), ["x", "y"]] = np.nan
    return rows


def test_a_method_whose_seeds_diverge_does_not_win():
    table = stats.read_table(INPUTS / "diverged-seeds/losses.csv")
    roles = {"value": "loss", "run": "seed", "condition": "model", "baseline": "base", "margin": 1}
    result = stats.compare(table, **roles).iloc[0]
    expected = scipy.stats.ttest_rel([2.20, 2.19, 2.22, 2.20], [2.31, 2.29, 2.34, 2.30])
    rate = scipy.stats.binomtest(2, 6).proportion_ci()
    assert (result.n_failed, result.n_runs) == (2, 4)
    assert (result.low, result.high) == pytest.approx(expected.confidence_interval())
    assert result[[*CLAIMS, "p_equivalence", "equivalent"]].isna().all()
    assert f"2 of 6 runs of new failed (seed 1, seed 3), a rate of 33% [{rate.low:.0%}, {rate.high:.0%}]" in result.note
    assert "survivors" in result.note

    dropped = stats.compare(table, **roles, drop_failed=True).iloc[0]
    assert (dropped.n_failed, dropped.p) == (2, pytest.approx(expected.pvalue))
    assert dropped.next_high < 0


@pytest.mark.parametrize("bad", [np.finfo(float).max, -np.finfo(float).max, 3.4028235e38, np.inf, np.nan])
@pytest.mark.parametrize("run", ["params.seed", None])
def test_the_largest_float_is_a_failure(bad, run):
    table = pd.read_csv(INPUTS / "largest-float/runs.csv")
    table.loc[2, "metrics.ppl"] = bad
    result = stats.mean_interval(table, value="metrics.ppl", run=run).iloc[0]
    assert (result.estimate, result.n_failed) == (22, 1)
    assert (result.low, result.high) == pytest.approx(
        scipy.stats.ttest_1samp([21.5, 22.5, 20.5, 23.5], 0).confidence_interval(), rel=1e-9
    )


CALLS = {
    "mean": lambda t, **k: stats.mean_interval(t, value="x", **CURVES, **k),
    "sums": lambda t, **k: stats.bootstrap(t, statistic=stats.FromSums(np.add, ["x", "y"]), **CURVES, **k),
    "function": lambda t, **k: stats.bootstrap(t, statistic=lambda r: r.x.mean(), **CURVES, resamples=100, **k),
    "correlate": lambda t, **k: stats.correlate(t, x="x", y="y", **CURVES, **k),
    "pool": lambda t, task, **k: stats.pool_correlations(
        stats.correlate_runs(t, x="x", y="y", task=task, **CURVES), run="seed", task=task, **k
    ),
    "own run": lambda t, **k: stats.own_run_test(t, x="x", y="y", **CURVES, resamples=100, **k),
    "trajectories": lambda t, **k: stats.compare_trajectories(t, value="x", **CURVES, **k),
    "iqm": lambda t, **k: stats.interquartile_mean(t.query("step == 10"), value="x", run="seed", **k),
    "variance": lambda t, **k: stats.variance_components(t.query("step == 10"), value="x", run="seed", **k),
    "improvement": lambda t, task, **k: stats.probability_of_improvement(
        t.query("step == 10"), value="x", run="seed", condition=task, **k
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_every_result_is_of_the_survivors_and_makes_no_claim(curves, name):
    result, dropped = (CALLS[name](curves, task="task", drop_failed=drop).iloc[0] for drop in (False, True))
    survivors = CALLS[name](curves.query("not (task == 'b' and seed == 2)"), task="task").iloc[0]
    assert (result.n_failed, dropped.n_failed, survivors.n_failed) == (1, 1, 0)
    assert "seed 2" in result.note
    assert result.estimate == pytest.approx(survivors.estimate)
    assert result.filter([*CLAIMS, "p_family"]).isna().all()
    assert dropped.p == pytest.approx(survivors.p)


def test_results_without_a_test_count_failures_too(curves):
    last = curves.query("step == 10")
    for result in (
        stats.seeds_needed(last, value="x", run="seed", task="task", width=1),
        stats.crossed_variance(last, value="x", factors=["task", "seed"]),
        stats.warping_distances(curves, value="x", task="task", **CURVES),
    ):
        assert (result.n_failed == 1).all()
        assert result.note.str.contains("survivors").all()


def test_a_run_fails_only_from_its_step_on_and_a_whole_group_can(curves):
    by_step = stats.mean_interval(curves.query("task == 'b'"), value="x", run="seed", by="step")
    assert by_step.n_failed.tolist() == [0] * 7 + [1] * 3
    curves.loc[(curves.task == "b") & (curves.step >= 8), "x"] = np.nan
    assert stats.mean_interval(curves, value="x", by="task", **CURVES).n_failed.tolist() == [0, 6]


@pytest.mark.parametrize("record", [{"diverged": [False, True, False]}, {"State": ["finished", "failed", "finished"]}])
def test_a_run_that_is_recorded_as_diverged_has_failed(record):
    result = stats.mean_interval(pd.DataFrame({"seed": range(3), "x": [1.0, 50, 2], **record}), value="x", run="seed")
    assert (result.estimate.item(), result.n_failed.item()) == (1.5, 1)


def test_a_value_that_was_not_logged_is_no_failure():
    log = pd.MultiIndex.from_product([range(3), range(50, 400, 50)], names=["seed", "step"]).to_frame(index=False)
    log["eval"] = (log.seed + 1.0).where(log.step % 100 == 0)
    result = stats.mean_interval(log, value="eval", **CURVES).iloc[0]
    assert (result.estimate, result.n_failed) == (2, 0)
    log.loc[(log.seed == 2) & (log.step == 300), "eval"] = np.nan  # But that one was due.
    assert stats.mean_interval(log, value="eval", **CURVES).n_failed.item() == 1

    two_kinds = pd.DataFrame({"task": list("aabb"), "seed": [0, 1] * 2, "reward": [1, 2, None, None]})
    two_kinds["success"] = [None, None, 0.5, 0.6]
    assert stats.mean_interval(two_kinds, value="reward", run="seed", task="task").n_failed.item() == 0
