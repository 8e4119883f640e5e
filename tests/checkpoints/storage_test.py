"""Writes, hashes and the store, without a model in the way."""

import dataclasses
import hashlib
import itertools
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from etils import epath

from geomjax.checkpoints import storage
from geomjax.checkpoints.digests import model_digest
from geomjax.directional import Edit
from geomjax.errors import InputError
from geomjax.experiments.store.manifest import new_manifest
from geomjax.experiments.store.mixing import joined
from geomjax.experiments.store.results import open_store
from geomjax.experiments.store.units import Unit, UnitStore
from tests.experiments.tiny_language_model import CHECKPOINT


def test_a_write_that_fails_leaves_the_old_content_and_nothing_else(tmp_path):
    def write_half():
        with storage.atomic_write(tmp_path / "file") as file:
            file.write(b"ne")
            raise KeyboardInterrupt

    storage.save_bytes(b"old", tmp_path / "file")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_later_format_is_refused():
    with pytest.raises(InputError, match="format_version 2"):
        storage.check_format("file", {"format_version": 2}, 1)


def test_a_hash_covers_a_long_file(tmp_path):
    content = bytes(3 << 20) + b"end"
    (tmp_path / "file").write_bytes(content)
    assert storage.sha256(tmp_path / "file") == hashlib.sha256(content).hexdigest()


def test_runs_that_differ_only_in_their_suppression_have_other_digests():
    edits = [None, Edit.of("value", 2), Edit.of("value", 2, parallel=0.5), Edit.of("attention", 2)]
    assert len({model_digest(dataclasses.replace(CHECKPOINT, intervention=edit)) for edit in edits}) == 4


def begin(store, identity="call", weights="w", overwrite=False):
    asked = new_manifest(flags={"model": "m"}, inputs={}, identity=identity, weights=weights)
    if store.earlier and not overwrite:
        asked = joined(store.folder, store.earlier, asked, {}, compare_code=False)
    store.begin(asked, overwrite=overwrite)


def write(folder, value, name="a", key=None, finish=True, **options):
    """Measures one unit, unless it is there. Returns its value."""
    with open_store(folder, "test") as store:
        begin(store, **options)
        unit = Unit(name, key=key)
        table = (store.find(unit) or store.save(unit, pd.DataFrame({"value": [value]})))["sums"]
        store.save_tables({name: table})
        storage.save_bytes(str(value).encode(), store.results / "report.html")
        if finish:
            store.finish()
    return table["value"].item()


def test_saved_work_is_reused_but_never_for_other_weights_or_keys_or_under_overwrite(tmp_path):
    assert [write(tmp_path, 1), write(tmp_path, 2), write(tmp_path, 3, key="other")] == [1, 1, 3]
    with pytest.raises(InputError, match="other weights"):
        write(tmp_path, 4, weights="other")
    assert write(tmp_path, 5, key="other", overwrite=True) == 5


@pytest.mark.parametrize("lost", ["a.csv", "report.html", "units/a/sums.parquet"])
def test_a_folder_that_lacks_a_file_is_not_finished(tmp_path, lost):
    write(tmp_path, 1)
    with open_store(tmp_path, "test") as store:
        assert store.is_finished("call")
        (tmp_path / lost).unlink()
        assert not store.is_finished("call")


def test_a_stopped_call_resumes_but_only_the_same_one_takes_up_an_overwrite(tmp_path):
    assert [write(tmp_path, 1, finish=False), write(tmp_path, 2)] == [1, 1]
    assert [write(tmp_path, value, overwrite=True, finish=False) for value in (3, 4)] == [3, 3]
    assert write(tmp_path, 5, identity="another", overwrite=True, finish=False) == 5
    assert write(tmp_path, 6) == 1


def test_a_unit_that_is_measured_again_leaves_none_of_its_earlier_files(tmp_path):
    for key, names in enumerate([["part-0.parquet", "part-1.parquet"], ["part-0.parquet"]]):
        with open_store(tmp_path, "test") as store:
            begin(store)
            store.save(Unit("parts", key=key), dict.fromkeys(names, pd.DataFrame({"value": [key]})))
            store.finish()
        assert sorted(path.name for path in tmp_path.glob("*.parquet")) == names


def test_every_moment_of_replacing_results_is_safe(tmp_path, monkeypatch):
    out, replace, count = tmp_path / "out", os.replace, itertools.count()

    def copy_first(source, target):
        shutil.copytree(out, tmp_path / f"stopped-{next(count)}")
        replace(source, target)

    write(out, 1, "a")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_first)
        write(out, 2, "b", overwrite=True)
    states = set()
    for folder in tmp_path.glob("stopped-*"):
        with open_store(folder, "test") as store:
            listed = set(store.earlier["checksums"])
            assert store.is_finished("call")
        name = {"1": "a", "2": "b"}[(folder / "report.html").read_text()]
        assert listed == {f"{name}.csv", f"units/{name}.json", f"units/{name}/sums.parquet", "report.html"}
        assert {path.name for path in [*folder.glob("*.csv"), *folder.glob("units/*.json")]} == {
            f"{name}.csv",
            f"{name}.json",
        }
        states.add(name)
    assert states == {"a", "b"}


def test_each_kind_of_value_comes_back_and_a_damaged_unit_is_missing(tmp_path):
    units, work = UnitStore(epath.Path(tmp_path)), [Unit(str(number), key=number) for number in range(5)]
    measured = {"array": np.eye(2), "facts": {"n": 1}, "notes/0.txt": lambda path: storage.save_bytes(b"note", path)}
    units.save(work[0], measured)
    saved = units.read("0")
    assert (saved["array"].tolist(), saved["facts"]) == ([[1, 0], [0, 1]], {"n": 1})
    assert saved["notes/0.txt"].read_text() == "note"
    assert list(units.missing(work)) == work[1:]
    saved["notes/0.txt"].write_text("nose")
    assert list(units.missing(work)) == work
