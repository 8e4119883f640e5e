"""What format 1 stored must open whole in every later version."""

import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest

from geomjax.checkpoints import load_operator
from geomjax.checkpoints.study import load_run
from geomjax.directional.measuring import measure_parts
from geomjax.experiments import cli
from geomjax.experiments.relating import predict_objects
from tests.experiments.planted_relation import FACTS, TEMPLATE, planted
from tests.golden_tables import make_batch
from tests.release.corrections import SHARES, allowing_for_skew
from tests.stand_ins import serve
from tests.tiny_study import ROOT, table

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
FLAGS = [f"--flagfile={FIXTURES / 'study_v1.flags'}", f"--data_dir={FIXTURES}"]


def test_it_resumes_and_measures_as_it_did(stored_study):
    for gone in ("checkpoints/group-0/60", "measurements", "sentences"):
        shutil.rmtree(stored_study / gone)
    assert cli.run(["train", f"--out={stored_study}", *FLAGS]) == 0
    assert cli.run(["measure", f"--study={stored_study}"]) == 0
    for name in ("training", "quality", "geometry"):
        now, then = table(stored_study, name), table(FIXTURES / "study_v1", name)
        pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4)


def test_a_flag_newer_than_the_study_counts_as_its_default(stored_study, capsys):
    assert "adam_beta2" not in (stored_study / "manifest.json").read_text()
    assert cli.run(["train", f"--out={stored_study}", *FLAGS, "--adam_beta2=0.95"]) == 2
    assert "--adam_beta2 was 0.98, not 0.95" in capsys.readouterr().err


def test_its_parallel_parts_can_be_measured_beside_its_terms(stored_study):
    for gone in ("measurements", "sentences"):
        shutil.rmtree(stored_study / gone)
    assert cli.run(["measure", f"--study={stored_study}", "--scheme=directional,sublayer"]) == 0
    now, then = table(stored_study, "geometry"), table(FIXTURES / "study_v1", "geometry")
    np.testing.assert_allclose(*(rows.query("scheme == 'sublayer'").value for rows in (now, then)), atol=1e-4)
    np.testing.assert_allclose(table(stored_study, "quality").loss, table(FIXTURES / "study_v1", "quality").loss, 1e-5)

    run, test = load_run(stored_study, "numbers-s1"), pd.read_parquet(stored_study / "test.parquet")
    sides = run.tokenizer.encode(test.reference), run.tokenizer.encode(test.source, source=True)
    expected = measure_parts(run.model, run.params, make_batch(run, *sides, (len(test), 32)))
    rows = now.query("scheme == 'directional' and run == 'numbers-s1' and step == 60 and decoding == 'forced'")
    assert len(rows) == 6 * 4
    for row in rows.itertuples():
        assert row.value == pytest.approx(np.nanmean(expected[row.term][row.indicator][row.layer - 1]), rel=1e-4)

    assert cli.run(["report", f"--study={stored_study}"]) == 0
    assert "parallel_ratio" in set(table(stored_study, "correlations").indicator)


@pytest.mark.parametrize(
    ("command", "lost"),
    [("edit", "units/audit.parquet"), ("compress", "measurements/wanda50/*"), ("relations", "**/trial1-*")],
)
def test_a_stored_folder_of_results_resumes_to_its_own_tables(command, lost, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if command == "relations":
        serve(monkeypatch, lambda _: planted())
    for name in ("suppression_v1", "counting.txt"):
        (tmp_path / name).symlink_to(FIXTURES / name)
    out = shutil.copytree(FIXTURES / "results_v1", tmp_path / "results_v1") / command
    names, gone = [path.stem for path in out.glob("*.csv")], list(out.glob(lost))
    for path in [*gone, *out.glob("*.csv")]:
        path.unlink()
    # That folder of relations recorded no weights, so its trials are done again.
    saved = {path: path.stat().st_mtime_ns for path in out.glob("measurements/*/*.parquet")}
    assert names and gone  # noqa: PT018

    assert cli.run([command, f"--flagfile=results_v1/{command}.flags"]) == 0
    assert {path: path.stat().st_mtime_ns for path in saved} == saved
    for name in names:
        now, then = table(out, name), table(FIXTURES / "results_v1" / command, name)
        if (command, name) in SHARES:
            then = allowing_for_skew(then)
        pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4, obj=name)


def test_a_stored_operator_predicts_as_it_did():
    operator = load_operator(FIXTURES / "results_v1/relations/operators/planted.safetensors")
    subjects, objects = zip(*FACTS[:3], strict=True)
    model = dataclasses.replace(planted(), name="planted")  # The operator knows its weights only by their name.
    assert [text.strip() for text in predict_objects(model, operator, TEMPLATE, subjects)] == list(objects)
