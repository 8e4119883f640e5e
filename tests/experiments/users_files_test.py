"""No report replaces a user's file or discards an edit, and none is out of date without saying so."""

import json
import pathlib

import pandas as pd
import pytest

import geomjax
from geomjax.experiments import cli
from geomjax.experiments.reports.kit.paper import folder as paper
from tests.experiments.every_analysis import contents
from tests.experiments.planted_study import write_study
from tests.tiny_study import ROOT

MINE = "A sentence of my own.\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(paper, "_figure_files", lambda _: [])


def study_report(seeds):
    write_study(pathlib.Path("study"), {"sublayer": lambda run: run.noise()}, tasks=1, seeds=seeds, steps=4, terms=1)
    return cli.run(["report", "--study=study", "--out=out", "--paper"])


def table_report(seeds):
    geomjax.variance_report(pd.DataFrame({"run": range(seeds), "x": range(seeds)}), value="x", out="out", paper=True)
    return 0


def append(name):
    path = pathlib.Path("out", name)
    path.write_text(path.read_text() + MINE)
    return path.read_bytes()


@pytest.mark.parametrize("name", ["report.html", "correlations.csv", "figures/learning-curves.png"])
def test_a_file_that_a_report_did_not_write_stops_it(name, capsys):
    pathlib.Path("out/figures").mkdir(parents=True)
    pathlib.Path("out", name).write_text(MINE)
    assert study_report(3) == 2
    assert f"holds other results ({pathlib.Path(name).name})" in capsys.readouterr().err
    assert contents() == {name: MINE.encode()}


@pytest.mark.parametrize("report", [study_report, table_report])
def test_an_edit_stays_while_it_is_up_to_date_and_is_then_copied_aside(report):
    assert report(3) == 0
    table = min(name for name in contents() if name.endswith(".csv"))
    written, methods, numbers = contents()[table], append("paper/methods.tex"), append(table)
    assert report(3) == 0
    assert (contents()["paper/methods.tex"], contents()[table]) == (methods, written)
    assert report(4) == 0
    assert MINE.encode() not in contents()["paper/methods.tex"]
    again = append("paper/methods.tex")
    assert report(5) == 0
    assert contents("out/edited") == {"paper/methods.tex": methods, "paper/methods-2.tex": again, table: numbers}


def test_edits_to_a_report_that_recorded_no_checksums_are_kept():
    assert study_report(3) == 0
    pathlib.Path("out/.report.json").unlink()
    methods = append("paper/methods.tex")
    assert study_report(3) == 0
    assert contents("out/edited") == {"paper/methods.tex": methods}


@pytest.mark.slow
def test_a_study_with_analyses_is_extended_and_its_pages_say_when_they_are_behind(monkeypatch):
    flags = [f"--input={ROOT / 'tests/fixtures/counting.txt'}", "--holdout_one_in=4", "--vocabulary=40", "--context=16"]
    flags += ["--width=16", "--layers=1", "--feed_forward=16", "--warmup_steps=1", "--decay=constant", "--seeds=2"]
    study = ["pretrain", "--out=out", *flags, "--checkpoint_every=2"]
    analyses = ["--analysis=evaluate --windows=2", "--analysis=evaluate --windows=2 --run=text-s1"]

    def behind():
        return {name for name, content in contents().items() if name.endswith(".html") and b"Out of date" in content}

    assert cli.run([*study, *analyses, "--steps=2"]) == 0
    assert cli.run(["measure", "--study=out"]) == 0
    assert behind() == set()
    assert cli.run([*study, "--steps=3"]) == 0
    assert behind() == {"evaluate/report.html"}
    assert cli.run([*study, *analyses, "--steps=4", "--seeds=3"]) == 0
    assert behind() == set()
    assert pd.read_csv("out/evaluate/by_run.csv").groupby("step")["seed"].nunique().to_dict() == {4: 3}
    weights = [
        json.loads(contents()[f"{folder}/manifest.json"])["weights"]
        for folder in ("evaluate/runs/text-s1/step-2", "evaluate/runs/text-s1/step-4", "evaluate-2")
    ]
    assert weights[0] != weights[1] == weights[2]

    pathlib.Path("scores.csv").write_text("run,step,human\ntext-s0,2,1\n")
    assert cli.run(["score", "--study=out", "--table=scores.csv"]) == 0
    assert behind() == {"report.html"}
    assert cli.run(["report", "--study=out"]) == 0
    assert behind() == set()
    assert not list(pathlib.Path("out").rglob("edited"))
