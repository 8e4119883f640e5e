"""Inputs that would give a misleading number are refused, and dependent windows do not count as independent."""

import numpy as np
import pandas as pd
import pytest

from geomjax.checkpoints.study import StudyCheckpoints
from geomjax.errors import InputError
from geomjax.experiments.analyses.evaluate.perplexity import summarise_perplexity
from geomjax.experiments.compressing import compress
from geomjax.experiments.relating import read_relation
from geomjax.experiments.training.language.design import language_design
from geomjax.experiments.training.language.settings import LanguageModelOptions
from tests.experiments.tiny_language_model import CHECKPOINT
from tests.tiny_study import ROOT


def test_intervals_over_windows_hold_where_articles_span_several():
    """Forty articles of five windows. Over single windows, the interval would cover about 0.65."""
    draw, covered, found = np.random.default_rng(0), [], []
    baseline = pd.DataFrame({"window": range(200), "document": 0, "nll": 0.0, "tokens": 1, "words": 1})
    for _ in range(80):
        change = 0.8 + np.repeat(draw.normal(size=40), 5) + draw.normal(0, 0.5, 200)
        summary = summarise_perplexity(baseline.assign(nll=change), baseline)
        covered.append(summary["loss_change_low"] < 0.8 < summary["loss_change_high"])
        found.append(summary["loss_change_low"] > 0)
    assert np.mean(covered) > 0.87
    assert np.mean(found) > 0.95
    assert "passages" in summary["generalises_over"]


def test_the_first_row_of_facts_is_never_guessed(tmp_path):
    def facts(first_row, template, choice="", **options):
        (tmp_path / "a.csv").write_text(f"{first_row}\nPeru,Lima\n")
        return read_relation(f"{tmp_path}/a.csv{choice}", templates=[template], **options).facts

    for first_row in ("France,Paris", "capital,country"):
        with pytest.raises(InputError, match=r"a fact or the names of columns.*--noheader"):
            facts(first_row, "The capital of {} is")
    assert facts("country,capital", "The capital of {} is") == (("Peru", "Lima"),)
    assert facts("country,capital", "{} is in", ":capital+country") == (("Lima", "Peru"),)
    assert facts("France,Paris", "{} is in", ":2+1", header=False) == (("Paris", "France"), ("Lima", "Peru"))


def test_a_file_s_name_is_not_taken_for_calibration_text():
    with pytest.raises(InputError, match="For a file, read it first"):
        compress(CHECKPOINT, "wanda50", calibration=str(ROOT / "tests/fixtures/counting.txt"))


@pytest.mark.parametrize(
    ("test", "flags", "message", "remedy"),
    [
        ("один два три", {}, r"no piece for \d+% of the test text.*--nocheck_languages", {"check_languages": False}),
        (
            "one two\n" + "one " * 40,
            {"objective": "masked", "context": 16},
            "1 of its 2 lines exceed",
            {"context": 200},
        ),
    ],
    ids=["unknown", "long"],
)
def test_a_test_text_that_cannot_be_scored_whole_is_refused(tmp_path, test, flags, message, remedy):
    def prepare(**options):
        files = {"input": (str(ROOT / "tests/fixtures/counting.txt"),), "test": str(tmp_path / "test.txt")}
        settings = LanguageModelOptions(**files, vocabulary=40, **options)
        return language_design(settings).prepare(StudyCheckpoints(tmp_path), settings)

    (tmp_path / "test.txt").write_text(test, "utf-8")
    with pytest.raises(InputError, match=message):
        prepare(**flags)
    assert prepare(**flags | remedy).facts["test"]["lines"] == len(test.splitlines())
