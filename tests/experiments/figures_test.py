"""Each kind of figure, really drawn for a page and for a column."""

import io
import itertools
import re

import matplotlib.colors
import matplotlib.text
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from geomjax.experiments.analyses.edit import figures as edit_figures
from geomjax.experiments.analyses.relations import figures as relation_figures
from geomjax.experiments.analyses.translation.report.study import read_study
from geomjax.experiments.analyses.translation.report.variants import compare_variants
from geomjax.experiments.reports import kit
from geomjax.experiments.reports.heat_maps import contributions_figure, heat_map
from geomjax.experiments.reports.kit import Curves, Figure, HeatMap, Intervals, Look, Names, Points, looks, style
from tests.experiments import every_analysis
from tests.tiny_study import ROOT

pytestmark = pytest.mark.drawing

LONG = "a name that is far too long to stand on one line"
CURVES = pd.DataFrame({"term": list("aaabbbccc"), "layer": [3, 1, 2] * 3, "estimate": np.arange(9.0)})
CURVES = CURVES.eval("low = estimate - 1").eval("high = estimate + 2")


@pytest.fixture
def canvases(monkeypatch):
    """Every canvas that is saved, once it has proved legible."""
    found, save = [], style._saved

    def checked(canvas, kind):
        if canvas not in found:
            assert_legible(canvas)
            found.append(canvas)
        return save(canvas, kind)

    monkeypatch.setattr(style, "_saved", checked)
    return found


def assert_legible(canvas):
    """Nothing is cut off or tiny, and neither titles nor the labels of an axis run into each other."""
    drawn = canvas.get_tightbbox()
    assert min(drawn.x0, drawn.y0, canvas.get_figwidth() - drawn.x1, canvas.get_figheight() - drawn.y1) > -0.02
    assert min(text.get_fontsize() for text in canvas.findobj(matplotlib.text.Text)) >= 6
    groups = [[axes.title for axes in canvas.axes]]
    for axes in canvas.axes:
        for n, axis in enumerate((axes.xaxis, axes.yaxis)):
            low, high = sorted(axis.get_view_interval())
            groups.append([label for label in axis.get_ticklabels() if low <= label.get_position()[n] <= high])
    for group in groups:
        boxes = [(text.get_text(), text.get_window_extent().padded(-1)) for text in group if text.get_text()]
        assert [(a, b) for (a, one), (b, other) in itertools.combinations(boxes, 2) if one.overlaps(other)] == []


def print_width(figure):
    pdf = style.printed(figure, style.medium_for_print(figure))
    assert b"/FontFile2" in pdf  # TrueType, as publishers ask.
    return float(re.search(rb"/MediaBox \[ 0 0 ([\d.]+)", pdf)[1]) / 72


def labels_of(axis, **which):
    return [label.get_text() for label in axis.get_ticklabels(**which)]


def test_curves_are_one_column_wide_and_differ_without_colour(canvases):
    figure = Figure("f", "", [Curves(CURVES, "layer", series="term", title=f"{n} {LONG}") for n in range(3)])
    assert print_width(figure) == pytest.approx(3.2)
    first, _, third = canvases[0].axes
    for lines in (first.lines, canvases[0].legends[0].legend_handles):
        assert [line.get_marker() for line in lines] == ["o", "s", "^"]
        assert len({str(line._unscaled_dash_pattern) for line in lines}) == 3
    assert first.lines[1].get_xydata().tolist() == [[1, 4], [2, 5], [3, 3]]
    band = {tuple(point) for point in first.collections[1].get_paths()[0].vertices}
    assert band == {(1, 3), (2, 4), (3, 2), (1, 6), (2, 7), (3, 5)}
    assert third.get_position().y1 < first.get_position().y0
    assert figure.table().groupby("panel")["estimate"].agg(list).tolist() == [list(range(9))] * 3


def test_points_have_the_colours_that_are_asked_for_and_a_hollow_one_keeps_its_meaning(canvases):
    rows = pd.DataFrame({"x": [1, 1000, 30], "estimate": [0, 1, 2], "kind": "_base", "control": [False, False, True]})
    panel = Points(rows, "x", series="kind", hollow="control", settings={"xscale": kit.scale_for(rows["x"])})
    style.render(Figure("f", "", [panel], looks={"_base": Look("red", "D")}, for_papers=False))
    (axes,) = canvases[0].axes
    found = [(line.get_color(), line.get_fillstyle(), line.get_xdata().tolist()) for line in axes.lines]
    assert found == [("red", "full", [1, 1000]), ("red", "none", [30])]
    assert "100" in labels_of(axes.xaxis)
    assert [text.get_text() for text in canvases[0].legends[0].get_texts()] == ["_base", "control"]
    assert kit.scale_for([0, 1, 1000]) == "linear"


def test_intervals_stand_beside_their_names_even_where_panels_have_different_rows(canvases):
    means = pd.DataFrame({"name": [f"{n} {LONG}" for n in range(12)], "estimate": range(12)})
    means = means.eval("low = estimate - 1").eval("high = estimate + 1")
    rows = pd.concat([means, means.loc[[4], ["name"]].assign(run="s0", value=4.5)])
    panels = [Intervals(rows, Names("name"), run="run"), Intervals(means[::-1], Names("name"))]
    style.render(Figure("f", "", panels, for_papers=False))
    for axes in canvases[0].axes:
        numbers = [int(label.split()[0]) for label in labels_of(axes.yaxis)]
        assert [numbers[round(y)] for y in axes.lines[-1].get_ydata()] == axes.lines[-1].get_xdata().tolist()
        for (low, y), (high, _) in axes.collections[0].get_segments():
            assert (low, high) == (numbers[round(y)] - 1, numbers[round(y)] + 1)
    assert canvases[0].axes[0].lines[0].get_xydata().round(1).tolist() == [[4.5, 4.3]]
    assert print_width(Figure("f", "", panels[:1])) == pytest.approx(3.2)


def test_a_crowded_heat_map_takes_both_columns_shows_its_signs_and_gives_its_numbers(canvases):
    values, labels = np.arange(100.0).reshape(2, 50) - 2, [f"token {n // 2}" for n in range(50)]
    figure = heat_map("f", "", values, rows=("", ["the", "the"]), columns=("", labels))
    assert print_width(figure) == pytest.approx(6.6)
    axes = canvases[0].axes[0]
    assert (labels_of(axes.xaxis), labels_of(axes.yaxis)) == (labels, ["the", "the"])
    assert axes.collections[-1].get_offsets().tolist() == [[0, 0], [1, 0]]
    assert [text.get_text() for text in canvases[0].legends[0].get_texts()] == ["negative"]
    np.testing.assert_array_equal(
        figure.table().pivot(index="row_index", columns="column_index", values="value"), values
    )


def test_cells_gather_in_blocks_and_show_their_numbers(canvases):
    rows = pd.DataFrame({"term": "bias", "block": list("aba"), "layer": [1, 1, 2], "estimate": [-0.314, 0.9, np.nan]})
    panel = HeatMap(
        rows.assign(starred=[None, True, None]),
        Names("term"),
        Names("layer", blocks="block"),
        scale="ρ",
        has_numbers=True,
    )
    print_width(Figure("f", "", [panel]))
    axes = canvases[0].axes[0]
    assert {text.get_text(): text.get_position()[0] for text in axes.texts} == {"−.31": 0, ".90*": 2.45}
    assert dict(zip(axes.get_xticks(), labels_of(axes.xaxis), strict=True)) == {0: "1", 1: "2", 2.45: "1"}
    assert labels_of(axes.xaxis, minor=True) == ["a", "b"]
    (red, _, blue, _), (more_red, _, less_blue, _) = axes.collections[1].get_facecolors()
    assert (red < blue, more_red > less_blue) == (True, True)


def test_bars_keep_tokens_that_repeat_apart(canvases):
    table = pd.DataFrame(
        {"term": ["target.0", "target.1", "bias"], "token": ["a", "a", None], "contribution": [2, -1, 3]}
    )
    style.render(contributions_figure(table, "logit"))
    (axes,) = canvases[0].axes
    assert labels_of(axes.yaxis) == ["a", "a", "bias"]
    assert {round(bar.get_center()[1]): bar.get_width() for bar in axes.patches} == {0: 2, 1: -1, 2: 3}


@pytest.mark.filterwarnings("error")
def test_letters_that_the_font_lacks_never_look_alike():
    """Matplotlib's own STIX font has the first two, and no font has the last two."""
    labels = ["\U0001d504", "\U0001d505", "\U0010fff0", "\U0010fff1"]
    assert list(map(kit.drawable, labels)) == [*labels[:2], "‹10FFF0›", "‹10FFF1›"]
    assert kit.drawable("\x80") == "‹0080›"

    def picture(label):
        """A missing letter in any of these places would raise a warning."""
        rows = pd.DataFrame({"name": [label], "estimate": 1})
        panel = Intervals(rows, Names("name", blocks="name"), series="name", title=label, xlabel=label)
        return Image.open(io.BytesIO(style.render(Figure("f", "", [panel], for_papers=False))["png"])).tobytes()

    assert len(set(map(picture, labels))) == 4


def test_figures_that_the_smallest_analyses_lack_are_legible(canvases):
    rng, names = np.random.default_rng(0), [f"relation number {n}" for n in range(6)]

    def table(**labels):
        rows = pd.MultiIndex.from_product(labels.values(), names=labels).to_frame(index=False)
        return rows.assign(estimate=rng.random(len(rows))).eval("low = estimate - 0.1").eval("high = estimate + 0.1")

    scores = table(relation=names, metric=["faithfulness", "causality"], method=["lre", "lre_fixed_beta"])
    curves = table(relation=names, metric=["causality"], varied=["layer"], value=range(4))
    edits = table(site=["mlp"], parallel=[0, 0.5, 1], perpendicular=[1], control=[False])
    edits = edits.assign(edit=[f"mlp ({scale}, 1)" for scale in edits["parallel"]], perplexity_ratio=[900, 3, 1])
    variants = compare_variants(read_study(ROOT / "tests/fixtures/suppression_v1", None)).section.blocks
    figures = [
        relation_figures.agreement("", scores.assign(group=["", "facts"] * 12)),
        relation_figures.curves("", curves),
        relation_figures.known(
            "", table(relation=names).assign(trials_known=[0, 1, 1] * 2, trials_evaluated=[0, 0, 1] * 2), len(names)
        ),
        *edit_figures.scales("", edits),
        *(block for block in variants if isinstance(block, Figure)),
    ]
    assert list(map(print_width, figures)) == pytest.approx([3.2] * 5)
    np.testing.assert_allclose(canvases[1].axes[0].lines[-1].get_ydata(), curves.groupby("value")["estimate"].mean())


@pytest.mark.slow
@pytest.mark.parametrize("command", sorted(every_analysis.ANALYSES.keys() - {"evaluate"}))
def test_every_analysis_is_legible_in_a_column(command, tmp_path, monkeypatch, canvases):
    every_analysis.set_up(tmp_path, monkeypatch)
    assert every_analysis.run(command, "--paper") == 0
    assert {looks.COLUMN.width} <= {canvas.get_figwidth() for canvas in canvases}
