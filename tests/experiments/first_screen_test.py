"""Answers of a first screen that claim no more than was shown."""

import math

import numpy as np
import pandas as pd
import pytest

from geomjax.experiments.analyses.relations.report import _beats
from geomjax.experiments.analyses.translation.report.decodings import _weakness
from geomjax.experiments.analyses.translation.report.verdicts import Verdict
from geomjax.experiments.reports.kit import Section
from geomjax.experiments.reports.leading import leader
from geomjax.experiments.reports.outlying import outlier_section
from geomjax.experiments.reports.variance import spread_of
from geomjax.experiments.reports.whole_curves import curve_map, difference_section
from geomjax.experiments.training.sweeps.report import _quality

ENDS = ["estimate", "low", "high"]
NONE = (math.nan, math.nan)


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(1, *NONE), (1, *NONE), (0.2, 0.1, 0.3)], "a, or perhaps b"),
        ([(0.9, 0.8, 1), (0.7, 0.69, 0.71), (0.6, 0.3, 0.9)], "a, or perhaps c"),
        ([(1, *NONE), (0.7, 0.6, 0.8), (0, *NONE)], "a"),
    ],
)
def test_a_leader_stands_alone_only_if_clear_of_all(rows, expected):
    table = pd.DataFrame(rows, columns=ENDS).assign(term=list("abc"))
    assert leader("Which?", table, "term", "", Section("S", [])).verdict == expected


def test_a_perfect_score_is_not_denied_for_lack_of_an_interval():
    perfect = pd.Series([1, *NONE], ENDS)
    said = [_beats(perfect, pd.Series(rival, ENDS), "facts") for rival in ([0.5, 0.2, 0.8], [0.8, 0.5, 1], perfect)]
    assert said == ["Yes, on these facts", "Too few facts to tell", "Not on these facts"]


def test_decodings_are_the_same_outright_only_if_they_are_in_every_scheme():
    schemes = [Verdict("Yes", {}, size=0.04), Verdict("Yes, on average", {}, size=0.01)]
    assert max(schemes, key=_weakness).said == "Yes, on average"


@pytest.mark.parametrize(("last", "expected"), [(0.0, "No"), (math.nan, "No, among the survivors")])
def test_a_run_that_failed_is_not_passed_off_as_like_the_others(last, expected):
    table = pd.MultiIndex.from_product([range(12), range(5)], names=["run", "step"]).to_frame(index=False)
    table["v"] = [*np.random.default_rng(0).normal(size=59), last]
    spread = spread_of(table, "v", "run", None, "step", [])
    assert outlier_section(spread, spread.outliers())[0].verdict == expected
    assert difference_section(spread, curve_map(spread))[0].verdict == expected


def test_a_sweep_says_that_its_best_study_may_win_by_its_survivors(tmp_path):
    final = pd.DataFrame({"study": list("aaabbb"), "task": "t", "seed": [0, 1, 2] * 2, "run": list("xyzxyz")})
    for last, is_said in ((31, False), (math.nan, True)):
        part = _quality(tmp_path, final.assign(bleu=[20, 21, 23, 30, 32, last]), "bleu")
        assert ("survivors" in part.answers[0].meaning) == is_said
