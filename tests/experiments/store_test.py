"""What the store promises, for every analysis."""

import json
import pathlib

import pytest

from geomjax.checkpoints.storage import sha256
from geomjax.experiments import cli
from geomjax.experiments.analyses import driver
from geomjax.experiments.analyses.decompose import reading
from geomjax.experiments.analyses.library import analysis_named
from geomjax.experiments.inference.terms import splitting
from tests.experiments import every_analysis
from tests.experiments.every_analysis import ANALYSES, arguments, change_weights, contents, run
from tests.listing import check_listed
from tests.manual_test import NAMES, flags_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)
    monkeypatch.setattr(reading, "WINDOW", 3)


@pytest.mark.parametrize("command", ANALYSES)
def test_other_weights_need_overwrite_and_a_failed_overwrite_loses_nothing(command, monkeypatch, capsys):
    assert run(command) == 0
    check_listed("out")
    mine = [
        "figures/lens-final.png",
        "figures/sentence-9.png",
        "units/mine.parquet",
        "measurements/a/b.parquet",
        "notes",
    ]
    for name in mine:
        (pathlib.Path("out") / name).parent.mkdir(parents=True, exist_ok=True)
        (pathlib.Path("out") / name).write_text("mine")
    assert run(command) == 0
    before = contents()

    change_weights(monkeypatch)
    assert run(command) == 2
    assert "other weights" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(driver, "write_page", lambda *_: pathlib.Path("absent").read_text())
        assert run(command, "--overwrite") == 2
    assert contents() == before

    assert run(command, "--overwrite") == run(command) == 0
    after = contents()
    now, then = (json.loads(one["manifest.json"]) for one in (after, before))
    entry = "settings" if command == "similarity" else "weights"  # It has those of each run.
    assert now[entry] != then[entry]
    assert set(after) == set(before)
    assert [after[name] for name in mine] == [b"mine"] * len(mine)
    assert not pathlib.Path("out/.unfinished").exists()


def test_the_work_of_another_version_of_an_analysis_is_not_resumed(monkeypatch, capsys):
    assert run("evaluate") == 0
    kind = analysis_named("evaluate")
    monkeypatch.setattr(kind, "version", kind.version + 1)
    assert run("evaluate") == 2
    assert "another version of geomjax computed evaluate otherwise" in capsys.readouterr().err
    assert run("evaluate", "--overwrite") == run("evaluate") == 0


def test_a_stopped_decompose_splits_no_window_twice(monkeypatch):
    split, windows = splitting.Splitter.split, []

    def stop_at_the_third(self, sentences):
        windows.append(sentences[0].number)
        if windows == [0, 3, 6]:
            raise KeyboardInterrupt
        return split(self, sentences)

    monkeypatch.setattr(splitting.Splitter, "split", lambda self, s: stop_at_the_third(self, s) if s else [])
    assert (run("decompose"), run("decompose")) == (130, 0)
    assert windows == [0, 3, 6, 6]


def test_a_stopped_calls_unit_of_other_code_does_not_take_the_place_of_the_right_one(monkeypatch):
    assert run("decompose") == 0
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(driver, "code_of", lambda *_: {"digest": "other", "python": "3"})
        patch.setattr(driver, "write_page", lambda *_: pathlib.Path("absent").read_text())
        assert run("decompose") == 2
    assert run("decompose") == 0
    assert contents() == before


def test_a_users_file_in_the_way_of_a_new_result_is_kept(capsys):
    assert run("decompose") == 0
    pathlib.Path("out/tokens").mkdir()
    pathlib.Path("out/tokens/part-000000.parquet").write_text("mine")
    before = contents()
    assert run("decompose", "--per_token", "--overwrite") == 2
    assert "holds other results (part-000000.parquet)" in capsys.readouterr().err
    assert contents() == before


def test_a_manifest_cannot_have_a_file_outside_its_folder_removed():
    assert run("lens") == 0
    manifest = json.loads(pathlib.Path("out/manifest.json").read_text())
    outside = ["../pairs.tsv", str(pathlib.Path("sources.txt").resolve())]
    manifest["files"] += outside
    manifest["checksums"] |= {name: sha256(pathlib.Path("out", name)) for name in outside}
    pathlib.Path("out/manifest.json").write_text(json.dumps(manifest))
    assert run("lens") == 0
    assert all(pathlib.Path(name).exists() for name in ("pairs.tsv", "sources.txt"))


@pytest.mark.parametrize("command", NAMES)
def test_no_input_that_is_given_twice_is_lost(command, capsys):
    flags, required = flags_of(command), cli.COMMANDS[command].alternatives()
    valid = {"closer": "higher", "threshold": 0.5}
    for name in {"table", "join", "study", "model", "models", "input", "test", "calibration", "relation"} & set(flags):
        if isinstance(flags[name].default, list):
            flags([command, f"--{name}=a", f"--{name}=b"])
            assert flags[name].value == ["a", "b"]
        elif name == "table" and "join" in flags:
            given = [f"--{one}={valid.get(one, 'x')}" for one, *_ in required]
            _, parsed = cli.parse([command, *given, "--table=a", "--table", "b"])
            assert parsed.table.endswith("a,b")
        else:
            assert cli.run([command, f"--{name}=a", f"--{name}", "b"]) == 2
            assert f"--{name} is given twice, as a and b" in capsys.readouterr().err


def test_a_flag_overrules_a_flag_file_and_a_scripts_default():
    pathlib.Path("usual.flags").write_text("--input=absent.txt\n--model=absent")
    command, *flags = arguments("evaluate")
    assert cli.run([command, "--flagfile=usual.flags", "--out=elsewhere", "--windows=1", *flags]) == 0
    assert json.loads(pathlib.Path("out/manifest.json").read_text())["flags"]["windows"] == 4
