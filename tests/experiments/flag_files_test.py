import pytest

from geomjax.errors import InputError
from geomjax.experiments.commands.flag_files import shipped_flags, with_flag_files


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them_give_the_same_flags(tmp_path, monkeypatch, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mes réglages").write_bytes("--b=é =\r\n\r\n # no\r\n  --flagfile=demo \r\n--c".encode(encoding))
    expected = ["--a", "--b=é =", *shipped_flags("demo"), "--c", "--d"]
    assert "--size=tiny" in expected
    for given in (["--flagfile=mes réglages"], ["--flagfile", "mes réglages"]):
        assert list(with_flag_files(["--a", *given, "--d"])) == expected


def test_the_users_file_wins_over_a_shipped_one_and_may_not_include_itself(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").write_text("--flagfile=demo")
    with pytest.raises(InputError, match="demo includes itself"):
        list(with_flag_files(["--flagfile=demo"]))
