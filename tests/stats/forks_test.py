"""A parent's forks count as one cluster."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import forks
from geomjax import stats

ENDS = ["estimate", "low", "high"]


@pytest.fixture(scope="module")
def curves():
    """Two tasks of four parents, with three forks each."""
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product([list("ab"), range(4), range(3), range(8)], names=["task", "seed", "n", "step"])
    table = index.to_frame(index=False)
    table["parent"] = table["task"] + "-s" + table["seed"].astype(str)
    table["run"] = table["parent"] + "-fork" + table["n"].astype(str)
    for name in "xy":
        table[name] = np.repeat(rng.normal(size=8), 24) + rng.normal(size=len(table)) + table["step"]
    return table.drop(columns="n")


def test_the_mean_has_the_t_interval_of_the_parents(curves):
    last = curves.query("step == 7 and task == 'a'").iloc[1:]  # One parent has fewer forks.
    found, means = stats.mean_interval(last, value="x", run="run").iloc[0], last.groupby("parent")["x"].mean()
    expected = scipy.stats.ttest_1samp(means, 0).confidence_interval()
    assert found[ENDS].tolist() == pytest.approx([means.mean(), *expected])
    assert (found["n_runs"], found["n_units"], found["note"]) == (4, 4, "11 forks count as their 4 parents")


@pytest.mark.parametrize(
    ("function", "options", "at_the_end", "columns"),
    [
        (stats.mean_interval, {"value": "x", "sentence": "step"}, False, ENDS),
        (stats.compare, {"value": "x", "condition": "step"}, False, [*ENDS, "p"]),
        (stats.compare, {"value": "x", "condition": "step", "paired": False}, False, [*ENDS, "p"]),
        (stats.correlate, {"x": "x", "y": "y"}, True, ["estimate", "p"]),
        (stats.own_run_test, {"x": "x", "y": "y", "along": "step"}, False, [*ENDS, "p"]),
        (stats.compare_trajectories, {"value": "x", "along": "step"}, False, ["estimate", "p"]),
        (stats.variance_components, {"value": "x"}, True, ["seed_variance", "p"]),
        (stats.seeds_needed, {"value": "x", "difference": 1}, True, ["seeds", "sd"]),
    ],
)
def test_a_result_is_that_of_the_parents_means(curves, function, options, at_the_end, columns):
    table = curves.query("step == 7") if at_the_end else curves
    means = table.groupby(["task", "parent", "step"], as_index=False)[["x", "y"]].mean()
    found = function(table, run="run", task="task", **options)
    expected = function(means, run="parent", task="task", **options)
    assert expected[columns].notna().all(axis=None)
    pd.testing.assert_frame_equal(found[[*columns, "n_runs"]], expected[[*columns, "n_runs"]])


def test_any_statistic_draws_whole_parents(curves):
    last = curves.query("step == 7")
    found = stats.bootstrap(last, statistic=lambda rows: rows["x"].mean(), run="run", resamples=300).iloc[0]
    expected = stats.mean_interval(last, value="x", run="run").iloc[0]
    assert found["high"] - found["low"] == pytest.approx(expected["high"] - expected["low"], rel=0.15)
    assert found["n_units"] == stats.interquartile_mean(last, value="x", run="run")["n_units"].item() == 8


def test_one_parent_gives_an_interval_only_over_its_forks(curves):
    one = curves.query("step == 7 and parent == 'a-s0'")
    assert stats.mean_interval(one, value="x", run="run")[["low", "next_low"]].isna().all(axis=None)
    found = stats.mean_interval(one, value="x", run="run", runs="forks").iloc[0]
    assert found[["low", "high"]].tolist() == pytest.approx(scipy.stats.ttest_1samp(one["x"], 0).confidence_interval())
    assert "not of new seeds" in found["note"]


def test_pairs_of_one_parent_are_kept_apart_from_the_others():
    names = [f"s{seed}-fork{n}" for seed in range(3) for n in range(2)]
    pairs = pd.DataFrame([(a, b) for a in names for b in names if a < b], columns=["first", "second"])
    are_siblings = pairs["first"].str[:2] == pairs["second"].str[:2]
    pairs["cka"] = np.where(are_siblings, 0.9, 0.5) + np.linspace(0, 0.05, len(pairs))
    found = stats.pair_interval(pairs, value="cka").iloc[0]
    assert (found["estimate"], found["n_runs"]) == pytest.approx((pairs["cka"][~are_siblings].mean(), 3))
    found = stats.pair_interval(pairs[are_siblings], value="cka").iloc[0]
    expected = scipy.stats.ttest_1samp(pairs["cka"][are_siblings], 0).confidence_interval()
    assert found[["low", "high"]].tolist() == pytest.approx(expected)


def test_forks_that_fail_together_are_one_failure_to_the_interval(curves):
    last = curves.query("step == 7 and task == 'a'")
    note = stats.mean_interval(last.assign(x=last["x"].mask(last["seed"] == 0)), value="x", run="run")["note"].item()
    low, high = scipy.stats.binomtest(1, 4).proportion_ci()
    assert f"a rate of 25% [{low:.0%}, {high:.0%}]" in note


def test_parents_are_not_taken_for_kinds_of_run():
    rng = np.random.default_rng(0)
    values = np.repeat(rng.normal(size=(2, 10)), 6, axis=0) + 0.01 * rng.normal(size=(12, 10))
    names = np.array([f"s{seed}-fork{n}" for seed in range(2) for n in range(6)])
    table = pd.DataFrame({"x": values.ravel(), "run": np.repeat(names, 10), "step": np.tile(range(10), 12)})
    as_seeds = table.assign(run=table["run"].str.replace("fork", ""))
    kinds = [stats.map_curves(one, value="x", run="run", along="step")["kind"].nunique() for one in (table, as_seeds)]
    assert kinds == [1, 2]


@pytest.mark.parametrize(
    ("name", "least", "most"),
    [
        ("coverage of the next seed, 6 of 4, a fork's own sd 2", 0.92, 0.99),
        ("level of a paired test, 6 of 4", 0.02, 0.08),
        ("power of that test for a difference of 2", 0.65, 1),
        ("coverage of the median time to a threshold, 8 of 4", 0.95, 1),
    ],
)
def test_simulated_studies_keep_their_level(name, least, most):
    assert least <= forks.measure(name, 200) <= most


@pytest.mark.parametrize("column", ["parent", "Parent run", "forked_from"])
def test_forks_that_only_a_column_shows_do_not_pass_for_seeds(curves, column):
    last = curves.query("step == 7 and task == 'a'").rename(columns={"parent": column})
    renamed = last.assign(run=range(len(last)))
    with pytest.raises(stats.TableError, match=f"share a value of '{column}'.*PARENT-fork0"):
        stats.mean_interval(renamed, value="x", run="run")
    assert stats.mean_interval(last, value="x", run="run")["n_runs"].tolist() == [4]
    assert stats.mean_interval(renamed, value="x", run="run", runs="forks")["n_runs"].tolist() == [12]
    assert stats.mean_interval(renamed, value="x", run="run", by=column)["n_runs"].tolist() == [3] * 4
    assert stats.mean_interval(renamed.assign(**{column: "bert"}), value="x", run="run")["n_runs"].tolist() == [12]
