"""Work that a user's code did is reused only while that code is the same."""

import json
import pathlib
import sys

import pandas as pd
import pytest

import geomjax
from geomjax.errors import InputError
from geomjax.experiments.store.user_code import code_of
from tests.experiments import every_analysis

ANALYSIS = """
import functools, jax, numpy as np, pandas as pd
import my_helpers
from geomjax.schemes.components import Components
from geomjax.experiments.analyses import Analysis, AnalysisOptions

OFFSETS, TABLE = [1, 2], np.zeros(5000)
CALLS, CACHE, count = [], {}, 0

def shifted(by):
    return lambda x: x + by

shift = shifted(10)

LAYERS, SCHEME = slice(0, 2), Components(per_head=True)

@jax.jit
def scaled(x, factor=2):
    return x * factor + np.clip(TABLE[LAYERS], min=0).sum()

class Base(Analysis):
    power = 1

class Mine(Base):
    name, Options, calls = "mine", AnalysisOptions, 0

    def work(self):
        return [piece for piece in OFFSETS if piece in {1, 2, "three"}]

    def measure(self, piece):
        global count
        from my_late import LATE
        CALLS.append(piece)
        CACHE[piece] = count = count + 1
        Mine.calls += 1
        total = float(shift(scaled(piece))) ** self.power + my_helpers.extra() + TABLE.sum() + LATE
        return pd.DataFrame({"key": "a", "unit": [piece], "total": total, "weight": 1.0})

def peak(z, e):
    return z.max(-1) * 1
"""
SOURCES = {"my_analysis": ANALYSIS, "my_helpers": "def extra(): return 100\nUNUSED = 5", "my_late": "LATE = 1000"}


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Writes the user's modules with one replacement, and imports them afresh."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(old="", new=""):
        assert any(old in source for source in SOURCES.values())
        for name, source in SOURCES.items():
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            sys.modules.pop(name, None)
        return __import__("my_analysis")

    yield write
    for name in SOURCES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("x * factor", "x / factor", True),
        ("factor=2", "factor=3", True),
        ("shifted(10)", "shifted(11)", True),
        ("power = 1", "power = 2", True),
        ("[1, 2], np", "[1], np", True),
        ("np.zeros(5000)", "1.0 * (np.arange(5000) == 2500)", True),
        ("return 100", "return 101", True),
        ("LATE = 1000", "LATE = 1001", True),
        ("min=0", "max=0", True),
        ("slice(0, 2)", "slice(0, 30)", True),
        ("UNUSED = 5", "UNUSED = 6", False),
        ("    def work(self):", '    # A comment.\n\n    def work(self):\n        """A docstring."""', False),
        ("z.max(-1) * 1", "z.max(-1) * 2", False),
    ],
)
def test_a_change_counts_if_the_analysis_can_reach_it(written, old, new, counts):
    assert (code_of(written().Mine) != code_of(written(old, new).Mine)) == counts


def test_a_users_instance_of_a_built_in_scheme_is_known_by_its_fields(written):
    written()
    before = code_of("my_analysis:SCHEME")
    written("per_head=True", "per_head=False")
    assert code_of("my_analysis:SCHEME") != before


@pytest.mark.slow
@pytest.mark.parametrize("run", ["none-s0", "none-s0,none-s1"])
def test_an_analysis_resumes_until_its_code_changes(written, run, tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)

    def estimate(module, **options):
        tables = geomjax.analyse(module.Mine, "suppression_v1", run=run, out="out", **options)
        return tables.get("mine", tables.get("variance"))["estimate"].item()

    module = written()
    assert estimate(module) == estimate(module) == 1113
    assert [1, 2] * len(run.split(",")) == module.CALLS
    changed = written("factor=2", "factor=4")
    with pytest.raises(InputError, match="the code of mine, or a value that it reads, has changed"):
        estimate(changed)
    assert estimate(changed, overwrite=True) == 1116

    for path in pathlib.Path("out").rglob("manifest.json"):  # As the first release wrote them.
        manifest = json.loads(path.read_text()) | {"identity": "earlier"}
        path.write_text(json.dumps({key: value for key, value in manifest.items() if key != "code"}))
    assert estimate(written()) == 1113


@pytest.mark.slow
def test_a_changed_indicator_is_measured_again_over_runs(written, tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)

    def peaks():
        assert every_analysis.run("decompose", "--run=all", "--indicator=my_analysis:peak") == 0
        return pd.read_csv("out/by_run.csv").query("indicator == 'peak'")["value"].dropna().to_numpy()

    written()
    before = peaks()
    written("z.max(-1) * 1", "z.max(-1) * 2")
    assert before.any()
    assert peaks() == pytest.approx(2 * before)
