import numpy as np
import pandas as pd
import pytest
import scipy.signal
import scipy.stats
from sacrebleu.metrics import BLEU

from geomjax import stats
from geomjax.stats import autocorrelation, designs


def scores(sizes=(4,), sentences=25):
    rng = np.random.default_rng(0)
    task = np.repeat(np.arange(len(sizes)), sizes)
    run, sentence = np.divmod(np.arange(len(task) * sentences), sentences)
    x = rng.normal(size=len(task))[run] + rng.normal(size=sentences)[sentence] + rng.normal(size=len(run))
    return pd.DataFrame({"task": task[run], "run": run, "sentence": sentence, "x": x, "n": 1 + sentence})


def ends(result):
    return result[["low", "high"]].iloc[0].tolist()


@pytest.mark.parametrize("roles", [{}, {"sentence": "sentence"}, {"run": "sentence"}])
def test_a_mean_gets_students_interval(roles):
    table = scores([1])
    expected = scipy.stats.ttest_1samp(table.x, 0)
    result = stats.mean_interval(table, value="x", **roles)
    assert ends(result) == pytest.approx(list(expected.confidence_interval()))
    assert result.p.item() == pytest.approx(expected.pvalue)


def test_a_weighted_mean_has_scipys_bootstrap_error():
    table = scores([1])
    error = scipy.stats.bootstrap(
        (table.x, table.n), lambda x, n, axis: np.average(x, axis, n), paired=True, method="basic", rng=0
    ).standard_error
    expected = scipy.stats.t.interval(0.95, 24, np.average(table.x, weights=table.n), error * (25 / 24) ** 0.5)
    result = stats.mean_interval(table, value="x", weight="n", sentence="sentence", resamples=10_000)
    assert ends(result) == pytest.approx(list(expected), abs=0.02)


def test_the_crossed_interval_follows_from_the_two_way_analysis_of_variance():
    table = scores()
    x = table.x.to_numpy().reshape(4, 25)
    noise = np.sum((x - x.mean(0) - x.mean(1, keepdims=True) + x.mean()) ** 2) / (3 * 24)
    variances = [x.mean(1).var(ddof=1) / 4, (x.mean(0).var(ddof=1) - noise / 4) / 25]
    half_width = np.sqrt(scipy.stats.t.ppf(0.975, [3, 24]) ** 2 @ variances)
    result = stats.mean_interval(table, value="x", run="run", sentence="sentence")
    assert ends(result) == pytest.approx([x.mean() - half_width, x.mean() + half_width])
    drawn = stats.bootstrap(table, statistic=stats.FromSums(lambda x: x / 25, ["x"]), run="run", sentence="sentence")
    assert ends(drawn) == pytest.approx(ends(result), abs=0.02)


@pytest.mark.parametrize(("interval", "tolerance"), [("t", 1e-9), ("percentile", 0.01), ("bca", 0.01)])
def test_at_level_p_the_interval_touches_zero(interval, tolerance):
    table = scores()
    table["x"] += 0.8 - table.x.mean()
    options = {"value": "x", "run": "run", "sentence": "sentence", "interval": interval, "resamples": 20_000}
    p = stats.mean_interval(table, **options).p.item()
    assert stats.mean_interval(table, confidence=1 - p, **options).low.item() == pytest.approx(0, abs=tolerance)


def test_bca_over_fixed_tasks_agrees_with_scipy():
    rng = np.random.default_rng(0)
    a, b = rng.exponential(size=12) ** 2, 5 + rng.exponential(size=30)
    expected = scipy.stats.bootstrap(
        (a, b), lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2, n_resamples=100_000, rng=0
    )
    table = pd.DataFrame({"task": [0] * 12 + [1] * 30, "x": [*a, *b]})
    result = stats.mean_interval(table, value="x", task="task", interval="bca", resamples=100_000)
    assert ends(result) == pytest.approx(list(expected.confidence_interval), abs=0.15 * expected.standard_error)


@pytest.mark.parametrize(
    "roles",
    [
        {"run": "run"},
        {"run": "run", "task": "task"},
        {"run": "run", "task": "task", "tasks": "sampled"},
        {"run": "run", "sentence": "sentence"},
        {"along": "sentence", "by": "task"},
    ],
)
def test_a_users_function_sees_the_same_resamples_as_the_mean(roles):
    """The function groups by label, so it is right only if a unit that is drawn twice counts twice."""
    table = scores([1] if "along" in roles else [2, 3, 2], sentences=12)
    keys = [roles[role] for role in ("task", "run", "sentence") if role in roles]

    def nested_mean(rows):
        means = rows.groupby(keys).x.mean() if keys else rows.x
        return means.groupby("task").mean().mean() if "task" in keys else means.mean()

    options = {"interval": "percentile", "resamples": 100, **roles}
    result = stats.bootstrap(table, statistic=nested_mean, **options)
    assert ends(result) == pytest.approx(ends(stats.mean_interval(table, value="x", **options)))


def test_a_users_function_gets_welchs_interval_over_fixed_tasks():
    table = scores([4, 6], sentences=1)
    expected = scipy.stats.ttest_ind(table.x[:4], table.x[4:], equal_var=False).confidence_interval()

    def difference(rows):
        x, first = rows.x.to_numpy(), rows.task.to_numpy() == 0
        return x[first].mean() - x[~first].mean()

    result = stats.bootstrap(table, statistic=difference, task="task", resamples=1000)
    assert ends(result) == pytest.approx(list(expected), abs=0.05 * np.ptp(expected))


def test_shuffling_does_not_change_the_result_of_a_users_function():
    table = scores([1])
    results = (stats.bootstrap(rows, statistic=lambda t: t.x.median(), resamples=100) for rows in (table, table[::-1]))
    pd.testing.assert_frame_equal(*results)


def test_bleu_from_its_counts():
    rng, bleu = np.random.default_rng(0), BLEU()
    references = [" ".join(rng.choice(list("abc"), 12)) for _ in range(40)]
    hypotheses = [" ".join(rng.choice(list("abc"), 10)) for _ in range(40)]
    each = [bleu.corpus_score([h], [[r]]) for h, r in zip(hypotheses, references, strict=True)]
    table = pd.DataFrame([[s.sys_len, s.ref_len, *s.counts, *s.totals] for s in each]).rename(columns=str)

    def from_counts(length, reference_length, *counts):
        precision = np.exp(np.log(np.divide(counts[:4], counts[4:])).mean(axis=0))
        return 100 * precision * np.exp(np.minimum(0, 1 - reference_length / length))

    result = stats.bootstrap(table, statistic=stats.FromSums(from_counts, list(table))).iloc[0]
    assert result.estimate == pytest.approx(bleu.corpus_score(hypotheses, [references]).score)
    assert result.low < result.estimate < result.high


@pytest.mark.parametrize(
    ("statistic", "message"),
    [("x", "mean_interval"), (lambda t: t.x, "one number"), (stats.FromSums(np.sum, ["x"]), "elementwise")],
)
def test_a_wrong_statistic_is_refused(statistic, message):
    with pytest.raises(stats.TableError, match=message):
        stats.bootstrap(scores(), statistic=statistic)


def test_negative_weights_are_refused():
    with pytest.raises(stats.TableError, match="negative"):
        stats.mean_interval(scores(), value="n", weight="x")


def test_blocks_are_circular_runs_of_neighbours():
    counts = designs.Units(12, block=4).draw(np.random.default_rng(0), 5000)
    assert (counts.sum(axis=1) == 12).all()
    assert counts.mean(axis=0) == pytest.approx(np.ones(12), abs=0.05)
    # Three blocks, each holding two points that lie d apart with probability (4 - d) / 12.
    expected = [3 * (max(4 - min(d, 12 - d), 0) / 12 - 1 / 9) for d in range(12)]
    assert np.cov(counts.T)[0] == pytest.approx(expected, abs=0.05)


def test_memory_of_an_autoregressive_series():
    n, phi = 100_000, 0.7
    series = scipy.signal.lfilter([1], [1, -phi], np.random.default_rng(0).normal(size=n))
    assert autocorrelation.politis_white(series) == pytest.approx(
        (6 * n * (phi / (1 - phi**2)) ** 2) ** (1 / 3), rel=0.1
    )
    assert autocorrelation.independent_points(series) == pytest.approx(n * (1 - phi) / (1 + phi), rel=0.1)
