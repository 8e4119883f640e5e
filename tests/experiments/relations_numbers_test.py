"""Objects before which the tokenizer puts a space token, on a model that is built by hand to count."""

import re

import pandas as pd
import pytest

from geomjax.experiments import relating
from tests.experiments.planted_relation import linked
from tests.experiments.relations_command_test import run
from tests.tiny_study import ROOT

FILE = ROOT / "tests/fixtures/inputs/questions/next_number.json"
RELATION = relating.read_relation(FILE)
WORDS = ["<|endoftext|>", "?", "is", " ", "\n", *"0123456789", *(fact.subject for fact in RELATION.facts)]
WRITTEN = dict(RELATION.facts) | {"87": "89", "23": "25"}  # Two are wrong, though not in their first digit.


class Digits:
    """An answer is a space, and then a token for each digit."""

    def encode(self, texts, *, source=False):
        words = [[text[start:end] for start, end in self.spans(text)] for text in texts]
        return [[WORDS.index(word if word in WORDS else "?") for word in own] for own in words]

    def spans(self, text):
        pattern = r"<\|endoftext\|>|(?<=is) (?=\d)|(?<=is )\d|(?<=is \d)\d|\w+|[^\w ]"
        return [found.span() for found in re.finditer(pattern, text)]

    def pieces(self, ids, *, source=False):
        return [WORDS[number] for number in ids]

    def decode(self, ids):
        return "".join(WORDS[number] for number in ids if number)


@pytest.fixture(scope="module")
def counting():
    """A subject calls for its first digit, and less strongly its second. What has been written is not repeated."""
    links = {("is", " "): 40, (" ", "\n"): 5} | {(word, word): -80 for word in " 0123456789"}
    for subject, (first, second) in WRITTEN.items():
        links |= {(subject, first): 20, (subject, second): 10}
    return linked(WORDS, Digits(), links, window=5)


def test_a_fact_is_known_by_its_whole_number_and_read_after_the_space(counting, tmp_path):
    flags = ["--model=counting", "--examples=4", "--trials=2", "--layers=1", "--ranks=99", "--max_distracted=0"]
    refusal = run("relations", f"--relation={FILE}", f"--out={tmp_path}", *flags, model=counting)
    assert re.search("only a number's first token, which is the same for .*--first_digit", refusal)
    assert not (tmp_path / "relations.csv").exists()
    assert run("relations", f"--relation={FILE}", f"--out={tmp_path}", *flags, "--first_digit", model=counting) is None
    asked = pd.read_csv(tmp_path / "predictions.csv", dtype=str).query("role == 'test'")
    assert asked["prediction"].str.strip().tolist() == asked["subject"].map(WRITTEN).tolist()
    assert set(asked.query("known == 'False'")["subject"]) == {"87", "23"} & set(asked["subject"]) != set()
    scores = pd.read_csv(tmp_path / "relations.csv").set_index(["metric", "method"])["estimate"]
    assert scores["faithfulness", "lre"] == scores["causality", "oracle"] == 1


def test_the_library_estimates_and_edits_after_the_space(counting):
    operator, template = relating.estimate_operator(counting, RELATION, layer=1, examples=4), RELATION.templates[0]
    assert relating.predict_objects(counting, operator, template, ["35", "62"]) == ["3", "6"]
    assert relating.generate_edited(counting, operator, template, subject="35", target="62", rank=27, tokens=2) == " 6"
