"""Analyses over sets of runs, and the Python calls for them."""

import dataclasses
import gc
import html
import json
import pathlib
import re
import weakref

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import geomjax
from geomjax import stats
from geomjax.checkpoints import references
from geomjax.errors import InputError
from geomjax.experiments.analyses import driver
from geomjax.experiments.analyses.library import Runs
from geomjax.experiments.estimates.estimate import make_sums
from geomjax.experiments.estimates.over_runs import OverRuns
from geomjax.experiments.reports.kit import style, write_page
from tests.experiments import every_analysis
from tests.experiments.every_analysis import ANALYSES, change_weights, contents, run
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

# Keys that by_run.csv renames, since it has such columns of its own.
RENAMED = {"evaluation": "task", "score": "metric", "labels": "condition"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)


@pytest.fixture
def drawing(monkeypatch):
    monkeypatch.setattr(driver, "write_page", write_page)
    monkeypatch.setattr(style, "DPI", 30)


def page():
    return html.unescape(pathlib.Path("out/report.html").read_text())


@pytest.mark.usefixtures("drawing")  # So that each kind of page is checked, for one model and for several.
@pytest.mark.parametrize("command", [command for command in ANALYSES if command not in ("lens", "similarity")])
def test_each_runs_numbers_are_those_of_that_run_alone(command):
    assert run(command, "--run=all") == run(command, "--out=alone") == 0
    by_run, variance = pd.read_csv("out/by_run.csv"), pd.read_csv("out/variance.csv")
    assert (list(by_run)[:4], list(by_run)[-2:]) == (["task", "run", "seed", "step"], ["metric", "value"])
    assert (
        " ".join(list(variance)[-10:])
        == "estimate low high next_low next_high seed_sd n_runs generalises_over note n_failed"
    )
    assert variance["n_runs"].max() == 2
    assert command != "probe" or "with shuffled labels" in page()
    assert variance["generalises_over"].str.startswith("new seeds and ").any()

    own = by_run.loc[by_run["run"] == ANALYSES[command][1]].iloc[:, 4:].drop(columns="variant", errors="ignore")
    if command == "heads":  # Its ranks are no one head's values, but they add up to those of all.
        alone = pd.read_csv("alone/heads.csv").groupby(["method", "layer"])["estimate"].sum()
        for rows in (own.dropna(subset="rank"), own.query("metric == 'sum'")):
            np.testing.assert_allclose(rows.groupby(["method", "layer"])["value"].sum(), alone, atol=1e-9)
        own = own.query("table == 'score'")
    if command == "ablate":  # Likewise, and its tables have a row for each metric.
        for name, rows in own.loc[~own["metric"].str.endswith("_sum")].groupby("table"):
            alone = pd.read_csv(f"alone/{name}.csv").groupby("metric")["estimate"].sum()
            np.testing.assert_allclose(rows.groupby("metric")["value"].sum(), alone, atol=1e-9)
        own = own.iloc[:0]
    for (name, metric), rows in own.groupby(["table", "metric"]):
        alone = pd.read_csv(f"alone/{name}.csv")
        rows = rows.drop(columns=["table", "metric"]).rename(columns={**RENAMED, "value": "over_runs"})
        keys = [key for key in rows if key in alone and rows[key].notna().any()]
        sides = [side.astype(dict.fromkeys(keys, object)) for side in (rows, alone)]
        both = pd.merge(*sides, on=keys) if keys else pd.merge(*sides, how="cross")
        assert len(both) == len(rows), name
        np.testing.assert_allclose(both["over_runs"], both[metric], rtol=1e-9, atol=1e-12, err_msg=name)
    for path in pathlib.Path("alone").glob("*.csv"):
        (nested,) = pathlib.Path("out/runs", ANALYSES[command][1]).glob(f"step-*/{path.name}")
        alone = pd.read_csv(path).drop(columns="model", errors="ignore")
        pd.testing.assert_frame_equal(pd.read_csv(nested)[list(alone)], alone)
        assert "low" not in alone or {"generalises_over", "note"} <= set(alone) or path.name == "correlations.csv", path


@pytest.mark.usefixtures("drawing")
def test_variants_are_paired_by_seed_at_every_step():
    assert run("evaluate", "--run=all", "--step=all") == 0
    loss = pd.read_csv("out/by_run.csv").query("table == 'scores'").set_index(["variant", "step", "seed"])["value"]
    loss, paired = loss.sort_index(), pd.read_csv("out/paired.csv").query("table == 'scores'")
    assert sorted(zip(paired["condition"], paired["step"], strict=True)) == [
        (v, n) for v in ("gated", "value") for n in (20, 40)
    ]
    for row in paired.itertuples():
        differences = loss[row.condition, row.step] - loss["none", row.step]
        low, high = scipy.stats.ttest_1samp(differences, 0).confidence_interval()
        assert row.estimate == pytest.approx(differences.mean())
        assert row.low <= low + 1e-12 < high - 1e-12 <= row.high
    assert "value − none" in page()
    assert ">new seeds and windows<" in page()
    assert pathlib.Path("out/figures/curves.pdf").exists()
    assert set(pd.read_csv("out/map.csv")["run"]) == set(pd.read_csv("out/by_run.csv")["run"])


def crossed(rng, runs, seed_sd=0.3):
    """A ratio of sums whose true value is 1. Runs, units and their meeting all add noise."""
    weight = rng.integers(5, 40, 30)
    values = 1 + rng.normal(size=30) + rng.normal(0, seed_sd, (runs, 1)) + rng.normal(size=(runs, 30))
    return [{"unit": np.arange(30), "total": row * weight, "weight": weight} for row in values]


def over_runs(sums, tokenizers=None):
    runs = pd.DataFrame({"task": "t", "run": list(map(str, range(len(sums)))), "seed": range(len(sums)), "step": 1})
    return OverRuns(runs, sums, tokenizers or ["same"] * len(sums)).tables().variance


def test_the_interval_covers_new_seeds_and_new_units_together():
    rng = np.random.default_rng(0)
    studies = [crossed(rng, 8) for _ in range(400)]
    sums = [pd.concat(make_sums(study[run], "words", study=n) for n, study in enumerate(studies)) for run in range(8)]
    both, seeds_only = over_runs(sums), over_runs(sums, list("abcdefgh"))
    covers = [np.mean((table["low"] < 1) & (table["high"] > 1)) for table in (both, seeds_only)]
    assert 0.93 <= covers[0] <= 0.99
    assert covers[1] < 0.85
    assert (both["generalises_over"][0], seeds_only["generalises_over"][0]) == ("new seeds and words", "new seeds")
    assert "tokenizers differ" in seeds_only["note"][0]

    rows = pd.concat(pd.DataFrame(own).assign(run=run) for run, own in enumerate(studies[0])).eval("x = total / weight")
    resampled = stats.mean_interval(rows, value="x", weight="weight", run="run", sentence="unit", resamples=20_000)
    np.testing.assert_allclose(
        both.loc[0, ["low", "high"]].astype(float), resampled.loc[0, ["low", "high"]].astype(float), atol=0.02
    )


def test_runs_may_be_added_but_not_dropped_or_changed(monkeypatch, capsys):
    assert run("evaluate", "--run=none-s0,none-s1") == 0
    first = pathlib.Path("out/runs/none-s0/step-40/scores.csv")
    written = first.stat().st_mtime_ns
    assert run("evaluate", "--run=gated-s0,none-s0,none-s1") == 0
    assert (first.stat().st_mtime_ns, pd.read_csv("out/by_run.csv")["run"].nunique()) == (written, 3)

    before = contents()
    for flags, message in [
        (["--run=none-s0,none-s1"], "also holds gated-s0 at step 40"),
        (["--run=none-s0"], "of a set of runs, not of one model"),
        (["--run=all", "--windows=3"], "--windows was 4, not 3"),
        (["--run=none-s0,absent"], "has no run 'absent'"),
        (["--run=all", "--step=20,30"], "has no checkpoint at 30"),
        (["--run=all", "--step=first"], "Give last, final, all, or steps"),
    ]:
        assert run("evaluate", *flags) == 2
        assert message in capsys.readouterr().err
    change_weights(monkeypatch)
    assert run("evaluate", "--run=all") == 2
    assert "had other weights" in capsys.readouterr().err
    assert contents() == before

    assert run("evaluate", "--run=value-s0,value-s1", "--overwrite") == 0
    assert sorted(path.name for path in pathlib.Path("out/runs").iterdir()) == ["value-s0", "value-s1"]
    assert run("lens", "--run=all", "--out=lens") == 2


def test_drop_failed_gives_the_claims_of_the_survivors_alone(monkeypatch):
    saved, _ = references.models_in_study("suppression_v1")
    third = [dataclasses.replace(one, run=f"{one.variant}-s2", seed=2) for one in saved if one.seed == 0]
    failed = [one for one in third if one.step == 40]
    found = references.Found([one for one in saved if one.step == 40], {}, True)
    failing = Runs(found._replace(failed=failed, diverged={one.run: 33 for one in failed}), np.dtype("float32"))
    options = {"input": "results_v1/scored.txt", "windows": 4, "out": "out"}
    barred = geomjax.analyse("evaluate", failing, **options)
    dropped = geomjax.analyse("evaluate", failing, drop_failed=True, **options)
    alone = geomjax.analyse("evaluate", Runs(found, np.dtype("float32")), **options)
    for table, claim, n_failed in (("variance", "next_high", 1), ("paired", "p", 2)):
        assert barred[table][claim].isna().all()
        assert alone[table][claim].notna().any()
        np.testing.assert_allclose(dropped[table][claim], alone[table][claim])
        assert set(dropped[table]["n_failed"]) == {n_failed}


@pytest.mark.usefixtures("drawing")
def test_a_diverged_run_is_named_and_the_others_go_on(monkeypatch):
    find = references.models_in_study

    def with_a_divergence(study):
        return [one for one in find(study)[0] if (one.run, one.step) != ("none-s1", 40)], {"none-s1": 33}

    monkeypatch.setattr(references, "models_in_study", with_a_divergence)
    assert run("evaluate", "--run=none-s0,none-s1,value-s0") == 0
    by_run, variance = (pd.read_csv(f"out/{name}.csv").query("table == 'scores'") for name in ("by_run", "variance"))
    assert set(by_run.dropna(subset="value")["run"]) == {"none-s0", "value-s0"}
    assert dict(zip(variance["variant"], variance["n_failed"], strict=True)) == {"none": 1, "value": 0}
    assert "none-s1 diverged at step 33" in page()
    assert geomjax.load_runs("suppression_v1", runs="none-s1").table["step"].tolist() == [20]
    runs = geomjax.load_runs("suppression_v1", runs=["none-s0", "none-s1"])
    table = runs.measure(lambda model: pd.DataFrame({"layer": [1, 2], "x": model.logits("one").ravel()[:2]}))
    assert table.loc[table["x"].isna(), ["run", "step", "layer"]].values.tolist() == [
        ["none-s1", 40, n] for n in (1, 2)
    ]
    assert runs.measure(lambda model: 1.0)["value"].isna().tolist() == [False, False, False, True]


def test_measure_takes_a_number_a_dict_or_a_table():
    runs = geomjax.load_runs("study_v1")
    assert (len(runs), repr(runs)) == (6, "<Runs: 1 tasks, 2 runs, 6 checkpoints>")

    def size(model):
        return jax.numpy.linalg.norm(model.checkpoint.params["params"]["decoder"]["token_embedding"])

    table = runs.measure(size)
    assert list(table) == ["task", "run", "seed", "step", "value"]
    assert table["value"].tolist() == [
        size(geomjax.load("study_v1", run=row.run, step=row.step)) for row in table.itertuples()
    ]
    last = geomjax.load_runs("study_v1", steps="last")
    assert (
        last.measure(lambda model: {"size": size(model), "word": "a"})["size"].tolist()
        == table.query("step == 60")["value"].tolist()
    )
    terms = last.measure(lambda model: model.decompose("ena", "one").table())
    assert terms.groupby("run").size().tolist() == [5, 5]
    for function, message in [
        (lambda _: None, "gave a NoneType"),
        (lambda _: [1, 2], "gave a list"),
        (lambda _: {"step": 1}, "'step' of its own"),
    ]:
        with pytest.raises(InputError, match=message):
            last.measure(function)


def test_measure_holds_one_model_and_compiles_once():
    held, compiled = [], []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append(event))

    def look(model):
        gc.collect()
        assert all(earlier() is None for earlier in held)
        held.append(weakref.ref(model.checkpoint))
        before = len(compiled)
        model.decompose("ena dyo", "one two", scheme="components")
        return sum("compile" in event for event in compiled[before:])

    first, *later = geomjax.load_runs("study_v1").measure(look)["value"]
    assert first > 0
    assert later == [0] * 5


def test_a_table_and_a_list_of_names_are_sets_of_runs():
    assert geomjax.load_runs("planted.csv").table.values.tolist() == [["t", "a", 0, 1], ["t", "b", 1, 1]]
    assert geomjax.load_runs(["planted", "forgetful"]).measure(lambda _: 1)["run"].tolist() == ["planted", "forgetful"]
    with pytest.raises(InputError, match="planted is given twice"):
        geomjax.load_runs(["planted", "planted"])


def test_an_analysis_is_one_call_that_returns_its_tables():
    options = {"input": pathlib.Path("results_v1/scored.txt"), "windows": 4, "site": "attention", "parallel": [0, 0.5]}
    runs = geomjax.load_runs("suppression_v1", runs=["none-s0", "none-s1"], steps=40)
    over = geomjax.analyse("edit", runs, **options)["by_run"].query("metric == 'perplexity' and run == 'none-s1'")
    for model, which in [("suppression_v1", {"run": "none-s1"}), (geomjax.load("suppression_v1", run="none-s1"), {})]:
        edits = geomjax.analyse("edit", model, **which, **options)["edits"]
        assert edits["parallel"].tolist() == [0, 0.5]
        np.testing.assert_allclose(edits["perplexity"], over["value"])
    for wrong, message in [
        ({"windws": 1}, "no option 'windws'"),
        ({"windows": "4"}, "a whole number"),
        ({"run": "a"}, "Choose when"),
    ]:
        with pytest.raises(InputError, match=message):
            geomjax.analyse("edit", runs, **options | wrong)


@pytest.mark.usefixtures("drawing")
def test_the_manuals_new_analysis_gets_everything_from_the_seams():
    module, use = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)[-2:]
    assert len(module.splitlines()) < 80
    pathlib.Path("test.txt").write_text("one two three\ntwo\nthree four five six\n")
    names = {"__name__": __name__}
    exec(module + use.replace('"out/lm"', '"suppression_v1"').replace("out/entropy", "out"), names)
    assert len(names["tables"]["variance"]) == 3 * (2 + 1)  # Variants; ranks and their sum.
    assert ">new seeds and sentences<" in page()
    assert json.loads(pathlib.Path("out/runs/none-s0/step-40/manifest.json").read_text())["units"] == ["part-000000"]

    # Where keys are zero, attention is even, and the entropy at position t is log(t + 1).
    model = geomjax.load("suppression_v1", run="none-s0").checkpoint
    attention = model.params["params"]["decoder"]["blocks"]["self_attention"]
    attention["key"] = jax.tree.map(lambda x: 0 * x, attention["key"])
    found = geomjax.analyse(names["AttentionEntropy"], model, input="test.txt")["entropy"]
    lengths = map(len, model.tokenizer.encode(pathlib.Path("test.txt").read_text().splitlines()))
    np.testing.assert_allclose(
        found["estimate"], np.concatenate([np.log(np.arange(n) + 1) for n in lengths]).mean(), 1e-5
    )

    pathlib.Path("test.txt").write_text("two\n" + "one two " * 200)
    with pytest.raises(InputError, match=r"the text that begins 'one.* tokens, but the model has \d+ positions"):
        geomjax.analyse(names["AttentionEntropy"], model, input="test.txt")


@pytest.mark.usefixtures("drawing")
@pytest.mark.parametrize("step", ["last", "all"])
def test_a_variant_that_is_behind_is_paired_at_its_own_step(step, monkeypatch):
    models, _ = references.models_in_study("suppression_v1")
    so_far = [one for one in models if one.variant == "none" or one.step == 20]
    monkeypatch.setattr(references, "models_in_study", lambda _: (so_far, {}))
    assert run("evaluate", "--run=none-s0,none-s1,value-s0,value-s1", f"--step={step}") == 0
    loss = pd.read_csv("out/by_run.csv").query("table == 'scores' and step == 20").groupby("variant")["value"].mean()
    (paired,) = pd.read_csv("out/paired.csv").query("table == 'scores'").itertuples()
    assert (paired.step, paired.estimate) == (20, pytest.approx(loss["value"] - loss["none"]))
    assert bool(re.search("value − none, [^:<]* at step 20<", page())) == (step == "all")


def test_runs_are_compared_at_a_step_that_they_share_or_as_asked(capsys):
    def steps(rows, *flags):
        pathlib.Path("t.csv").write_text(
            "task,run,step,model,shared_weights\n" + "".join(f"{row},yes\n" for row in rows)
        )
        return [(one.run, one.step) for one in references.find_models("t.csv", steps=next(iter(flags), None)).models]

    assert steps(["t,a,1,planted", "t,a,3,planted", "t,b,1,forgetful", "t,b,2,forgetful"]) == [("a", 1), ("b", 1)]
    assert steps(["t,a,1,planted", "t,b,2,forgetful"], "final") == [("a", 1), ("b", 2)]
    for step in ("last", "all"):
        assert run("relations", "--model=t.csv", "--run=all", f"--step={step}") == 2
        assert "give --step=final" in capsys.readouterr().err
    assert run("relations", "--model=t.csv", "--run=all", "--step=final") == 0
    assert pd.read_csv("out/variance.csv")["n_runs"].max() == 2


def test_twins_are_refused_by_an_analysis_and_by_measure(capsys):
    pathlib.Path("twins.csv").write_text("task,run,step,model\nt,a,1,planted\nt,b,1,copy\n")
    assert run("relations", "--model=twins.csv", "--run=all") == 2
    assert "has the same weights as" in capsys.readouterr().err
    with pytest.raises(InputError, match="has the same weights as"):
        geomjax.load_runs(["planted", "copy"]).measure(lambda model: 1.0)


def test_a_run_that_is_added_later_gets_the_earlier_edits_too():
    assert run("edit", "--run=none-s0,value-s0", "--parallel=0") == 0
    assert run("edit", "--run=none-s0,none-s1,value-s0", "--parallel=0.5", "--extend") == 0
    assert run("edit", "--run=none-s1", "--parallel=0,0.5", "--out=alone") == 0
    added, alone = (
        pd.read_csv(f"{folder}/edits.csv").set_index("edit")["loss_change"].sort_index()
        for folder in ("out/runs/none-s1/step-40", "alone")
    )
    pd.testing.assert_series_equal(added, alone)


def test_runs_are_analysed_in_the_type_that_they_were_loaded_in():
    runs = geomjax.load_runs("study_v1", runs="numbers-s0", steps="last", dtype="float64")
    geomjax.analyse("decompose", runs, input="pairs.tsv", out="out")
    assert json.loads(pathlib.Path("out/manifest.json").read_text())["max_reconstruction_error"] < 1e-12
    with pytest.raises(InputError, match="in float32"):
        geomjax.analyse("dissect", runs, input="sources.txt")
