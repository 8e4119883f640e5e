import numpy as np
import scipy.stats

from geomjax.experiments.reports.kit import allowing_for_pick, any_above


def share_of_yes(effect):
    estimates = np.random.default_rng(0).normal(size=(1000, 12)) + effect * np.eye(12)[0]
    studies = [[{"estimate": x, "low": x - 1.96, "high": x + 1.96} for x in study] for study in estimates]
    return np.mean([any_above(rows, [0] * 12, "windows").startswith("Yes") for rows in studies])


def test_the_best_of_twelve_is_seldom_a_yes_by_chance_and_a_real_effect_is_found():
    assert share_of_yes(0) < 0.04  # Each against its own interval, it would be 0.26.
    assert share_of_yes(4) > 0.8


def test_the_interval_of_the_strongest_of_many_holds_with_few_units():
    values = np.random.default_rng(0).normal(size=(1000, 144, 8))
    means, errors = values.mean(-1), scipy.stats.sem(values, -1)
    picks = np.arange(1000), np.abs(means / errors).argmax(-1)
    halves = scipy.stats.t.ppf(0.975, 7) * errors[picks]
    rows = [
        {"estimate": x, "low": x - h, "high": x + h, "n_units": 8} for x, h in zip(means[picks], halves, strict=True)
    ]

    def coverage(rows):
        return np.mean([row["low"] <= 0 <= row["high"] for row in rows])

    assert coverage(rows) < 0.01
    assert 0.93 < coverage([allowing_for_pick(row, 144) for row in rows]) < 0.97


def test_a_picked_interval_keeps_to_its_bounds():
    row = allowing_for_pick({"estimate": 0.9, "low": 0.8, "high": 1.0}, 10, (0, 1))
    assert row["high"] == 1
    np.testing.assert_allclose(row["low"], 0.9 - 0.1 * 2.807034 / 1.959964, rtol=1e-6)
