"""A damaged file is made again where that is possible. Otherwise it is named, and left as it is."""

import contextlib
import json
import pathlib
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
from etils import epath

from geomjax.checkpoints import orbax_store
from geomjax.checkpoints.storage import DamagedFileError
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses import driver
from geomjax.experiments.analyses.decompose import reading
from geomjax.experiments.store.cache import cached
from geomjax.experiments.store.files import read_parquet, save_parquet
from geomjax.run_mesh import RunMesh
from tests import tiny_study
from tests.experiments import every_analysis
from tests.experiments.every_analysis import contents, run, tables

pytestmark = pytest.mark.slow


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    path.write_bytes(b"")


def flip(path, place=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if place is None else place] ^= 1
    path.write_bytes(content)


def flip_first_page(path):
    flip(path, 30)


def replacing(old, new):
    def replace(path):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    return replace


def holding(text):
    return lambda path: path.write_text(text)


@pytest.mark.parametrize("damage", [cut, empty, flip, pathlib.Path.unlink])
@pytest.mark.parametrize("name", ["ids", "checksums.json"])
def test_a_cache_is_made_again_once(name, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("GEOMJAX_CACHE", str(tmp_path))
    fills = []

    def fetch():
        return cached("tokens", "key", lambda folder: fills.append((folder / "ids").write_bytes(b"12345678")))

    damage(fetch() / name)
    assert [(fetch() / "ids").read_bytes() for _ in range(2)] == [b"12345678"] * 2
    assert len(fills) == 2


def test_one_changed_bit_of_a_weight_is_found_in_its_own_run_only(tmp_path):
    # Random bits are stored as they are, so that the change is one that decompression cannot notice.
    weights = np.random.default_rng(0).integers(2**32, size=(2, 2000), dtype=np.uint32)
    folder, like = epath.Path(tmp_path), {"params": {"w": 0}}
    with orbax_store.Writer(folder) as writer:
        writer.save(1, {"weights": RunMesh.over(2, jax.devices()).place({"params": {"w": weights}})})
    wanted = weights[1, 500:504].tobytes()
    (file,) = (path for path in tmp_path.glob("1/weights/**/d/*") if wanted in path.read_bytes())
    flip(file, file.read_bytes().index(wanted))
    np.testing.assert_array_equal(orbax_store.read(folder, 1, "weights", like, 0)["params"]["w"], weights[0])
    for runs in (1, slice(2)):
        with pytest.raises(InputError, match=r"1 is damaged \(its weights do not match their checksum"):
            orbax_store.read(folder, 1, "weights", like, runs)


def test_no_changed_byte_of_a_parquet_file_changes_what_is_read(tmp_path):
    table, path = pd.DataFrame({"run": ["a", "b"], "value": [0.5, 2.0]}), tmp_path / "t.parquet"
    save_parquet(table, path)
    for place in range(0, path.stat().st_size, 2):
        flip(path, place)
        with contextlib.suppress(DamagedFileError):
            assert read_parquet(path).to_dict("list") == table.to_dict("list"), place
        flip(path, place)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A measured study, and the flags that train it."""
    folder = tmp_path_factory.mktemp("damage")
    tiny_study.write_corpora(folder)
    flags = [flag for flag in tiny_study.training_flags(folder) if "far" not in flag]
    flags += ["--steps=4", "--checkpoint_every=2", "--warmup_steps=1"]
    assert cli.run(["train", f"--out={folder / 'study'}", *flags]) == 0
    assert cli.run(["measure", f"--study={folder / 'study'}", "--scheme=sublayer", "--beam_size=1"]) == 0
    return folder / "study", flags


@pytest.fixture
def study(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "study")


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("measurements/near-s0-0000004.json", cut),
        ("measurements/near-s0-0000004.json", replacing('"loss": ', '"loss": 1')),
        ("measurements/near-s0-0000004.json", holding("{}")),
        ("sentences/near-s1-0000002.parquet", cut),
        ("sentences/near-s1-0000002.parquet", flip_first_page),
        ("geometry.csv", cut),
    ],
)
def test_measure_rebuilds(name, damage, study):
    before = contents(study)
    damage(study / name)
    damaged = {f"edited/{name}": (study / name).read_bytes()} if name.endswith(".csv") else {}
    assert cli.run(["measure", f"--study={study}"]) == 0
    assert contents(study) == before | damaged


def test_training_does_not_use_altered_tokens(study, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GEOMJAX_CACHE", str(tmp_path / "cache"))
    assert cli.run(["train", f"--out={study}", *trained[1]]) == 0
    (ids,) = tmp_path.glob("cache/tokens/*/source.ids")
    whole = ids.read_bytes()
    flip(ids)
    assert cli.run(["train", f"--out={study}", *trained[1]]) == 0
    assert f"The cache in {ids.parent} is damaged" in capsys.readouterr().err
    assert ids.read_bytes() == whole


def test_training_restores_the_lost_lines_of_its_log(study, trained):
    log = study / "training.csv"
    before = pd.read_csv(log)
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    assert cli.run(["train", f"--out={study}", *trained[1]]) == 0
    pd.testing.assert_frame_equal(pd.read_csv(log), before)


def without(key):
    return lambda path: path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != key}))


@pytest.mark.parametrize(
    ("command", "name", "damage"),
    [
        ("train", "manifest.json", without("contents")),
        ("train", "manifest.json", replacing('"seeds"', '"flags": {}}, "flags": [], "x": {"seeds"')),
        ("train", "training.csv", replacing("run,", "rum,")),
        ("train", "training.csv", lambda path: path.write_bytes(path.read_bytes()[:-4])),
        ("train", "checkpoints/model.json", pathlib.Path.unlink),
        ("train", "checkpoints/group-0/runs.json", pathlib.Path.unlink),
        ("measure", "manifest.json", holding("[]")),
        ("measure", "manifest.json", without("flags")),
        ("measure", "test.parquet", flip_first_page),
        ("export", "checkpoints/model.json", replacing("1e-05", "1e-04")),
        ("export", "checkpoints/model.json", holding('{"format_version": 1}')),
        ("export", "checkpoints/group-0/runs.json", holding('[{"task": "near"}]')),
        ("export", "checkpoints/vocabularies/target.spm", flip),
        ("export", "checkpoints/vocabularies/target.spm", empty),
        ("report", "geometry.csv", lambda path: path.write_bytes(path.read_bytes()[:-4])),
        ("report", "sentences/near-s1-0000002.parquet", cut),
    ],
)
def test_what_cannot_be_rebuilt_is_named_and_left(command, name, damage, study, trained, capsys):
    damage(study / name)
    before = contents(study)
    flags = {
        "train": [f"--out={study}", *trained[1]],
        "export": [f"--study={study}", "--run=near-s0", f"--out={study.parent / 'exported'}"],
    }
    assert cli.run([command, *flags.get(command, [f"--study={study}"])]) == 2
    assert str(study / name) in capsys.readouterr().err.splitlines()[-1]
    assert contents(study) == before


def test_a_table_that_has_lost_whole_lines_is_read_only_as_an_edit(study, capsys):
    (study.parent / "scores.csv").write_text("run,step,human\nnear-s0,2,1\n")
    command = ["score", f"--study={study}", f"--table={study.parent / 'scores.csv'}"]
    assert cli.run(command) == cli.run(command) == 0
    assert "has changed" not in capsys.readouterr().err
    table = study / "quality.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-1]))
    assert cli.run(command) == 2
    assert "quality.csv has changed since geomjax wrote it" in capsys.readouterr().err
    manifest = json.loads((study / "manifest.json").read_text())
    manifest["checksums"]["quality.csv"] = "edited"
    (study / "manifest.json").write_text(json.dumps(manifest))
    assert cli.run(command) == 0


def content_of(path):
    """safetensors writes the keys of its header in a random order."""
    content = path.read_bytes()
    if path.suffix != ".safetensors":
        return content
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


@pytest.fixture
def analyses(tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)


@pytest.mark.usefixtures("analyses")
@pytest.mark.parametrize(
    ("command", "flags", "pattern"),
    [
        ("evaluate", [], "units/*/rows.parquet"),
        ("compress", [], "measurements/rtn3/errors.parquet"),
        ("relations", [], "**/*.parquet"),
        ("relations", [], "trials/**/*.safetensors"),
        ("evaluate", ["--run=none-s0,none-s1"], "runs/none-s1/*/sums.parquet"),
    ],
)
def test_an_analysis_does_damaged_work_again(command, flags, pattern, capsys):
    assert run(command, *flags) == 0
    before, paths = tables(), list(pathlib.Path("out").glob(pattern))
    whole = list(map(content_of, paths))
    for path in paths:
        flip(path, 30 if path.suffix == ".parquet" else -1)
    assert run(command, *flags) == 0
    assert "is damaged, and is made again" in capsys.readouterr().err
    assert (tables(), list(map(content_of, paths))) == (before, whole)


@pytest.mark.usefixtures("analyses")
@pytest.mark.parametrize(
    ("command", "flag", "name", "damage"),
    [
        ("compress", "--methods=rtn4", "measurements/rtn3/text.parquet", cut),
        ("compress", "--methods=rtn4", "measurements/rtn3/errors.parquet", pathlib.Path.unlink),
        ("edit", "--site=mlp", "units/text-09aa0956dd89036b/rows.parquet", cut),
    ],
)
def test_the_damaged_work_of_another_call_is_named(command, flag, name, damage, capsys):
    assert run(command) == 0
    damage(pathlib.Path("out", name))
    before = tables()
    assert run(command, flag, "--extend") == 2
    assert f"{name} is" in capsys.readouterr().err.splitlines()[-1]
    assert tables() == before


@pytest.mark.usefixtures("analyses")
@pytest.mark.parametrize(
    "name", ["call", "work/units/sentences-000000-000002.json", "work/sentences/part-000000.parquet"]
)
def test_a_stopped_decomposition_does_damaged_work_again(name, monkeypatch):
    monkeypatch.setattr(reading, "WINDOW", 3)
    assert run("decompose", "--out=whole") == 0
    with monkeypatch.context() as patch:
        patch.setattr(driver, "write_page", lambda *_: pathlib.Path("absent").read_text())
        assert run("decompose") == 2
    cut(pathlib.Path("out/.unfinished", name))
    assert run("decompose") == 0
    assert tables() == tables("whole")
