"""Commands go on from the folders that each release stored, and extend them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax.checkpoints import references
from geomjax.experiments import cli
from geomjax.experiments.analyses.base import Analysis
from tests.experiments.planted_relation import planted
from tests.listing import check_listed
from tests.release import pin
from tests.release.corrections import SHARES, allowing_for_skew
from tests.stand_ins import overruled

pytestmark = pytest.mark.slow

# Tables of the reports, whose methods have since been corrected.
DERIVED = ("correlations", "decodings", "seeds_", "sweep_means", "sweep_comp", "sweep_corr")


@pytest.fixture
def released(archives, tmp_path, monkeypatch):
    """Copies a folder such as v1/stopped/edit, with its inputs, and returns it with the same one finished."""
    pin.link_fixtures(tmp_path)
    monkeypatch.chdir(tmp_path)
    load = references.load_pretrained
    monkeypatch.setattr(
        references, "load_pretrained", lambda name, **k: planted() if name == "planted" else load(name, **k)
    )

    def copy(name):
        release, _, command = name.split("/")
        for path in [*(archives / release).glob("*.*"), *(archives / release).glob("finished/export*")]:
            (link := tmp_path / path.relative_to(archives / release)).parent.mkdir(exist_ok=True)
            link.symlink_to(path)
        return shutil.copytree(archives / name, tmp_path / command), archives / release / "finished" / command

    return copy


@pytest.fixture
def measured(monkeypatch):
    """The names of the units of work that analyses compute."""
    names, save = [], Analysis._save
    monkeypatch.setattr(Analysis, "_save", lambda self, unit, found: names.append(unit.name) or save(self, unit, found))
    return names


def run(folder, *flags):
    command, *pinned = pin.arguments(folder.name, folder.name)
    return cli.run([command, *overruled(pinned, flags)])


def results_in(folder):
    paths = (path for path in folder.rglob("[!.]*.*") if path.is_file() and "/." not in str(path))
    return {path: path.read_bytes() for path in paths if path.name != "manifest.json"}


def assert_has_the_pinned_tables(folder, pinned):
    names = [path.relative_to(pinned) for path in pinned.rglob("*.csv") if not path.name.startswith(DERIVED)]
    assert names
    for name in names:
        now, then = pd.read_csv(folder / name), pd.read_csv(pinned / name)
        assert list(now)[: then.shape[1]] == list(then), name
        then = then.drop(columns="note", errors="ignore")
        if (folder.name, name.stem) in SHARES:
            then = allowing_for_skew(then)
        pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4, rtol=1e-3, obj=str(name))


# Each command once, and again only where the other release or state takes another path.
@pytest.mark.parametrize(
    "name",
    [
        *(f"v1/finished/{command}" for command in ("decompose", "dissect", "lens")),
        *(f"v1/stopped/{command}" for command in ("decompose", "probe", "edit", "compress", "study", "measure")),
        *(f"v2/finished/{command}" for command in ("decompose-runs", "dissect", "lens", "sweep")),
        *(f"v2/stopped/{command}" for command in ("evaluate-runs", "compress", "relations", "suppress", "pretrain")),
    ],
)
def test_the_same_command_goes_on_from_a_released_folder(name, released):
    folder, finished = released(name)
    saved = {path: path.read_bytes() for path in folder.glob("[mt]*/**/*.parquet") if folder.name != "decompose"}
    assert run(folder) == 0
    assert_has_the_pinned_tables(folder, finished)
    assert {path: path.read_bytes() for path in saved} == saved
    assert not list(folder.glob(".unfinished*"))
    check_listed(folder)


@pytest.mark.parametrize(
    ("name", "flags", "table", "column", "added", "units"),
    [
        ("v1/finished/edit", "--site=mlp --extend", "scores", "edit", {"mlp (0, 1)", "mlp (1, 0)"}, 4),
        ("v2/finished/edit", "--site=mlp --extend", "scores", "edit", {"mlp (0, 1)", "mlp (1, 0)"}, 4),
        ("v1/finished/evaluate", "--choice=q.jsonl --extend", "scores", "task", {"q"}, 1),
        ("v1/finished/compress", "--methods=rtn4 --extend", "compression", "method", {"rtn4"}, 1),
        ("v2/finished/compress", "--methods=rtn4,rtn3 --extend", "compression", "method", {"rtn4"}, 1),
        ("v1/finished/relations", "--trials=3", "predictions", "trial", {2}, 2),
        ("v2/finished/evaluate-runs", "--run=all", "by_run", "run", {"gated-s0", "gated-s1"}, 4),
        ("v1/finished/study", "--seeds=2", "quality", "seed", {1}, None),
        ("v2/finished/study", "--seeds=2", "quality", "seed", {1}, None),
        ("v1/finished/suppress", "--steps=6", "quality", "step", {6}, None),
        ("v2/finished/pretrain", "--steps=6", "quality", "step", {6}, None),
    ],
)
def test_a_released_folder_is_extended(name, flags, table, column, added, units, released, measured):
    folder, _ = released(name)
    (folder.parent / "q.jsonl").write_text(json.dumps({"context": "one", "choices": ["two", "six"], "answer": 0}))
    before = pd.read_csv(folder / f"{table}.csv")
    assert run(folder, *flags.split()) == 0
    now = pd.read_csv(folder / f"{table}.csv")
    is_new = now[column].isin(added)
    assert set(now.loc[is_new, column]) == added
    earlier = now.loc[~is_new, list(before)].reset_index(drop=True)
    pd.testing.assert_frame_equal(earlier, before, atol=1e-4, rtol=1e-3, check_dtype=False)
    assert units in (None, len(measured))


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("v1/finished/decompose", "--scheme=tokenwise", "--scheme was sublayer"),
        ("v2/finished/decompose", "--input=numbers.tsv", "another --input"),
        ("v1/finished/lens", "--run=none-s1", "may have had other weights"),
        ("v1/finished/compress", "--run=none-s1", "may have had other weights"),
        ("v2/finished/edit", "--run=none-s1", "had other weights"),
        ("v2/finished/edit", "--site=mlp", "--extend"),
        ("v2/finished/relations", "--seed=1", "--seed was 0"),
        ("v2/finished/heads", "--methods=direct,zero", "another version of geomjax"),  # Its logits were not centred.
    ],
)
def test_a_released_folder_is_not_mixed_with_other_results(name, flag, message, released, capsys):
    folder, _ = released(name)
    before = results_in(folder)
    assert run(folder, flag) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("name", ["v1/finished/lens", "v2/finished/heads"])
def test_overwriting_a_released_folder_leaves_none_of_its_files_unlisted(name, released):
    folder, _ = released(name)
    assert run(folder, "--run=none-s1", "--overwrite") == 0
    left = {str(path.relative_to(folder)) for path in results_in(folder) if "edited" not in path.parts}
    assert left == set(json.loads((folder / "manifest.json").read_text())["checksums"])


@pytest.mark.parametrize("command", ["decompose", "dissect", "probe"])
def test_released_results_that_record_no_weights_are_not_replaced_by_others(command, released, monkeypatch, capsys):
    folder, _ = released(f"v1/finished/{command}")
    load = references.load_run
    monkeypatch.setattr(references, "load_run", lambda study, _, step, **more: load(study, "numbers-s1", step, **more))
    if command == "probe":  # So small a probe gives one label whatever the weights.
        pd.read_csv(folder / "scores.csv").assign(estimate=0.9).to_csv(folder / "scores.csv", index=False)
    before = results_in(folder)
    assert run(folder) == 2
    assert "may have had other weights" in capsys.readouterr().err
    assert results_in(folder) == before


def test_a_released_study_keeps_the_measurements_of_weights_that_are_gone(released):
    folder, finished = released("v1/finished/study")
    shutil.rmtree(folder / "checkpoints/group-0/2")
    for table in ("geometry", "quality"):
        (folder / f"{table}.csv").unlink()
    assert cli.run(["measure", "--study=study"]) == 0
    assert_has_the_pinned_tables(folder, finished)


def test_reading_a_released_study_writes_nothing_in_it(released):
    folder, _ = released("v1/finished/study")
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    geomjax.load(folder, run="numbers-s0")
    assert len(geomjax.load_runs(folder).log) == 2
    assert cli.run(["report", "--study=study", "--out=elsewhere"]) == 0
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_a_released_task_of_ones_own_goes_on_as_if_unbroken(released):
    folder, _ = released("v2/finished/own")
    extended, fresh = (pin.train_own_task(out, seeds=3, steps=6) for out in (folder, "fresh"))
    pd.testing.assert_frame_equal(extended.log, fresh.log, atol=1e-5)


def test_a_released_export_is_the_run(archives):
    exported, run = (
        geomjax.load(archives / "v1/finished/export"),
        geomjax.load(pin.FIXTURES / "study_v1", run="numbers-s0"),
    )
    np.testing.assert_allclose(*(model.decompose("ena", "one").table() for model in (exported, run)), atol=1e-6)
