"""What the store promises, for every analysis."""

import itertools
import json
import os
import pathlib
import random
import shutil

import pytest

from geomjax.experiments import cli
from geomjax.experiments.analyses import driver
from geomjax.experiments.analyses.decompose import reading, splitting
from geomjax.experiments.analyses.library import analysis_named
from geomjax.experiments.store.store import Layout, open_store
from tests.experiments import every_analysis
from tests.experiments.every_analysis import ANALYSES, arguments, change_weights, contents, run, tables
from tests.manual_test import NAMES, flags_of

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)
    monkeypatch.setattr(reading, "WINDOW", 3)


@pytest.mark.parametrize("command", ANALYSES)
def test_other_weights_need_overwrite_and_a_failed_overwrite_loses_nothing(command, monkeypatch, capsys):
    assert run(command) == 0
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
    assert "had other weights" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(driver, "write_page", lambda *_: pathlib.Path("absent").read_text())
        assert run(command, "--overwrite") == 2
    assert contents() == before

    assert run(command, "--overwrite") == run(command) == 0
    after = contents()
    assert json.loads(after["manifest.json"])["weights"] != json.loads(before["manifest.json"])["weights"]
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


def stopping_at(patch, moment):
    """Copies out/ to stopped/ just before so many files have been put in place: that is what a kill would leave."""
    replace, count = os.replace, itertools.count()

    def watched(source, target):
        if next(count) == moment:
            shutil.copytree("out", "stopped")
        replace(source, target)

    patch.setattr(os, "replace", watched)
    return count


@pytest.mark.parametrize(
    ("command", "flags"),
    [*((command, ()) for command in ANALYSES), ("evaluate", ("--run=none-s0,none-s1",)), ("decompose", ("--run=all",))],
)
@pytest.mark.parametrize("overwriting", [False, True])
def test_a_kill_at_a_random_moment_changes_no_table(command, flags, overwriting, monkeypatch):
    if overwriting:
        assert run(command, *flags, "--out=earlier") == 0
        change_weights(monkeypatch)
        flags = (*flags, "--overwrite")

    def unbroken(moment):
        for folder in ("out", "stopped"):
            shutil.rmtree(folder, ignore_errors=True)
        if overwriting:
            shutil.copytree("earlier", "out")
        with monkeypatch.context() as patch:
            count = stopping_at(patch, moment)
            assert run(command, *flags) == 0
        return next(count)

    unbroken(None)  # The first call also fills the cache.
    writes, expected = unbroken(None), tables()
    for moment in random.Random(command).sample(range(writes), 2):
        unbroken(moment)
        shutil.rmtree("out")
        pathlib.Path("stopped").rename("out")
        assert run(command, *flags) == 0, moment
        assert tables() == expected, moment


def test_every_moment_of_replacing_results_is_safe(monkeypatch):
    layout = Layout("test", ["a.csv", "b.csv"], ["kept/*"])

    def write(folder, name, content):
        with open_store(folder, layout) as store:
            store.begin({"format_version": 1, "identity": content}, lambda _, asked: asked, overwrite=True)
            for path in (store.results / name, store.results / "report.html", store.keeping(f"kept/{name}")):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(content)
            store.finish()

    states = set()
    for moment in range(6):
        shutil.rmtree("stopped", ignore_errors=True)
        write("out", "a.csv", "old")
        with monkeypatch.context() as patch:
            stopping_at(patch, moment)
            write("out", "b.csv", "new")
        with open_store("stopped", layout):
            found = {name: text.decode() for name, text in contents("stopped").items() if name != "manifest.json"}
        name, text = ("a.csv", "old") if "a.csv" in found else ("b.csv", "new")
        assert found == dict.fromkeys([name, f"kept/{name}", "report.html"], text)
        states.add(text)
    assert states == {"old", "new"}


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
    manifest["files"] += ["../pairs.tsv", str(pathlib.Path("sources.txt").resolve())]
    pathlib.Path("out/manifest.json").write_text(json.dumps(manifest))
    assert run("lens") == 0
    assert all(pathlib.Path(name).exists() for name in ("pairs.tsv", "sources.txt"))


@pytest.mark.parametrize("command", NAMES)
def test_no_input_that_is_given_twice_is_lost(command, capsys):
    flags, required = flags_of(command), cli.COMMANDS[command].alternatives()
    for name in {"table", "join", "study", "model", "models", "input", "test", "calibration", "relation"} & set(flags):
        if isinstance(flags[name].default, list):
            flags([command, f"--{name}=a", f"--{name}=b"])
            assert flags[name].value == ["a", "b"]
        elif name == "table" and "join" in flags:
            _, parsed = cli.parse([command, *(f"--{one}=x" for one, *_ in required), "--table=a", "--table", "b"])
            assert parsed.table.endswith("a,b")
        else:
            assert cli.run([command, f"--{name}=a", f"--{name}", "b"]) == 2
            assert f"--{name} is given twice, as a and b" in capsys.readouterr().err


def test_a_flag_overrules_a_flag_file_and_a_scripts_default():
    pathlib.Path("usual.flags").write_text("--input=absent.txt\n--model=absent")
    command, *flags = arguments("evaluate")
    assert cli.run([command, "--flagfile=usual.flags", "--out=elsewhere", "--windows=1", *flags]) == 0
    assert json.loads(pathlib.Path("out/manifest.json").read_text())["flags"]["windows"] == 4
