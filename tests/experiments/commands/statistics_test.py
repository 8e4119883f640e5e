"""The commands that print a function of geomjax.stats."""

import io

import numpy as np
import pandas as pd
import pytest

from geomjax import stats
from geomjax.experiments import cli

CURVES = {"run": "seed", "along": "step", "task": "task"}
OF_TASKS = {"value": "bleu", "run": "seed", "along": "step", "by": "task"}
SEEDS = {"value": "bleu", "run": "seed", "by": "step"}


@pytest.fixture
def table():
    index = pd.MultiIndex.from_product([["deu", "rus"], range(3), range(8)], names=["task", "seed", "step"])
    return pd.DataFrame(np.random.default_rng(0).random((48, 2)), index, ["cosine", "bleu"]).reset_index()


@pytest.fixture
def geomjax(table, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("table.csv", sep=";", decimal=",", index=False)

    def geomjax(*arguments):
        status = cli.run(arguments)
        return status, *capsys.readouterr()

    return geomjax


def assert_prints(outcome, expected):
    status, out, err = outcome
    assert status == 0, err
    printed, wanted = (pd.read_csv(io.StringIO(text)) for text in (out, expected.to_csv(index=False)))
    pd.testing.assert_frame_equal(printed, wanted)


@pytest.mark.parametrize(
    ("command", "function", "options"),
    [
        ("correlate", stats.correlate, {"x": "cosine", "y": "bleu", "runs": "rows"}),
        ("correlate", stats.correlate, {"x": "cosine", "y": "bleu", **CURVES, "transform": "pairs"}),
        ("correlate", stats.correlate, {"x": "cosine", "y": "bleu", **CURVES, "tasks": "sampled"}),
        (
            "mean",
            stats.mean_interval,
            {"value": "bleu", "weight": "cosine", "interval": "bca", "seed": 3, "runs": "rows"},
        ),
        ("compare", stats.compare, {**SEEDS, "condition": "task", "baseline": "rus", "paired": False}),
        ("variance", stats.variance_components, {**SEEDS, "task": "task", "confidence": 0.9}),
        ("seeds", stats.seeds_needed, {**SEEDS, "condition": "task", "difference": 0.1}),
        ("trajectories", stats.compare_trajectories, {"value": "cosine", **CURVES}),
        ("trajectories --distances", stats.warping_distances, {"value": "cosine", **CURVES}),
        ("time", stats.time_to_reach, {**OF_TASKS, "threshold": 0.8, "direction": "rising"}),
        ("time --each_run", stats.arrival_times, {**OF_TASKS, "threshold": 0.2, "direction": "falling"}),
        ("map", stats.map_curves, OF_TASKS),
        ("adjust", stats.adjust_p_values, {"p": "cosine", "method": "holm"}),
    ],
)
def test_commands_print_what_the_library_returns(geomjax, table, command, function, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert_prints(geomjax(*command.split(), "--table=table.csv", *flags), function(table, **options))


def test_the_commands_for_pairs(geomjax, table):
    pairs = stats.warping_distances(table, value="cosine", **CURVES).drop(columns=["note", "n_failed"])
    pairs.to_csv("pairs.csv", index=False)
    named = {"value": "distance", "first": "run_a", "second": "run_b"}
    flags = ["--table=pairs.csv", *(f"--{name}={value}" for name, value in named.items())]
    expected = stats.compare_pairs(pairs, task=["task_a", "task_b"], closer="lower", **named)
    assert_prints(geomjax("closer", *flags, "--task=task_a,task_b", "--closer=lower"), expected)
    expected = stats.map_pairs(pairs, task=["task_a", "task_b"], closer="lower", **named)
    assert_prints(geomjax("map", *flags, "--task=task_a,task_b", "--closer=lower"), expected)
    expected = stats.map_pairs(pairs[pairs.task_b == "deu"], closer="lower", **named)
    assert_prints(geomjax("map", *flags, "--where=task_b=deu", "--closer=lower"), expected)
    assert "--along does not apply" in geomjax("map", *flags, "--closer=lower", "--along=step")[2]
    expected = stats.pair_interval(pairs[pairs.task_b == "deu"], **named)
    assert_prints(geomjax("pairs", *flags, "--where=task_b=deu"), expected)


def test_join_matches_by_label_and_where_selects(geomjax, table):
    table.drop(columns="bleu").to_csv("geometry.csv", index=False)
    table.drop(columns="cosine")[:0:-1].to_parquet("quality.parquet")
    table.loc[0, "bleu"] = np.nan
    flags = "--x=cosine --y=bleu --run=seed --along=step --by=task --where=seed=0,2.0"
    expected = stats.correlate(table[table.seed != 1], x="cosine", y="bleu", run="seed", along="step", by="task")
    assert expected.n_dropped.tolist() == [1, 0]
    assert_prints(geomjax("correlate", "--table=geometry.csv", "--join=quality.parquet", *flags.split()), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--x=cosine --y=bleu", "--table is missing"),
        ("--table=table.csv --x=cosine", "--y is missing"),
        ("--table=nothing.csv --x=cosine --y=bleu", "no such file"),
        ("--table=table.csv --x=cosine --y=blue", "Did you mean 'bleu'?"),
        ("--table=table.csv --x=cosine --y=bleu --run=seed --along=step", "differ in 'task'"),
        ("--table=table.csv --x=cosine --y=bleu --where=task=fra", "It has deu, rus"),
        ("--table=table.csv --x=cosine --y=bleu --where=task", "has no value"),
        ("--table=table.csv --x=cosine --y=chrf --join=scores.csv", "several rows for one step"),
    ],
)
def test_a_mistake_gets_one_message(geomjax, tmp_path, flags, message):
    (tmp_path / "scores.csv").write_text("step,chrf\n1,2\n1,3\n")
    status, out, err = geomjax("correlate", *flags.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("command", "function", "arguments"),
    [
        ("own_run", stats.own_run_test, {"x": "cosine", "y": "bleu", **CURVES}),
        ("own-run", stats.own_run_test, {"x": "cosine", "y": "bleu", **CURVES, "runs": "shared"}),
        ("mean", stats.mean_interval, {**SEEDS, "task": "task", "runs": "shared", "bounds": (0, 1)}),
        ("compare", stats.compare, {**SEEDS, "condition": "task", "margin": 0.5}),
        ("iqm", stats.interquartile_mean, {**SEEDS, "task": "task"}),
        ("improvement", stats.probability_of_improvement, {**SEEDS, "condition": "task"}),
        ("variance", stats.crossed_variance, {"value": "bleu", "factors": ("seed", "step")}),
    ],
)
def test_the_summaries_of_a_seed_study(geomjax, table, command, function, arguments):
    typed = [f"--{name}={','.join(map(str, v)) if isinstance(v, tuple) else v}" for name, v in arguments.items()]
    assert_prints(geomjax(command, "--table=table.csv", *typed), function(table, **arguments))


def test_bounds_are_two_numbers(geomjax):
    status, _, err = geomjax("mean", "--table=table.csv", "--value=bleu", "--bounds=0-1")
    assert (status, "Write it like --bounds=0,1" in err) == (2, True)


def test_rounding_is_never_a_finding_without_a_word(geomjax, table):
    """The cosine of an embedding with itself is 1, whatever its last digits do."""
    terms = {"input": 1 - 1e-9 * table.bleu, "attention": 1 - 1e-3 * table.bleu}
    labels = {"run": table.task + table.seed.astype(str), "decoding": "beam", "scheme": "sublayer", "layer": 0}
    geometry = pd.concat(table.assign(**labels, term=term, indicator="cosine", value=terms[term]) for term in terms)
    geometry.to_csv("geometry.csv", index=False)
    roles = {"x": "value", "y": "bleu", "run": "run", "along": "step", "by": "term"}

    _, out, _ = geomjax("correlate", "--table=geometry.csv", *(f"--{name}={role}" for name, role in roles.items()))
    printed = pd.read_csv(io.StringIO(out), index_col="term")
    assert printed.estimate["attention"] == pytest.approx(-1, abs=0.02)
    assert np.isnan(printed.estimate["input"])
    assert "constant" in printed.note["input"]

    estimates = stats.correlate(geometry, **roles).set_index("term").estimate
    assert estimates.isna().to_dict() == {"attention": False, "input": True}
