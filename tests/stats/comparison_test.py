"""Conditions, planning, variance components and adjusted p-values."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from geomjax import stats


def conditions(**seeds):
    rows = [(name, seed) for name, own in seeds.items() for seed in own]
    table = pd.DataFrame(rows, columns=["model", "seed"])
    return table.assign(x=table.seed + np.random.default_rng(0).normal(size=len(table)))


def side(table, name):
    return table.loc[table.model == name].set_index("seed").x


def assert_matches(result, test):
    assert [result.low, result.high, result.p] == pytest.approx([*test.confidence_interval(), test.pvalue])


def compare(table, **options):
    return stats.compare(table, **{"value": "x", "condition": "model", "run": "seed", **options})


def test_shared_seeds_are_paired_by_label():
    table = conditions(a=[0, 1, 2, 3, 9], b=[3, 1, 0, 2])
    result = compare(table).iloc[0]
    assert_matches(result, scipy.stats.ttest_rel(side(table, "b").sort_index(), side(table, "a").iloc[:4]))
    assert (result.paired, result.n_runs, result.n_dropped) == (True, 4, 1)


@pytest.mark.parametrize(
    ("seeds", "options"),
    [([5, 6, 7], {}), ([4, 6, 7], {}), ([0, 1, 2], {"paired": False}), ([0, 1, 2], {"run": None})],
)
def test_otherwise_it_is_welchs_test(seeds, options):
    table = conditions(a=range(5), b=seeds)
    result = compare(table, **options).iloc[0]
    assert_matches(result, scipy.stats.ttest_ind(side(table, "b"), side(table, "a"), equal_var=False))
    assert (result.paired, result.generalises_over) == (False, "new seeds")


def test_each_condition_meets_the_baseline():
    table = conditions(a=range(3), b=range(3), c=range(3))
    result = compare(table, baseline="b")
    assert result[["condition", "baseline"]].to_numpy().tolist() == [["a", "b"], ["c", "b"]]
    assert result.estimate.tolist() == pytest.approx([(side(table, n) - side(table, "b")).mean() for n in "ac"])
    assert result.n_dropped.tolist() == [0, 0]
    with pytest.raises(stats.TableError, match=r"no value 'd'\. It has a, b, c"):
        compare(table, baseline="d")


def test_sampled_tasks_compare_each_tasks_means():
    table = conditions(a=range(9), b=range(10, 16)).assign(task=lambda t: t.seed % 3)
    means = table.groupby(["model", "task"]).x.mean()
    assert_matches(compare(table, task="task", tasks="sampled").iloc[0], scipy.stats.ttest_rel(means.b, means.a))


def test_two_systems_are_paired_by_sentence():
    table = conditions(a=range(20), b=range(20))
    result = compare(table[::-1], run=None, sentence="seed").iloc[0]
    assert_matches(result, scipy.stats.ttest_rel(side(table, "b"), side(table, "a")))
    assert result.generalises_over == "new sentences"


def test_several_rows_for_a_run_and_condition_are_refused():
    table = conditions(a=[0, 0, 1], b=[0, 1])
    with pytest.raises(stats.TableError, match="seed=0, model=a"):
        compare(table)


@pytest.mark.parametrize(("difference", "seeds"), [(0.2, 394), (0.5, 64), (0.8, 26)])
def test_seeds_for_power_are_the_textbook_sample_sizes(difference, seeds):
    result = stats.seeds_needed(pd.DataFrame({"x": [-1, 0, 1]}), value="x", difference=difference).iloc[0]
    assert result.low < result.seeds == seeds < result.high


@pytest.mark.parametrize(("seeds", "plans_for"), [([0, 1, 2], "paired"), ([3, 4, 5], "unpaired")])
def test_planning_follows_the_comparison(seeds, plans_for):
    # The differences have variance 1, and the two sides 1 and 4.
    table = conditions(a=range(3), b=seeds).assign(x=[-1, 0, 1, -2, 0, 2])
    result = stats.seeds_needed(table, value="x", run="seed", condition="model", difference=0.5).iloc[0]
    sides, df = (1, lambda n: n - 1) if plans_for == "paired" else (2, lambda n: 2 * n - 2)

    def power(n):
        return scipy.stats.nct.sf(scipy.stats.t.ppf(0.975, df(n)), df(n), 0.5 / result.sd * (n / sides) ** 0.5)

    assert result.plans_for == f"{plans_for} difference"
    assert result.sd**2 == pytest.approx(1 if plans_for == "paired" else 2.5)
    assert power(result.seeds - 1) < 0.8 <= power(result.seeds)


def test_seeds_for_a_width_are_the_fewest_that_give_it():
    seeds = stats.seeds_needed(pd.DataFrame({"x": [-2, 0, 2]}), value="x", width=1.5).seeds.item()
    fewer, enough = (np.ptp(scipy.stats.t.interval(0.95, n - 1, 0, 2 / n**0.5)) for n in (seeds - 1, seeds))
    assert fewer > 1.5 >= enough


@pytest.mark.parametrize("goal", [{}, {"width": 1, "difference": 1}, {"width": 0}, {"difference": 1, "power": 80}])
def test_a_plan_needs_one_sound_goal(goal):
    with pytest.raises(stats.TableError):
        stats.seeds_needed(pd.DataFrame({"x": [1, 2]}), value="x", **goal)


def tasks_of(sizes):
    task, rng = np.repeat(np.arange(len(sizes)), sizes), np.random.default_rng(0)
    return pd.DataFrame({"task": task, "x": 2 * task + rng.normal(size=len(task))})


def test_balanced_variance_components_follow_from_the_f_ratio():
    table = tasks_of([4, 4, 4])
    anova = scipy.stats.f_oneway(*(x for _, x in table.groupby("task").x))
    ratios = anova.statistic / np.array([1, *scipy.stats.f.ppf([0.975, 0.025], 2, 9)])
    result = stats.variance_components(table, value="x", task="task").iloc[0]
    assert [result.estimate, result.low, result.high] == pytest.approx((ratios - 1) / (ratios + 3))
    assert result.p == pytest.approx(anova.pvalue)
    assert result.seed_variance == pytest.approx(table.groupby("task").x.var().mean())


def test_unbalanced_variances_are_unbiased():
    rng, task, studies = np.random.default_rng(0), np.repeat(range(4), [8, 2, 1, 1]), 400
    x = 4 * rng.normal(size=(studies, 4))[:, task] + rng.normal(size=(studies, 12))
    table = pd.DataFrame({"x": x.ravel(), "task": np.tile(task, studies), "study": np.repeat(range(studies), 12)})
    result = stats.variance_components(table, value="x", task="task", by="study")
    assert result[["task_variance", "seed_variance"]].mean().tolist() == pytest.approx([16, 1], rel=0.12)


@given(st.lists(st.floats(0, 1) | st.just(0.03), min_size=1, max_size=20), st.sampled_from(["bh", "by"]))
def test_adjusted_p_values_equal_scipys(p, method):
    result = stats.adjust_p_values(pd.DataFrame({"p": [np.nan, *p]}), method=method).p_adjusted
    expected = scipy.stats.false_discovery_control(p, method=method)
    assert result.tolist() == pytest.approx([np.nan, *np.atleast_1d(expected)], nan_ok=True)


def test_holm_within_families():
    table = pd.DataFrame({"family": list("abaa"), "p": [0.04, 0.02, 0.01, 0.03]}, index=[3, 3, 0, 1])
    result = stats.adjust_p_values(table, by="family", method="holm")
    assert result.p_adjusted.tolist() == pytest.approx([0.06, 0.02, 0.03, 0.06])
    with pytest.raises(stats.TableError, match="between 0 and 1"):
        stats.adjust_p_values(table.assign(p=5))
