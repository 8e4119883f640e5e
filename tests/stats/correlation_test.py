import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import assume, given
from hypothesis import strategies as st

from geomjax import stats
from geomjax.stats.coefficients import Coefficient, ResampledCorrelation

REFERENCE = {"spearman": scipy.stats.spearmanr, "pearson": scipy.stats.pearsonr}
METHODS = st.sampled_from(list(REFERENCE))
TRANSFORMS = st.sampled_from(["levels", "pairs", "successive"])
VALUES = st.integers(-3, 3).map(float) | st.integers(-(10**6), 10**6).map(lambda n: n / 1024)
POINTS = st.lists(st.tuples(VALUES, VALUES, VALUES), min_size=5, max_size=30).map(np.array)


def changes(series, transform):
    if transform == "pairs":
        return np.array([b - a for a, b in itertools.combinations(series, 2)])
    return np.diff(series, axis=0) if transform == "successive" else series


def curves(sizes=(3,), lengths=(20,), seed=0):
    rng, runs = np.random.default_rng(seed), []
    for task, size in enumerate(sizes):
        for run in range(size):
            x = rng.normal(size=lengths[run % len(lengths)])
            y = (1 + task) * x + 2 * rng.normal(size=len(x))
            runs.append(pd.DataFrame({"task": task, "run": run, "step": range(len(x)), "x": x, "y": y}))
    return pd.concat(runs, ignore_index=True)


def correlate(table, **options):
    return stats.correlate(table, **{"x": "x", "y": "y", **options}).iloc[0]


def z_by_task(table):
    return [
        np.arctanh([scipy.stats.spearmanr(run.x, run.y).statistic for _, run in task.groupby("run")])
        for _, task in table.groupby("task")
    ]


@given(POINTS, METHODS, TRANSFORMS)
def test_estimates_equal_scipy_with_ties(points, method, transform):
    table = pd.DataFrame(points, columns=["x", "y", "z"]).rename_axis("step").reset_index()
    result = correlate(table, along="step", method=method, transform=transform, resamples=100)
    x, y, _ = changes(points, transform).T
    if np.ptp(x) == 0 or np.ptp(y) == 0:
        assert np.isnan(result.estimate)
        assert "constant" in result.note
    else:
        assert result.estimate == pytest.approx(REFERENCE[method](x, y).statistic, abs=1e-12)
        assert result.low < result.estimate < result.high or (np.isnan(result.low) and result.note)


@given(POINTS, METHODS, st.sampled_from(["levels", "pairs"]), st.integers(0, 99))
def test_counts_give_what_scipy_gives_on_the_repeated_rows(points, method, transform, seed):
    counts = np.random.default_rng(seed).multinomial(len(points), np.full(len(points), 1 / len(points)))
    drawn = np.repeat(np.arange(len(points)), counts)
    pairs = [points[j] - points[i] for i, j in itertools.combinations(drawn, 2) if i != j]
    rows = np.reshape(pairs, (-1, 3)) if transform == "pairs" else points[drawn]
    assume(len(rows) > 2 and np.ptp(rows, axis=0).min() > 0)
    resampled = ResampledCorrelation(points.T[:2], Coefficient(("x", "y"), method, transform))
    expected = REFERENCE[method](rows[:, 0], rows[:, 1]).statistic
    assert resampled(counts[None].astype(float))[0] == pytest.approx(expected, abs=1e-6)


@given(POINTS, METHODS)
def test_partial_correlation_is_that_of_the_residuals(points, method):
    scores = scipy.stats.rankdata(points, axis=0) if method == "spearman" else points
    design = np.column_stack([np.ones(len(points)), scores[:, 2]])
    residuals = scores[:, :2] - design @ np.linalg.lstsq(design, scores[:, :2])[0]
    assume((residuals.std(axis=0) > 1e-2 * scores[:, :2].std(axis=0) + 1e-6).all())
    expected = pytest.approx(scipy.stats.pearsonr(*residuals.T).statistic, abs=1e-8)
    table = pd.DataFrame(points, columns=["x", "y", "z"])
    assert stats.correlate_runs(table, x="x", y="y", partial="z", method=method).estimate.item() == expected
    resampled = ResampledCorrelation(points.T, Coefficient(("x", "y", "z"), method, "levels"))
    assert resampled(np.ones((1, len(points))))[0] == expected


def test_ragged_runs_get_students_interval_on_the_z_scale():
    table = curves([4], lengths=[12, 20, 31])
    expected = scipy.stats.ttest_1samp(z_by_task(table)[0], 0)
    result = correlate(table, run="run", along="step", confidence=0.9)
    assert [result.low, result.high] == pytest.approx(np.tanh(expected.confidence_interval(0.9)))
    assert result.p == pytest.approx(expected.pvalue)
    assert (result.n_runs, result.n_units, result.generalises_over, result.note) == (4, 4, "new seeds", "")


def test_fixed_tasks_get_welchs_interval():
    table = curves([3, 5])
    first, second = z_by_task(table)
    expected = scipy.stats.ttest_ind(first / 2, -second / 2, equal_var=False)
    result = correlate(table, run="run", along="step", task="task", runs="separate")
    assert [result.low, result.high] == pytest.approx(np.tanh(expected.confidence_interval()))
    assert result.n_units == pytest.approx(expected.df + 1)
    assert result.generalises_over == "new seeds, these tasks"


def test_a_task_with_one_run_borrows_the_pooled_variance():
    table = curves([3, 1, 1])
    z = z_by_task(table)
    error = z[0].std(ddof=1) * np.sqrt(1 / 3 + 1 + 1) / 3
    expected = scipy.stats.t.interval(0.95, 2, np.mean([task.mean() for task in z]), error)
    result = correlate(table, run="run", along="step", task="task")
    assert [result.low, result.high] == pytest.approx(np.tanh(expected))
    assert "borrowed" in result.note


def test_sampled_tasks_are_the_units():
    table = curves([3, 1, 2, 2])
    expected = scipy.stats.ttest_1samp([task.mean() for task in z_by_task(table)], 0)
    result = correlate(table, run="run", along="step", task="task", tasks="sampled", runs="separate")
    assert [result.low, result.high] == pytest.approx(np.tanh(expected.confidence_interval()))
    assert (result.n_runs, result.n_units, result.generalises_over) == (8, 4, "new tasks")


def test_a_perfect_run_is_capped():
    table = curves([2], lengths=[10])
    table.loc[table.run == 0, "y"] = table.x
    other = scipy.stats.spearmanr(*table.loc[table.run == 1, ["x", "y"]].T.to_numpy()).statistic
    assert correlate(table, run="run", along="step").estimate == pytest.approx(
        np.tanh(np.arctanh([0.99, other]).mean())
    )


@pytest.mark.parametrize("roles", [{}, {"sentence": "sentence"}])
def test_pooling_the_runs_equals_correlate(roles):
    table = curves([3, 2], lengths=[24, 30])
    table["sentence"] = table.step % 3
    roles = {"run": "run", "task": "task", **roles}
    runs = stats.correlate_runs(table, x="x", y="y", along="step", transform="pairs", **roles)
    direct = stats.correlate(table, x="x", y="y", along="step", transform="pairs", **roles)
    pd.testing.assert_frame_equal(stats.pool_correlations(runs, **roles), direct)


def test_every_run_has_a_row_even_with_no_usable_point():
    table = curves()
    table.loc[table.run == 1, "y"] = np.nan
    runs = stats.correlate_runs(table, x="x", y="y", run="run", along="step")
    assert runs[["run", "n_points", "n_dropped"]].to_numpy().tolist() == [[0, 20, 0], [1, 0, 20], [2, 20, 0]]
    assert (runs.note != "").tolist() == [False, True, False]


@pytest.mark.parametrize("method", list(REFERENCE))
def test_few_runs_get_an_exact_permutation_p_and_no_interval(method):
    table = curves([5], lengths=[1])
    observed = abs(REFERENCE[method](table.x, table.y).statistic)
    null = [abs(REFERENCE[method](table.x, y).statistic) for y in itertools.permutations(table.y)]
    result = correlate(table, run="run", method=method)
    assert result.p == pytest.approx(np.mean(np.array(null) >= observed - 1e-12))
    assert np.isnan(result.low)
    assert "permutation" in result.note


def test_across_runs_centres_each_task_and_leaves_out_lone_runs():
    table = curves([5, 4, 1], lengths=[1])
    table[["x", "y"]] += 100 * table[["task"]].to_numpy()
    centred = (table[["x", "y"]] - table.groupby("task")[["x", "y"]].transform("mean"))[:9]
    result = correlate(table, run="run", task="task", runs="separate")
    assert result.estimate == pytest.approx(scipy.stats.spearmanr(centred.x, centred.y).statistic)
    assert (result.n_runs, result.n_units, result.n_dropped) == (9, 8, 1)


def test_values_that_tie_once_centred_get_average_ranks():
    table = pd.DataFrame({"task": [0, 0, 0, 1, 1, 1], "x": [30.1, 30.2, 30.3, 7.1, 7.2, 7.3], "y": [1, 5, 3, 2, 4, 9]})
    expected = scipy.stats.spearmanr([-1, 0, 1] * 2, [-2, 2, 0, -3, -1, 4]).statistic
    assert correlate(table, task="task").estimate == pytest.approx(expected)


@pytest.mark.parametrize("sizes", [[9], [2, 3, 4]])
def test_few_points_get_the_jackknife_for_pearson(sizes):
    def within_tasks(rows):
        return (rows[["x", "y"]] - rows.groupby("task")[["x", "y"]].transform("mean")).corr().iloc[0, 1]

    table = curves(sizes, lengths=[1])
    r, each = within_tasks(table), np.array([within_tasks(table.drop(row)) for row in table.index])
    error = np.sqrt((1 - 1 / np.repeat(sizes, sizes)) @ (each - each.mean()) ** 2) / (1 - r**2)
    expected = np.tanh(scipy.stats.t.interval(0.95, 9 - len(sizes), np.arctanh(r), error))
    result = correlate(table, run="run", task="task", method="pearson", runs="separate")
    assert [result.low, result.high] == pytest.approx(expected)


def test_few_points_get_bonett_and_wrights_interval_for_spearman():
    table = pd.DataFrame({"x": range(10), "y": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]})
    r = 1 - 6 * 10 / (10 * 99)
    z = scipy.stats.norm(np.arctanh(r), np.sqrt((1 + r**2 / 2) / 7))
    result = correlate(table)
    assert [result.low, result.high] == pytest.approx(np.tanh(z.interval(0.95)))
    assert (result.p, result.n_units) == (pytest.approx(2 * z.cdf(0)), 10)


@pytest.mark.parametrize("method", list(REFERENCE))
def test_few_points_that_hang_on_one_value_are_resampled(method):
    result = correlate(pd.DataFrame({"x": [0] * 9 + [1], "y": [1, 0, 3, 2, 5, 4, 7, 6, 9, 8]}), method=method)
    assert "of the resamples" in result.note


@pytest.mark.parametrize("interval", ["percentile", "bca"])
def test_quantile_intervals_agree_with_scipy(interval):
    table = curves([1], lengths=[40]).assign(x=lambda t: np.exp(t.x), y=lambda t: np.exp(t.y / 2))

    def fisher_z(x, y, axis):  # BCa's acceleration depends on the scale, which here is z.
        return np.arctanh(scipy.stats.pearsonr(x, y, axis=axis).statistic)

    expected = scipy.stats.bootstrap(
        (table.x, table.y), fisher_z, paired=True, method=interval, n_resamples=40_000, rng=1
    ).confidence_interval
    result = correlate(table, method="pearson", interval=interval, resamples=40_000, runs="rows")
    assert [result.low, result.high] == pytest.approx(np.tanh(expected), abs=0.015)


def test_all_runs_share_the_draw_of_sentences():
    one = curves([1], lengths=[60])
    copies = pd.concat([one.assign(run=run) for run in range(4)])
    alone, crossed = (correlate(table, run="run", sentence="step") for table in (one, copies))
    assert [crossed.low, crossed.high] == pytest.approx([alone.low, alone.high])
    assert (alone.generalises_over, crossed.generalises_over) == ("new sentences", "new seeds and sentences")
    assert crossed.n_units == 4


def test_a_training_curve_is_flagged_as_too_short():
    step, rng = np.arange(100), np.random.default_rng(0)
    x, y = 1 - np.exp(-step / 30) + 0.02 * rng.normal(size=(2, 100))
    result = correlate(pd.DataFrame({"step": step, "x": x, "y": y}), along="step")
    assert "too short" in result.note
    assert result.generalises_over == "this run"


@pytest.mark.parametrize(
    "roles",
    [{}, {"run": "run", "along": "step"}, {"run": "run", "sentence": "step"}, {"along": "step", "by": "run"}],
)
def test_the_order_and_index_of_rows_do_not_matter(roles):
    table, roles = curves(lengths=[20, 25]).round(1), roles or {"runs": "rows"}
    shuffled = table.sample(frac=1, random_state=1).set_axis([7] * len(table))
    pd.testing.assert_frame_equal(*(stats.correlate(t, x="x", y="y", **roles) for t in (table, shuffled)))


def test_groups_are_independent_and_their_p_values_adjusted():
    table = pd.concat([curves(seed=seed).assign(layer=layer) for seed, layer in enumerate([1, 2, None])])
    result = stats.correlate(table, x="x", y="y", by="layer", runs="rows")
    assert len(result) == 3
    assert result.p_adjusted.tolist() == pytest.approx(scipy.stats.false_discovery_control(result.p))
    assert result.loc[result.layer == 2, "low"].item() == correlate(curves(seed=1), runs="rows").low


def test_published_correlations(shared):
    folder, keys = shared / "published", ["scheme", "layer", "term", "indicator", "run"]
    geometry = pd.read_csv(folder / "geometry.csv.gz").query("decoding == 'beam'")
    table = geometry.merge(stats.read_table(folder / "quality.csv.gz"))
    expected = pd.read_csv(folder / "expected-spearman-bleu.csv").set_index(keys)
    for transform in ("levels", "pairs", "successive"):
        runs = stats.correlate_runs(
            table, x="value", y="bleu", run="run", along="step", by=keys[:-1], transform=transform
        )
        gaps = runs.set_index(keys).estimate - expected[transform]
        assert (gaps.abs() < 1e-3).sum() == len(gaps) == 576
