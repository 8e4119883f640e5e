import math
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

import pytest
import scipy.stats

from geomjax.experiments import cli
from geomjax.experiments.training.sweeps.grid import Point, expand
from geomjax.experiments.training.sweeps.report import write_sweep_report
from tests import page_checks
from tests.listing import check_listed
from tests.tiny_study import ROOT, finish, start, table

FIXTURES = ROOT / "tests/fixtures"
FLAGS = [f"--flagfile={FIXTURES / 'study_v1.flags'}", f"--data_dir={FIXTURES}", "--scheme=sublayer", "--nosentences"]


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Puts a script of the given name and text on the PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def install(name, text):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)

    return install


def test_a_grid_is_every_combination_in_a_folder_of_its_own():
    points = expand("out", ["dropout=0, 0.1", "--test=a/b.tsv,c.tsv"], ["--seeds=2"])
    assert len({point.folder for point in points}) == 4
    assert points[2].arguments == [
        *("study", "--out=out/dropout=0.1,test=a%2Fb.tsv", "--seeds=2", "--dropout=0.1", "--test=a/b.tsv")
    ]


@pytest.mark.parametrize(
    ("grid", "message"), [("dropuot=0,0.1", "dropout"), ("dropout=0,2", "out of range"), ("dropout", "FLAG=VALUE")]
)
def test_a_bad_grid_is_refused_before_any_study_starts(tmp_path, capsys, grid, message):
    assert cli.run(["sweep", f"--out={tmp_path}", *FLAGS, f"--grid={grid}"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpu", "slurm", "tpu"])
def test_the_shipped_scripts_make_valid_sweeps(commands, name):
    commands("geomjax", '#!/bin/bash\nprintf "%q " "$@"')
    commands("gcloud", '#!/bin/bash\nlast=${@: -1}; eval "${last#--command=}"')
    script = [ROOT / f"experiments/scripts/sweep_{name}.sh", "my out", "my data", "--seeds=4"]
    given = os.environ | {"PARTITION": "gpu", "TPU": "pod", "ZONE": "here"}
    arguments = shlex.split(subprocess.run(script, env=given, capture_output=True, text=True, check=True).stdout)
    command, parsed = cli.parse(arguments)
    assert command is cli.COMMANDS["sweep"]
    assert (parsed.out, parsed.data_dir, parsed.seeds, len(parsed.task)) == ("my out", "my data", 4, 4)


@pytest.mark.cluster
def test_a_sweep_survives_preemption_skips_what_is_finished_and_reports(commands, tmp_path, monkeypatch):
    for name in ("sbatch", "srun", "scontrol", "sacct"):
        commands(name, f"#!{sys.executable}\n{(ROOT / 'tests/mock_slurm.py').read_text()}")
    out = tmp_path / "sweep"
    monkeypatch.setenv("PREEMPT_AT", str(out / "learning_rate=0.005/checkpoints/group-0/20"))
    sweep = ["sweep", f"--out={out}", *FLAGS]
    finish(start(*sweep, "--grid=learning_rate=0.005,0.01", "--executor=slurm", "--slurm=partition=short"))
    assert (tmp_path / "bin/requeued").exists()
    assert "--partition=short" in (tmp_path / "bin/submitted").read_text()
    unbroken = table(FIXTURES / "study_v1", "quality")
    assert table(out, "sweep_quality").loss[:6].tolist() == pytest.approx(unbroken.loss.tolist(), abs=1e-3)

    (out / "learning_rate=0.01/report.html").unlink()
    assert "Study 1 of 1: learning_rate=0.01" in finish(start(*sweep, "--grid=learning_rate=0.005,0.01"))
    slow, fast = table(out, "sweep_quality").query("step == 60").bleu.to_numpy().reshape(2, 2)
    change = table(out, "sweep_comparisons").iloc[0]
    assert (change.estimate, change.p) == pytest.approx(
        ((fast - slow).mean(), scipy.stats.ttest_rel(fast, slow).pvalue)
    )
    assert "learning_rate=0.01" in (out / "report.html").read_text()
    check_listed(out)


@pytest.mark.slow
def test_the_report_names_the_better_study_and_tests_none_with_a_diverged_run(stored_study, tmp_path):
    shutil.rmtree(stored_study / "sentences")
    points = [Point(str(tmp_path / "sweep"), {"dropout": value}, []) for value in ("0.1", "0.2", "0.3")]
    for point, gain in zip(points, ([0, 0], [10, 10.01], [5, math.nan]), strict=True):
        quality = table(shutil.copytree(stored_study, pathlib.Path(point.folder)), "quality")
        quality["bleu"] += quality["seed"].map(dict(enumerate(gain)))
        quality.to_csv(point.folder / "quality.csv", index=False)
        (point.folder / "report.html").touch()
        point.mark_finished()
    write_sweep_report(points[0].folder.parent, points)
    words = " ".join(page_checks.text_of((tmp_path / "sweep/report.html").read_text()).split())
    assert "highest final BLEU? dropout=0.2" in words
    assert "dropout=0.2 differ from dropout=0.1 in final BLEU? Yes: higher" in words
    assert "dropout=0.3 differ from dropout=0.1 in final BLEU? Cannot tell: runs failed" in words
