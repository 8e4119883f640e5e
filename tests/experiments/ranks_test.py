"""Pooling by rank, on sums whose truth is known."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats

from geomjax.errors import InputError
from geomjax.experiments.estimates.estimate import make_sums
from geomjax.experiments.estimates.numbering import Numbering
from geomjax.experiments.estimates.over_runs import OverRuns
from geomjax.experiments.estimates.ranks import by_rank


def sums_of(values, weights=1.0, part="head"):
    """From values by layer, part and unit."""
    layer, number, unit = np.indices(np.shape(values)).reshape(3, -1)
    weights = np.broadcast_to(weights, np.shape(values)).ravel()
    rows = {"layer": layer, part: number, "unit": unit, "total": np.ravel(values) * weights, "weight": weights}
    return make_sums(rows, "prompts", is_change=True)


def pooled(sums, numbering=None, variants=("a",)):
    runs = [(f"{variant}{seed}", seed, variant) for variant in variants for seed in range(len(sums) // len(variants))]
    runs = pd.DataFrame(runs, columns=["run", "seed", "variant"]).assign(task="t", step=1)
    return OverRuns(runs, sums, ["same"] * len(sums), numbering).tables()


def planted(effect, trials):
    """Six seeds of 12 heads on 16 prompts, with the effect at a random head. Each trial is a layer."""
    generator = np.random.default_rng(0)
    is_planted = generator.integers(12, size=(6, trials, 1)) == np.arange(12)
    return generator.normal(size=(6, trials, 12, 16)) + effect * is_planted[..., None]


def share_surviving(by_seed):
    """Of trials, in which the next seed's interval lies above zero."""
    reach = scipy.stats.t.ppf(0.975, 5) * by_seed.std(0, ddof=1) * np.sqrt(1 + 1 / 6)
    return np.mean(by_seed.mean(0) > reach)


def first_rank(values):
    return by_rank([sums_of(values)]).sums[0].query("rank == 1")


def strongest(values):
    return np.array([first_rank(seed).groupby("layer")["total"].mean() for seed in values])


def test_noise_does_not_survive_a_change_of_seed_as_it_would_if_ranked_on_the_same_prompts():
    values = planted(0, 600)
    assert share_surviving(values.mean(-1).max(-1)) == pytest.approx(0.64, abs=0.06)
    assert share_surviving(strongest(values)) <= 0.01
    assert strongest(values[:2]).mean() == pytest.approx(0, abs=0.03)


def test_a_real_head_survives_as_it_would_not_by_number():
    values = planted(2, 600)
    by_number, found = values.mean(-1), strongest(values)
    best = by_number.mean(0).argmax(-1)
    assert share_surviving(by_number[:, np.arange(600), best]) <= 0.02
    assert share_surviving(found) >= 0.99
    assert found.mean() == pytest.approx(2, abs=0.02)


@pytest.mark.parametrize(("effect", "surviving"), [(0, 0), (2, 1)])
def test_the_pooled_intervals_have_that_level_and_power(effect, surviving):
    first = pooled(list(map(first_rank, planted(effect, 300)))).variance
    assert (first["next_low"] > 0).mean() == pytest.approx(surviving, abs=0.01)
    assert ((first["low"] < effect) & (first["high"] > effect)).mean() >= 0.93


def test_each_half_is_measured_at_the_rank_that_the_other_chose():
    found = pooled([sums_of([[[5, 1], [2, 4], [0, -3]]])]).by_run
    assert found["value"].tolist() == [(2 + 1) / 2, (5 + 4) / 2, -1.5, 4.5]
    assert found["metric"].tolist() == ["estimate"] * 3 + ["sum"]
    assert found["rank"].tolist() == [1, 2, 3, pd.NA]
    assert [{row.head, row.head_swapped} for row in found.head(3).itertuples()] == [{0, 1}, {0, 1}, {2}]


def test_alternating_kinds_of_prompt_reach_both_halves():
    values = np.array([[np.tile([3, 0], 20), np.tile([0, 1], 20)]])
    assert pooled([sums_of(values)]).by_run["value"].tolist() == [1.5, 0.5, 2]


def test_a_prompt_and_its_mirror_image_do_not_reverse_the_ranks():
    leanings = np.random.default_rng(0).normal(size=(1, 12, 4, 1))
    np.testing.assert_allclose(pooled([sums_of((leanings * [1, -1]).reshape(1, 12, 8))]).by_run["value"], 0, atol=1e-12)


def test_ties_and_unused_experts_do_not_depend_on_their_numbers():
    generator = np.random.default_rng(1)
    values, weights = generator.integers(2, size=(2, 3, 9, 5, 4))
    order = generator.permutation(5)
    first, second = (
        pooled([sums_of(x[:, own], w[:, own], "expert") for x, w in zip(values, weights, strict=True)])
        for own in (np.arange(5), order)
    )
    pd.testing.assert_frame_equal(first.variance, second.variance)
    totals, counts = (values * weights).sum(-1), weights.sum(-1)
    expected = np.divide(totals, counts, out=np.zeros(totals.shape), where=counts > 0).sum(-1)
    np.testing.assert_allclose(first.by_run.query("metric == 'sum'")["value"], expected.ravel())


def test_a_head_that_is_no_number_fails_its_whole_layer():
    values = np.random.default_rng(0).normal(size=(3, 2, 4, 6))
    values[0, 1, 2, 3] = np.nan
    found = pooled([*map(sums_of, values), None]).variance
    assert found.groupby("layer")["n_failed"].agg(set).tolist() == [{1}, {2}]


def test_one_prompt_is_ranked_with_a_note_and_says_nothing_of_the_next_seed():
    values = np.random.default_rng(0).normal(size=(4, 1, 3, 1))
    found = pooled(list(map(sums_of, values))).variance
    np.testing.assert_allclose(found["estimate"][:3], np.sort(values.reshape(4, 3))[:, ::-1].mean(0))
    assert found["next_low"].isna().tolist() == [True, True, True, False]
    assert found["note"].str.contains("ranked on the data that measure it").tolist() == [True, True, True, False]


STARTS = {f"{variant}{seed}": str(seed) for variant in "ab" for seed in range(8)}


def test_conditions_of_one_seed_are_compared_head_by_head():
    generator = np.random.default_rng(0)
    baseline = generator.normal(0, 0.01, (8, 1, 3, 6)) + np.array([[9], [4], [0]])
    changed = baseline + np.array([[-6], [1], [0]])  # The strongest head falls below the second.
    orders = [generator.permutation(3) for _ in range(8)] * 2
    sums = [sums_of(x[:, order]) for x, order in zip([*baseline, *changed], orders, strict=True)]
    np.testing.assert_allclose(pooled(sums, Numbering(starts=STARTS), "ab").paired["estimate"], [-6, 1, 0, -5])
    np.testing.assert_allclose(pooled(sums, Numbering(), "ab").paired["estimate"], [-4, -1, 0, -5], atol=0.02)


def test_conditions_that_merely_differ_show_no_fall_in_the_strongest_head():
    values = np.random.default_rng(0).normal(size=(16, 20, 6, 1)) * np.ones(2)
    first = pooled(list(map(sums_of, values)), Numbering(starts=STARTS), "ab").paired.query("rank == 1")
    assert abs(first["estimate"].mean()) < 0.3  # By the baseline's ranks it would be -1.27.


def test_runs_of_one_start_keep_their_numbers_but_are_not_paired_by_them_with_another():
    values = np.random.default_rng(0).normal(size=(4, 1, 3, 6))
    numbering = Numbering(starts={"a0": "a", "a1": "a", "b0": "b", "b1": "b"}, keeps_numbers=True)
    found = pooled(list(map(sums_of, values)), numbering, "ab")
    own = found.variance.query("variant == 'a'")
    assert own["head"].tolist() == [0, 1, 2, pd.NA]
    np.testing.assert_allclose(own["estimate"][:3], values[:2].mean((0, 1, 3)))
    assert found.paired["metric"].tolist() == ["sum"]


def test_a_key_named_rank_is_refused_beside_heads():
    with pytest.raises(InputError, match="'rank' of their own"):
        pooled([sums_of(np.ones((1, 2, 2))).assign(rank=1)])
