"""A seed trains to the weights that the latest release gave it, bit for bit.

Training magnifies any change of rounding until scores differ, so no tolerance would show one in a few steps. Both
sides run here and now, since the bits also depend on the processor and on JAX.
"""

import io
import subprocess
import tarfile

import jax
import numpy as np
import pytest

import geomjax
from benchmarks.commands import run_command
from tests.release.pin import FIXTURES
from tests.tiny_study import ROOT

pytestmark = pytest.mark.slow

RELEASE = "4303f34"


@pytest.fixture
def release(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as file:
        file.extractall(tmp_path / "release", filter="data")
    return tmp_path / "release"


def test_a_seed_trains_to_the_released_weights(release, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")  # The code that users run.
    flags = [f"--flagfile={FIXTURES / 'study_v1.flags'}", f"--data_dir={FIXTURES}", "--steps=20"]
    for name, checkout in (("now", ROOT), ("then", release)):
        run_command("train", *flags, f"--out={tmp_path / name}", checkout=checkout)
    assert '"geomjax": "0.1.0"' in (tmp_path / "then/manifest.json").read_text()
    now, then = (geomjax.load(tmp_path / name, run="numbers-s1").checkpoint.params for name in ("now", "then"))
    jax.tree.map(np.testing.assert_array_equal, now, then)
