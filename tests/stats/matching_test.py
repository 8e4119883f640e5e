"""Like is compared with like, and a table that can be read in two ways gets the reading that holds for both."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import seeds as benchmark
from geomjax import stats

INPUTS = pathlib.Path(__file__).parents[1] / "fixtures/inputs"


@pytest.mark.parametrize("function", [stats.mean_interval, stats.interquartile_mean])
def test_groups_are_compared_on_the_tasks_that_they_share(function):
    table = pd.read_csv(INPUTS / "unequal-tasks/scores.csv").query("step == 1000")
    roles = {"value": "score", "run": "seed", "task": "task", "by": "model"}
    result = function(table, **roles)
    assert result.estimate.tolist() == pytest.approx([21, 26])
    assert "other groups lack them: task easy" in result.note[0]
    assert function(table, **roles, match=False).estimate.tolist() == pytest.approx([56, 26])


def test_groups_with_no_task_in_common():
    rows = pd.DataFrame({"model": list("aabbcc"), "task": list("xyyzzx"), "v": range(6)})
    with pytest.raises(stats.TableError, match="--nomatch"):
        stats.mean_interval(rows, value="v", task="task", by="model")
    suites = stats.mean_interval(rows.assign(task=range(6)), value="v", task="task", by="model")
    assert suites.estimate.tolist() == [0.5, 2.5, 4.5]
    assert "of task 0, 1 alone" in suites.note[0]


@pytest.mark.parametrize("roles", [{"run": "seed", "along": "step"}, {"run": "seed"}, {}])
def test_runs_that_are_behind_do_not_lower_the_mean(roles):
    table = pd.read_csv(INPUTS / "runs-behind/scores.csv")
    result = stats.mean_interval(table, value="bleu", by="model", **roles)
    means = table.query("step <= 300").groupby(["model", "seed"]).bleu.mean()
    assert result.estimate.tolist() == pytest.approx(means.groupby("model").mean().tolist())
    assert result.low[1] == pytest.approx(scipy.stats.ttest_1samp(means["ours"], 0).confidence_interval().low)
    assert result.note.str.contains("100 to 300").all()


def test_curves_are_put_on_one_grid():
    """Straight lines, which interpolation recovers exactly."""
    steps = [np.arange(0, 100, 7), np.arange(3, 130, 11), np.arange(1, 90, 2)]
    table = pd.concat(pd.DataFrame({"seed": seed, "step": own, "v": own + seed}) for seed, own in enumerate(steps))
    result = stats.mean_interval(table, value="v", run="seed", along="step").iloc[0]
    assert result.seed_sd == pytest.approx(1)
    assert "interpolated" in result.note
    distances = stats.warping_distances(table, value="v", run="seed", along="step").distance
    np.testing.assert_allclose(distances, [0, 0, 0], atol=1e-9)


def test_runs_that_never_overlap_have_no_mean():
    table = pd.DataFrame({"seed": [0, 0, 1, 1], "step": [1, 2, 3, 4], "v": [1.0, 2, 3, 4]})
    result = stats.mean_interval(table, value="v", run="seed", along="step").iloc[0]
    assert np.isnan(result.estimate)
    assert "share no step" in result.note


def test_runs_that_may_be_shared_are_averaged_over_tasks():
    table = pd.read_csv(INPUTS / "shared-runs/scores.csv")
    result = stats.mean_interval(table, value="acc", run="seed", task="task").iloc[0]
    expected = scipy.stats.ttest_1samp(table.groupby("seed").acc.mean(), 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx(expected)
    with pytest.raises(stats.TableError, match="--factors=task,seed"):
        stats.variance_components(table, value="acc", run="seed", task="task")


@pytest.mark.parametrize("sizes", [[4] * 6, [5, 5, 4, 3, 5], [4, 4, 4, 1, 1]])
@pytest.mark.parametrize("seed_sd", [0, 2])
def test_that_reading_holds_for_separate_and_for_shared_runs(sizes, seed_sd):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(600, 5, len(sizes))) + seed_sd * rng.normal(size=(600, 5, 1))
    table = benchmark.long_table(x=scores, run=np.arange(5)[:, None], task=np.arange(len(sizes)))
    table = table.loc[table.run < np.array(sizes)[table.task]]
    results = stats.mean_interval(table, value="x", run="run", task="task", by="study")
    assert 0.92 < benchmark.holds(results, 0) < 0.985
    assert benchmark.holds(results, 5 * np.hypot(seed_sd, 1) / 2) < 0.35  # It is not merely wide.


def test_one_runs_checkpoints_are_not_independent_rows():
    log = pd.DataFrame({"step": range(0, 100, 10), "loss": np.linspace(3, 1, 10)})
    with pytest.raises(stats.TableError, match="--along=step"):
        stats.mean_interval(log, value="loss")
    assert stats.mean_interval(log.assign(seed=range(10)), value="loss").estimate.item() == pytest.approx(2)


def test_a_variance_near_zero_is_found():
    table = pd.read_parquet(INPUTS / "crossed-crash/scores.parquet")
    wide = table.pivot(index="step", columns="seed", values="v").to_numpy()
    residual = np.sum((wide - wide.mean(0) - wide.mean(1)[:, None] + wide.mean()) ** 2) / 99**2
    result = stats.crossed_variance(table, value="v", factors=["step", "seed"]).iloc[1]
    # In a balanced design, REML gives the estimates of the analysis of variance.
    assert result.estimate == pytest.approx(wide.mean(0).var(ddof=1) - residual / 100, rel=1e-3)
    assert result.low < result.estimate < result.high < 0.02


@pytest.mark.parametrize(
    ("name", "values", "least", "most"),
    [("test_accuracy", [1, 0.99, 0.6], 0, 1), ("chrf", [1, 2, 30], 0, 100), ("loss", [0.01, 0.02, 1], 0, np.inf)],
)
def test_our_own_scores_have_their_bounds(name, values, least, most):
    ours = pd.DataFrame({"task": "t", "run": list("abc"), "seed": range(3), "step": 9, name: values})
    result = stats.mean_interval(ours, value=name, run="run")
    assert result.next_low.item() == least
    pd.testing.assert_frame_equal(result, stats.mean_interval(ours, value=name, run="run", bounds=(least, most)))
    assert stats.mean_interval(ours.assign(**{name: -ours[name]}), value=name, run="run").next_high.item() > 0


def test_rounding_is_not_correlated_but_times_are():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"step": range(20), "y": rng.normal(size=20), "time": 1.7e9 + np.arange(20.0)})
    table["one"] = 1 + 1.2e-7 * rng.integers(-2, 3, 20)
    assert stats.correlate(table, x="one", y="y", along="step").estimate.isna().all()
    expected = scipy.stats.spearmanr(table.step, table.y).statistic
    assert stats.correlate(table, x="time", y="y", along="step").estimate.item() == pytest.approx(expected)
