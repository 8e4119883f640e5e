"""The next seed, shared runs, bounds, equivalence, and columns that should have been named."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import seeds as benchmark
from geomjax import stats

ROLES = {"value": "x", "run": "run", "task": "task"}
NEXT = ["next_low", "next_high"]


@pytest.fixture
def table():
    """Five models, each scored on four tasks."""
    rows = benchmark.crossed_table(np.random.default_rng(0), 1, 4, 5, task_sd=3)
    return rows.drop(columns="study").assign(y=lambda t: t.x + np.random.default_rng(1).normal(size=20))


def prediction_interval(values):
    n = len(values)
    return scipy.stats.t.interval(0.95, n - 1, np.mean(values), np.std(values, ddof=1) * np.sqrt(1 + 1 / n))


@pytest.mark.parametrize("interval", ["t", "percentile"])
def test_the_next_seed_of_a_mean(table, interval):
    rows = table.query("task == 0")
    result = stats.mean_interval(rows, value="x", run="run", interval=interval).iloc[0]
    np.testing.assert_allclose(result[NEXT].astype(float), prediction_interval(rows.x))
    assert result.seed_sd == pytest.approx(rows.x.std())


def test_the_next_seed_of_a_correlation_and_of_a_paired_difference(table):
    correlations = pd.DataFrame({"run": range(4), "estimate": [0.2, 0.5, 0.6, 0.9], "n_points": 40})
    pooled = stats.pool_correlations(correlations, run="run").iloc[0]
    np.testing.assert_allclose(
        np.arctanh(pooled[NEXT].astype(float)), prediction_interval(np.arctanh(correlations.estimate))
    )
    wide = table.pivot(index="run", columns="task", values="x")
    difference = stats.compare(table.query("task < 2"), value="x", condition="task", run="run").iloc[0]
    np.testing.assert_allclose(difference[NEXT].astype(float), prediction_interval(wide[1] - wide[0]))


def test_only_averages_over_runs_have_a_next_seed(table):
    for result in (
        stats.mean_interval(table[["x"]], value="x"),
        stats.correlate(table, x="x", y="y", run="run", task="task", runs="separate"),
        stats.bootstrap(table, statistic=lambda t: t.x.max(), run="run", resamples=100),
    ):
        assert result.low.notna().all()
        assert result[NEXT].isna().all(axis=None)


def test_the_next_seed_keeps_the_doubt_over_sentences(table):
    result = stats.mean_interval(table, value="x", run="run", sentence="task").iloc[0]
    assert result.next_low < result.low < result.high < result.next_high


@pytest.mark.parametrize("name", [name for name in benchmark.SIMULATED if name.startswith(("next seed", "shared"))])
def test_simulated_coverage(name):
    assert 0.92 <= benchmark.measure(name, benchmark.SIMULATED[name], 500) <= 0.98


def test_shared_runs_are_averaged_over_tasks_first(table):
    means = table.groupby("run")[["x", "y"]].mean()
    result = stats.mean_interval(table, **ROLES, runs="shared").iloc[0]
    expected = scipy.stats.ttest_1samp(means.x, 0)
    np.testing.assert_allclose(
        result[["low", "high", "p"]].astype(float), [*expected.confidence_interval(), expected.pvalue]
    )
    np.testing.assert_allclose(result[NEXT].astype(float), prediction_interval(means.x))
    assert (result.n_runs, result.n_units, result.note) == (5, 5, "runs taken as shared by all tasks")

    across = stats.correlate(table, x="x", y="y", run="run", task="task", runs="shared", method="pearson")
    assert across.estimate.item() == pytest.approx(means.x.corr(means.y))
    plan = stats.seeds_needed(table, **ROLES, width=1, runs="shared")
    assert plan.seeds.item() == stats.seeds_needed(means, value="x", width=1).seeds.item()


@pytest.mark.parametrize("paired", [True, False])
def test_conditions_with_shared_runs(table, paired):
    both = pd.concat([table.assign(side=0), table.assign(side=1, x=table.y)])
    means = table.groupby("run")[["x", "y"]].mean()
    expected = (
        scipy.stats.ttest_rel(means.y, means.x) if paired else scipy.stats.ttest_ind(means.y, means.x, equal_var=False)
    )
    result = stats.compare(both, **ROLES, condition="side", runs="shared", paired=paired).iloc[0]
    np.testing.assert_allclose(
        result[["low", "high", "p"]].astype(float), [*expected.confidence_interval(), expected.pvalue]
    )


def test_a_model_that_lacks_an_easy_task_does_not_widen_the_interval(table):
    ragged = table.query("not (run == 0 and task == 0)")
    easy = ragged.assign(x=ragged.x + 100 * (ragged.task == 0))
    plain, shifted = (stats.mean_interval(rows, **ROLES, runs="shared").iloc[0] for rows in (ragged, easy))
    assert shifted.high - shifted.low == pytest.approx(plain.high - plain.low)
    assert "1 of the runs' results on tasks are missing" in plain.note


def test_the_result_says_what_was_assumed_only_where_the_table_fits_both(table):
    both = pd.concat([table.assign(side=0), table.assign(side=1, x=table.y)])
    for result in (
        stats.mean_interval(table, **ROLES),
        stats.compare(both, **ROLES, condition="side"),
        stats.correlate(table, x="x", y="y", run="run", task="task"),
        stats.seeds_needed(table, **ROLES, width=1),
        stats.interquartile_mean(table, **ROLES),
    ):
        assert "whether they are shared or separate" in result.note.item()
    distinct = table.assign(run=table.run + 10 * table.task)
    assert stats.mean_interval(distinct, **ROLES).note.item() == ""
    with pytest.raises(stats.TableError, match="no value of 'run' occurs in two tasks"):
        stats.mean_interval(distinct, **ROLES, runs="shared")


@pytest.mark.parametrize("n", [3, 5, 10])
def test_shared_intervals_cover_on_real_seeds(shared, n):
    scores = benchmark.read_hans(shared / "data/seeds")
    assert benchmark.measure("", benchmark.hans(scores, n, runs="shared"), 2_000) >= 0.92
    assert benchmark.measure("", benchmark.hans(scores, n, runs="separate"), 100) < 0.8


def test_bounded_intervals_stay_in_range_and_cover_more(shared):
    scores = benchmark.read_hans(shared / "data/seeds")
    plain, bounded = (benchmark.hans(scores, 3, by_task=True, bounds=bounds) for bounds in (None, (0, 1)))
    assert benchmark.measure("", plain, 500) < 0.93 < benchmark.measure("", bounded, 500)


def test_bounds_cut_one_end_and_move_the_other_out():
    runs = pd.DataFrame({"run": range(3), "x": [1.0, 3.0, 14.0]})
    plain, bounded = (stats.mean_interval(runs, value="x", run="run", bounds=b).iloc[0] for b in (None, (0, 100)))
    half = (plain.high - plain.estimate) / 100 / (0.06 * 0.94)
    assert plain.low < 0
    assert (bounded.estimate, bounded.p, bounded.low, bounded.next_low) == (plain.estimate, plain.p, 0, 0)
    assert bounded.high == pytest.approx(100 / (1 + 0.94 / 0.06 * np.exp(-half)))
    assert stats.mean_interval(runs, value="x", run="run", bounds=(0, np.inf)).high.item() == plain.high


@pytest.mark.parametrize(
    ("bounds", "message"), [((0, 1), "has 3, outside"), ((1, 0), "lower first"), ("01", "two numbers")]
)
def test_wrong_bounds_are_refused(bounds, message):
    with pytest.raises(stats.TableError, match=message):
        stats.mean_interval(pd.DataFrame({"x": [1.0, 3.0]}), value="x", bounds=bounds)


@pytest.mark.parametrize("margin", [0.1, 1.0, 3.0])
def test_equivalence_is_two_one_sided_tests(table, margin):
    rows = table.query("task == 0")
    both = pd.concat([rows.assign(side=0), rows.assign(side=1, x=rows.y)])
    result = stats.compare(both, value="x", condition="side", run="run", margin=margin).iloc[0]
    sides = [(-margin, "greater"), (margin, "less")]
    p = max(scipy.stats.ttest_1samp(rows.y - rows.x, null, alternative=side).pvalue for null, side in sides)
    low, high = scipy.stats.ttest_rel(rows.y, rows.x).confidence_interval(0.9)
    assert (result.p_equivalence, result.equivalence_low, result.equivalence_high) == pytest.approx((p, low, high))
    assert result.equivalent == (margin == 3) == (-margin < low < high < margin)


def test_one_seed_is_neither_equivalent_nor_not():
    rows = pd.DataFrame({"side": [0, 1], "run": 0, "x": [1.0, 1.1]})
    assert stats.compare(rows, value="x", condition="side", run="run", margin=1).equivalent.isna().all()


@pytest.mark.parametrize("name", ["run_id", "trial", "Run Name", "randomSeed", "rep", "fold"])
def test_a_column_named_like_a_run_names_the_runs(name):
    rows = pd.DataFrame({name: np.repeat(list("abc"), 10), "x": np.random.default_rng(0).normal(size=30)})
    for runs, units in ((None, rows.groupby(name).x.mean()), ("rows", rows.x)):
        result = stats.mean_interval(rows, value="x", runs=runs).iloc[0]
        assert (result.low, result.high) == pytest.approx(scipy.stats.ttest_1samp(units, 0).confidence_interval())


@pytest.mark.parametrize("labels", [list("abcd"), [1.0, 2.0, 3.0, 4.0]])
def test_a_column_of_any_name_is_noticed_if_it_groups_similar_values(labels):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"lauf": np.repeat(labels, 20), "pruned": rng.integers(2, size=80), "x": rng.normal(size=80)})
    assert stats.mean_interval(rows, value="x").note.item() == ""
    rows["x"] += np.repeat([0, 2, 1, -1], 20)
    with pytest.raises(stats.TableError, match=r"--run=lauf.*--runs=rows"):
        stats.mean_interval(rows, value="x")
    assert stats.mean_interval(rows, value="x", by="lauf").note.eq("").all()


def test_runs_that_log_at_different_steps_do_not_pass_for_one():
    rows = pd.DataFrame({"trial": [0, 1, 2] * 10, "step": range(30), "x": np.random.default_rng(0).normal(size=30)})
    assert stats.mean_interval(rows, value="x", along="step").n_runs.item() == 3
    assert "trial" not in stats.mean_interval(rows.assign(trial=0), value="x", along="step").note.item()
