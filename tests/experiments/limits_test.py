import pandas as pd
import pytest

from geomjax import stats
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.data import text


@pytest.mark.parametrize(
    "arguments",
    [
        ["study", "--seeds=10001"],
        ["relations", "--model=a", "--relation=b", "--trials=10001"],
        ["probe", "--model=a", "--task=words", "--input=b", "--seeds=10001"],
    ],
)
def test_too_many_repeats_are_refused_before_any_work(arguments, tmp_path, capsys):
    assert cli.run([*arguments, f"--out={tmp_path / 'out'}"]) == 2
    assert "10001 is out of range" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_too_many_resamples_are_refused():
    with pytest.raises(stats.TableError, match="10,000,000"):
        stats.mean_interval(pd.DataFrame({"x": [1, 2, 4]}), value="x", resamples=10**7 + 1)


def test_an_endless_line_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_LONGEST_LINE", 10)
    (tmp_path / "a.txt").write_text("123456789\n" + "x" * 100)
    with pytest.raises(InputError, match="line 2: it has over 10 characters"):
        list(text.read_lines(tmp_path / "a.txt"))
