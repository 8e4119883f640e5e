import dataclasses
import json

import jax
import pandas as pd
import pytest

from geomjax.checkpoints.study import load_run
from geomjax.experiments import cli
from geomjax.experiments.analyses.translation import external
from geomjax.experiments.inference import averaging
from tests.listing import check_listed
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


def measure(folder, *rows, dtype="float32", header="task,run,step,model"):
    (folder / "models.csv").write_text("\n".join([header, *rows]))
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
    check_listed(exported / "out")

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


@pytest.fixture
def hub(stored_study, tmp_path, monkeypatch):
    """The name owner/name, which serves a stored run at a commit; and a count of the models loaded."""
    hub = {"commit": "first", "run": "numbers-s0", "loads": 0}

    def load(name):
        hub["loads"] += 1
        run = load_run(stored_study, hub["run"], 40 if name == "other/name" else 60)
        return dataclasses.replace(run, tokenizer=Reversing(run.tokenizer)) if name == "other/name" else run

    serve(monkeypatch, load)
    monkeypatch.setattr(external, "hub_commit", lambda _, revision: revision or hub["commit"])
    (tmp_path / "test.tsv").write_text("ena dyo\tone two\n")
    return hub


class Reversing:
    """Another tokenizer for the same model."""

    def __init__(self, tokenizer):
        self.tokenizer, self.decode = tokenizer, tokenizer.decode

    def encode(self, texts, source=False):
        return [[*ids[-2::-1], ids[-1]] for ids in self.tokenizer.encode(texts, source=source)]


def test_a_hub_name_that_has_moved_is_refused(hub, tmp_path, capsys):
    assert measure(tmp_path, "t,a,1,owner/name") == 0
    hub["loads"] = 0
    assert (measure(tmp_path, "t,a,1,owner/name"), hub["loads"]) == (0, 0)
    hub["commit"] = "only the README changed"
    assert (measure(tmp_path, "t,a,1,owner/name"), hub["loads"]) == (0, 1)
    hub["run"] = "numbers-s1"
    assert measure(tmp_path, "t,a,1,owner/name") == 2
    assert "owner/name now has other weights than at commit first" in capsys.readouterr().err
    assert measure(tmp_path, "t,a,1,owner/name,first", header="task,run,step,model,revision") == 0


def test_a_measurement_of_unknown_weights_is_not_reused(hub, tmp_path, capsys):
    assert measure(tmp_path, "t,a,1,owner/name") == 0
    path = tmp_path / "out/measurements/a-0000001.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps({key: record[key] for key in record.keys() - {"weights", "commit", "checksum"}}))
    assert measure(tmp_path, "t,a,1,owner/name") == 2
    assert f"move {path} away" in capsys.readouterr().err
    path.unlink()
    assert measure(tmp_path, "t,a,1,owner/name") == 0
    assert json.loads(path.read_text())["weights"] == record["weights"]


def test_losses_are_not_compared_between_tokenizers(hub, tmp_path, capsys):
    rows, report = ["t,a,1,owner/name", "u,b,1,other/name"], ["report", f"--study={tmp_path / 'out'}", "--quality=loss"]
    for count in (1, 2):
        assert measure(tmp_path, *rows[:count]) == cli.run(report) == 0
        page = (tmp_path / "out/report.html").read_text()
        assert ("To a held-out loss of" in page, "their losses are not compared" in page) == (count == 1, count == 2)
    assert measure(tmp_path, *rows, "t,a,2,other/name") == 2
    assert "a at step 2 has another tokenizer" in capsys.readouterr().err


def test_terms_whose_rounding_spoils_their_shares_are_refused(hub, stored_study, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(averaging, "_LARGEST_ERROR", 1e-9)  # Which any float32 terms reach.
    assert measure(tmp_path, "t,a,1,owner/name") == 2
    assert not (tmp_path / "out/measurements").exists()
    assert cli.run(["measure", f"--study={stored_study}"]) == 2
    assert capsys.readouterr().err.count("Use --dtype=float64") == 2
