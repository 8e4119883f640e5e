"""Perplexity, multiple choice and retrieval, against one sequence at a time through the model's logits."""

import collections
import dataclasses
import gzip
import json
import re

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from geomjax.checkpoints.digests import digest
from geomjax.directional.edits import Edit
from geomjax.errors import InputError
from geomjax.experiments.analyses.evaluate import choice, perplexity, retrieval
from geomjax.experiments.analyses.evaluate.tables import metric_sums
from geomjax.experiments.analyses.evaluate.windows import cut_windows
from geomjax.experiments.data.documents import Documents
from geomjax.experiments.data.questions import Question, read_questions
from geomjax.experiments.estimates.estimate import estimate
from geomjax.models.sites import chain
from tests.experiments.tiny_language_model import CHECKPOINT, END, START, TEXT, Ascii, log_probability, log_softmax

OWN, EDIT = Edit.of("mlp", 2), Edit.of("exclude_self", 2, parallel=-1)
SUPPRESSED, BOTH = dataclasses.replace(CHECKPOINT, intervention=OWN), chain(OWN, EDIT)
ASKED = "Question: Why?\nAnswer:"


def write_lines(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.mark.parametrize("tokenizer", [Ascii(), Ascii((START,)), Ascii((START,), (END,))])
def test_windows_predict_every_token_and_count_every_word_once(tokenizer):
    windows = cut_windows(dataclasses.replace(CHECKPOINT, tokenizer=tokenizer), [TEXT], length=7)
    predicted = [tokenizer.decode(window.ids[window.start :]) for window in windows]
    assert "".join(predicted) == TEXT[0 if tokenizer.opening else 1 :]
    assert max(len(window.ids) for window in windows) == 8
    assert all(tuple(window.ids[: len(tokenizer.opening)]) == tokenizer.opening for window in windows)
    ends = np.cumsum([len(text) for text in predicted]) + (not tokenizer.opening)
    assert np.cumsum([window.words for window in windows]).tolist() == [len(TEXT[:end].split()) for end in ends]


def test_documents_are_cut_at_a_pattern_and_a_limit_spans_the_text(tmp_path):
    (tmp_path / "text").write_bytes((TEXT + "\n \n").replace("\n", "\r\n").encode("utf-16"))
    documents = Documents.read(tmp_path / "text", "^= ")
    assert "\n".join(map("".join, documents)) == TEXT
    windows = cut_windows(CHECKPOINT, documents, length=10, limit=3)
    assert [(window.number, window.document) for window in windows] == [(1, 0), (5, 1), (9, 1)]
    with pytest.raises(InputError, match="no line of"):
        Documents.read(tmp_path / "text", "^#")


def test_an_edit_comes_on_top_of_the_suppression_that_a_model_was_trained_with():
    windows = cut_windows(CHECKPOINT, [TEXT], length=40)
    found = perplexity.score_windows(SUPPRESSED, windows, intervention=EDIT, batch_size=2)
    assert_allclose(found["nll"], [-log_probability(window.ids, 1, BOTH) for window in windows], rtol=1e-5)
    assert found["tokens"].sum() == len(TEXT) - 1


def test_the_paired_interval_is_the_t_interval_of_windows_or_of_documents():
    before, after = np.random.default_rng(0).normal(30, 2, (2, 12))
    baseline = pd.DataFrame({"window": range(12), "document": 0, "nll": before, "tokens": 10, "words": 5})
    for documents, differences in ((0, after - before), (np.arange(12) // 2, (after - before).reshape(6, 2).mean(1))):
        summary = perplexity.summarise_perplexity(baseline.assign(nll=after, document=documents), baseline)
        ends = np.array(scipy.stats.ttest_1samp(differences, 0).confidence_interval())
        assert_allclose([summary["perplexity_ratio_low"], summary["perplexity_ratio_high"]], np.exp(ends / 10))
        assert_allclose(summary["word_perplexity_ratio_high"], np.exp(ends[1] / 5))
        assert_allclose([summary["perplexity"], summary["word_perplexity"]], np.exp(after.mean() / np.array([10, 5])))
    broken = perplexity.summarise_perplexity(baseline.assign(nll=[np.nan, *after[1:]]), baseline)
    assert (broken.pop("note"), broken.pop("generalises_over")) == ("a score is not finite", "")
    assert np.isnan(list(broken.values())).all()


def test_no_interval_reaches_a_perplexity_below_one():
    scores = pd.DataFrame({"window": [0, 1], "document": 0, "nll": [20.0, 40.0], "tokens": 10})
    found = estimate(metric_sums("text", "loss", scores, None), by_label=True).iloc[0]
    assert_allclose([found["low"], found["high"]], [0, scipy.stats.ttest_1samp([2, 4], 0).confidence_interval().high])


def test_packed_choices_score_as_they_do_alone():
    questions = [
        Question(ASKED, ("for fun", "for food", "no"), 1, 1),
        Question("Question: Who?\nAnswer:", ("a", "a very long answer"), 1, 2),
        Question("It was", ("late", "later"), 0, 3),
    ]
    tokenised = choice.tokenise_questions(CHECKPOINT, questions)
    found = choice.score_questions(SUPPRESSED, tokenised, intervention=EDIT, width=40, batch_size=2)
    for question, row in zip(questions, found.itertuples(), strict=True):
        wholes = CHECKPOINT.tokenizer.encode([f"{question.context} {one}" for one in question.choices])
        sums = np.array([log_probability(ids, len(question.context), BOTH) for ids in wholes])
        assert_allclose(row.answer_nll, -sums[question.answer], rtol=1e-5)
        assert row.chosen == np.argmax(sums / list(map(len, question.choices)))
        assert (row.correct, row.correct_raw) == (row.chosen == question.answer, sums.argmax() == question.answer)
    assert (found["correct"] != found["correct_raw"]).any()


def test_shots_are_answered_first_and_never_scored():
    questions = [Question(f"{n} is", ("odd", "even"), 1 - n % 2, n) for n in range(5)]
    tokenised = choice.tokenise_questions(CHECKPOINT, questions, shots=2)
    *shots, last = CHECKPOINT.tokenizer.decode(tokenised[0].continuations[0].ids).split("\n\n")
    shown = {0, 1, 2, 3, 4} - {one.question.line for one in tokenised}
    assert sorted(shots) == [f"{n} is {'odd' if n % 2 else 'even'}" for n in sorted(shown)]
    assert (len(shown), last) == (2, f"{tokenised[0].question.line} is odd")
    with pytest.raises(InputError, match=r"line 7, has \d+ tokens, but the model has 256 positions"):
        choice.tokenise_questions(CHECKPOINT, [Question("a" * 300, ("b", "c"), 0, 7)])


def test_questions_have_the_digest_that_released_folders_hold():
    question = Question("a", ("b", "c"), 0, 1)
    (now,) = choice.tokenise_questions(CHECKPOINT, [question])
    then = collections.namedtuple("Posed", "question continuations")(question, now.continuations)
    assert digest(now) == digest(then)


def test_every_layout_gives_the_same_question(tmp_path):
    arc = {"stem": "Why?", "choices": [{"text": "a", "label": "1"}, {"text": "b", "label": "2"}]}
    file = write_lines(
        tmp_path / "mixed.jsonl",
        {"question": arc, "answerKey": "2"},
        {"question": "Why?", "choices": {"text": ["a", "b"], "label": ["A", "B"]}, "answerKey": "B"},
        {"goal": "Why?", "sol1": "a", "sol2": "b ", "label": 1},
        {"question": "Why?", "choices": ["a", "b"], "answer": 1},
        {"context": ASKED, "choices": ["a", "b"], "answer": "b"},
    )
    assert read_questions(file) == [Question(ASKED, ("a", "b"), 1, line) for line in range(1, 6)]

    piqa = write_lines(tmp_path / "valid.jsonl", {"goal": "Why?", "sol1": "a", "sol2": "b"})
    with pytest.raises(InputError, match=r"valid-labels\.lst beside it"):
        read_questions(piqa)
    (tmp_path / "valid-labels.lst.gz").write_bytes(gzip.compress(b"1\r\n\r\n"))
    assert read_questions(piqa) == [Question(ASKED, ("a", "b"), 1, 1)]
    (tmp_path / "valid-labels.lst").write_text("1\n0")
    with pytest.raises(InputError, match=r"1 questions, but .* has 2 labels"):
        read_questions(piqa)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": 2}, "neither a number from 0 to 1"),
        ({"answer": -1}, "neither a number"),
        ({"answer": True}, "neither a number"),
        ({"choices": "ab"}, "a list of two or more"),
        ({"choices": ["a", ""]}, "stands where a text should"),
        ({"question": {"stem": "Why?"}}, "'choices' is missing"),
    ],
)
def test_a_faulty_question_is_named(tmp_path, changes, message):
    good = {"question": "Why?", "choices": ["a", "b"], "answer": 1}
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        read_questions(write_lines(tmp_path / "questions.jsonl", good, good | changes))


def test_the_published_files_are_read(shared):
    arc = read_questions(shared / "data/choice/arc_easy/ARC-Easy-Dev.jsonl.gz")
    piqa = read_questions(shared / "data/choice/piqa/valid.jsonl.gz")
    assert (len(arc), arc[0].choices[arc[0].answer]) == (570, "cellular telephone")
    assert (len(piqa), sum(question.answer for question in piqa)) == (1838, 928)


def test_facts_are_planted_at_spread_depths_and_only_the_one_asked_for_counts(monkeypatch):
    roomy = dataclasses.replace(CHECKPOINT.model.config.stack(), max_positions=None)
    model = CHECKPOINT.model.clone(config=dataclasses.replace(CHECKPOINT.model.config, decoder=roomy))
    haystacks = retrieval.plant(dataclasses.replace(CHECKPOINT, model=model), [TEXT], length=2000, examples=4, facts=3)
    replies = []
    for one, depth in zip(haystacks, (0.125, 0.375, 0.625, 0.875), strict=True):
        text = CHECKPOINT.tokenizer.decode(one.ids)
        facts = dict(re.findall(r"number of the (\w+ \w+) is (\d+)\.", text))
        assert facts.pop(re.search(r"the (\w+ \w+) is$", text)[1]) == one.answer
        assert len(facts) == 2
        assert 1990 <= len(one.ids) <= 1992
        assert abs(text.index(one.answer) / len(text) - depth) < 0.1
        replies.append([f" {one.answer}. ", f": {one.answer}\n", f" {one.answer}7.", f" {facts.popitem()[1]}. "])
    written = np.array(CHECKPOINT.tokenizer.encode([kinds[n] for n, kinds in enumerate(replies)]))
    monkeypatch.setattr(retrieval, "continue_texts", lambda *_: written)
    assert retrieval.score_haystacks(CHECKPOINT, haystacks, batch_size=4)["correct"].tolist() == [1, 1, 0, 0]
    with pytest.raises(InputError, match="Raise --retrieval, or lower --facts"):
        retrieval.plant(CHECKPOINT, [TEXT], length=100, examples=1)


def test_retrieval_writes_under_the_edit():
    (haystack,) = retrieval.plant(CHECKPOINT, [TEXT], length=160, examples=1, facts=1)
    ids = list(haystack.ids)
    for _ in range(8):
        ids.append(int(log_softmax(ids, BOTH)[-1].argmax()))
    written = retrieval.score_haystacks(SUPPRESSED, [haystack], intervention=EDIT)["written"].item()
    assert written == CHECKPOINT.tokenizer.decode(ids[-8:])
