"""Comments, lists, logs, failures and limits, in each format that has them."""

import bz2
import gzip
import json
import lzma
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from geomjax import stats
from geomjax.stats import gaps, sources

NAN, INF, LARGEST = np.nan, np.inf, sys.float_info.max


def spelt(cells):
    """Each cell as a number, or as "nan" if that was logged, "gap" if nothing was, and "?" if it may be either."""
    values = cells.to_numpy(float, na_value=NAN)
    kinds = np.select([gaps.logged_nan(cells), gaps.not_logged(cells), np.isnan(values)], ["nan", "gap", "?"], "")
    return [kind or value for kind, value in zip(kinds, values, strict=True)]


@pytest.mark.parametrize(
    "content",
    [
        '#{"t_start": 1.5, "env_id": "Maze-v0"}\nr,l\n1,2\n3,4\n',
        "# seed 3, lr 0.1\nr,l\n1,2\n3,4\n",
        '# a "quote\n\n# one; two; three\r\nr,l\r\n1,2\r\n3,4\r\n',
        "r,l\n1,2\n# resumed, at noon\n#5,6\n3,4\n# done\n",
        '#{"a": 1, "b": 2}\nr,l\n1,2\n#{"a": 1, "b": 2}\nr,l\n3,4\n',
    ],
)
def test_comment_lines_are_passed_over(read, content):
    assert read(content).to_dict("list") == {"r": [1, 3], "l": [2, 4]}


def test_a_header_or_a_label_may_begin_like_a_comment(read):
    assert read("#,x\n1,5\n2,6\n").to_dict("list") == {"#": [1, 2], "x": [5, 6]}
    assert read("tag,x\n#a,5\nb,6\n# end\n").tag.tolist() == ["#a", "b"]
    assert read("run,x\n#1,5\n#2,6\n").run.tolist() == ["#1", "#2"]
    assert len(read("x,y\n1,5\n#N/A,6\n2,7\n")) == 3
    with pytest.raises(stats.TableError, match="no rows under the header on line 2"):
        read('#{"t_start": 1.5, "env_id": "Maze-v0"}\nr,l\n')
    with pytest.raises(stats.TableError, match="line 4 has 1 cells"):
        read("# note\na,b\n1,2\n3\n")


@pytest.mark.parametrize("name", ["t.json", "t.jsonl", "t.csv", "t.parquet"])
def test_curves_in_lists_get_a_row_for_each_point(read, name):
    runs = pd.DataFrame(
        {"seed": [0, 1], "layers": [[1, 3]] * 2, "xs": [[5, 6], [5, 6, 7]], "ys": [[1.5, 2], [3, 4, 5]]}
    )
    content = {
        "t.json": runs.to_json(orient="records"),
        "t.jsonl": runs.to_json(orient="records", lines=True),
        "t.csv": runs.to_csv(index=False),
        "t.parquet": runs.to_parquet(),
    }
    table = read(content[name], name)
    assert table[["seed", "xs", "ys"]].to_numpy().tolist() == [[0, 5, 1.5], [0, 6, 2], [1, 5, 3], [1, 6, 4], [1, 7, 5]]


def test_a_list_is_a_label_until_it_is_wanted_as_numbers(read):
    content = '[{"seed": 0, "betas": [0.9, 0.99], "loss": [3, NaN]}]'
    assert read(content).betas.tolist() == ["[0.9, 0.99]"]
    table = read(content, numbers="loss", text="betas")
    assert (table.betas.tolist(), spelt(table.loss), table.point.tolist()) == (["[0.9, 0.99]"] * 2, [3, "nan"], [0, 1])
    with pytest.raises(stats.TableError, match="in record 1, 'ys' has 2 numbers, but another list has 3"):
        read('[{"xs": [1, 2, 3], "ys": [1, 2]}]', numbers="ys", along="xs")


LOGS = {
    "Marian": (
        "[2024-01-05 10:00:00] [config] after-epochs: 0\n"
        + "".join(
            f"[2024-01-05 10:10:00] Ep. 1 : Up. {step} : Sen. 8,748 : Cost {train} * 1,273 @ 1,884 after 141,178 : "
            "Time 43.52s : 29259.25 words/s : gNorm 0.2743 : L.r. 1.6181e-04\n"
            f"[2024-01-05 10:10:01] Saving model weights to model.iter{step}.npz\n"
            f"[2024-01-05 10:10:02] [valid] Ep. 1 : Up. {step} : ce-mean-words : {valid} : stalled 1 times "
            "(last best: 0.5)\n"
            for step, train, valid in [(1000, 3.5, 3.75), (2000, 2.5, "-nan")]
        ),
        "cost",
        "ce-mean-words",
    ),
    "fairseq": (
        "".join(
            f"2020-07-31 08:40:22 | INFO | valid | epoch 00{n} | valid on 'valid' subset | loss {valid} | "
            f"num_updates {n}000 | best_loss 0.5\n"
            f"2020-07-31 08:40:23 | INFO | train | epoch 00{n} | loss {train} | ppl 14.1 | num_updates {n}000\n"
            for n, train, valid in [(1, 3.5, 3.75), (2, 2.5, "nan")]
        ),
        "train_loss",
        "valid_loss",
    ),
    "fairseq's JSON": (
        "".join(
            f'2020-02-07 13:35:34 | INFO | {split} | {{"epoch": 1, "{split}_loss": "{loss}", '
            f'"{split}_num_updates": "{step}"}}\n'
            for step, losses in {1000: (3.5, 3.75), 2000: (2.5, "nan")}.items()
            for split, loss in zip(("train", "valid"), losses, strict=True)
        ),
        "train_loss",
        "valid_loss",
    ),
    "prose": (
        "Loading data\nstep 1,000: train loss 3.5000, val loss 3.7500\nstep 2,000: train loss 2.5000, val loss nan\n",
        "train_loss",
        "val_loss",
    ),
    "Megatron": (
        "".join(
            f" iteration {step}/ 5000 | elapsed time per iteration (ms): 5.2 | lm loss: {loss} | grad norm: {norm} |\n"
            for step, loss, norm in [(1000, "3.500000E+00", 3.75), (2000, "2.500000E+00", "nan")]
        ),
        "loss",
        "norm",
    ),
    "a time for each step": ("s per step 0.5 a 3.5 b 3.75 step 1000\ns per step 0.5 a 2.5 b nan step 2000\n", "a", "b"),
    "pairs": ("step=1000 a=3.5 b=3.75\nstep=2000 a=2.5e0 b=NaN\n", "a", "b"),
    "pairs with commas": ("iter: 1000/5000, a: 3.5, b: 3.75\niter: 2000/5000, a: 2.5, b: nan\n", "a", "b"),
    "dictionaries": ("{'a': 3.5, 'b': 3.75, 'step': 1000}\n{'a': 2.5, 'b': nan, 'step': 2000}\n", "a", "b"),
    "one name for two things": (
        "[de] step 1000 bleu 3.5\n[fr] step 1000 bleu 3.75\n[de] step 2000 bleu 2.5\n[fr] step 2000 bleu nan\n",
        "de_bleu",
        "fr_bleu",
    ),
}


@pytest.mark.parametrize("kind", LOGS)
def test_a_trainers_log(read, kind):
    content, first, second = LOGS[kind]
    table = read(content, "train.log")
    assert (table.step.tolist(), spelt(table[first]), spelt(table[second])) == ([1000, 2000], [3.5, 2.5], [3.75, "nan"])


def test_a_table_whose_cells_read_like_a_log_is_a_table(read):
    assert read("name\tx\nstep=1 lr=2\t5\nstep=2 lr=2\t6\n", "t.txt").x.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["nan", "NaN", "NAN", "-nan", "+nan", ".nan", "-nan(ind)", "1.#QNAN", "-1.#IND", "#NUM!", "#DIV/0!"], "nan"),
        (["inf", "Inf", "INF", "+inf", "Infinity", "infinity", ".inf", "∞", "1.#INF", "1e999"], INF),
        (["1.79769313486232E+308"], INF),  # The largest float, rounded up to 15 digits.
        (["-inf", "-Infinity", "−∞", "-.Inf"], -INF),
        ([repr(LARGEST), "1.7976931348623157E308", f"{LARGEST:f}"], LARGEST),
        (["", "NA", "N/A", "null"], "?"),
    ],
)
def test_a_failure_in_any_spelling(read, cells, expected):
    for cell in cells:
        assert spelt(read(f"run,x\na,1.5\nb,{cell}\n").x) == [1.5, expected], cell
        assert spelt(read("run,x\n" + "a,1\n" * 300 + f"b,{cell}\n").x)[-1] == expected, cell
        assert spelt(read(f"run;x\na;1,5\nb;{cell if '.' not in cell or expected == 'nan' else 'inf'}\n").x)[0] == 1.5
        assert spelt(read(json.dumps([{"x": 1.5}, {"x": cell}]), numbers="x").x) == [1.5, expected], cell


def test_a_run_that_logged_only_nan(read):
    assert spelt(read("step,x\n1,nan\n2,nan\n").x) == spelt(read('{"x": NaN}\n{"x": "nan"}').x) == ["nan", "nan"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("run,x\na,1\nb,nan\nc,\n", [1, "nan", "gap"]),
        ("run,x\na,1\nb,\n", [1, "?"]),
        ('{"x": 1}\n{"x": NaN}\n{"y": 1}\n{"x": null}\n{"x": -Infinity}', [1, "nan", "gap", "gap", -INF]),
        ('{"x": 1}\n{"y": 1}\n{"x": null}', [1, "gap", "nan"]),
        ('{"x": 1}\n{"x": null}', [1, "?"]),
        ("step,x,y\n1,,5\n2,,4\n2,1,\n3,,3\n", ["gap", 1, "gap"]),
        ("step,x,y\n1,,5\n2,,4\n2,nan,\n3,,3\n", ["gap", "nan", "gap"]),
        ('{"step": 1, "y": 5}\n{"step": 1, "x": NaN}\n{"step": 2, "y": 4}', ["nan", "gap"]),
        ("step,x,y\n1,1,5\n2,,\n", [1, "?"]),
        ("Step,a - x,b - x\n1,1,2\n2,,NaN\n", [1, "gap", 2, "nan"]),
    ],
)
def test_nan_is_told_from_a_gap_where_the_file_shows_it(read, content, expected):
    assert spelt(read(content, run="run").x) == expected


@pytest.mark.parametrize(
    ("stored", "expected"), [([1, NAN, None, INF, LARGEST], [1, "nan", "gap", INF, LARGEST]), ([1, None], [1, "?"])]
)
def test_parquet_has_both_nan_and_null(tmp_path, stored, expected):
    pq.write_table(pa.table({"x": pa.array(stored, pa.float64())}), tmp_path / "t.parquet")
    assert spelt(stats.read_table(tmp_path / "t.parquet").x) == expected


def test_the_difference_outlasts_several_files(tmp_path):
    for name, content in {"a": "x\n1\n", "b": "x\nnan\n", "c": "y\n2\n"}.items():
        (tmp_path / f"{name}.csv").write_text(content)
    table = stats.read_table(tmp_path / "*.csv")
    assert (spelt(table.x), spelt(table.y)) == ([1, "nan", "gap"], ["gap", "gap", 2])


@pytest.mark.parametrize("name", ["t.csv", "t.json"])
def test_a_summary_of_the_tasks_is_no_task(read, name):
    def saved(summary):
        table = pd.DataFrame({"task": ["walk", "run", summary] * 2, "seed": [0, 0, 0, 1, 1, 1], "x": range(6)})
        return table.to_csv(index=False) if name == "t.csv" else table.to_json(orient="records")

    assert read(saved("stats_normalized_median"), name).x.tolist() == [0, 1, 3, 4]
    with pytest.raises(stats.TableError, match=r"\(list_median\).*--summary_rows"):
        read(saved("list_median"), name)
    assert [len(read(saved("Average"), name, summary_rows=choice)) for choice in ("drop", "keep")] == [4, 6]


def test_steps_with_a_point_may_be_thousands(read):
    with pytest.raises(stats.TableError, match=r"'1.000'.*--decimal"):
        read("step,correct\n500,7\n1.000,9\n")
    assert read("step,correct\n500,7\n1.000,9\n", decimal=",").step.tolist() == [500, 1000]


@pytest.mark.parametrize(("suffix", "pack"), [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress)])
def test_unpacking_stops_at_the_limit(read, monkeypatch, suffix, pack):
    monkeypatch.setattr(sources, "MOST_UNPACKED_BYTES", 1000)
    assert len(read(pack(b"x\n" + b"1\n" * 499), f"t.csv.{suffix}")) == 499
    for name in ("t.csv", "t.tar"):
        with pytest.raises(stats.TableError, match="unpacks to more than"):  # It never reaches the broken end.
            read(pack(b"1\n" * 100_000) + pack(b"1\n")[:-9], f"{name}.{suffix}")


def test_a_zip_archive_has_the_same_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MOST_UNPACKED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "t.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", "1\n" * 1000)
    with pytest.raises(stats.TableError, match="unpacks to more than"):
        stats.read_table(tmp_path / "t.zip")


@pytest.mark.parametrize("depth", [101, 100_000])
def test_deep_json_is_refused(read, depth):
    nested = '{"a":' * depth + "1" + "}" * depth
    for content in (nested, '{"a": 1}\n' + nested, "[" * depth + "]" * depth, '{"a": ' + "[" * depth):
        with pytest.raises(stats.TableError, match="nested more than 100 levels"):
            read(content, "t.json")


def test_json_at_the_limit_is_read_and_brackets_in_text_do_not_count(read):
    assert read('{"a":' * 100 + "1" + "}" * 100).to_numpy().tolist() == [[1]]
    assert read(json.dumps({"text": '\\"' + "[" * 200, "x": 1})).x.tolist() == [1]
