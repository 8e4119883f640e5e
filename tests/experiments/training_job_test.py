"""What a long job needs: further test sets, going on, fewer weights, early reports, conditions and a rerun."""

import json
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import geomjax
from geomjax.experiments import cli
from geomjax.experiments.analyses.translation.measurer import StudyMeasurer
from geomjax.experiments.store.manifest import read_manifest
from geomjax.experiments.training import alongside, log
from geomjax.experiments.training.settings import log_spaced
from tests.listing import check_listed
from tests.tiny_study import ROOT, table

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
STORED = [f"--flagfile={FIXTURES / 'study_v1.flags'}", f"--data_dir={FIXTURES}"]
RATES = ["learning_rate=0.01", "learning_rate=0.002"]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    dev = tmp_path_factory.mktemp("dev") / "dev.tsv"
    dev.write_text("".join((FIXTURES / "numbers.tsv").read_text().splitlines(keepends=True)[1:9]))
    return [
        *(*STORED, f"--evaluate=dev={dev}", "--condition=learning_rate=0.01,0.002", "--decay=constant"),
        *("--norm=before", "--encoder_layers=2", "--scheme=sublayer", "--tensorboard", "--seeds=3"),
        *("--checkpoint_start", "--checkpoints_per_decade=1", "--checkpoint_every=20", "--keep_every=20"),
    ]


@pytest.fixture(scope="module")
def study(tmp_path_factory, flags):
    """Trained to step 25, with a report at step 20 while it waits, and then on to step 40."""
    folder, gathered = tmp_path_factory.mktemp("job"), threading.Event()
    add, gather = log.TrainingLog.add, StudyMeasurer.gather

    def report_early(self, runs, step, *rest):
        if step == 20:
            assert gathered.wait(300)
            assert cli.run(["report", f"--study={folder}", f"--out={folder / 'early'}"]) == 0
        add(self, runs, step, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(alongside, "SECONDS_BETWEEN_TABLES", 0)
        patch.setattr(StudyMeasurer, "gather", lambda self: (gather(self), gathered.set()))
        patch.setattr(log.TrainingLog, "add", report_early)
        assert cli.run(["study", f"--out={folder}", *flags, "--steps=25"]) == 0
    assert cli.run(["study", f"--out={folder}", *flags, "--steps=40"]) == 0
    return folder


def test_a_running_study_has_a_report_that_says_so(study):
    assert "This study is not finished: it has trained to step 10 of 25" in (study / "early/report.html").read_text()
    assert "not finished" not in (study / "report.html").read_text()


def test_all_checkpoints_are_measured_and_only_some_kept(study):
    assert table(study, "quality").step.tolist() == table(study, "training").step.tolist() == [0, 1, 10, 20, 25, 40] * 6
    assert set(geomjax.load_runs(study).table.step) == {0, 20, 40}
    check_listed(study)
    assert log_spaced(3, 100) == [1, 2, 5, 10, 22, 46, 100]


def test_a_further_set_is_measured_and_kept_out_of_training(study):
    manifest, before = (json.loads((one / "manifest.json").read_text()) for one in (study, FIXTURES / "study_v1"))
    assert manifest["data"]["numbers"]["pairs"] < before["data"]["numbers"]["pairs"]
    assert len(pd.read_parquet(study / "evaluations/dev/test.parquet")) == 8
    both = table(study, "evaluations").set_index("set")
    for name, folder in (("test", study), ("dev", study / "evaluations/dev")):
        assert both.loss[name].tolist() == table(folder, "quality").loss.tolist()
    assert not np.allclose(both.loss["dev"], both.loss["test"])
    run = both.run.iloc[0]
    (folder,) = study.glob("tensorboard/*0.01-s0")
    curve = EventAccumulator(str(folder)).Reload().Scalars("dev/loss")
    np.testing.assert_allclose([point.value for point in curve], both.query("run == @run").loss["dev"], rtol=1e-6)
    assert run == "numbers+learning_rate=0.01-s0"


def test_other_flags_are_refused_while_any_set_holds_measurements(study, tmp_path, capsys):
    copy = shutil.copytree(study, tmp_path / "copy")
    for name in ("measurements", "sentences"):
        shutil.rmtree(copy / name)
    assert cli.run(["measure", f"--study={copy}", "--beam_size=1"]) == 2
    message = capsys.readouterr().err
    assert "--beam_size was 4, not 1" in message
    assert "evaluations/" in message
    assert "--keep_every" in message


def test_conditions_start_alike_and_are_compared_seed_by_seed(study, tmp_path):
    quality = table(study, "quality")
    first, last = (quality.query(f"step == {n}").pivot(index="seed", columns="variant", values="loss") for n in (0, 40))
    np.testing.assert_allclose(first[RATES[0]], first[RATES[1]], rtol=1e-6)
    assert table(study, "training").query("step == 40").learning_rate.tolist() == [0.01] * 3 + [0.002] * 3
    assert cli.run(["report", f"--study={study}", "--quality=loss", f"--out={tmp_path / 'all'}"]) == 0
    (change,) = table(tmp_path / "all", "variant_differences").itertuples()
    assert (change.baseline, change.condition) == tuple(RATES)
    assert change.p == pytest.approx(scipy.stats.ttest_rel(last[RATES[1]], last[RATES[0]]).pvalue)
    assert cli.run(["report", f"--study={study}", f"--variant={RATES[1]}", f"--out={tmp_path / 'one'}"]) == 0
    assert table(tmp_path / "one", "correlations").n_runs.max() == 3


def test_the_manifest_alone_gives_the_same_weights_as_the_study_that_went_on(study, tmp_path, capsys):
    shutil.copy(study / "manifest.json", tmp_path / "kept.json")
    assert cli.run(["train", f"--manifest={tmp_path / 'kept.json'}", f"--out={tmp_path / 'out'}"]) == 0
    then, now = (geomjax.load(one, run=f"numbers+{RATES[1]}-s2").checkpoint for one in (study, tmp_path / "out"))
    np.testing.assert_array_equal(*(one.params["params"]["decoder"]["token_embedding"] for one in (then, now)))
    config = now.model.config
    assert (config.encoder.layers, config.decoder.layers, config.decoder.norm_placement) == (2, 1, "before")

    (tmp_path / "numbers.tsv").write_text("ena\tone\n")
    moved = [f"--manifest={study}", f"--out={tmp_path / 'other'}"]
    assert cli.run(["train", *moved, f"--data_dir={tmp_path}"]) == cli.run(["suppress", *moved]) == 2
    messages = capsys.readouterr().err
    assert "numbers.tsv differs from the file that the manifest's study read" in messages
    assert "Run geomjax study --manifest" in messages


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--steps=80", "changes the rate from step 6 on, and the study has reached step 60"),
        ("--steps=40", "may rise but not fall"),
        ("--condition=dropout=0,0.1", "--condition was not given"),
        ("--condition=width=8,16", "cannot vary width"),
        ("--condition=dropout=0,1", "out of range"),
        ("--condition=dropout", "not a name with numbers"),
        ("--evaluate=numbers.tsv", "not NAME=FILE"),
        ("--evaluate=test=numbers.tsv", "a second set test"),
        ("--analysis=decompose --shceme=heads", "shceme"),
    ],
)
def test_what_cannot_go_on_says_why(stored_study, capsys, flag, message):
    before = read_manifest(stored_study)  # In today's format, which the folder is given as it is locked.
    command = "study" if "analysis" in flag else "train"
    assert cli.run([command, f"--out={stored_study}", *STORED, flag]) == 2
    assert message in capsys.readouterr().err
    assert read_manifest(stored_study) == before
