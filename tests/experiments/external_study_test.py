import json

import jax
import pandas as pd
import pytest

from geomjax.checkpoints.study import load_run
from geomjax.experiments import cli
from geomjax.experiments.analyses.translation import external
from tests.stand_ins import serve
from tests.tiny_study import table


@pytest.fixture
def exported(stored_study, tmp_path):
    """The stored study's first run as Marian folders, with its test pairs."""
    for step in (20, 40, 60):
        flags = [f"--study={stored_study}", "--run=numbers-s0", f"--step={step}", f"--out={tmp_path / f'at {step}'}"]
        assert cli.run(["export", *flags]) == 0
    pairs = pd.read_parquet(stored_study / "test.parquet")[["source", "reference"]]
    pairs.to_csv(tmp_path / "test.tsv", sep="\t", header=False, index=False)
    return tmp_path


def measure(folder, *rows, dtype="float32"):
    (folder / "models.csv").write_text("\n".join(["task,run,step,model", *rows]))
    flags = [f"--study={folder / 'out'}", f"--models={folder / 'models.csv'}", f"--test={folder / 'test.tsv'}"]
    return cli.run(["measure", *flags, f"--dtype={dtype}"])


def test_marian_folders_give_the_tables_of_the_runs_they_came_from(exported, stored_study, caplog, capsys):
    assert measure(exported, "t,mine,20,at 20") == 0
    with jax.log_compiles():
        assert measure(exported, "t,mine,60,at 60", "t,mine,20,at 20", "t,mine,40,at 40") == 0
    assert "Compiling" not in caplog.text
    for name in ("quality", "geometry"):
        ours = table(stored_study, name).query("run == 'numbers-s0'").iloc[:, 3:]
        pd.testing.assert_frame_equal(table(exported / "out", name).iloc[:, 3:], ours, atol=1e-4)

    assert measure(exported, "t,mine,20,at 60", "t,mine,40,at 40", "t,mine,60,at 20") == 2
    assert "mine at step 20, which the table now lacks or gives other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["t,0.10,1,x", "t,0.10,1,y"], "0.10 at step 1 2 times"),
        (["t,a,1,x", "t,a,1.5,y"], "row 2: step is '1.5'"),
        (["t,a,1,x", "t,a,2,"], "row 2: model is empty"),
    ],
)
def test_a_bad_table_of_models_is_refused(tmp_path, capsys, rows, message):
    assert measure(tmp_path, *rows) == 2
    assert message in capsys.readouterr().err


def test_other_peoples_models_can_be_measured_in_float64(exported):
    assert measure(exported, "t,mine,60,at 60", dtype="float64") == 0
    assert json.loads((exported / "out/manifest.json").read_text())["max_reconstruction_error"] < 1e-12


def test_a_hub_name_that_has_moved_is_refused(stored_study, tmp_path, monkeypatch, capsys):
    hub, loaded = {"commit": "first", "run": "numbers-s0"}, []
    serve(monkeypatch, lambda _: loaded.append(1) or load_run(stored_study, hub["run"]))
    monkeypatch.setattr(external, "hub_commit", lambda *_: hub["commit"])
    (tmp_path / "models.csv").write_text("task,run,step,model\nt,a,1,owner/name\n")
    (tmp_path / "test.tsv").write_text("ena\tone\n")
    flags = [f"--study={tmp_path / 'out'}", f"--models={tmp_path / 'models.csv'}", f"--test={tmp_path / 'test.tsv'}"]
    assert cli.run(["measure", *flags, "--scheme=sublayer"]) == 0
    loaded.clear()
    assert (cli.run(["measure", *flags]), loaded) == (0, [])
    hub["commit"] = "only the README changed"
    assert (cli.run(["measure", *flags]), loaded) == (0, [1])
    hub["run"] = "numbers-s1"
    assert cli.run(["measure", *flags]) == 2
    assert "owner/name now has other weights than at commit first" in capsys.readouterr().err
