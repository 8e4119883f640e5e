"""One model's accuracy near 0 or 1, where a plain t interval is far too short on the side away from the bound."""

import numpy as np
import pytest
import scipy.stats

from geomjax.experiments.estimates.estimate import estimate, estimate_statistic, make_sums


def coverage(low, high, n, accuracy):
    """Exact, over every count of right answers that gets an interval: all but 0 and n."""
    chance = scipy.stats.binom.pmf(np.arange(1, n), n, accuracy)
    return chance @ ((low <= accuracy) & (accuracy <= high)) / chance.sum()


@pytest.mark.parametrize("n", [20, 100])
def test_the_interval_of_an_accuracy_holds_near_either_bound_and_is_about_as_wide_as_the_exact_one(n):
    right, unit = np.indices((n, n))[:, 1:].reshape(2, -1)
    sums = make_sums({"right": right, "unit": unit, "total": unit < right, "weight": 1}, "questions", bounds=(0, 1))
    low, high = estimate(sums).loc[:, ["low", "high"]].to_numpy().T
    accuracies = 1 - np.linspace(1, 8, 29) / n
    assert min(coverage(low, high, n, one) for one in (*accuracies, *(1 - accuracies))) > 0.93
    exact = [scipy.stats.binomtest(k, n).proportion_ci() for k in range(1, n)]
    assert np.mean(high - low) < 1.15 * np.mean([one.high - one.low for one in exact])


def test_a_statistic_of_several_sums_gets_the_same():
    counts = np.stack([np.arange(100) > 0, np.ones(100)], 1)
    found = estimate_statistic(lambda sums: sums[:, 0] / sums[:, 1], counts, ["sentence"], bounds=(0, 1))
    assert found["low"] == pytest.approx(scipy.stats.binomtest(99, 100).proportion_ci().low, abs=0.02)  # t gives 0.97.
