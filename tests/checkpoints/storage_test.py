"""Writes, hashes and the store, without a model in the way."""

import dataclasses
import hashlib

import pandas as pd
import pytest

from geomjax.checkpoints import storage
from geomjax.checkpoints.digests import model_digest
from geomjax.directional import Edit
from geomjax.errors import InputError
from geomjax.experiments.store.store import Layout, open_store
from tests.experiments.tiny_language_model import CHECKPOINT

LAYOUT = Layout("test", ["a.csv"], ["kept/*"])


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


def begin(store, identity, weights="w", overwrite=False):
    manifest = {"format_version": 1, "identity": identity, "weights": weights, "flags": {"model": "m"}}
    store.begin(manifest, lambda _, asked: asked, overwrite=overwrite)


def write(folder, value, **options):
    with open_store(folder, LAYOUT) as store:
        begin(store, "call", **options)
        store.save_tables({"a": store.cached("kept/part", lambda: pd.DataFrame({"value": [value]}))})
        store.finish()
    return pd.read_csv(folder / "a.csv").value.item()


def test_saved_work_is_reused_but_never_for_other_weights_or_under_overwrite(tmp_path):
    assert [write(tmp_path, 1), write(tmp_path, 2)] == [1, 1]
    with pytest.raises(InputError, match="other weights"):
        write(tmp_path, 3, weights="other")
    assert write(tmp_path, 4, weights="other", overwrite=True) == 4


@pytest.mark.parametrize("lost", ["a.csv", "report.html"])  # The page has no checksum to give it away.
def test_a_folder_that_lacks_a_result_is_not_finished(tmp_path, lost):
    with open_store(tmp_path, LAYOUT) as store:
        begin(store, "call")
        for name in ("a.csv", "report.html"):
            storage.save_bytes(b"result", store.results / name)
        store.finish()
    with open_store(tmp_path, LAYOUT) as store:
        assert store.is_finished("call")
        (tmp_path / lost).unlink()
        assert not store.is_finished("call")


def test_only_the_same_call_resumes_from_saved_progress(tmp_path):
    with open_store(tmp_path, LAYOUT) as store:
        begin(store, "one")
        store.save_progress(b"half")
    for identity, progress in [("one", b"half"), ("another", None)]:
        with open_store(tmp_path, LAYOUT) as store:
            begin(store, identity)
            assert store.progress() == progress
