import gzip

import numpy as np
import pandas as pd
import pytest

from geomjax import stats

PLAIN = "run,step,bleu\nа,1000,0.5\nb,2000,\nc,3000,-12.25\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")
EXPECTED = pd.DataFrame({"run": ["а", "b", "c"], "step": [1000, 2000, 3000], "bleu": [0.5, np.nan, -12.25]})


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return stats.read_table(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        SEMICOLONS,
        PLAIN.replace(",", "\t"),
        SEMICOLONS.replace(";", "\t"),
        PLAIN.replace(",", " , "),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace("\n", "\n\n,,\n"),
        PLAIN.replace("\n", ",,\n"),
        PLAIN.replace("2000,", "2000,NA").replace("-", "−"),
        PLAIN.replace("0.5", '"0,5"').replace("-12.25", '"-12,25"'),
        PLAIN.replace("c,", "run,step,bleu\nc,"),
        PLAIN.replace("1000", '"1,000"'),
        SEMICOLONS.replace("000", ".000"),
        "Results\n\n" + PLAIN,
        "Results,,\nExported,2024,\n,,\n" + PLAIN,
        "Results, final\n" + PLAIN,
        "Scores, by run, and step\n" + SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
    ],
)
def test_one_table_however_it_is_saved(read, content):
    pd.testing.assert_frame_equal(read(content), EXPECTED, check_dtype=False)


def test_gzip_and_parquet(read, tmp_path):
    pd.testing.assert_frame_equal(read(gzip.compress(PLAIN.encode()), "t.csv.gz"), EXPECTED, check_dtype=False)
    pd.testing.assert_frame_equal(read(EXPECTED.set_index("run").to_parquet(), "0.parquet"), EXPECTED)
    EXPECTED.to_parquet(tmp_path / "1.parquet")
    pd.testing.assert_frame_equal(stats.read_table(tmp_path), pd.concat([EXPECTED] * 2, ignore_index=True))


def test_labels_stay_as_typed(read):
    table = read("language,id,dropout,x\nnan,007,none,1\nNA,7,0.1,2\nrus,8,0.2,3\n")
    assert table.iloc[:, :2].to_numpy().tolist() == [["nan", "007"], ["NA", "7"], ["rus", "8"]]
    assert table.dropout.tolist() == ["none", "0.1", "0.2"]


def test_mean_may_be_the_name_of_a_method(read):
    assert read("pooling,x\nmax,1\nmean,2\n").pooling.tolist() == ["max", "mean"]


def test_a_quote_in_unquoted_tsv_swallows_no_row(read):
    table = read('text\tx\n"Hello\t1\nthere\u2028you\t2\nbye"\t3\n')
    assert table.to_numpy().tolist() == [['"Hello', 1], ["there\u2028you", 2], ['bye"', 3]]


def test_one_column_of_decimal_commas(read):
    assert read("bleu\n1,5\n2\n2,25\n").bleu.tolist() == [1.5, 2, 2.25]


def test_the_unnamed_index_of_pandas(read):
    assert list(read(EXPECTED.to_csv())) == ["column 1", "run", "step", "bleu"]


@pytest.mark.parametrize(("cell", "comma", "point"), [("1,234", 1.234, 1234), ("1.234", 1234, 1.234)])
def test_an_ambiguous_number_is_refused_until_the_mark_is_given(read, cell, comma, point):
    content = f"run;x\na;5\nb;{cell}\n"
    with pytest.raises(stats.TableError, match=rf"'{cell}' \(line 3, column 'x'\).*--decimal"):
        read(content)
    assert [read(content, decimal=mark).x[1] for mark in ",."] == [comma, point]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("\n\n", "t.csv", "empty"),
        ("a,b\n", "t.csv", "no rows under the header"),
        ("1,2\n3,4\n", "t.csv", "only numbers"),
        ("a,b\nx,1,5\ny,2,5\n", "t.csv", "line 2 has 3 cells"),
        (PLAIN + "Total,6000,1", "t.csv", "line 5 .* sum up"),
        ("seed,x\n0,1\n1,3\nMean,2\n", "t.csv", "line 4 .* sum up"),
        (PLAIN + "d,40", "t.csv", "line 5 has 2 cells"),
        ('a,b\n1,2\n"x,3\n4,5\n', "t.csv", "line 3 has a quote"),
        ("a,b\né,1\n".encode("cp1252"), "t.csv", "line 2 is not UTF-8"),
        (b"PK\x03\x04...", "t.xlsx", "Save the table as CSV"),
        (gzip.compress(PLAIN.encode(), mtime=0)[:-9], "t.csv.gz", "t.csv.gz"),
        (PLAIN, "t.parquet", "not a readable Parquet file"),
    ],
)
def test_refusals_name_the_cause(read, content, name, message):
    with pytest.raises(stats.TableError, match=message):
        read(content, name)


def test_a_stray_word_and_a_doubled_name_are_refused_when_used(read):
    with pytest.raises(stats.TableError, match="data row 2 has 'failed'"):
        stats.mean_interval(read("run;x\na;0,5\nb;failed\n"), value="x")
    with pytest.raises(stats.TableError, match="2 columns named 'x'"):
        stats.mean_interval(read("x,x\n1,2\n"), value="x")
