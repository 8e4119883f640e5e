import gzip

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies

from geomjax import stats
from geomjax.stats import delimited

PLAIN = "run,step,bleu\nа,1000,0.5\nb,2000,\nc,3000,-12.25\n"
SEMICOLONS = PLAIN.replace(",", ";").replace(".", ",")
EXPECTED = pd.DataFrame({"run": ["а", "b", "c"], "step": [1000, 2000, 3000], "bleu": [0.5, np.nan, -12.25]})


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
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\n,-,(%)\n", 1),
        EXPECTED.to_json(orient="records", lines=True).replace("\n", "\r"),
        EXPECTED.to_json(orient="records"),
        EXPECTED.to_json(orient="records", lines=True).replace("null", '"NaN"'),
        '{"run": ["а", "b", "c"], "step": [1000, 2000, 3000], "bleu": [0.5, NaN, -12.25]}',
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
        ('{"a": 1}\n{"a": 2}\n{"a":', "t.jsonl", "line 3 is not JSON"),
        ('{"log_history": [\n{"a": 1},', "t.json", "line 2 is not JSON"),
        ('// Scores\n{"a": 1}', "t.jsonl", "line 1 is not JSON"),
        ('{"log_history": []}', "t.json", "holds no table"),
        (PLAIN + "d,40", "t.csv", "line 5 has 2 cells"),
        ('a,b\n1,2\n"x,3\n4,5\n', "t.csv", "line 3 is not valid CSV"),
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


@pytest.mark.parametrize(
    "content",
    [
        "seed,x\n0,1\n1,3\nMean,2\nStd. Dev.,1.4\n",
        "seed,x\n0,1\n1,3\nmean ± std,2 ± 1.4\n",
        "task,seed,x\na,0,1\na,avg,1\nb,0,3\nb,avg,3\n",
    ],
)
def test_a_word_for_a_summary_among_seeds_is_left_out(read, content):
    assert read(content).x.tolist() == [1, 3]


@pytest.mark.parametrize(
    "content",
    [
        "run,x\na,1\nb,3\nmedian,7\n",
        "model,x\na,1\nb,3\nAverage,2\n",
        "model,x\na,1\nb,3\nmean,9\nsd,9\n",
        "layer,x\n0,1\n1,3\nmean,9\n",
        "task,model,x\nde,a,1\nde,b,3\n,mean,9\n",
        "model,x\na,1\nb,3\n,4\n",
    ],
)
def test_a_row_that_may_be_a_summary_is_left_to_the_user(read, content):
    with pytest.raises(stats.TableError, match=r"line 4 .*--summary_rows"):
        read(content)
    assert read(content, summary_rows="drop").x.tolist() == [1, 3]
    assert len(read(content, summary_rows="keep")) == content.count("\n") - 1


@pytest.mark.parametrize("delimiter", ";\t")
def test_labels_with_commas_do_not_multiply_a_number_by_a_thousand(read, delimiter):
    content = "layers;loss\n1,3;3.142\n1,3;3.208\n".replace(";", delimiter)
    with pytest.raises(stats.TableError, match="--decimal"):
        read(content)


def test_booleans(read):
    table = read("a,b,c\nTrue,false,true\nFALSE,,maybe\n")
    assert (table.a.tolist(), table.b.tolist(), table.c.tolist()) == ([1, 0], [False, pd.NA], ["true", "maybe"])


def test_only_rows_that_complete_each_other_are_joined(read):
    table = read("seed,step,a,b\n0,1,1,\n0,1,,2\n0,1,,3\n1,1,4,\n1,2,,5\n1,2,,\n")
    assert table.fillna(0).to_numpy().tolist() == [[0, 1, 1, 2], [0, 1, 0, 3], [1, 1, 4, 0], [1, 2, 0, 5], [1, 2, 0, 0]]


def test_rows_of_different_labels_are_not_joined_where_one_label_is_empty(read):
    table = read("step,variant,a,b\n1,,5,\n1,gated,,6\n")
    assert table[["a", "b"]].fillna(0).to_numpy().tolist() == [[5, 0], [0, 6]]


def test_a_misspelt_run_does_not_turn_columns_with_a_dash_into_runs(read):
    assert list(read("seed,x,BLEU - dev,chrF - dev\n0,1,2,3\n", run="sed")) == ["seed", "x", "BLEU - dev", "chrF - dev"]


@pytest.mark.parametrize(
    ("last", "expected"),
    [("2.5", 2.5), ("1e3", 1000), ("+4", 4), ("007", "007"), ("0x1F", "0x1F"), ("9" * 20, "9" * 20), ("1 000", 1000)],
)
def test_a_columns_last_cell_counts_as_its_first_does(read, last, expected):
    assert read("a,x\n" + "a,1\n" * 300 + f"a,{last}\n").x.iloc[-1] == expected


def test_a_large_table_is_read_as_pandas_reads_it(read, tmp_path):
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"run": generator.choice(['a, "b"', "é"], 40_000), "n": range(40_000)})
    table = table.assign(x=generator.normal(size=len(table)) * 1e-4).mask(lambda t: t == 7)
    pd.testing.assert_frame_equal(read(table.to_csv(index=False)), table, check_exact=True)


@hypothesis.settings(max_examples=300)
@hypothesis.given(strategies.lists(strategies.sampled_from([*'a1,"\n\r é', '"a,""b"', "x,y\n", "\r\n"]), max_size=12))
def test_the_fast_way_gives_the_cells_and_lines_of_the_general_way(pieces):
    data = ("p,q\nr,s\n" + "".join(pieces)).encode()
    if fast := delimited._regular_body(data, ",", 2, 2):

        def filled(columns, lines):
            rows = zip(lines, *([cell.strip() for cell in column.to_pylist()] for column in columns), strict=True)
            return [row for row in rows if any(row[1:])]

        assert filled(*fast) == filled(*delimited._any_body(data, ",", 1, 2))


def test_a_fault_is_found_in_any_block_of_a_large_table(read, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 64)
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 2003)  # It ends inside a character.
    rows = "run,x\n" + '"é",1\n' * 400
    assert read(rows + " b ,2\n").run.tolist() == ["é"] * 400 + ["b"]
    with pytest.raises(stats.TableError, match="line 402 is not valid CSV"):
        read(rows + 'b,"2\n')
    with pytest.raises(stats.TableError, match="line 402 is not UTF-8"):
        read(rows.encode() + b"\xe9,2\n")


@pytest.mark.parametrize("name", ["t.json", "t.parquet"])
def test_summary_rows_are_no_runs_in_json_or_parquet(read, name):
    def saved(**columns):
        table = pd.DataFrame(columns)
        return table.to_json(orient="records") if name == "t.json" else table.to_parquet()

    assert read(saved(seed=["0", "mean", "1", None], x=[1, 2, 3, None]), name).x.dropna().tolist() == [1, 3]
    named = saved(model=["a", "b", "Average"], x=[1.0, 3.0, 2.0])
    with pytest.raises(stats.TableError, match=r"row 3 \(Average\).*--summary_rows"):
        read(named, name)
    assert [len(read(named, name, summary_rows=choice)) for choice in ("drop", "keep")] == [2, 3]
    assert len(read(saved(pooling=["max", "mean"], x=[1, 2]), name)) == 2


def test_labels_in_json_are_trimmed_and_may_be_missing_as_in_csv(read):
    from_json = read('{"run": ["a", " a ", ""], "x": [1, "", 3]}', text=["run"])
    pd.testing.assert_frame_equal(from_json, read("run,x\na,1\n a ,\n,3\n", text=["run"]), check_dtype=False)
