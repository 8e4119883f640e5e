import csv
import io

import pandas as pd
from hypothesis import example, given
from hypothesis import strategies as st

from geomjax.stats import read_table
from geomjax.stats.writing import csv_text, unmarked


@given(st.text("'=+-@1.a ,\"\r\n\t", min_size=1))
@example("a\rb")
def test_any_text_comes_back_and_none_is_a_formula(text):
    rows = list(csv.reader(io.StringIO(csv_text(pd.DataFrame({"label": [text], "value": [-1.5]})), newline="")))
    (cell, value), *others = rows[1:]
    assert (unmarked(cell), value, others) == (text, "-1.5", [])
    assert len(cell) == 1 or cell[0] not in "=+-@\t\r" or not pd.isna(pd.to_numeric(cell))


def test_read_table_undoes_the_mark(tmp_path):
    table = pd.DataFrame({"=name": pd.Categorical(["=1+1", "-ly", "'tis", "'@x"]), "value": [-1.0, 2.0, 3.0, 4.5]})
    (tmp_path / "table.csv").write_text(csv_text(table))
    assert csv_text(table).splitlines()[:3] == ["'=name,value", "'=1+1,-1.0", "'-ly,2.0"]
    assert read_table(tmp_path / "table.csv").to_dict("list") == table.to_dict("list")
