"""Tables as people and experiment trackers write them, through the command line."""

import io
import json
import pathlib

import pandas as pd
import pytest
import scipy.stats

from geomjax.experiments import cli

TABLES = pathlib.Path(__file__).parents[2] / "fixtures/inputs/tables"


@pytest.fixture
def geomjax(tmp_path, capsys, monkeypatch):
    """The printed table with its labels as text, or else the message."""
    monkeypatch.chdir(tmp_path)

    def geomjax(line, **files):
        for name, content in files.items():
            pathlib.Path(f"{name}.csv").write_text(content)
        status = cli.run([word.replace("@", f"{TABLES}/") for word in line.split()])
        out, err = capsys.readouterr()
        if status:
            return err
        return pd.read_csv(io.StringIO(out), dtype=str).astype(dict.fromkeys(["estimate", "low", "high"], float))

    return geomjax


@pytest.mark.parametrize(
    ("flags", "by", "expected"),
    [
        ("layers-list.csv --value=loss --run=seed", "layers", {"1,3": 3.175, "2,4": 2.969}),
        ("layers-list.csv --value=loss --run=seed --where=layers=1,3", "layers", {"1,3": 3.175}),
        ("version.csv --value=bleu --run=seed", "version", {"1.1": 21, "1.10": 31}),
        ("version.csv --value=bleu --run=seed --where=version=1.10", "version", {"1.10": 31}),
        ("avg2.csv --value=bleu --run=seed", "task", {"de": 22}),
        ("bool.csv --value=correct", "run", {"a": 0.5, "b": 1}),
        ("cp1252.csv --value=BLEU --encoding=cp1252", "Aufgabe", {"deutsch": 28.1, "französisch": 27.5}),
    ],
)
def test_labels_stay_as_typed_and_numbers_are_right(geomjax, flags, by, expected):
    found = geomjax(f"mean --table=@{flags} --by={by}")
    assert dict(zip(found[by], found.estimate, strict=True)) == pytest.approx(expected)


def test_a_column_of_lists_that_is_not_named_is_no_evidence_of_decimal_commas(geomjax):
    assert "--decimal" in geomjax("mean --table=@layers-list.csv --value=loss")
    assert geomjax("mean --table=@layers-list.csv --value=loss --decimal=.").estimate.item() == pytest.approx(3.072)


@pytest.mark.parametrize("name", ["avgstd.csv", "avg2.csv"])
def test_summary_rows_are_not_runs(geomjax, name):
    found = geomjax(f"mean --table=@{name} --value=bleu --run=seed")
    assert (found.estimate.item(), found.n_runs.item()) == (pytest.approx(22), "3")


def test_another_encoding_is_asked_for(geomjax):
    assert "--encoding=cp1252" in geomjax("mean --table=@cp1252.csv --value=BLEU")
    assert "no encoding 'ansy'" in geomjax("mean --table=@cp1252.csv --value=BLEU --encoding=ansy")


def test_labels_that_are_numbers_sort_by_value(geomjax):
    rates = "lr,seed,x\n1e-3,0,5\n1e-3,1,7\n1e-4,0,1\n1e-4,1,2\n5e-4,0,3\n5e-4,1,5\n"
    found = geomjax("compare --table=t.csv --value=x --run=seed --condition=lr", t=rates)
    assert found[["condition", "baseline", "estimate"]].to_numpy().tolist() == [
        ["5e-4", "1e-4", 2.5],
        ["1e-3", "1e-4", 4.5],
    ]
    assert geomjax("mean --table=t.csv --value=x --where=lr=0.001").estimate.item() == 6
    assert cli.run(["report", "--table=t.csv", "--value=x", "--run=seed", "--task=lr", "--out=out"]) == 0
    assert pd.read_csv("out/variance.csv", dtype=str).set_index("lr").estimate["1e-3"] == "6.0"
    steps = geomjax("mean --table=t.csv --value=x --by=step", t="step,x\n100,1\n20,2\n")
    assert steps.step.tolist() == ["20", "100"]


def test_a_join_matches_one_number_in_two_spellings_but_keeps_versions_apart(geomjax):
    found = geomjax(
        "mean --table=a.csv --join=b.csv --value=y --by=lr", a="lr,x\n1e-3,1\n1,2\n", b="lr,y\n1.0,4\n0.001,3\n"
    )
    assert found[["lr", "estimate"]].to_numpy().tolist() == [["1e-3", 3], ["1", 4]]
    found = geomjax(
        "mean --table=a.csv --join=b.csv --value=y --by=v", a="v,x\n1.1,1\n1.10,2\n", b="v,y\n1.10,4\n1.1,3\n"
    )
    assert found[["v", "estimate"]].to_numpy().tolist() == [["1.1", 3], ["1.10", 4]]


def test_the_trainers_log(geomjax):
    found = geomjax("mean --table=@trainer_state.json --value=eval_bleu --along=step --over_steps")
    assert (found.estimate.item(), found.n_dropped.item()) == (12.5, "0")


def test_lightnings_sparse_rows(geomjax):
    found = geomjax("correlate --table=@lightning.csv --x=train_loss --y=val_loss --along=step")
    assert found.estimate.item() == pytest.approx(0.5952, abs=5e-5)


@pytest.mark.parametrize("run", ["", "--run=name"])
def test_a_chart_exported_from_weights_and_biases(geomjax, run):
    found = geomjax(f"mean --table=@wandb.csv --value=eval/bleu --by=Step {run}").set_index("Step")
    assert found.n_runs.tolist() == ["2", "3"]
    assert found.loc["200", ["estimate", "low", "high"]].tolist() == pytest.approx([20.83, 17.65, 24.02], abs=0.005)


def test_a_grouped_chart_is_not_taken_for_runs(geomjax):
    grouped = "Step,g - x,g - x__MIN,g - x__MAX\n1,2,1,3\n"
    assert "mean of several runs" in geomjax("mean --table=t.csv --value=x", t=grouped)


def test_any_column_for_each_run(geomjax):
    found = geomjax("mean --table=t.csv --value=bleu --run_columns=s* --by=task", t="task,s0,s1,s2,mean\nde,1,2,6,3\n")
    low, high = scipy.stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert found[["estimate", "low", "high"]].to_numpy().tolist() == [pytest.approx([3, low, high])]


@pytest.mark.parametrize(
    "tables", ["logs/*/log.jsonl", "logs/lr=1,a/log.jsonl,logs/b/log.jsonl", "logs/b/log.jsonl --table logs/lr*/*"]
)
def test_several_files_are_each_a_run(geomjax, tables):
    for name, losses in {"lr=1,a": [1, 2, 3], "b": [6]}.items():
        pathlib.Path("logs", name).mkdir(parents=True)
        lines = [json.dumps({"step": step, "eval": {"loss": loss}}) for step, loss in enumerate(losses)]
        pathlib.Path("logs", name, "log.jsonl").write_text("\n".join(lines))
    found = geomjax(f"mean --table={tables} --value=eval.loss --over_steps --nomatch")
    assert (found.estimate.item(), found.n_runs.item()) == (4, "2")  # Over rows it would be 3.
    assert geomjax(f"mean --table={tables} --value=eval.loss --by=run").run.tolist() == ["b", "lr=1,a"]
    assert "only once" in geomjax(f"mean --table={tables} --table=logs/b/log.jsonl --value=eval.loss")
    assert "absent.csv: there is no such file" in geomjax(f"mean --table={tables},absent.csv --value=eval.loss")
