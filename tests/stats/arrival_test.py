import numpy as np
import pandas as pd
import pytest
import scipy.stats

from benchmarks import arrival as benchmark
from benchmarks.seeds import measure, read_hans
from geomjax import stats

ENDS = ["estimate", "low", "high"]


def curves(times, ends=None):
    """A checkpoint every 100 steps. Each run jumps from 0.1 to 1 at its time."""
    rows = [
        (seed, step, 1.0 if step >= time else 0.1)
        for seed, (time, end) in enumerate(zip(times, ends or [1000] * len(times), strict=True))
        for step in range(100, end + 1, 100)
    ]
    return pd.DataFrame(rows, columns=["seed", "step", "score"])


def median(table, **options):
    return stats.time_to_reach(table, **{"value": "score", "threshold": 0.95} | options).iloc[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_median_is_scipys_kaplan_meier(seed):
    rng = np.random.default_rng(seed)
    times, ends = 100 * rng.integers(2, 12, 15), 100 * rng.integers(3, 12, 15)
    waiting = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(np.minimum(times, ends), times > ends)).sf
    result = median(curves(times, list(ends)).sample(frac=1, random_state=0))
    assert result["estimate"] == waiting.quantiles[waiting.probabilities <= 0.5 + 1e-9].min(initial=np.inf)
    assert result[["n_reached", "n_censored", "n_runs"]].tolist() == [sum(times <= ends), sum(times > ends), 15]
    assert result["low"] <= result["estimate"] <= result["high"]


@pytest.mark.parametrize("n", [6, 9, 17])
def test_the_interval_is_scipys_with_its_lower_end_a_checkpoint_earlier(n):
    times = 100 * np.random.default_rng(n).permutation(np.arange(2, n + 2))
    low, high = scipy.stats.quantile_test(times).confidence_interval()
    assert median(curves(times, [2000] * n))[["low", "high"]].tolist() == [low - 100, high]


def test_what_the_data_cannot_bound_is_infinite():
    few = median(curves([200, 300, 400, 500, 600]))
    assert few[ENDS].tolist() == [400, 0, np.inf]
    assert "it takes 6 runs" in few["note"]
    assert median(curves([200, 300, 400, 500, 600]), confidence=0.9)[ENDS].tolist() == [400, 100, 600]
    late = median(curves([300, 400, 500, 600, 700, 2000, 2000, 2000]))
    assert late[ENDS].tolist() == [600, 200, np.inf]
    assert "not yet arrived: seed 5, seed 6, seed 7" in late["note"]
    assert median(curves([2000] * 8), direction="rising")[ENDS].tolist() == [np.inf, 1000, np.inf]


def test_a_run_that_fails_first_never_arrives_and_one_that_fails_later_has():
    table = curves([200, 300, 400, 900, 900, 900, 500])
    table.loc[
        (table["seed"].between(3, 5) & (table["step"] > 100)) | ((table["seed"] == 0) & (table["step"] > 500)), "score"
    ] = np.nan
    result = median(table)
    assert result[["estimate", "n_reached", "n_failed", "n_runs"]].tolist() == [500, 4, 4, 7]  # Censored, it is 300.
    assert "survivors" not in result["note"]
    runs = stats.arrival_times(table, value="score", threshold=0.95)
    assert runs["outcome"].tolist() == ["reached"] * 3 + ["failed"] * 3 + ["reached"]
    assert runs.loc[0, ["time", "after", "last"]].tolist() == [200, 100, 500]


def test_falling_values_and_doubtful_directions():
    table = curves([200, 300, 400, 500, 600, 700])
    falling = median(table.assign(score=-table["score"]), threshold=-0.95)
    assert falling[[*ENDS, "direction"]].tolist() == [*median(table)[ENDS], "falling"]
    with pytest.raises(stats.TableError, match="--direction=rising"):
        median(table, threshold=0.05)
    at_once = median(table.rename(columns={"score": "test_accuracy"}), value="test_accuracy", threshold=0.05)
    assert at_once[ENDS].tolist() == [100, 0, 100]
    assert "there already at the first checkpoint" in at_once["note"]
    with pytest.raises(stats.TableError, match="threshold must be a number"):
        median(table, threshold=np.nan)


def test_a_run_that_falls_back_is_named():
    table = curves([200, 300])
    table.loc[len(table) - 1, "score"] = 0.5
    assert "fell back later: seed 1" in median(table)["note"]


@pytest.mark.parametrize(
    ("sd", "n", "options"), [(0.4, 6, {"every": 50}), (0.05, 8, {"every": 500}), (0.4, 12, {"ragged": True})]
)
def test_simulated_coverage(sd, n, options):
    assert measure("", benchmark.coverage(benchmark.lognormal(sd), n, **options), 300) >= 0.93


def test_coverage_with_the_spread_of_hans(shared):
    assert measure("", benchmark.coverage(benchmark.like_hans(read_hans(shared / "data/seeds")), 9), 300) >= 0.93


def test_a_float32_at_the_threshold_has_arrived():
    log = pd.DataFrame({"seed": 0, "step": [100, 200, 300], "score": np.float32([0.5, 0.95, 0.99])})
    assert stats.time_to_reach(log, value="score", threshold=0.95)["estimate"].item() == 200
