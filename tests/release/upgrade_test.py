"""The upgrade alone, on every folder that a release stored. No model runs."""

import dataclasses
import json
import os
import shutil

import pytest
from etils import epath

from geomjax.checkpoints.huggingface.loading import load_pretrained
from geomjax.checkpoints.storage import DamagedFileError
from geomjax.errors import InputError
from geomjax.experiments.store import upgrade
from geomjax.experiments.store.folders import locking
from geomjax.experiments.store.manifest import FORMAT_VERSION, read_manifest
from geomjax.experiments.store.units import Unit, UnitStore

HASH = "0" * 64


def contents(folder):
    paths = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in paths.items() if "/." not in f"/{name}"}


def open_for_writing(folder):
    with locking(epath.Path(folder)):
        pass


def copy_of(archives, name, tmp_path):
    return shutil.copytree(archives / name, tmp_path / "out")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_manifest_reads_as_todays_without_a_write(archives):
    before = {path: path.stat().st_mtime_ns for path in archives.rglob("*")}
    paths = list(archives.glob("*/*/**/manifest.json"))
    assert len(paths) > 50
    assert {read_manifest(path.parent)["format_version"] for path in paths} == {FORMAT_VERSION}
    assert {path: path.stat().st_mtime_ns for path in archives.rglob("*")} == before


@pytest.mark.parametrize("release", ["v1/finished", "v1/stopped", "v2/finished", "v2/stopped"])
def test_no_result_changes_and_an_analysis_lists_every_file(release, archives, tmp_path):
    for folder in copy_of(archives, release, tmp_path).iterdir():
        before = contents(folder)
        open_for_writing(folder)
        after = contents(folder)
        for name, content in before.items():
            if "measurements/" in name and name.endswith(".json"):
                values = {key: value for key, value in json.loads(content).items() if key != "checksum"}
                assert values.items() <= json.loads(after[name]).items(), name
            elif not name.endswith("manifest.json"):
                assert after[name] == content, name
        open_for_writing(folder)
        assert contents(folder) == after
        if "manifest.json" in after and "command" in (manifest := json.loads(after["manifest.json"])):
            listed = {"manifest.json", *manifest["checksums"]}
            for nested in manifest["folders"]:
                inner = json.loads(after[f"{nested}/manifest.json"])
                listed |= {f"{nested}/{name}" for name in ["manifest.json", *inner["checksums"]]}
            assert listed == set(after), folder.name


def stop_while_moving(folder):
    """As the second release left an edit whose new results were whole, and partly in place."""
    staging = folder / ".unfinished"
    (staging / "results").mkdir(parents=True)
    for name in ("report.html", "scores.csv"):
        (folder / name).rename(staging / "results" / name)
    shutil.copy(folder / "manifest.json", staging)
    for name in ("scores.csv", "no_longer.csv"):
        (folder / name).write_text("earlier\n")
    edit_json(folder / "manifest.json", files=["scores.csv", "no_longer.csv"], finished=False)


@pytest.mark.parametrize(
    ("name", "is_moving"),
    [
        ("v1/finished/compress", False),
        ("v1/stopped/relations", False),
        ("v1/finished/measure", False),
        ("v2/finished/evaluate-runs", False),
        ("v2/finished/edit", True),
    ],
)
def test_an_upgrade_killed_before_any_write_goes_on_to_the_same_folder(name, is_moving, archives, tmp_path):
    unbroken = shutil.copytree(archives / name, tmp_path / "unbroken")
    open_for_writing(unbroken)
    folder, stopped, replace = copy_of(archives, name, tmp_path), [], os.replace
    if is_moving:
        stop_while_moving(folder)

    def copy_before(source, target):
        stopped.append(shutil.copytree(folder, tmp_path / f"stopped-{len(stopped)}"))
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", copy_before)
        upgrade.upgrade(epath.Path(folder))
    assert len(stopped) > 2
    for one in stopped:
        upgrade.upgrade(epath.Path(one))
        assert contents(one) == contents(unbroken), one.name


def test_a_users_files_are_not_taken_for_the_first_releases(archives, tmp_path):
    folder = copy_of(archives, "v1/finished/relations", tmp_path)
    mine = {"notes.csv", "figures/mine.png", "operators/mine.safetensors"}
    for name in mine:
        (folder / name).write_text("mine")
    assert not mine & set(read_manifest(folder)["checksums"])


def test_a_study_is_given_what_its_manifest_lacked(archives):
    manifest = read_manifest(archives / "v1/finished/suppress")
    assert (manifest["checkpoint_steps"], manifest["n_runs"]) == ([4], 2)
    for name in ("v1/stopped/study", "v1/stopped/measure"):
        assert read_manifest(archives / name)["flags"]["bleu_tokenizer"] == "13a"


def test_the_measurements_of_every_set_are_found_unless_they_were_damaged(archives, tmp_path):
    folder = copy_of(archives, "v2/finished/study", tmp_path)
    further = shutil.copytree(archives / "v2/finished/study", folder / "evaluations/news")
    path = folder / "sentences/numbers-s0-0000002.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    open_for_writing(folder)
    both = [Unit("numbers-s0-0000002"), Unit("numbers-s0-0000004")]
    missing = [list(UnitStore(epath.Path(one), within="measurements").missing(both)) for one in (folder, further)]
    assert missing == [both[:1], []]


def test_damaged_scores_that_no_one_call_can_make_again_stop_the_upgrade(archives, tmp_path):
    folder = copy_of(archives, "v2/finished/edit", tmp_path)
    whole = (folder / "units/audit.parquet").read_bytes()
    (folder / "units/audit.parquet").write_bytes(whole[:-20])
    edit_json(folder / "manifest.json", calls=json.loads((folder / "manifest.json").read_text())["calls"] * 2)
    with pytest.raises(DamagedFileError, match=r"audit\.parquet"):
        open_for_writing(folder)
    (folder / "units/audit.parquet").write_bytes(whole)
    open_for_writing(folder)
    assert any(name.startswith("audit-") for name in read_manifest(folder)["units"])


def test_a_manifest_that_lacks_an_entry_is_named(archives, tmp_path):
    folder = copy_of(archives, "v2/finished/edit", tmp_path)
    edit_json(folder / "manifest.json", flags={})
    with pytest.raises(DamagedFileError, match=r"manifest\.json is damaged: it lacks the entry 'seed'"):
        read_manifest(folder)


def test_another_programs_manifest_is_left_alone(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 1}')
    open_for_writing(tmp_path)
    assert contents(tmp_path) == {"manifest.json": b'{"format_version": 1}'}


@pytest.mark.parametrize("name", ["v1/finished/study", "v2/finished/sweep"])
def test_an_older_report_lists_its_own_files_and_no_others(name, archives, tmp_path):
    folder = copy_of(archives, name, tmp_path)
    of_the_study = {"manifest.json", "training.csv", "quality.csv", "geometry.csv", "test.parquet"}
    written = {one for one in contents(folder) if "/" not in one or one.startswith("figures/")} - of_the_study
    (folder / "mine.csv").write_text("mine")
    upgrade.list_report(epath.Path(folder))
    assert set(json.loads((folder / ".report.json").read_text())["files"]) & set(contents(folder)) == written


@pytest.mark.parametrize(("choice", "is_same"), [("de+en", True), ("en+de", False)])
def test_columns_that_are_chosen_in_the_files_order_are_the_same_corpus(choice, is_same):
    manifest = {"inputs": {"a.csv": HASH}, "contents": {"task": [["t", [[HASH]]]]}}
    upgrade.name_columns(manifest, {f"a.csv:{choice}": f"{HASH}:{choice}"}, lambda _: ("de", "en"))
    assert manifest["contents"]["task"] == [["t", [[f"{HASH}:de+en" if is_same else HASH]]]]


def test_translations_without_the_models_rules_are_not_extended(archives):
    folder = archives / "v2/finished/measure"
    model = load_pretrained(archives / "v2/finished/export")

    def searching(**rules):
        return lambda: dataclasses.replace(model, search=dataclasses.replace(model.search, **rules))

    for load in (searching(), searching(early_stopping="marian")):  # The study keeps its own way to stop.
        upgrade.refuse_older_translations(folder, read_manifest(folder), load)
    with pytest.raises(InputError, match="without the model's generation settings"):
        upgrade.refuse_older_translations(folder, read_manifest(folder), searching(word_penalty=1.0))
