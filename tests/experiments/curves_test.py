import fsspec
import pandas as pd
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from geomjax.experiments.training.curves import Curves


class Bucket(MemoryFileSystem):
    """In memory. Asked to append, it overwrites, as gcsfs does."""

    protocol = ("gs", "gcs")

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode.replace("a", "w"), **options)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(Bucket, "store", {})
    for name in Bucket.protocol:
        monkeypatch.setitem(_registry, name, Bucket)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", fsspec.filesystem)
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    return epath.Path("gs://bucket/study")


def test_a_bucket_keeps_every_point_once_though_the_study_is_resumed(bucket, tmp_path):
    table = pd.DataFrame({"run": "a", "step": [1, 2, 3, 4], "loss": [8.0, 4.0, 2.0, 1.0]})
    for lengths in ([1, 2, 3], [4]):
        curves = Curves(bucket)
        for length in lengths:
            curves.add(table[:length], "training")
    (tmp_path / "events").write_bytes(b"".join(x.read_bytes() for x in sorted((bucket / "tensorboard/a").iterdir())))
    events = LegacyEventFileLoader(str(tmp_path / "events")).Load()
    assert [(one.step, one.summary.value[0].simple_value) for one in events] == [(1, 8), (2, 4), (3, 2), (4, 1)]
