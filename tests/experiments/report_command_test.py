import html
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from geomjax.experiments import cli
from geomjax.experiments.study_report import write_report
from tests.experiments.planted_study import write_sentences, write_study
from tests.stand_ins import overruled

pytestmark = pytest.mark.slow

SERIES = {"sublayer": lambda run: run.quality + run.noise(5)}
FORCED = {"sublayer": lambda run, beam: beam + run.noise()}


def edit(path, change):
    change(pd.read_csv(path)).to_csv(path, index=False)


def text_of(page):
    return html.unescape(page.read_text())


def test_the_command_writes_everything_without_jax(tmp_path):
    study = write_study(tmp_path / "study", SERIES, forced=FORCED, seeds=2, steps=5, terms=1)
    for name in ("geometry.csv", "quality.csv"):
        edit(study / name, lambda table: table.replace({"task": {"t0": "<i>$a^$"}}))
    write_sentences(study, SERIES, sentences=12)
    before = sorted(study.rglob("*"))
    script = "import sys, geomjax.experiments.cli as c; sys.exit(c.run(sys.argv[1:]) or 'jax' in sys.modules)"
    subprocess.run(
        [sys.executable, "-c", script, "report", f"--study={study}", f"--out={tmp_path / 'out'}"], check=True
    )

    page = (tmp_path / "out" / "report.html").read_text()
    assert page.index("To a BLEU of") < page.index("<img")
    assert "&lt;i&gt;$a^$" in page
    assert "<i>" not in page
    assert "Left out" not in page
    assert page.index("its own run") < page.index("follow quality over training")
    links = pd.read_csv(tmp_path / "out" / "own_run.csv")
    assert {"scheme", "layer", "term", "indicator", "estimate", "low", "high", "p", "p_family", "detectable"} < set(
        links
    )
    assert links["decoding"].tolist() == ["beam", "forced"]
    correlations = pd.read_csv(tmp_path / "out" / "correlations.csv")
    assert len(correlations) == 2 * 3
    assert {"decoding", "transform", "scheme", "layer", "term", "indicator", "low", "high"} < set(correlations)
    assert (correlations["n_runs"] == 4).all()
    saved = {path.name for path in (tmp_path / "out" / "figures").iterdir()}
    assert {
        "learning-curves.pdf",
        "corpus-intervals.png",
        "sentence-overview.pdf",
        "variance-shares.pdf",
        "own-run-overview.pdf",
    } < saved
    assert sorted(study.rglob("*")) == before


@pytest.mark.drawing
def test_a_study_of_one_checkpoint_is_drawn(tmp_path):
    write_report(write_study(tmp_path, SERIES, forced=FORCED, tasks=1, seeds=1, steps=1, terms=1))
    assert (tmp_path / "figures/learning-curves.pdf").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"tasks": 1, "seeds": 1}, "Yes, in the runs at hand"),
        ({"tasks": 1}, "this needs two tasks"),
        ({"seeds": 1}, "2 runs, with no interval"),
        ({"steps": 1}, "fewer than 3 points"),
        ({"tasks": 1, "seeds": 1, "steps": 1}, "1 task, 1 run, 1 checkpoint a run"),
        ({"quality": lambda run: 0 * run.progress}, "bleu is constant"),
    ],
)
def test_small_studies_get_a_report(tmp_path, options, expected):
    write_study(tmp_path, SERIES, forced=FORCED, **{"seeds": 2, "steps": 4, "terms": 1} | options)
    write_sentences(tmp_path, SERIES, sentences=20)
    page = text_of(write_report(tmp_path))
    assert expected in page
    assert " nan" not in page


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_series_that_say_nothing(tmp_path, value):
    series = {"sublayer": lambda run: np.full(run.quality.shape, value)}
    write_study(tmp_path, series, forced={"sublayer": lambda run, beam: beam}, seeds=2, steps=4, terms=1)
    write_sentences(tmp_path, series, sentences=5)
    assert ">Yes" not in text_of(write_report(tmp_path))


def test_a_language_model_has_only_loss_and_forced_decoding(tmp_path):
    write_study(tmp_path, SERIES, score="loss", quality=lambda run: 90 - 60 * run.progress + run.noise(), terms=1)
    edit(tmp_path / "geometry.csv", lambda table: table.assign(decoding="forced"))
    page = text_of(write_report(tmp_path))
    assert "Yes: 1 of 1 series" in page
    assert "follow held-out loss over training" in page
    assert "Left out, as geometry.csv does not have both decodings." in page
    assert "at matched held-out loss" in page


@pytest.mark.parametrize(("absent", "note"), [("geometry", "no geometry.csv"), ("quality", "no scores in quality.csv")])
def test_an_absent_table_leaves_a_note(tmp_path, absent, note):
    write_study(tmp_path, SERIES, seeds=2, steps=4, terms=1)
    (tmp_path / f"{absent}.csv").unlink()
    assert f"Left out, as the study has {note}. geomjax measure --study={tmp_path} writes" in text_of(
        write_report(tmp_path)
    )


def test_any_score_column_can_be_the_quality(tmp_path):
    write_study(tmp_path, SERIES, tasks=1, terms=1)
    edit(tmp_path / "quality.csv", lambda table: table.assign(ter=100 - table["bleu"]))
    assert cli.run(["report", f"--study={tmp_path}", "--quality=ter"]) == 0
    correlations = pd.read_csv(tmp_path / "correlations.csv").query("transform == 'levels'")
    assert correlations["quality"].tolist() == ["ter"]
    assert correlations["high"].item() < -0.8


def test_a_report_drops_the_tables_that_it_now_leaves_out_and_spares_other_results(tmp_path, stored_study, capsys):
    study = write_study(tmp_path / "planted", SERIES, forced=FORCED, seeds=2, steps=4, terms=1)
    assert cli.run(["report", f"--study={study}", f"--out={stored_study}"]) == 2
    assert "holds other results (manifest.json)" in capsys.readouterr().err
    assert not (stored_study / "correlations.csv").exists()

    (tmp_path / "sweep/jobs").mkdir(parents=True)
    assert cli.run(["report", f"--study={study}", f"--out={tmp_path / 'sweep'}"]) == 2

    write_report(study)
    (study / "variant_means.csv").write_text("mine")
    assert (study / "decodings.csv").exists()
    assert (study / "figures/decodings-examples.png").exists()
    edit(study / "geometry.csv", lambda table: table.query("decoding == 'beam'"))
    write_report(study)
    assert not list(study.rglob("decodings*"))
    assert all(
        (study / name).exists() for name in ("variant_means.csv", "correlations.csv", "figures/learning-curves.png")
    )


def spoil_sentences(folder):
    (folder / "sentences").mkdir()
    (folder / "sentences" / "cut.parquet").write_bytes(b"PAR1")


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (
            lambda f: (f / "manifest.json").write_text(json.dumps({"format_version": 99})),
            [],
            "has format_version 99",
        ),
        (lambda f: (f / "manifest.json").write_text("{"), [], "manifest.json is damaged"),
        (lambda f: None, ["--quality=blue"], "Did you mean bleu?"),
        (lambda f: None, ["--study=nowhere"], "nowhere is not a folder"),
        (lambda f: None, ["--study="], "--study is missing"),
        (lambda f: [path.unlink() for path in f.glob("*.csv")], [], "Measure its checkpoints first"),
        (lambda f: (f / "quality.csv.gz").touch(), [], "both quality.csv and quality.csv.gz"),
        (lambda f: edit(f / "geometry.csv", lambda t: t.drop(columns="step")), [], "lacks 'step'"),
        (
            lambda f: edit(f / "geometry.csv", lambda t: t.assign(step="last")),
            [],
            "geometry.csv: column 'step' must hold numbers",
        ),
        (lambda f: edit(f / "quality.csv", lambda t: t.assign(run=t["seed"])), [], "which differ in task"),
        (lambda f: edit(f / "quality.csv", lambda t: t.assign(run=t["run"] + "x")), [], "none is in both"),
        (lambda f: edit(f / "quality.csv", lambda t: t.assign(task="other")), [], "Give each run one task"),
        (spoil_sentences, [], "cut.parquet is not a whole Parquet file"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, capsys, spoil, flags, message):
    spoil(write_study(tmp_path, SERIES, seeds=2, steps=3, terms=1))
    assert cli.run(["report", *overruled([f"--study={tmp_path}"], flags)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "report.html").exists()
