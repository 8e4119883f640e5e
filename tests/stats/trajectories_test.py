import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from geomjax import stats
from geomjax.stats import permutation
from geomjax.stats.warping import pairwise_distances

ROLES = {"value": "x", "run": "run", "along": "step", "task": "task"}


def plain_warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i, j in itertools.product(range(len(a)), range(len(b))):
        cost[i + 1, j + 1] = abs(a[i] - b[j]) + min(cost[i, j], cost[i + 1, j], cost[i, j + 1])
    return cost[-1, -1]


def walks(sizes, shared=0.0):
    rng, runs = np.random.default_rng(0), []
    for task, size in enumerate(sizes):
        shape = shared * rng.normal(size=20)
        for run in range(size):
            x = (shape + rng.normal(size=20)).cumsum()[: 20 - run]
            runs.append(pd.DataFrame({"task": task, "run": f"{task}-{run}", "step": range(len(x)), "x": x}))
    return pd.concat(runs)


@given(st.lists(st.lists(st.floats(-9, 9), min_size=1, max_size=9), min_size=2, max_size=5))
def test_warping_equals_the_plain_recursion(series):
    expected = [plain_warping(a, b) for a, b in itertools.combinations(series, 2)]
    assert pairwise_distances([np.array(one) for one in series]).tolist() == pytest.approx(expected)


def test_one_curve_is_not_called_different_where_a_task_is_shorter():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [range(40), range(3), range(3), range(24)], names=["study", "task", "run", "step"]
    )
    table = index.to_frame(index=False).query("task > 0 or step < 15")
    table = table.assign(x=np.log1p(table.step) + rng.normal(0, 0.05, len(table)))
    assert np.mean(stats.compare_trajectories(table, **ROLES, by="study").p <= 0.05) <= 0.1
    different = table.assign(x=table.x + 0.2 * (table.task == 0) * np.sin(table.step))
    assert np.mean(stats.compare_trajectories(different, **ROLES, by="study").p <= 0.05) > 0.9


def test_series_are_cut_to_their_shared_steps_and_then_standardised():
    table = walks([3, 1])
    series = {run: scipy.stats.zscore(x.to_numpy()[:18], ddof=1) for run, x in table.groupby("run").x}
    result = stats.warping_distances(table.sample(frac=1, random_state=0), **ROLES)
    assert len(result) == 6
    for pair in result.itertuples():
        assert pair.distance == pytest.approx(plain_warping(series[pair.run_a], series[pair.run_b]))


@pytest.mark.parametrize("sizes", [[3, 1, 1, 1], [2, 2, 2], [3, 2, 1]])
def test_p_equals_that_of_all_relabellings(sizes):
    table, task = walks(sizes, shared=0.5), np.repeat(range(len(sizes)), sizes)
    distances = stats.warping_distances(table, **ROLES).distance.to_numpy()

    def gap(labels):
        same = np.array([a == b for a, b in itertools.combinations(labels, 2)])
        return distances[~same].mean() - distances[same].mean()

    null = np.array([gap(labels) for labels in itertools.permutations(task)])
    result = stats.compare_trajectories(table, **ROLES).iloc[0]
    assert result.estimate == pytest.approx(gap(task))
    assert result.p == pytest.approx(np.mean(null >= gap(task) - 1e-9))
    assert result.p_min == pytest.approx(np.mean(null >= null.max() - 1e-9))
    assert ("too few runs" in result.note) == (result.p_min >= 0.05)


@pytest.mark.parametrize(("seeds", "exact", "p"), [(3, True, 1 / 15_400), (5, False, 1 / 10_000)])
def test_clear_tasks_reach_the_floor(seeds, exact, p):
    result = stats.compare_trajectories(walks([seeds] * 4, shared=30), **ROLES).iloc[0]
    assert (result.exact, result.p, result.p_min) == (exact, pytest.approx(p), pytest.approx(p))


def test_each_partition_comes_once():
    sizes = np.array([1, 2, 2, 3])
    found = permutation.partitions(sizes)
    assert len(np.unique(found, axis=0)) == len(found) == permutation.count_partitions(sizes) == 840


def test_published_seeds_against_tasks(shared):
    table = pd.read_csv(shared / "published/geometry.csv.gz").query("decoding == 'beam' and layer == 6")
    result = stats.compare_trajectories(table, **{**ROLES, "value": "value"}, by=["scheme", "term", "indicator"])
    assert (result.estimate > 0).groupby(result.scheme).sum().to_dict() == {"sublayer": 7, "tokenwise": 1}
    assert (result.p == 0.05).sum() == 4
    assert result.p_adjusted.min() > 0.05
