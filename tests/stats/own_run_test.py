import itertools

import numpy as np
import pandas as pd
import pytest

from benchmarks import own_run as simulation
from benchmarks.own_run import KINDS, Design
from geomjax import stats

ROLES = {"x": "x", "y": "y", "run": "seed", "along": "step", "task": "task", "runs": "separate"}


def study(design, link=0.7, series=1, kind=KINDS[0]):
    return simulation.study(np.random.default_rng(0), Design(*design), link, kind, series)


def by_the_book(x, y, carried_over=0.5):
    """[seeds, steps] each -> [steps], in plain loops."""
    scaled = []
    for values in (x, y):
        d = values - values.mean(axis=0)
        d = d[:, 1:] - carried_over * d[:, :-1]
        n = d.shape[1]
        reach = max(3, n // 20)
        spread = [np.sqrt(np.mean([np.sum(d[:, u] ** 2) for u in range(n) if abs(u - t) <= reach])) for t in range(n)]
        scaled.append(d / spread)
    return np.sum(scaled[0] * scaled[1], axis=0)


def arrays(table):
    return (table.pivot(index="seed", columns="step", values=name).to_numpy() for name in "xy")


@pytest.mark.parametrize("steps", [5, 20, 100])
def test_estimate_and_p_equal_those_of_every_pairing(steps):
    table = study((1, 5, steps), link=0.4)
    x, y = arrays(table)
    null = np.array([by_the_book(x, y[list(order)]).mean() for order in itertools.permutations(range(5))])
    result = stats.own_run_test(table.sample(frac=1, random_state=0), **ROLES).iloc[0]
    assert result.estimate == pytest.approx(null[0])
    assert result.p == result.p_family == pytest.approx(np.mean(np.abs(null) >= abs(null[0]) - 1e-12))
    assert (result.method, result.generalises_over, result.n_runs) == ("permutation", "new seeds", 5)


def test_few_seeds_flip_the_signs_of_blocks():
    table = study((1, 3, 28), link=0.6)
    blocks = by_the_book(*arrays(table), carried_over=1).reshape(9, 3).sum(axis=1) / 27
    null = np.array(list(itertools.product([1, -1], repeat=9))) @ blocks
    result = stats.own_run_test(table, **ROLES).iloc[0]
    assert result.estimate == pytest.approx(blocks.sum())
    assert result.p == pytest.approx(np.mean(np.abs(null) >= abs(blocks.sum()) - 1e-12))
    assert (result.method, result.generalises_over) == ("sign flips", "these runs")


@pytest.mark.parametrize("design", [(1, 5, 20), (3, 4, 15), (1, 3, 60)])
def test_the_interval_excludes_zero_just_when_p_is_small(design):
    results = stats.own_run_test(study(design, series=60), **ROLES, by="series", confidence=0.8)
    assert 0 < sum(results.p <= 0.2) < 60
    assert ((results.low > 0) | (results.high < 0)).tolist() == (results.p <= 0.2).tolist()
    assert ((results.low < results.estimate) & (results.estimate < results.high)).all()
    assert (results.p_family >= results.p).all()
    assert ((results.family_low > 0) | (results.family_high < 0)).tolist() == (results.p_family <= 0.2).tolist()


def test_the_family_interval_holds_the_strongest_link_and_its_own_interval_does_not():
    rng, picks = np.random.default_rng(0), []
    for number in range(60):
        table = simulation.study(rng, Design(3, 3, 12), 0, series=16)
        results = stats.own_run_test(table, **ROLES, by="series", seed=number)
        picks.append(results.loc[results.estimate.abs().idxmax()])
    picks = pd.DataFrame(picks)
    assert ((picks.low <= 0) & (picks.high >= 0)).mean() < 0.7
    assert ((picks.family_low <= 0) & (picks.family_high >= 0)).mean() >= 0.9


@pytest.mark.parametrize(("design", "kind"), [((3, 3, 12), "lasting offsets"), ((1, 3, 60), "random walks")])
def test_false_alarms_are_rare(design, kind):
    assert simulation.outcomes(Design(*design), 0, kind, 150, series=8)["any_found"].mean() <= 0.09


def test_a_planted_link_is_found_as_often_as_detectable_says():
    outcomes = simulation.outcomes(Design(4, 3, 20), 0.6, KINDS[0], 60)
    assert outcomes.estimate.mean() == pytest.approx(outcomes.detectable.median(), abs=0.03)
    assert 0.65 < outcomes.found.mean() < 0.95
    assert (outcomes.family_low > 0).tolist() == outcomes.found.tolist()


def test_a_curve_that_all_seeds_share_changes_nothing():
    table = study((2, 4, 20))
    bent = table.assign(x=3 * table.x + np.sin(table.step) * (1 + table.task), y=table.y - table.step**2)
    pd.testing.assert_frame_equal(stats.own_run_test(bent, **ROLES), stats.own_run_test(table, **ROLES))


def test_runs_are_cut_to_shared_steps_and_lone_runs_are_left_out():
    table = study((3, 5, 20))
    ragged = table.query("(task < 2 or seed == 0) and not (task == 0 and seed == 1 and step > 14)")
    result = stats.own_run_test(ragged, **ROLES).iloc[0]
    whole = table.query("task == 1 or (task == 0 and step <= 14)")
    assert result.estimate == pytest.approx(stats.own_run_test(whole, **ROLES).estimate.item())
    assert (result.n_runs, result.n_tasks, result.n_dropped) == (10, 2, len(ragged) - len(whole))
    assert "1 of 3 tasks left out: a single run" in result.note


def test_groups_with_different_runs_are_one_family():
    table = study((2, 5, 30), link=1, series=3).query(
        "not (series == 1 and seed == 0) and not (series == 2 and seed > 1)"
    )
    results = stats.own_run_test(table, **ROLES, by="series")
    assert results.method.tolist() == ["permutation", "permutation", "sign flips"]
    assert (results.p_family <= 0.05).tolist() == [True, False, False]


def test_shared_runs_are_permuted_together():
    one = study((1, 5, 20), link=0.5)
    copies = pd.concat([one.assign(task=task) for task in range(6)])
    alone, shared = stats.own_run_test(one, **ROLES), stats.own_run_test(copies, **ROLES | {"runs": None})
    assert (shared.p.item(), shared.n_runs.item()) == (alone.p.item(), 5)
    assert stats.own_run_test(copies, **ROLES).p.item() < alone.p.item() / 10


@pytest.mark.parametrize("seeds", [2, 5])
def test_the_difficulty_of_sentences_is_no_link(seeds):
    rng = np.random.default_rng(0)
    difficulty, luck, noise = rng.normal(size=300), *rng.normal(size=(2, seeds, 300))
    table = pd.DataFrame(np.indices(luck.shape).reshape(2, -1).T, columns=["seed", "sentence"])
    table = table.assign(y=(difficulty + luck).ravel(), hard=(difficulty + noise).ravel(), own=(luck + noise).ravel())
    hard, own = (
        stats.own_run_test(table, x=x, y="y", run="seed", sentence="sentence").iloc[0] for x in ("hard", "own")
    )
    assert table.hard.corr(table.y) > 0.4
    assert hard.low < 0 < hard.high
    assert own.p < 0.01
    assert own.low < 0.5**0.5 < own.high


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda t: t.query("seed == 0"), "a single run has no other seed"),
        (lambda t: t.query("step < 2"), "share fewer than 3 points"),
        (lambda t: t.assign(x=t.step / 10), "x is the same in every run"),
        (lambda t: t.assign(y=0.0), "y is the same in every run"),
        (lambda t: t.assign(x=t.seed + t.step / 10), "differ only by a constant"),
        (lambda t: t.assign(x=np.nan), "no row has all the values"),
    ],
)
def test_nothing_to_test_gives_a_reason(change, note):
    result = stats.own_run_test(change(study((1, 3, 30))), **ROLES).iloc[0]
    assert result[["estimate", "low", "p", "p_family", "detectable"]].isna().all()
    assert note in result.note


def test_a_design_that_can_find_nothing_says_so():
    result = stats.own_run_test(study((1, 3, 8), link=1), **ROLES).iloc[0]
    assert "too few runs to tell: p cannot go below 0.12" in result.note
    assert result[["low", "high", "detectable"]].isna().all()


def test_steps_at_which_all_runs_tie_do_not_dilute_the_link():
    table = study((1, 5, 60))
    table = table.assign(x=table.y, y=table.y.where(table.step < 30, 100))
    assert stats.own_run_test(table, **ROLES).estimate.item() > 0.85


def test_it_needs_checkpoints_or_sentences():
    with pytest.raises(stats.TableError, match="either `along`"):
        stats.own_run_test(study((1, 3, 8)), x="x", y="y", run="seed")


def test_the_published_tables_have_one_series_that_follows_its_own_run(shared):
    geometry, quality = (pd.read_csv(shared / f"published/{name}.csv.gz") for name in ("geometry", "quality"))
    table, series = geometry.query("decoding == 'beam'").merge(quality), ["scheme", "layer", "term", "indicator"]
    results = stats.own_run_test(table, x="value", y="bleu", run="run", along="step", task="task", by=series)
    (found,) = results.query("p_family <= 0.05").itertuples()
    assert (found.scheme, found.layer, found.term, found.indicator) == ("sublayer", 6, "bias", "cosine")
    assert found.estimate == pytest.approx(-0.13, abs=0.005)


def test_columns_that_never_vary_at_the_same_point_give_a_reason():
    table = study((1, 3, 20))
    swings = table.seed * (-1) ** table.step
    table = table.assign(x=swings.where(table.step < 10, 0), y=swings.where(table.step >= 10, 0))
    result = stats.own_run_test(table, x="x", y="y", run="seed", sentence="step").iloc[0]
    assert np.isnan(result.p_family)
    assert "never differ between runs at one point" in result.note
