import numpy as np
import pandas as pd
import pytest
import scipy.stats

from geomjax.experiments.estimates.differences import against_baseline, every_pair, paired_differences
from geomjax.experiments.estimates.estimate import estimate_statistic


def test_every_pair_at_every_step_is_one_family_of_paired_t_tests():
    variants = ["value", "none", "gated"]
    scores = np.random.default_rng(0).normal(size=(2, 3, 5)) + np.arange(3)[:, None]
    index = pd.MultiIndex.from_product([[10, 20], variants, range(5)], names=["step", "variant", "seed"])
    table = pd.DataFrame({"value": scores.ravel()}, index).reset_index().sample(frac=1, random_state=0)
    found = paired_differences(table, every_pair(variants), by=["step"])

    tests = [scipy.stats.ttest_rel(step[b], step[a]) for step in scores for a, b in [(0, 1), (0, 2), (1, 2)]]
    np.testing.assert_allclose(found[["low", "high"]], [test.confidence_interval() for test in tests])
    np.testing.assert_allclose(found.p, [test.pvalue for test in tests])
    rising = found.sort_values("p")
    np.testing.assert_allclose(rising.p_adjusted, (rising.p * np.arange(6, 0, -1)).cummax().clip(upper=1))
    assert against_baseline(variants) == [("none", "value"), ("none", "gated")]


@pytest.mark.parametrize("axis", ["row", "sentence"])
def test_a_statistic_of_sums_that_is_a_mean_gets_students_interval(axis):
    values = np.random.default_rng(0).normal(size=50)
    found = estimate_statistic(lambda sums: sums[:, 0] / sums[:, 1], np.c_[values, np.ones(50)], [axis])
    low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval()
    assert found["estimate"] == pytest.approx(values.mean())
    assert found["high"] - found["low"] == pytest.approx(high - low, rel=0.05)  # It is resampled 2,000 times.
