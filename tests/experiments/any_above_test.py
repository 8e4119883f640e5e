import numpy as np

from geomjax.experiments.reports.kit import any_above


def share_of_yes(effect):
    estimates = np.random.default_rng(0).normal(size=(1000, 12)) + effect * np.eye(12)[0]
    studies = [[{"estimate": x, "low": x - 1.96, "high": x + 1.96} for x in study] for study in estimates]
    return np.mean([any_above(rows, [0] * 12, "windows").startswith("Yes") for rows in studies])


def test_the_best_of_twelve_is_seldom_a_yes_by_chance_and_a_real_effect_is_found():
    assert share_of_yes(0) < 0.04  # Each against its own interval, it would be 0.26.
    assert share_of_yes(4) > 0.8
