"""A study folder of format 1 must open whole in every later version."""

import shutil

import pandas as pd

from geomjax.experiments import cli
from tests.tiny_study import ROOT, table


def test_it_resumes_and_measures_as_it_did(stored_study):
    fixtures = ROOT / "tests/fixtures"
    for gone in ("checkpoints/group-0/60", "measurements", "sentences"):
        shutil.rmtree(stored_study / gone)
    flags = [f"--flagfile={fixtures / 'study_v1.flags'}", f"--data_dir={fixtures}"]
    assert cli.run(["train", f"--out={stored_study}", *flags]) == 0
    assert cli.run(["measure", f"--study={stored_study}"]) == 0
    for name in ("training", "quality", "geometry"):
        now, then = table(stored_study, name), table(fixtures / "study_v1", name)
        pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4)
