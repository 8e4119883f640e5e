"""Multiple-choice questions in their publishers' layouts."""

import json

import numpy as np
import pandas as pd
import pytest

from geomjax.errors import InputError
from geomjax.experiments.analyses.evaluate import choice
from geomjax.experiments.data.questions import name_of, read_questions
from tests.experiments.tiny_language_model import CHECKPOINT, log_probability
from tests.tiny_study import ROOT

INPUTS = ROOT / "tests/fixtures/inputs/questions"


@pytest.fixture
def read(tmp_path):
    def saved_and_read(*records, choice=""):
        (tmp_path / "q.jsonl").write_text("\n".join(map(json.dumps, records)))
        return read_questions(f"{tmp_path}/q.jsonl{choice}")

    return saved_and_read


@pytest.mark.parametrize(
    ("name", "given", "scored"),
    [
        ("passage", "Tom has a red car.\nQuestion: What colour?\nAnswer:", " red"),
        ("letter", "Question: q\nAnswer:", " y"),
        ("hellaswag", "Making tea: A woman fills a kettle. She", " boils the water."),
        ("winogrande", "The cup fell off the shelf because the shelf", " was tilted."),
        ("boolq", "Ice is frozen water.\nQuestion: is ice cold?\nAnswer:", " yes"),
    ],
)
def test_the_right_answer_is_scored_after_its_context(name, given, scored, tmp_path):
    questions = read_questions(INPUTS / f"{name}.jsonl")
    scores = choice.score_questions(CHECKPOINT, choice.tokenise_questions(CHECKPOINT, questions))
    expected = -log_probability(list((given + scored).encode()), len(given))
    assert scores["answer_nll"].item() == pytest.approx(expected, rel=1e-5)

    pd.DataFrame([json.loads((INPUTS / f"{name}.jsonl").read_text())]).to_parquet(tmp_path / "q.parquet")
    assert read_questions(tmp_path / "q.parquet") == questions


@pytest.mark.parametrize("name", ["boolq", "winogrande"])
def test_a_longer_choice_gains_nothing_where_length_means_nothing(name, monkeypatch):
    monkeypatch.setattr(choice, "log_likelihoods", lambda *_, **__: (np.array([-1.0, -1.2]), None))
    tokenised = choice.tokenise_questions(CHECKPOINT, read_questions(INPUTS / f"{name}.jsonl"))
    assert choice.score_questions(CHECKPOINT, tokenised)["chosen"].item() == 0


@pytest.mark.parametrize(
    "record",
    [
        {"article": "Read me.", "question": "Why?", "choices": ["a", "b"], "answer": 1},
        {"context": "Read me.", "goal": "Why?", "sol1": "a", "sol2": "b", "label": "1"},
        {"story": "Read me.", "question": "Why?", "choices": {"text": ["a", "b"], "label": "AB"}, "answerKey": "B"},
    ],
)
def test_a_passage_is_read_in_every_layout(read, record):
    assert read(record) == [("Read me.\nQuestion: Why?\nAnswer:", ("a", "b"), 1, 1)]


@pytest.mark.parametrize(
    ("key", "text", "shown"),
    [
        ("support", "Tom has a red car.", "Tom has a red car."),
        ("sentence", "Tom has a red car.", "Tom has a red car."),
        ("facts", ["Tom has a red car.", "It is old."], "Tom has a red car.\nIt is old."),
        ("文章", "汤姆有一辆红色的车。", "汤姆有一辆红色的车。"),
    ],
)
def test_a_text_under_an_unknown_key_is_shown_or_not_by_choice(read, tmp_path, key, text, shown):
    record = {"id": "a b c d e", "question": "Why?", "choices": ["a", "b"], "answer": 0, "explanation": "It is so now."}
    assert read(record)[0].context == "Question: Why?\nAnswer:"
    with pytest.raises(InputError, match=rf"should be shown {key}\..*q\.jsonl:{key}; if not, .*q\.jsonl:none"):
        read(record | {key: text})
    assert read(record | {key: text}, choice=f":{key}")[0].context == f"{shown}\nQuestion: Why?\nAnswer:"
    assert read(record | {key: text}, choice=":none")[0].context == "Question: Why?\nAnswer:"
    assert name_of(f"{tmp_path}/q.jsonl:{key}") == "q"
    with pytest.raises(InputError, match="no passage under the key other"):
        read(record, choice=":other")


@pytest.mark.parametrize("lost", [{}, {"passage": None}, {"passage": ""}])
def test_a_question_that_lacks_the_passage_of_the_others_is_refused(read, lost):
    plain = {"question": "Why?", "choices": ["a", "b"], "answer": 0, "paragraph": 7}
    assert read(plain, plain)[0].context == "Question: Why?\nAnswer:"
    records = plain | {"passage": "Read me."}, plain | lost
    with pytest.raises(InputError, match=r"passage is missing on 1 of 2 lines, first on line 2.*q\.jsonl:passage"):
        read(*records)
    assert [one.context[:4] for one in read(*records, choice=":passage")] == ["Read", "Ques"]


def test_wikihow_s_marks_are_removed_from_hellaswag(read):
    (found,) = read({"ctx": "[header] How to sit [title] Bend.", "endings": ["[step] Go  on.", "Stop."], "label": "0"})
    assert found == ("How to sit. Bend.", ("Go on.", "Stop."), 0, 1)


def test_the_whole_file_says_whether_answers_are_letters(read):
    blood = {"question": "Which group?", "choices": ["B", "A", "O"], "answer": "A"}
    assert [one.answer for one in read(blood, blood | {"answer": "C"})] == [0, 2]
    assert [one.answer for one in read(blood, blood | {"answer": "O"})] == [1, 2]
    with pytest.raises(InputError, match="line 1: cannot tell whether the answer 'A' is a choice's letter or its text"):
        read(blood)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"ctx": "a", "endings": ["b", "c"], "label": ""}, "answers are withheld"),
        ({"sentence": "a _ b", "option1": "c", "option2": "d", "answer": "0"}, "not a number from 1 to 2"),
        ({"sentence": "a b", "option1": "c", "option2": "d", "answer": "1"}, "needs one _"),
        ({"passage": "a", "question": "b", "label": -1}, "'choices' is missing"),
        ({"question": "a", "choices": ["b", "c"], "answer": "1"}, "neither a number"),
    ],
)
def test_an_answer_that_cannot_be_read_is_named(read, record, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read(record)
