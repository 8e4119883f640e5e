"""The interquartile mean, the probability of improvement, and crossed variance components."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import seeds as benchmark
from geomjax import stats


@given(st.lists(st.integers(-5, 50), min_size=1, max_size=30))
def test_the_interquartile_mean_is_a_trimmed_mean(scores):
    result = stats.interquartile_mean(pd.DataFrame({"x": scores}), value="x", resamples=100)
    assert result.estimate.item() == pytest.approx(scipy.stats.trim_mean(scores, 0.25), abs=1e-9)


def test_tasks_count_equally_whatever_their_runs():
    table = pd.DataFrame({"task": list("aabbbbbb"), "x": [0, 0, 1, 1, 1, 1, 1, 1]})
    assert stats.interquartile_mean(table, value="x", task="task").estimate.item() == pytest.approx(0.5)


def test_atari_equals_a_stratified_bootstrap_by_scipy(shared):
    table = pd.read_csv(shared / "data/seeds/atari100k.csv").query("algo in ('IRIS', 'SimPLe')")
    iris, simple = (
        rows.pivot(index="game", columns="run", values="hns").to_numpy() for _, rows in table.groupby("algo")
    )
    roles = {"value": "hns", "run": "run", "task": "game", "runs": "separate"}
    result = stats.interquartile_mean(table, **roles, by="algo", interval="percentile").iloc[0]

    def iqm(*games, axis):
        return scipy.stats.trim_mean(np.concatenate(games, axis), 0.25, axis)

    expected = scipy.stats.bootstrap(list(iris), iqm, method="percentile", n_resamples=2000, rng=0).confidence_interval
    assert result.estimate == pytest.approx(0.501, abs=5e-4)  # As published with IRIS.
    np.testing.assert_allclose([result.low, result.high], expected, atol=0.01)

    better = stats.probability_of_improvement(table, **roles, condition="algo", baseline="SimPLe").iloc[0]
    assert better.estimate == pytest.approx(scipy.stats.mannwhitneyu(iris, simple, axis=1).statistic.mean() / 25)
    assert 0.5 < better.low < better.estimate < better.high < 1


def test_improvement_in_one_task_is_the_brunner_munzel_test():
    rng = np.random.default_rng(0)
    base, new = rng.integers(10, size=12), rng.integers(2, 14, size=9)
    table = pd.DataFrame({"side": [0] * 12 + [1] * 9, "x": [*base, *new]})
    result = stats.probability_of_improvement(table, value="x", condition="side").iloc[0]
    assert result.estimate == pytest.approx(scipy.stats.mannwhitneyu(new, base).statistic / (9 * 12))
    assert result.p == pytest.approx(scipy.stats.brunnermunzel(new, base).pvalue)


def test_runs_that_never_overlap_give_no_interval():
    table = pd.DataFrame({"side": list("aaabbb"), "x": range(6)})
    result = stats.probability_of_improvement(table, value="x", condition="side").iloc[0]
    assert (result.estimate, np.isnan(result.low)) == (pytest.approx(1), True)
    assert "the spread is unknown" in result.note


def test_penicillin_equals_lme4(shared):
    table = pd.read_csv(shared / "data/seeds/Penicillin.csv")
    result = stats.crossed_variance(table, value="Diameter", factors=["Plate", "Sample"])
    assert result.estimate.round(3).tolist() == [0.717, 3.731, 0.302]
    assert result.factor.tolist() == ["Plate", "Sample", "residual"]


def plain_deviance(table, factors, variances):
    same = [table[name].to_numpy()[:, None] == table[name].to_numpy() for name in factors]
    inverse = np.linalg.inv(np.tensordot(variances, [*same, np.eye(len(table))], 1))
    residuals = table.x.to_numpy() - inverse.sum(axis=0) @ table.x / inverse.sum()
    return np.log(inverse.sum()) - np.linalg.slogdet(inverse)[1] + residuals @ inverse @ residuals


def plain_fit(deviance, size):
    options = {"xatol": 1e-7, "fatol": 1e-11, "maxiter": 5000}
    return scipy.optimize.minimize(lambda sd: deviance(sd**2), np.ones(size), method="Nelder-Mead", options=options)


def test_missing_and_repeated_cells_equal_a_plain_fit():
    rng = np.random.default_rng(0)
    table = benchmark.crossed_table(rng, 1, 6, 4, task_sd=2).sample(40, replace=True, random_state=0)
    table = table.assign(x=1e3 + table.x + rng.normal(0, 0.5, 40), cell=10 * table.task + table.run)
    factors = ["run", "task", "cell"]
    result = stats.crossed_variance(table, value="x", factors=["run", "task", "task:run"])
    best = plain_fit(lambda variances: plain_deviance(table, factors, variances), 4)
    np.testing.assert_allclose(result.estimate, best.x**2, rtol=1e-3, atol=1e-6)
    assert result.share.sum() == pytest.approx(1)
    for end in (result.low[1], result.high[1]):
        profile = plain_fit(lambda others, end=end: plain_deviance(table, factors, np.insert(others, 1, end)), 3)
        assert profile.fun - best.fun == pytest.approx(scipy.stats.chi2.ppf(0.95, 1), abs=1e-3)


def test_a_factor_that_does_nothing_has_zero_variance_and_still_an_upper_end():
    table = pd.DataFrame({"a": list("xxxyyyzzz"), "b": list("pqr" * 3), "x": [1, 2, 3, 12, 13, 11, 23, 21, 22]})
    row = stats.crossed_variance(table, value="x", factors=["a", "b"]).iloc[1]
    assert (row.estimate, row.low) == (0, 0)
    assert row.high > 0.1


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda t: t.assign(x=1.0), "the rows all tie"),
        (lambda t: t.assign(run=0), "run has a single level"),
        (lambda t: t.assign(run=range(len(t))), "cannot be told from the residual"),
        (lambda t: t.assign(run=t.task + 1), "task and run group the rows alike"),
        (lambda t: t.assign(x=t.task + 0.1 * t.run), "leave no residual"),
        (lambda t: t.assign(run=np.nan), "no row has all the values"),
    ],
)
def test_factors_that_cannot_be_fitted_give_a_reason(change, note):
    table = change(benchmark.crossed_table(np.random.default_rng(0), 1, 3, 3))
    result = stats.crossed_variance(table, value="x", factors=["task", "run"])
    assert result.estimate.isna().all()
    assert result.note.str.contains(note).all()
