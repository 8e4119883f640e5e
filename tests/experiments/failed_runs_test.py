"""Failed runs, and runs that are behind, in the reports and in our own tables."""

import html
import io
import json
import tarfile

import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats

import geomjax
from geomjax import stats
from geomjax.experiments import cli
from geomjax.experiments.analyses.translation.report.study import read_study
from geomjax.experiments.analyses.translation.report.variants import compare_variants
from geomjax.experiments.estimates.estimate import make_sums
from geomjax.experiments.estimates.over_runs import OverRuns
from geomjax.experiments.reports import variance
from tests.experiments import own_task_test
from tests.tiny_study import ROOT

INPUTS = ROOT / "tests/fixtures/inputs"


def report(out, *flags):
    assert cli.run(["report", *flags, f"--out={out}"]) == 0
    return html.unescape((out / "report.html").read_text())


def test_the_command_withholds_its_test_unless_told_to_drop_failed_runs(capsys):
    flags = [f"--table={INPUTS}/diverged-seeds/losses.csv", "--value=loss", "--run=seed", "--condition=model"]
    for more, has_p in (([], False), (["--drop_failed"], True)):
        assert cli.run(["compare", *flags, *more]) == 0
        result = pd.read_csv(io.StringIO(capsys.readouterr().out)).iloc[0]
        assert (result.n_failed, pd.notna(result.p)) == (2, has_p)


def test_a_report_does_not_fall_back_to_the_step_before_most_runs_failed(tmp_path):
    index = pd.MultiIndex.from_product([["a", "b"], range(5), [1, 2, 3]], names=["variant", "seed", "step"])
    table = index.to_frame(index=False).assign(run=lambda t: t.variant + t.seed.astype(str))
    table["v"] = 10 * (table.variant == "b") + np.random.default_rng(0).normal(size=len(table))
    failing = table.run.isin(["b0", "b1", "b2"])
    table = table.assign(v=table.v.mask(failing & (table.step == 2))).loc[
        ~failing | (table.step < 3)
    ]  # Their logs end.
    page = html.unescape(geomjax.variance_report(table, value="v", out=tmp_path).read_text())

    results = pd.read_csv(tmp_path / "variance.csv").query("variant == 'b'")
    assert (results.n_failed.tolist(), results.next_low.notna().tolist()) == ([0, 3, 3], [True, False, False])
    paired = pd.read_csv(tmp_path / "paired.csv").iloc[0]
    wide = table.query("step == 3").pivot(index="seed", columns="variant", values="v")
    assert (paired.step, paired.n_failed, paired.estimate) == (3, 3, pytest.approx((wide.b - wide.a).mean()))
    assert np.isnan(paired.p)
    assert "3 of 5 runs failed (b0 by step 2, b1 by step 2, b2 by step 2), a rate of 60% [15%, 95%]" in page
    assert "in the next seed too" not in page


def test_tasks_are_compared_at_one_step(tmp_path):
    path = INPUTS / "runs-behind/scores.csv"
    page = report(tmp_path, f"--table={path}", "--value=bleu", "--run=seed", "--task=model")
    assert pd.read_csv(tmp_path / "overall.csv").estimate.item() == pytest.approx(
        pd.read_csv(path).query("step == 300").bleu.mean()
    )
    assert pd.read_csv(tmp_path / "shares.csv").set_index("factor").share["task"] < 0.5
    assert "compared at step 300" in page


@pytest.mark.parametrize(
    ("folder", "flags", "expected"),
    [
        ("curve-lists", "--table=scores.json --value=ys --run=seed --along=xs", [3000, 73, 65.55, 80.45]),
        ("trainer-text-log", "--table=*/valid.log --value=bleu", [3000, 21, 18.52, 23.48]),
        ("harness-results", "--table=*/*.json --value=results.piqa.acc,none", [2000, 0.63, 0.605, 0.655]),
    ],
)
def test_a_command_takes_curves_at_their_last_step(folder, flags, expected, monkeypatch, capsys):
    monkeypatch.chdir(INPUTS / folder)
    assert cli.run(["mean", *flags.split()]) == 0
    (result,) = pd.read_csv(io.StringIO(capsys.readouterr().out)).itertuples()
    assert [result[-1], result.estimate, result.low, result.high] == pytest.approx(expected, rel=5e-4)


def test_commands_compare_runs_that_are_behind_at_one_step(capsys):
    path = INPUTS / "runs-behind/scores.csv"
    table = pd.read_csv(path)
    last, curve = (table.query(f"step {when} 300").groupby("model").bleu.mean() for when in ("==", "<="))
    for flags, expected in (
        ("mean --along=step --by=model", last.tolist()),
        ("mean --along=step --by=model --over_steps", curve.tolist()),
        ("compare --condition=model", [last["ours"] - last["baseline"]]),
    ):
        assert cli.run([*flags.split(), f"--table={path}", "--value=bleu", "--run=seed"]) == 0
        assert pd.read_csv(io.StringIO(capsys.readouterr().out)).estimate.tolist() == pytest.approx(expected)


def test_td_mpc2s_methods_are_compared_on_the_tasks_that_both_have(shared, capsys):
    table = f"--table={shared}/data/seeds/tdmpc2/results.tar.gz/{{method}}/{{task}}.csv"
    flags = "--value=reward --run=seed --task=task --by=method --where=method=dreamerv3,sac --where=step=4000000"
    assert cli.run(["mean", table, *flags.split()]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).estimate.round().tolist() == [257, 221]


@pytest.mark.slow
def test_the_report_on_td_mpc2_takes_every_task_at_one_step(shared, tmp_path):
    path = shared / "data/seeds/tdmpc2/results.tar.gz"
    flags = "--value=reward --run=seed --task=task --along=step --where=method=dreamerv3"
    assert "compared at step 3,800,000" in report(tmp_path, f"--table={path}/{{method}}/{{task}}.csv", *flags.split())
    with tarfile.open(path) as archive:
        tables = [pd.read_csv(archive.extractfile(name)) for name in archive.getnames() if "dreamerv3/" in name]
    means = [
        np.nanmean([np.interp(3.8e6, run.step, run.reward, right=np.nan) for _, run in table.groupby("seed")])
        for table in tables
        if "reward" in table
    ]
    assert pd.read_csv(tmp_path / "overall.csv").estimate.item() == pytest.approx(np.mean(means))


@pytest.mark.slow
def test_the_report_on_polypythias_finds_its_two_outlying_seeds(shared, tmp_path):
    path = shared / "data/seeds/polypythias/training_maps.tsv"
    report(tmp_path, f"--table={path}", "--value=score", "--run=seed", "--along=step")
    expected = scipy.stats.ttest_1samp(pd.read_csv(path, sep="\t").query("step == 143000").score, 0)
    last = pd.read_csv(tmp_path / "variance.csv").iloc[-1]
    assert (last.low, last.high) == pytest.approx(expected.confidence_interval())
    assert set(pd.read_csv(tmp_path / "outliers.csv").run) == {3, 4}


@pytest.mark.slow
def test_the_report_on_dreamerv2_averages_its_twenty_tasks(shared, tmp_path):
    path = shared / "data/seeds/dreamerv2/dmc-vision-dreamerv2.json.gz"
    report(tmp_path, f"--table={path}", "--value=ys", "--run=seed", "--along=xs", "--task=task")
    runs = pd.read_json(path).loc[lambda rows: rows.task.str.startswith("dmc_")]
    expected = scipy.stats.ttest_1samp(runs.ys.str[-1].groupby(runs.seed).mean(), 0)
    overall = pd.read_csv(tmp_path / "overall.csv").iloc[0]
    assert (overall.low, overall.high) == pytest.approx(expected.confidence_interval())


def test_curves_logged_at_different_steps_end_together():
    table = stats.read_table(sorted((INPUTS / "unaligned-steps").glob("*.csv")))
    last = variance.spread_of(table, "Value", "run", None, "Step", []).final_intervals.iloc[0]
    by_hand = [72 + 18 * 965 / 980, 70 + 24 * 1015 / 1080, 92]
    assert (last.step, last.n_runs) == (2975, 3)
    assert (last.low, last.high) == pytest.approx(scipy.stats.ttest_1samp(by_hand, 0).confidence_interval())


def test_an_analysis_counts_the_runs_that_gave_no_result():
    runs = pd.DataFrame({"task": "t", "variant": list("aaaabbbb"), "seed": [0, 1, 2, 3] * 2, "step": 5})
    runs["run"] = runs.variant + runs.seed.astype(str)
    totals = np.random.default_rng(0).normal(size=(8, 6))
    totals[6, 0] = np.nan
    sums = [make_sums({"unit": range(6), "total": own, "weight": 1}, "texts") for own in totals]
    found = OverRuns(runs, [*sums[:7], None], ["same"] * 7 + [None]).tables()
    assert found.variance.n_failed.tolist() == [0, 2]
    assert found.variance.estimate.tolist() == pytest.approx([totals[:4].mean(), totals[4:6].mean()])
    assert found.variance.next_low.notna().tolist() == [True, False]
    assert "b2, b3" in found.variance.note.iloc[1]
    assert found.paired.n_failed.item() == 2
    assert found.paired.p.isna().all()


@pytest.fixture
def older_study(tmp_path):
    """As an earlier release stored it: a diverged run's rows simply stop."""
    index = pd.MultiIndex.from_product([["none", "attention"], range(5), [10, 20]], names=["variant", "seed", "step"])
    table = index.to_frame(index=False).assign(task="t", run=lambda t: t.variant + t.seed.astype(str))
    table["loss"] = 3 - (table.variant != "none") + np.random.default_rng(0).normal(0, 0.01, len(table))
    for name in ("training", "quality"):
        table.query("not (run == 'attention1' and step == 20)").to_csv(tmp_path / f"{name}.csv", index=False)
    manifest = {"format_version": 1, "versions": {}, "flags": {"condition": ["x=1,2"]}, "diverged": {"attention1": 14}}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return tmp_path


@pytest.mark.parametrize("flags", [["--where=step=20"], ["--along=step"]])
def test_an_older_study_shows_its_diverged_runs(older_study, capsys, flags):
    table = f"--table={older_study}/training.csv"
    assert cli.run(["mean", table, "--value=loss", "--run=seed", "--by=variant", *flags]) == 0
    assert pd.read_csv(io.StringIO(capsys.readouterr().out)).n_failed.tolist() == [1, 0]


@pytest.mark.parametrize("drop_failed", [False, True])
def test_a_studys_variant_does_not_win_by_its_survivors(older_study, drop_failed):
    answer = compare_variants(read_study(older_study, None, drop_failed=drop_failed))
    difference = answer.tables["variant_differences"].iloc[0]
    assert (difference.n_failed, difference.estimate) == (1, pytest.approx(-1, abs=0.03))
    assert pd.notna(difference.p) == ("in the next seed too" in answer.answers[0].verdict) == drop_failed
    assert "1 run failed" in answer.answers[0].meaning


@pytest.mark.slow
def test_a_group_that_diverges_whole_is_in_the_log_to_the_end(tmp_path):
    options = {"optimiser": optax.sgd, "conditions": {"learning_rate": [1e-2, 1e30]}, "runs_at_once": 3}
    for _ in range(2):  # Resuming neither loses those rows nor doubles them.
        own_task_test.train(tmp_path, **options)
        log = pd.read_csv(tmp_path / "training.csv")
        result = stats.mean_interval(log.query("step == 40"), value="loss", run="run", by="variant")
        assert (result.n_runs.tolist(), result.n_failed.tolist()) == ([3, 0], [0, 3])
        assert not log.duplicated(["run", "step"]).any()
