"""A quick version of benchmarks/calibration.py, with the targets widened by its own sampling error."""

import pytest

from benchmarks import calibration

CASES = {case.name: case for case in calibration.CASES}


@pytest.mark.parametrize(
    ("name", "studies"),
    [
        ("runs: 3 of 15 to 60 checkpoints", 500),
        ("fixed tasks: 3, 1, 1, 1 runs", 500),
        ("sampled tasks: 3 of 3 runs", 500),
        ("one run: 100 checkpoints, autocorrelation 0.7", 200),
        ("one run: 100 checkpoints, autocorrelation 0.95", 200),
        ("across runs: 8, heavy tails", 300),
        ("across runs: 8, Spearman", 500),
        ("across runs: 4 fixed tasks of 5", 200),
        ("sentences: 50, weighted mean", 200),
        ("crossed: mean, 3 runs, both matter", 500),
        ("conditions: unpaired, 3 and 6 seeds, unequal spread", 300),
        ("variance: share, 3, 1, 1, 1 runs", 500),
        ("variance: task variance, 2, 3, 8 runs", 500),
        ("test: across 6 runs, Pearson", 300),
        ("test: trajectories, 3 tasks of 3 runs", 300),
    ],
)
def test_designs_meet_their_targets(name, studies):
    outcome = calibration.measure(CASES[name], studies, with_scipy=False)
    assert outcome.meets(CASES[name], slack=2 * (0.05 * 0.95 / studies) ** 0.5), outcome


def test_the_benchmark_notices_intervals_that_are_too_narrow():
    outcome = calibration.measure(CASES["runs: 3, percentile"], 100)
    assert outcome.rate < 0.88
    assert outcome.scipy < 0.7
