"""Programs and folders from every release keep working."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints import references
from geomjax.experiments import cli
from geomjax.experiments.reports.kit import style
from tests.experiments import every_analysis
from tests.experiments.planted_relation import planted
from tests.release import pin
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

RESUMING = [command for command, (_, stop) in pin.COMMANDS.items() if stop and command != "heads"]
SINCE_THE_SECOND = ("pretrain", "evaluate-runs", "decompose-runs")
# Tables of the studies' reports, whose methods have since been corrected.
DERIVED = ("correlations", "decodings", "seeds_against", "sweep_means", "sweep_comp", "sweep_corr")


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    for release in ("v1", "v2"):
        with tarfile.open(pin.FIXTURES / f"release_{release}.tar.xz") as file:
            file.extractall(folder / release, filter="data")
    # This table lists one model at two steps, which it now has to say.
    rows = ["task,run,step,model,shared_weights", "t,a,1,finished/export,no", "t,a,2,finished/export,yes"]
    (folder / "v1/models.csv").write_text("\n".join(rows))
    return folder


@pytest.fixture(params=["v1", "v2"])
def archive(request, archives):
    return archives / request.param


@pytest.fixture
def here(archive, tmp_path, monkeypatch):
    shutil.copytree(archive, tmp_path, dirs_exist_ok=True)
    pin.link_fixtures(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(style, "render", lambda _: {"png": (ROOT / "docs/figures/cost-per-run.png").read_bytes()})
    load = references.load_pretrained
    monkeypatch.setattr(
        references, "load_pretrained", lambda name, **k: planted() if name == "planted" else load(name, **k)
    )
    return tmp_path


def assert_has_the_pinned_tables(folder, pinned):
    names = [path.relative_to(pinned) for path in pinned.rglob("*.csv") if not path.name.startswith(DERIVED)]
    assert names
    for name in names:
        now, then = pd.read_csv(folder / name), pd.read_csv(pinned / name)
        assert list(now)[: then.shape[1]] == list(then), name
        then = then.drop(columns="note", errors="ignore")
        pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4, rtol=1e-3, obj=str(name))


@pytest.mark.parametrize("state", ["finished", "stopped"])
@pytest.mark.parametrize(
    ("archive", "command"),
    [*(("v1", name) for name in RESUMING if name not in SINCE_THE_SECOND), *(("v2", name) for name in RESUMING)],
    indirect=["archive"],
)
def test_the_same_command_goes_on_from_a_released_folder(command, state, here, archive):
    folder = here / state / command
    kept = {path: path.read_bytes() for path in folder.glob("[mt]*/**/*.parquet") if command != "decompose"}
    assert cli.run(pin.arguments(command, f"{state}/{command}")) == 0
    assert_has_the_pinned_tables(folder, archive / "finished" / command)
    assert {path: path.read_bytes() for path in kept} == kept
    assert not list(folder.glob(".unfinished*"))


@pytest.mark.parametrize(
    ("command", "flags", "table", "column", "added"),
    [
        ("edit", ["--site=mlp", "--extend"], "edits", "site", "mlp"),
        ("evaluate", ["--choice=q.jsonl", "--extend"], "scores", "task", "q"),
        ("compress", ["--methods=rtn4", "--extend"], "compression", "method", "rtn4"),
        ("relations", ["--trials=3"], "predictions", "trial", 2),
        ("study", ["--seeds=2"], "quality", "seed", 1),
    ],
)
def test_a_released_folder_is_extended(command, flags, table, column, added, here):
    (here / "q.jsonl").write_text(json.dumps({"context": "one", "choices": ["two", "six"], "answer": 0}))
    path = here / "finished" / command / f"{table}.csv"
    before = set(pd.read_csv(path)[column])
    assert cli.run([*pin.arguments(command, f"finished/{command}"), *flags]) == 0
    assert set(pd.read_csv(path)[column]) == before | {added} != before


@pytest.mark.parametrize("archive", ["v2"], indirect=True)
def test_released_heads_are_kept_apart_from_todays_centred_logits(here, capsys):
    before = every_analysis.contents("finished/heads")
    assert cli.run(pin.arguments("heads", "finished/heads")) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert every_analysis.contents("finished/heads") == before
    assert cli.run([*pin.arguments("heads", "finished/heads"), "--overwrite"]) == 0


@pytest.mark.parametrize("archive", ["v2"], indirect=True)
def test_a_released_task_of_ones_own_goes_on_as_if_unbroken(here):
    extended, fresh = (pin.train_own_task(out, seeds=3, steps=6) for out in ("finished/own", "fresh"))
    pd.testing.assert_frame_equal(extended.log, fresh.log, atol=1e-5)


@pytest.mark.parametrize("archive", ["v1"], indirect=True)
@pytest.mark.parametrize("command", ["decompose", "dissect", "probe"])
def test_released_results_that_record_no_weights_are_not_replaced_by_others(command, here, monkeypatch, capsys):
    load = references.load_run
    monkeypatch.setattr(references, "load_run", lambda study, _, step: load(study, "numbers-s1", step))
    if command == "probe":  # So small a probe gives one label whatever the weights.
        scores = here / "finished/probe/scores.csv"
        pd.read_csv(scores).assign(estimate=0.9).to_csv(scores, index=False)
    before = {path: path.read_bytes() for path in (here / "finished" / command).rglob("*.*") if path.is_file()}
    assert cli.run(pin.arguments(command, f"finished/{command}")) == 2
    assert "may have had other weights" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


def test_a_released_export_is_the_run(here):
    exported, run = geomjax.load("finished/export"), geomjax.load("study_v1", run="numbers-s0")
    np.testing.assert_allclose(*(model.decompose("ena", "one").table() for model in (exported, run)), atol=1e-6)
