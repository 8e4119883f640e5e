"""The files for a paper. Only one test needs LaTeX."""

import json
import re
import shutil
import subprocess
import textwrap

import numpy as np
import pandas as pd
import pytest
from etils import epath

from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.reports import kit
from geomjax.experiments.reports.kit import Details, Figure, Page, Section, Table
from geomjax.experiments.reports.kit.paper import latex
from geomjax.experiments.reports.kit.paper.methods import methods_paragraph
from geomjax.experiments.reports.kit.paper.tables import table_floats
from geomjax.experiments.reports.kit.publishing import publishing
from tests.experiments import every_analysis
from tests.tiny_study import ROOT

MARKUP = r"[a]* \input{x} 50% & #1 $x_2^3$ ~<|>--`' é猫 ρ≤"
MANIFEST = json.loads((ROOT / "tests/fixtures/study_v1/manifest.json").read_text())


def write(folder, *blocks):
    with publishing(epath.Path(folder)) as store:
        kit.write_paper(Page("T", sections=[Section("S", blocks)], methods=[MARKUP]), {}, store.results)
    return folder / "paper"


def body_rows(floats):
    bodies = re.findall(r"\\midrule\n(.*?)\\bottomrule", floats, re.DOTALL)
    return [[row.split(" & ") for row in body.split(" \\\\\n")[:-1]] for body in bodies]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\x{a}", r"\textbackslash{}x\{a\}"),
        ("5% & #1 $a_b$", r"5\% \& \#1 \$a\_b\$"),
        ("--flag\n\nnext", "-{}-flag next"),
        ("−0.31 [−0.50, 0.12]", "${-}$0.31 {[}${-}$0.50, 0.12]"),
        ("< 0.001", "${<}$ 0.001"),
        ("e\u0301 č", "é č"),
        ("猫\x00", r"\geomjaxchar{猫}{732B}\geomjaxchar{}{0000}"),
        ("123,456,789.123456789", "123,456,789.123456789"),
    ],
)
def test_text_is_escaped(text, expected):
    assert latex.escaped(text) == expected


def test_a_table_has_the_cells_of_the_page():
    rows = pd.DataFrame({"run_id": ["a", "b", "c"], "x": [-0.126, np.nan, 7.0], "mean": kit.interval(0.4, 0.3, 0.5)})
    floats = table_floats(Table(rows, max_rows=2), "Caption.", "tab:t")
    assert body_rows(floats) == [[["a", "${-}$0.13", "0.40 {[}0.30, 0.50]"], ["b", "–", "0.40 {[}0.30, 0.50]"]]]
    assert floats.startswith(r"\begin{table}")
    assert "\\toprule\nrun\\_id & x & mean \\\\" in floats
    assert "These are the first 2 of 3 rows." in floats


def test_a_large_table_is_cut_into_parts_that_keep_every_cell_beside_its_labels():
    values = {f"c{column}": [f"{column}.{row:09}" for row in range(60)] for column in range(12)}
    rows = pd.DataFrame({"task": ["a", "b"] * 30, "layer": np.arange(60) // 2, **values})
    floats = table_floats(Table(rows), "", "tab:t")
    parts = body_rows(floats)
    assert len(parts) == len(set(re.findall(r"\\label\{.*?\}", floats))) == 4
    found = [(task, int(layer), cell) for part in parts for task, layer, *cells in part for cell in cells]
    assert sorted(found) == sorted(rows.melt(["task", "layer"]).drop(columns="variable").itertuples(index=False))


def test_only_the_earlier_reports_files_are_replaced(tmp_path):
    table = Table(pd.DataFrame({"x": [1]}))
    paper = write(tmp_path, Details("Old", [table]), Figure("old", "", [kit.Curves(table.rows, "x", value="x")]))
    (paper / "tables/s-new.tex").write_text("mine")
    with pytest.raises(InputError, match=r"s-new\.tex"):
        write(tmp_path, Details("New", [table]))
    assert (paper / "figures/old.csv").exists()
    write(tmp_path, table)
    assert {path.name for path in paper.rglob("*.*")} == {"preview.tex", "methods.tex", "s.tex", "s-new.tex"}
    assert (paper / "tables/s-new.tex").read_text() == "mine"


def test_methods_say_only_what_the_manifest_does():
    flags = MANIFEST["flags"] | {"seeds": 5, "steps": 1200, "dropout": 0, "condition": ["learning_rate=1,2"]}
    text = methods_paragraph(MANIFEST | {"flags": flags, "diverged": {"a-s1": 40}}, ["A test."])
    for part in (
        "for 1,200 steps, with 5 seeds, under each of the conditions learning_rate=1,2.",
        "Seeds differ in their initial weights and data order.",
        f"with the signature {MANIFEST['signatures']['bleu']}.",
        "1 run diverged: a-s1 at step 40. A test.",
        f"JAX {MANIFEST['versions']['jax']}",
    ):
        assert part in text
    assert "peak learning rate" not in text
    assert methods_paragraph({}, ["A test."]).startswith("A test. Statistics were computed with geomjax")


def test_a_study_gives_the_data_of_its_figures_and_what_its_intervals_cover(stored_study):
    shutil.rmtree(stored_study / "sentences")
    geometry = pd.read_csv(stored_study / "geometry.csv").query("indicator == 'cosine' and term == 'bias'")
    geometry.query("decoding == 'beam'").to_csv(stored_study / "geometry.csv", index=False)
    assert cli.run(["report", f"--study={stored_study}", "--paper"]) == 0
    curves = pd.read_csv(stored_study / "paper/figures/learning-curves.csv").query("panel == 'chrF++'")
    np.testing.assert_allclose(curves["value"], pd.read_csv(stored_study / "quality.csv")["chrf"], rtol=1e-12)
    methods = (stored_study / "paper/methods.tex").read_text()
    assert "for 60 steps, with 2 seeds" in methods
    assert r"Student's t; 95\% intervals are over new seeds" in methods
    assert "time warping" not in methods  # That takes two tasks.


def test_a_later_report_keeps_the_files_up_to_date_without_the_flag(tmp_path):
    def report(values, *flags):
        pd.DataFrame({"seed": [0, 1, 2], "score": values}).to_csv(tmp_path / "t.csv", index=False)
        arguments = [f"--table={tmp_path / 't.csv'}", "--value=score", "--run=seed", f"--out={tmp_path / 'out'}"]
        assert cli.run(["report", *arguments, *flags]) == 0
        return tmp_path / "out/paper"

    assert not report([1, 2, 3]).exists()
    assert (
        "2.0 {[}${-}$0.5, 4.5]" in (report([1, 2, 3], "--paper") / "tables/the-mean-and-the-next-seed.tex").read_text()
    )
    drawn = pd.read_csv(report([11, 12, 13]) / "figures/seeds.csv")
    assert (drawn["value"].dropna().tolist(), drawn["estimate"].dropna().tolist()) == ([11, 12, 13], [12])


@pytest.mark.parametrize(("flags", "over"), [([], "bootstrapped over sentences"), (["--run=all"], "over new seeds")])
def test_the_flag_can_be_added_to_a_finished_analysis(flags, over, tmp_path, monkeypatch):
    every_analysis.set_up(tmp_path, monkeypatch)
    assert every_analysis.run("decompose", *flags) == 0
    before = every_analysis.tables()
    assert every_analysis.run("decompose", *flags, "--paper") == 0
    assert before.items() < every_analysis.tables().items()
    assert "paper/methods.tex" in json.loads((tmp_path / "out/manifest.json").read_text())["files"]
    assert over in (tmp_path / "out/paper/methods.tex").read_text()


@pytest.mark.drawing
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="LaTeX is not installed")
def test_the_preview_compiles_with_no_overfull_box(tmp_path):
    every_sign = "".join(latex._SIGNS) + " ".join(map(chr, [*range(0xA1, 0x250), *range(0x2010, 0x2027)]))
    texts = pd.DataFrame({MARKUP: [MARKUP, "*", "f" * 64, "word " * 40, *textwrap.wrap(every_sign, 60)], "b": 1})
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 30))).add_prefix("a long heading ")
    figure = Figure(
        MARKUP, MARKUP, [kit.Intervals(wide.reset_index(), kit.Names("index"), value="index", title=MARKUP)]
    )
    paper = write(tmp_path, Details(MARKUP, [Table(texts, MARKUP)]), Table(wide), figure)
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "preview.tex"]
    done = subprocess.run(command, cwd=paper, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
    assert not re.findall(
        "Overfull.*|Float too large.*|Missing character.*", (paper / "preview.log").read_text("latin-1")
    )
