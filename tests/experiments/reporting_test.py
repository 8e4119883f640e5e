import html.parser
import math

import numpy as np
import pandas as pd
import pytest
from etils import epath

from geomjax.experiments.reports import kit as reporting
from geomjax.experiments.reports.kit import Answer, Details, Figure, Note, Page, Section, Table
from tests.page_checks import check_page

MARKUP = '<b>"a" & b</b> costs $5^$ or $\\6'

PANELS = [reporting.Curves(pd.DataFrame({"x": [1], "estimate": 1, "name": MARKUP}), "x", series="name", title=MARKUP)]


class Parsed(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.tags if attribute in attrs]


def test_users_text_stays_text_everywhere(tmp_path):
    table = Table(pd.DataFrame({MARKUP: [MARKUP]}), MARKUP)
    section = Section(MARKUP, [MARKUP, Note(MARKUP), Details(MARKUP, [table]), Figure("f", MARKUP, PANELS)])
    page = Page(MARKUP, subtitle=MARKUP, answers=[Answer(*[MARKUP] * 4)], cautions=[MARKUP], sections=[section])
    parsed = Parsed(reporting.write_page(page, tmp_path))
    assert "b" not in [tag for tag, _ in parsed.tags]
    assert parsed.text.count(MARKUP) == 16
    assert parsed.values("alt") == [MARKUP]


@pytest.mark.drawing
def test_page_is_self_contained_and_figures_are_saved_under_safe_distinct_names(tmp_path):
    figures = [Figure(name, "", PANELS) for name in ("../A b", "a/b")]
    unsaved = Figure("detail", "", PANELS, for_papers=False)
    section = Section("Evidence", [*figures, Section("Evidence", [unsaved])])
    page = Page(
        "Title", answers=[Answer("Does it hold?", "Yes", section=section)], picture=figures[1], sections=[section]
    )
    parsed = Parsed(reporting.write_page(page, tmp_path / "out"))
    assert [source[:22] for source in parsed.values("src")] == ["data:image/png;base64,"] * 3
    assert parsed.values("href") == ["#evidence"]
    assert parsed.values("id") == ["evidence", "evidence-2"]
    files = {path.name: path.read_bytes()[:4] for path in tmp_path.rglob("a-b*")}
    assert files == {"a-b.pdf": b"%PDF", "a-b-2.pdf": b"%PDF", "a-b.png": b"\x89PNG", "a-b-2.png": b"\x89PNG"}
    assert len(list((tmp_path / "out" / "figures").iterdir())) == 4
    assert b"/FontFile2" in (tmp_path / "out/figures/a-b.pdf").read_bytes()  # TrueType, as publishers ask.


def test_tables_round_and_say_what_they_leave_out(tmp_path):
    rows = pd.DataFrame({"x": [-0.126, np.nan, 7.0], "ok": [True, False, True]})
    page = Page("T", sections=[Section("S", [Table(rows, max_rows=2), Table(rows.head(0))])])
    text = Parsed(reporting.write_page(page, tmp_path)).text
    assert "−0.13yes\n–no" in text
    assert "7.00" not in text
    assert "The first 2 of 3 rows." in text


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    reporting.save_table(pd.DataFrame({"a": [1]}), tmp_path / "t.csv")

    def fill_disk(path, target):
        raise OSError("no space left")

    monkeypatch.setattr(type(epath.Path(tmp_path)), "replace", fill_disk)
    with pytest.raises(OSError, match="no space"):
        reporting.save_table(pd.DataFrame({"a": [2]}), tmp_path / "t.csv")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"t.csv": "a\n1\n"}


@pytest.mark.parametrize(
    ("low", "high", "options", "expected"),
    [
        (0.1, 0.5, {}, "Yes"),
        (-0.5, -0.1, {}, "Yes"),
        (-0.01, 0.01, {}, "Too few runs to tell"),
        (-0.01, 0.01, {"margin": 0.05}, "No"),
        (-0.2, 0.01, {"margin": 0.05}, "Too few runs to tell"),
        (-0.2, 0.01, {"margin": 0.05, "side": "above"}, "No"),
        (-0.2, 0.01, {"margin": 0.05, "side": "below", "units": "words"}, "Too few words to tell"),
        (0.6, 0.8, {"null": 0.9, "side": "below"}, "Yes"),
        (0.6, 0.8, {"null": 0.9, "side": "above"}, "No"),
        (math.nan, math.nan, {"margin": 1}, "Cannot tell"),
    ],
)
def test_a_no_must_rule_out_every_effect_that_matters(low, high, options, expected):
    assert reporting.verdict(low, high, **options) == expected


@pytest.mark.parametrize(
    ("blocks", "message"),
    [(["word " * 251, Figure("f", "", PANELS)], "words before"), (["All are in absent.csv."], "names absent.csv")],
)
def test_the_check_of_every_report_can_fail(tmp_path, blocks, message):
    reporting.write_page(Page("T", sections=[Section("S", blocks)]), tmp_path)
    with pytest.raises(AssertionError, match=message):
        check_page(tmp_path)


def test_wording():
    assert reporting.percents([1 / 3] * 3) == ["34%", "33%", "33%"]
    assert [reporting.overall(said) for said in (["Yes", "No"], ["No", "Too few"], ["No"] * 2)] == [
        "Yes, in 1 of 2",
        "Too few",
        "No",
    ]
    assert reporting.interval(-0.001, -0.3, 0.3) == "0.00 [−0.30, 0.30]"
    assert reporting.interval(0.5, math.nan, math.nan) == "0.50"
    assert [reporting.percent(x) for x in (0, 0.014, 0.61, 0.999, 1)] == [
        "0%",
        "1.4%",
        "61%",
        "over 99%",
        "100%",
    ]
    assert [reporting.p_value(p) for p in (1e-5, 0.05, 0.4)] == ["p < 0.001", "p = 0.050", "p = 0.40"]
    assert [reporting.join("abc"[:n], most=2) for n in range(4)] == ["", "a", "a and b", "a, b and 1 more"]
