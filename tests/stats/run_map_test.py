import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist

from benchmarks import run_map as benchmark
from benchmarks.calibration_studies import long_table
from benchmarks.pairs import distances, pair_table
from benchmarks.seeds import measure
from geomjax import stats
from geomjax.stats.outliers import outlying, outlying_points


def of_curves(curves, **options):
    table = long_table(x=curves[None], seed=np.arange(len(curves))[:, None], step=np.arange(curves.shape[1]))
    return stats.map_curves(table, value="x", **options)


def of_pairs(scores, **options):
    rows = stats.map_pairs(pair_table(scores[None]), value="x", **options)
    return rows.astype({"run": int}).sort_values("run")


def test_the_map_keeps_the_distances_of_points_in_a_plane():
    points = np.random.default_rng(0).normal(0, 0.1, (12, 2))
    for rows in (
        of_pairs(distances(points), closer="lower"),
        of_pairs(1 - distances(points) ** 2, closer="higher"),
        of_pairs(100 - distances(points) ** 2, closer="higher", identical=100),
    ):
        assert pdist(rows[["x", "y"]]) == pytest.approx(pdist(points))
        assert rows["shown"].tolist() == pytest.approx([1] * 12)
    with pytest.raises(stats.TableError, match="higher than the 1 of a run with itself"):
        of_pairs(100 - distances(points), closer="higher")


def test_on_a_line_the_test_of_few_points_is_rosners():
    studies = np.random.default_rng(0).standard_cauchy((200, 4))
    found = [outlying(values, 0.05) for values in studies]
    assert [outlying_points(distances(values[:, None]), 0.05) for values in studies] == found
    assert sum(map(len, found)) > 20


def test_the_outliers_of_polypythias_show_before_the_last_step_too(shared):
    table = stats.read_table(shared / "data/seeds/polypythias/training_maps.tsv")
    outliers = stats.map_curves(table, value="score").query("outlier")
    assert outliers[["run", "furthest_at"]].values.tolist() == [[3, 83_000], [4, 123_000]]
    assert stats.map_curves(table.query("step < 120000"), value="score").query("outlier")["run"].tolist() == [3]
    assert set(stats.map_curves(table.query("step < 80000"), value="score")["kind"]) == {1}


def test_kinds_are_found_beside_an_outlier_whatever_the_order_of_the_runs():
    points = benchmark.spaces(np.random.default_rng(0), 12, first=2, n_kinds=2)
    order = np.random.default_rng(1).permutation(12)
    rows, shuffled = (of_pairs(distances(some), closer="lower") for some in (points, points[order]))
    assert rows["kind"].tolist() == [0] + [1, 2] * 5 + [1]
    columns = ["x", "y", "distance", "kind"]
    assert shuffled[columns].to_numpy() == pytest.approx(rows[columns].to_numpy()[order])


def test_a_run_is_tested_against_its_own_task():
    points = benchmark.spaces(np.random.default_rng(0), 12, n_kinds=2)
    rows = of_pairs(distances(points), closer="lower", task={run: run % 2 for run in range(12)})
    assert set(rows["kind"]) == {1}
    assert (rows.groupby("task")["x"].mean().abs() > 3).all()


def test_failed_short_and_tied_runs_are_noted():
    curves = benchmark.noise(np.random.default_rng(0), 6)
    curves[2, 20:] = np.nan
    rows = of_curves(curves)
    assert (rows["run"].tolist(), set(rows["n_failed"])) == ([0, 1, 3, 4, 5], {1})
    assert "failed (seed 2)" in rows["note"][0]
    short = pd.DataFrame({"seed": list("aaabbbcc"), "step": [1, 2, 3, 1, 2, 3, 1, 2], "x": [0, 0, 9, 1, 1, 0, 3, 3]})
    rows = stats.map_curves(short, value="x")
    assert rows["distance"].tolist() == [2, 1.5, 2.5]
    assert "that all runs share (1 to 2)" in rows["note"][0]
    assert set(of_curves(np.ones((6, 4)))["note"]) == {"all runs are the same"}
    assert "0 alone differs" in of_curves(np.eye(6, 1))["note"][0]
    assert "fewer than two runs" in of_curves(np.ones((1, 4)))["note"].item()
    assert of_curves(np.full((3, 4), np.nan))["n_failed"].tolist() == [3]


def test_copies_that_differ_by_rounding_have_no_outlier():
    copies = 0.2 + np.array([0, 1e-9, 2e-9, 3e-7])
    assert outlying(copies, 0.05) == []
    assert not of_curves(np.tile(copies, (3, 1)).T)["outlier"].any()


@pytest.mark.parametrize("event", [benchmark.any_outlier, benchmark.several_kinds])
@pytest.mark.parametrize(("runs", "n"), [(benchmark.offsets, 5), (benchmark.walks, 8), (benchmark.transitions, 16)])
def test_false_alarms(runs, n, event):
    assert measure("", benchmark.share(runs, n, event), 400) <= 0.05 + 2 * (0.05 * 0.95 / 400) ** 0.5


@pytest.mark.parametrize("name", benchmark.PLANTED)
def test_power(name):
    assert measure("", benchmark.PLANTED[name](16), 50) >= 0.9
