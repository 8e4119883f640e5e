import pytest
from etils import epath

from geomjax.checkpoints.paths import matching
from geomjax.errors import InputError
from geomjax.experiments.store.results import open_store
from tests.tiny_study import ROOT


def test_brackets_in_a_folders_path_are_no_pattern(tmp_path):
    for name in ("run[1]", "run1"):
        (tmp_path / name / "units").mkdir(parents=True)
        (tmp_path / name / "units/text.parquet").touch()
    (tmp_path / "run[1]/report.html").touch()
    with (
        pytest.raises(InputError, match=r"other results \(report.html\)"),
        open_store(tmp_path / "run[1]", "edit"),
    ):
        pass
    assert matching(epath.Path(tmp_path / "run[1]"), "units/*.parquet") == [tmp_path / "run[1]/units/text.parquet"]


def test_no_folder_of_results_is_searched_with_glob():
    """epath's reads the folder's own path as a pattern. These search models' folders."""
    users = {path.name for path in (ROOT / "experiments").rglob("*.py") if ".glob(" in path.read_text("utf-8")}
    assert users == {"copies.py", "external.py"}
