"""Whatever the input, a result is a proper interval or has a stated reason, and a mistake has one message."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from geomjax import stats

pytestmark = pytest.mark.filterwarnings("error")

CURVES = {"x": "x", "y": "y", "run": "run", "along": "step"}


@st.composite
def awkward_tables(draw):
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    cells = draw(st.sampled_from([[0.1], [0, 1], [0.1, 0.2, 0.3, np.nan], [np.nan], [*range(30), np.inf]]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    rows = [
        (task, run, step, step % 3, step % 2, *rng.choice(cells, 3))
        for task, size in enumerate(sizes)
        for run in range(size)
        for step in range(draw(st.sampled_from([1, 2, 4, 12])))
    ]
    return pd.DataFrame(rows, columns=["task", "run", "step", "sentence", "side", "x", "y", "z"])


def assert_explained(result):
    for row in result.itertuples():
        assert row.low < row.high or (np.isnan(row.low) and np.isnan(row.high) and row.note)
        assert 0 <= row.p <= 1 or row.note
        assert np.isfinite(row.estimate) or (np.isnan(row.low) and row.note)


@settings(max_examples=20)
@given(
    awkward_tables(),
    st.sampled_from(["t", "percentile", "bca"]),
    st.sampled_from(["fixed", "sampled"]),
    st.sampled_from(["spearman", "pearson"]),
    st.sampled_from([None, "z"]),
    st.sampled_from([None, "separate"]),
)
def test_no_silent_gap_no_zero_width_and_no_crash(table, interval, tasks, method, partial, runs):
    options = {"task": "task", "run": "run", "interval": interval, "tasks": tasks, "resamples": 100, "runs": runs}
    pair = {"x": "x", "y": "y", "method": method, "partial": partial}
    for roles in ({"along": "step"}, {"sentence": "step"}, {"along": "step", "sentence": "sentence"}):
        assert_explained(stats.correlate(table, **pair, **roles, **options))
        assert_explained(stats.mean_interval(table, value="x", weight=partial, **roles, **options))
    first = table[table.step < 2]
    assert_explained(stats.correlate(first, **pair, by="step", **options | {"runs": "separate"}))
    assert_explained(stats.correlate(table, **pair, interval=interval, resamples=100, runs="rows"))
    assert_explained(stats.variance_components(first, value="x", task="task", run="run", by="step", runs="separate"))
    plan = stats.seeds_needed(first, value="x", task="task", run="run", by="step", width=1)
    assert (plan.seeds.notna() | (plan.note != "")).all()
    test = stats.compare_trajectories(table, value="x", task="task", run="run", along="step").iloc[0]
    assert 0 < test.p <= 1 or test.note
    if table.side.nunique() == 2:
        for paired in (None, True, False):
            assert_explained(stats.compare(first, value="x", condition="side", paired=paired, **options))
            sides = {"condition": "side", "sentence": "sentence", "paired": paired}
            assert_explained(stats.compare(table[table.step < 6], value="x", **sides, **options))


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    run, step = np.divmod(np.arange(30), 10)
    return pd.DataFrame({"run": run, "step": step, "x": rng.normal(size=30), "y": rng.normal(size=30)})


def test_a_constant_run_is_left_out_and_counted(table):
    table.loc[table.run == 1, "x"] = 0.3
    result = stats.correlate(table, **CURVES).iloc[0]
    assert (result.n_runs, result.n_dropped, result.note) == (2, 10, "1 of 3 runs left out: x is constant")


def test_rounding_error_in_equal_steps_is_not_ranked(table):
    result = stats.correlate(table.assign(x=0.1 * table.step), **CURVES, transform="successive").iloc[0]
    assert np.isnan(result.estimate)
    assert "equal steps" in result.note


def test_runs_that_tie_give_no_interval(table):
    result = stats.correlate(table.assign(y=table.x), **CURVES).iloc[0]
    assert np.isnan([result.low, result.high, result.p]).all()
    assert "spread is unknown" in result.note


def test_missing_values_and_exact_repeats_are_dropped_and_counted(table):
    expected = stats.correlate(table[3:], **CURVES).iloc[0]
    table.loc[0, "x"], table.loc[1, "y"], table.loc[2, "step"] = np.nan, np.inf, np.nan
    result = stats.correlate(pd.concat([table, table[-4:]]), **CURVES).iloc[0]
    assert (result.low, result.n_dropped) == (expected.low, 7)


def test_a_forgotten_grouping_column_is_named(table):
    layers = pd.concat([table.assign(layer=1), table.assign(layer=2, x=-table.x)])
    with pytest.raises(stats.TableError, match=r"run=0, step=0, and they differ in 'x', 'layer'"):
        stats.correlate(layers, **CURVES)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"along": "Stepp"}, "no column 'Stepp'. Did you mean 'step'"),
        ({"by": ["nothing"]}, "Its columns are 'run', 'step'"),
        ({"by": "step"}, "cannot also vary"),
        ({"method": "kendall"}, "spearman, pearson"),
        ({"along": None, "transform": "pairs"}, "needs the order"),
        ({"tasks": "sampled"}, "Name their column"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"resamples": 1}, "from 100 to"),
        ({"seed": -1}, "0 or more"),
        ({"x": "word"}, "data row 1 has 'high'"),
        ({"by": "note"}, "a column 'note' of its own"),
    ],
)
def test_mistakes_are_named(table, change, message):
    with pytest.raises(stats.TableError, match=message):
        stats.correlate(table.assign(word="high", note="a"), **{**CURVES, **change})


def test_labels_that_look_alike_are_refused(table):
    with pytest.raises(stats.TableError, match="both 'RUS' and 'rus'"):
        stats.correlate(table.assign(run=table.run.map({0: "rus", 1: "RUS", 2: "deu"})), **CURVES)


@pytest.mark.parametrize("roles", [{}, {"task": "task"}])
def test_a_forgotten_run_column_is_refused(table, roles):
    table["task"] = table.run // 2
    assert len(stats.correlate(table, x="x", y="y", by="step", **roles)) == 10
    with pytest.raises(stats.TableError, match="share a value of 'run'"):
        stats.correlate(table, x="x", y="y", **roles)


def test_an_empty_table_is_refused(table):
    with pytest.raises(stats.TableError, match="no rows"):
        stats.correlate(table[:0], **CURVES)


def test_nullable_and_categorical_columns(table):
    typed = table.convert_dtypes().astype({"run": pd.CategoricalDtype([2, 1, 0, 9])})
    pd.testing.assert_frame_equal(stats.correlate(typed, **CURVES), stats.correlate(table, **CURVES))
