import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import pairs as benchmark
from benchmarks.seeds import measure, read_hans
from geomjax import stats

ENDS = ["estimate", "low", "high", "next_low", "next_high"]


def pairs_of(n, seed=0):
    rng = np.random.default_rng(seed)
    effect = rng.normal(size=n)
    rows = [(a, b, effect[a] + effect[b] + rng.normal(0, 0.1)) for a, b in itertools.combinations(range(n), 2)]
    return pd.DataFrame(rows, columns=["first", "second", "x"])


def interval(table, **options):
    return stats.pair_interval(table, value="x", **options).iloc[0]


def test_the_interval_is_the_jackknifes_and_the_next_seed_has_its_own():
    table, n = pairs_of(6), 6
    means = np.array([table.query(f"first == {run} or second == {run}")["x"].mean() for run in range(n)])
    mean, t = table["x"].mean(), scipy.stats.t.ppf(0.975, n - 1)
    half = t * np.sqrt(4 * (n - 1) / (n * (n - 2) ** 2) * np.sum((means - mean) ** 2))
    wide = t * means.std(ddof=1) * (n - 1) / (n - 2) * np.sqrt(1 + 1 / n)
    result = interval(table)
    assert result[ENDS].tolist() == pytest.approx([mean, mean - half, mean + half, mean - wide, mean + wide])
    assert result[["n_runs", "n_units", "n_pairs", "generalises_over"]].tolist() == [6, 6, 15, "new seeds"]
    assert list(result.index[:-1]) == list(stats.mean_interval(pd.DataFrame({"x": [1, 2]}), value="x"))


def test_two_equal_kinds_get_the_variance_of_their_scatter():
    table = pairs_of(8).assign(x=lambda t: (t["first"] % 2 != t["second"] % 2).astype(float))
    scatter = np.sum((table["x"] - 4 / 7) ** 2) / (28 - 8)
    half = scipy.stats.t.ppf(0.975, 7) * np.sqrt(4 * scatter / (8 * 6))
    assert interval(table)[["low", "high"]].tolist() == pytest.approx([4 / 7 - half, 4 / 7 + half])


def test_a_whole_matrix_with_repeats_in_any_order_and_spelling_gives_the_same():
    table = pairs_of(5)
    swapped = table.rename(columns={"first": "second", "second": "first"})
    own = pd.DataFrame({"first": range(5), "second": range(5), "x": 100.0})
    whole = pd.concat([table.assign(x=table["x"] + 1), swapped.assign(x=table["x"] - 1), own, own]).sample(
        frac=1, random_state=0
    )
    result = interval(whole.astype({"first": float, "second": str}))
    assert result[ENDS].tolist() == pytest.approx(interval(table)[ENDS].tolist())
    assert result[["n_pairs", "n_dropped"]].tolist() == [10, 10]
    assert "with itself were left out; the two orders of a pair were averaged" in result["note"]


def test_a_forgotten_column_is_named():
    table = pd.concat([pairs_of(4, layer).assign(layer=layer) for layer in (1, 2)])
    with pytest.raises(stats.TableError, match="first=0, second=1, and they differ in 'layer'"):
        interval(table)
    assert stats.pair_interval(table, value="x", by="layer")["n_pairs"].tolist() == [6, 6]


def test_too_few_runs():
    two = interval(pairs_of(2))
    assert two["estimate"] == pairs_of(2)["x"].item()
    assert np.isnan(two["low"])
    assert two["note"] == "an interval needs three runs"
    with pytest.raises(stats.TableError, match="One run cannot be compared"):
        interval(pd.DataFrame({"first": ["a"], "second": ["a"], "x": [1.0]}))
    anchored = interval(pairs_of(6).query("first == 0"))
    assert np.isnan(anchored["low"])
    assert "one run is in every pair" in anchored["note"]
    assert np.isnan(interval(pairs_of(5).assign(x=0.3))["low"])


def test_a_run_with_no_score_has_failed_and_a_single_gap_is_a_missing_pair():
    table = pairs_of(6)
    failed = table.assign(x=table["x"].where(table["second"] != 5))
    result = interval(failed)
    assert result["low"] == pytest.approx(interval(failed.dropna())["low"])
    assert result["n_failed"] == 1
    assert "1 of 6 runs failed (run 5)" in result["note"]
    assert np.isnan(result["next_low"])
    assert np.isfinite(interval(failed, drop_failed=True)["next_low"])
    gap = interval(table.assign(x=table["x"].where(table.index != 3)))
    assert gap[["n_failed", "n_pairs", "note"]].tolist() == [0, 14, "1 of 15 pairs have no score"]
    infinite = interval(table.assign(x=table["x"].where(table.index != 3, np.inf)))
    assert np.isnan(infinite["estimate"])
    assert "infinite for 1 of the pairs" in infinite["note"]


@pytest.mark.parametrize(
    ("population", "n", "options"),
    [
        (benchmark.own_effects(1), 4, {}),
        (benchmark.own_effects(1), 16, {}),
        (benchmark.own_effects(1), 4, {"prefix": "next_"}),
        (benchmark.own_effects(1), 8, {"kept": 0.5}),
        (benchmark.two_kinds(0.3), 16, {}),
    ],
)
def test_simulated_coverage(population, n, options):
    assert 0.92 <= measure("", benchmark.coverage(population, n, **options), 600) < 0.995


@pytest.mark.parametrize("n", [4, 8])
def test_coverage_on_hans(shared, n):
    assert measure("", benchmark.coverage(benchmark.drawn_from(read_hans(shared / "data/seeds")), n), 1_000) >= 0.92


def test_the_task_test_agrees_with_scipy_and_with_the_test_of_trajectories():
    rng = np.random.default_rng(0)
    curves = pd.DataFrame(itertools.product("de", range(3), range(6)), columns=["task", "run", "step"])
    curves["y"] = rng.normal(size=36) + curves["step"] * (curves["task"] == "d")
    roles = {"value": "y", "run": "run", "along": "step", "task": "task"}
    table = stats.warping_distances(curves, **roles)
    named = {"value": "distance", "first": "run_a", "second": "run_b", "task": ["task_a", "task_b"]}
    result = stats.compare_pairs(table, closer="lower", **named)
    expected = stats.compare_trajectories(curves, **roles)
    pd.testing.assert_frame_equal(result.drop(columns=["low", "high", "note"]), expected.drop(columns="note"))

    def gap(one, _):
        same = np.equal(*(np.isin(side, one) for side in np.triu_indices(6, 1)))
        return table["distance"][~same].mean() - table["distance"][same].mean()

    assert result["p"].item() == pytest.approx(
        scipy.stats.permutation_test((range(3), range(3, 6)), gap, alternative="greater").pvalue
    )
    flipped = stats.compare_pairs(table.assign(distance=-table["distance"]), closer="higher", **named)
    pd.testing.assert_frame_equal(flipped, result.assign(within=-result["within"], across=-result["across"]))
    assert "needs every pair" in stats.compare_pairs(table.iloc[1:], closer="lower", **named)["note"].item()


def test_the_task_test_has_its_level_and_power():
    assert measure("", benchmark.seeds_against_tasks(3, 0), 300) < 0.08
    assert measure("", benchmark.seeds_against_tasks(3, 2), 100) > 0.9


def test_a_score_against_itself_does_not_hide_a_failed_run():
    table = pairs_of(5)
    table.loc[(table["first"] == 2) | (table["second"] == 2), "x"] = np.nan
    own = pd.DataFrame({"first": range(5), "second": range(5), "x": 1.0})
    result = interval(pd.concat([table, own]))
    assert result[["n_failed", "n_runs"]].tolist() == [1, 4]
    assert np.isnan(result["next_low"])
