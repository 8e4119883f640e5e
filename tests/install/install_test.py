"""geomjax as a user gets it: in an empty environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib

import pandas as pd
import pytest

from tests.tiny_study import ROOT

ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would keep, as they are now, in a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["commit", "--message=Copy"]):
        call("git", "-c", "user.name=test", "-c", "user.email=", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    call(sys.executable, "-m", "venv", folder, cwd=folder)
    return folder / "bin"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_has_every_file_and_runs(origin, repository, programs, tmp_path):
    """The second install finds the dependencies that the first one brought, and has the same files."""
    source = f"git+{repository.as_uri()}"
    if origin == "wheel":
        call(programs / "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
        (source,) = tmp_path.glob("*.whl")
    call(programs / "pip", "uninstall", "--yes", "geomjax", cwd=tmp_path)
    call(programs / "pip", "install", "--no-compile", f"--constraint={ROOT / 'constraints.txt'}", source, cwd=tmp_path)

    (package,) = programs.parent.glob("lib/*/site-packages/geomjax")
    assert not any((package.parent / name).exists() for name in ("stats", "experiments", "checkpoints", "tests"))
    shipped = call("git", "ls-files", "stats", "experiments", "checkpoints", cwd=repository).splitlines()
    assert [name for name in shipped if not (package / name).is_file()] == []

    # Python 3.11's own pip installs nothing for an extra whose name the build has respelt.
    (metadata,) = package.parent.glob("geomjax-*.dist-info/METADATA")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [name for name in extras if f"Provides-Extra: {name}\n" not in metadata.read_text("utf-8")] == []

    (tmp_path / "stats").mkdir()  # A user's own folder must not shadow ours.
    assert "--seeds" in call(programs / "geomjax", "study", "--help", cwd=tmp_path)
    if origin == "git":
        return
    short = ["--seeds=1", "--steps=4", "--checkpoint_every=2", "--max_test_pairs=4", "--scheme=sublayer"]
    call(programs / "geomjax", "study", "--out=my démo", *short, cwd=tmp_path)
    assert pd.read_csv(tmp_path / "my démo/quality.csv").task.nunique() == 3
    assert "<img" in (tmp_path / "my démo/report.html").read_text("utf-8")
