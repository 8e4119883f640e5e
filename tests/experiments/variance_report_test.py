"""The variance report of any table, and its test for outlying runs."""

import html
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import geomjax
from geomjax import stats
from geomjax.experiments import cli
from geomjax.stats.outliers import outlying
from tests import page_checks

pytestmark = pytest.mark.slow

TASKS = ["<b>$x^$", "plain"]


@pytest.fixture
def table():
    """Seed 7 of the plain task never learns, and seed 0 of the other stops early."""
    index = pd.MultiIndex.from_product([TASKS, range(10), [100, 200, 300]], names=["task", "run", "step"])
    rows = index.to_frame(index=False).query("not (task != 'plain' and run == 0 and step == 300)")
    curve = rows.step / 400 + 0.1 * (rows.task == "plain") + np.random.default_rng(0).normal(0, 0.02, len(rows))
    return rows.assign(accuracy=curve.mask((rows.task == "plain") & (rows.run == 7), 0.25))


def text_of(page):
    return html.unescape(page.read_text())


def words_of(page):
    return " ".join(page_checks.text_of(page.read_text()).split())


def test_the_tables_and_the_page(table, tmp_path):
    page = geomjax.variance_report(table, value="accuracy", out=tmp_path, difference=0.02)
    variance = pd.read_csv(tmp_path / "variance.csv")
    assert list(variance)[:3] == ["task", "step", "estimate"]
    for row in variance.itertuples():
        values = table.loc[(table.task == row.task) & (table.step == row.step), "accuracy"]
        n, sd = len(values), values.std()
        assert (row.low, row.high) == pytest.approx(scipy.stats.ttest_1samp(values, 0).confidence_interval())
        assert row.next_high == pytest.approx(values.mean() + scipy.stats.t.ppf(0.975, n - 1) * sd * np.sqrt(1 + 1 / n))

    last = table.query("step == 300")
    plans = stats.seeds_needed(last, value="accuracy", run="run", by="task", difference=0.02)
    assert pd.read_csv(tmp_path / "seeds_needed.csv")["seeds"].tolist() == plans["seeds"].tolist()
    shares = pd.read_csv(tmp_path / "shares.csv").set_index("factor")["share"]
    assert shares["task"] == pytest.approx(
        stats.variance_components(last, value="accuracy", task="task").estimate.item(), abs=0.02
    )
    assert pd.read_csv(tmp_path / "outliers.csv")[["task", "run"]].values.tolist() == [["plain", 7]]

    assert "<b>$x" not in page.read_text()
    for words in ("Yes: run 7", "0.25</span> for plain", "for lack of a last value", "shared or separate"):
        assert words in text_of(page)
    assert "surviv" not in text_of(page)
    assert {path.name for path in (tmp_path / "figures").glob("*.pdf")} == {
        "curves.pdf",
        "each-run.pdf",
        "seeds.pdf",
        "map.pdf",
        "runs.pdf",
    }


def test_a_threshold_counts_every_run(table, tmp_path):
    table.loc[(table.task == "plain") & (table.run == 2) & (table.step > 100), "accuracy"] = np.nan
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = ["--value=accuracy", "--run=run", "--task=task", "--threshold=0.68", "--paper", f"--out={tmp_path}"]
    assert cli.run(["report", f"--table={tmp_path / 't.csv'}", *flags]) == 0
    medians = pd.read_csv(tmp_path / "time_to_reach.csv").set_index("task")
    counts = ["estimate", "low", "n_reached", "n_censored", "n_failed", "n_runs"]
    assert medians.loc["plain", counts].tolist() == [300, 200, 8, 1, 1, 10]
    assert pd.read_csv(tmp_path / "arrivals.csv").query("outcome != 'reached'").run.tolist() == [0, 2, 7]
    said = "When does plain rise to 0.68? Half the runs by step 300 300 [200, ∞] the median; 8 of 10 runs get there"
    assert said in words_of(tmp_path / "report.html")


def test_a_run_that_dips_and_recovers_is_named(tmp_path):
    table = pd.MultiIndex.from_product([range(8), range(20)], names=["run", "step"]).to_frame(index=False)
    table["v"] = np.random.default_rng(0).normal(size=160) - 15 * ((table.run == 5) & (table.step == 9))
    text = words_of(geomjax.variance_report(table, value="v", out=tmp_path))
    assert "Yes: run 5 an outlier, furthest off at 9" in text
    assert "end apart from the others? No" in text
    assert pd.read_csv(tmp_path / "map.csv").query("outlier").run.tolist() == [5]


def test_the_command_loads_no_jax_and_replaces_only_its_own_files(table, tmp_path):
    table.rename(columns={"run": "seed", "task": "layer"}).to_csv(tmp_path / "t.csv", index=False)
    flags = [
        "report",
        f"--table={tmp_path / 't.csv'}",
        "--value=accuracy",
        "--run=seed",
        "--by=layer",
        f"--out={tmp_path}",
    ]
    script = "import sys, geomjax.experiments.cli as c; sys.exit(c.run(sys.argv[1:]) or 'jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *flags], check=True)
    assert set(pd.read_csv(tmp_path / "shares.csv")["factor"]) == {"step", "seed", "seed by step"}
    assert cli.run([*flags, "--where=step=300", "--bounds=0,1"]) == 0
    assert pd.read_csv(tmp_path / "variance.csv")["next_high"].max() == 1
    assert not any((tmp_path / name).exists() for name in ("shares.csv", "figures/curves.pdf"))
    assert (tmp_path / "t.csv").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.query("run == 1"), "a single run gives no interval"),
        (lambda t: t.assign(accuracy=0.0), "the spread is unknown"),
        (lambda t: t.query("step == 100 and task == 'plain'")[["run", "accuracy"]], "within a series is the seed's"),
        (lambda t: t.assign(accuracy=t.accuracy.mask(t.task == "plain")), "the mean of 9 runs"),
    ],
)
def test_thin_tables_get_a_page(table, tmp_path, change, words):
    page = text_of(geomjax.variance_report(change(table), value="accuracy", out=tmp_path))
    assert words in page
    assert " nan" not in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": None}, "they differ in 'task'"),
        ({"value": "acuracy"}, "Did you mean 'accuracy'"),
        ({"along": "epoch"}, "no column 'epoch'"),
        ({"difference": 0}, "positive number"),
        ({"direction": "rising"}, "Give the threshold too"),
        ({"threshold": 0.5, "along": None, "by": "step"}, "a threshold needs curves"),
    ],
)
def test_mistakes_are_named(table, tmp_path, options, message):
    with pytest.raises(stats.TableError, match=message):
        geomjax.variance_report(table, **{"value": "accuracy"} | options, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_flags_of_the_two_kinds_of_report_do_not_mix(stored_study, capsys):
    assert cli.run(["report", f"--study={stored_study}", "--value=bleu"]) == 2
    assert "--value is for a report on a table" in capsys.readouterr().err
    assert cli.run(["report", f"--table={stored_study}/quality.csv", "--value=bleu", f"--out={stored_study}"]) == 2
    assert "holds other results" in capsys.readouterr().err


@pytest.mark.parametrize("n", [3, 5, 7, 10, 32])
def test_the_level_of_the_outlier_test(n):
    assert np.mean([bool(outlying(values, 0.05)) for values in np.random.default_rng(n).normal(size=(2000, n))]) <= 0.06


def test_two_failed_runs_do_not_hide_each_other():
    studies = np.random.default_rng(0).normal(size=(200, 12)) - 10 * (np.arange(12) < 2)
    assert np.mean([sorted(outlying(values, 0.05)) == [0, 1] for values in studies]) > 0.95


def test_labels_that_look_alike_are_refused(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("task,seed,bleu\nde,0,1\nde,1,2\nDE,2,4\n")
    flags = [f"--table={tmp_path / 't.csv'}", "--value=bleu", "--run=seed", "--task=task", f"--out={tmp_path / 'out'}"]
    assert cli.run(["report", *flags]) == 2
    assert "--lookalikes" in capsys.readouterr().err


def test_runs_that_share_no_step_are_refused(tmp_path):
    table = pd.DataFrame({"run": range(5), "step": range(900, 1400, 100), "v": [0.9, 0.91, 0.89, 0.905, 0.5]})
    with pytest.raises(stats.TableError, match="no step is shared by half of the runs"):
        geomjax.variance_report(table, value="v", out=tmp_path)


@pytest.mark.parametrize(
    ("values", "words"),
    [([1.0] * 8 + [0.02], "the others tie"), ([0.9, 0.91, 0.89, 0.905, 0.895, 0.9, 0.902, 0.1, 0.12], "and 1 more")],
)
def test_failed_runs_among_few_get_no_all_clear(values, words, tmp_path):
    text = text_of(geomjax.variance_report(pd.DataFrame({"run": range(9), "v": values}), value="v", out=tmp_path))
    assert words in text
    assert "No run lies further" not in text


def layered(**formulas):
    """Eight runs of three layers. A formula gives a term's value from the run's number."""
    index = pd.MultiIndex.from_product([range(8), [1, 2, 3], formulas], names=["run", "layer", "term"])
    table = index.to_frame(index=False)
    values = [formulas[term](run, layer) for run, layer, term in index]
    return table.assign(share=values + np.random.default_rng(0).normal(0, 0.01, len(table)))


def test_that_the_input_leads_at_layer_zero_is_no_finding(tmp_path):
    table = layered(input=lambda run, layer: 1 / layer + 0.01 * run, bias=lambda run, layer: 0)
    geomjax.variance_report(table.assign(layer=table.layer - 1), value="share", by=["layer", "term"], out=tmp_path)
    assert set(pd.read_csv(tmp_path / "findings.csv")["layer"]) == {1, 2}


def test_the_highest_term_holds_only_where_its_lead_does_in_the_next_seed(tmp_path):
    leads = {1: lambda run: 0.3, 2: lambda run: 0.3 - 0.4 * (run == 0), 3: lambda run: 0.04 + 0.6 * (run % 2)}
    table = layered(a=lambda run, layer: 0.2 + leads[layer](run), b=lambda run, layer: 0.2, c=lambda run, layer: 0)
    page = geomjax.variance_report(table, value="share", by=["layer", "term"], out=tmp_path, paper=True)
    findings = pd.read_csv(tmp_path / "findings.csv").set_index("layer").sort_index()
    assert findings["holds"].tolist() == ["Yes", "No", "Too few runs to tell"]
    assert findings["n_agreeing"].tolist() == [8, 7, 8]
    wide = table.query("layer == 1").pivot(index="run", columns="term", values="share")
    lead = wide.a - wide.b
    expected = lead.mean() - scipy.stats.t.ppf(0.975, 7) * lead.std() * np.sqrt(1 + 1 / 8)
    assert (findings.at[1, "quantity"], findings.at[1, "next_low"]) == ("lead over b", pytest.approx(expected))
    text = words_of(page)
    assert re.findall(r"For layer (\d): will a have the highest share in the next seed\? (\w+)", text) == [
        ("1", "Yes"),
        ("2", "No"),
    ]
    drawn = pd.read_csv(tmp_path / "paper/figures/seeds.csv").query("mark == 'mean'")
    assert drawn.groupby("line")["layer"].agg(list).to_dict() == {term: [1, 2, 3] for term in "abc"}


def test_no_seeds_are_planned_for_a_difference_that_is_lost_in_the_noise(tmp_path):
    table = layered(large=lambda run, layer: 0.5, nothing=lambda run, layer: 0.05 * (-1) ** run)
    geomjax.variance_report(table, value="share", by=["layer", "term"], out=tmp_path)
    plans = pd.read_csv(tmp_path / "seeds_needed.csv")
    assert (set(plans["term"]), len(plans)) == ({"large"}, 9)
    assert plans["seeds"].max() < 400


def test_the_shares_that_stand_together_are_of_one_result(table, tmp_path):
    table = pd.concat([table.assign(v=table.accuracy + k * table.run / 50, k=k) for k in range(3)])
    text = words_of(
        geomjax.variance_report(table.query("task == 'plain' and run != 7"), value="v", by="k", out=tmp_path)
    )
    *shown, k = map(int, re.search(r"(\d+)% step, (\d+)% seed, (\d+)% seed by step of k (\d)", text).groups())
    assert sum(shown) == 100
    assert shown == pytest.approx(100 * pd.read_csv(tmp_path / "shares.csv").query(f"k == {k}")["share"], abs=1)
