"""Files of examples to fine-tune on, and the scores of predictions."""

import json
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from geomjax.errors import InputError
from geomjax.experiments.data import labelled
from geomjax.experiments.data.corpus import CorpusFile
from geomjax.experiments.training.finetuning import scores

ROWS = [("a fine, warm film", "1"), ('"dull" stuff', "0"), ("so good", "1"), ("not for me", "0")]


def written(folder, name, lines, choice=""):
    (folder / name).write_text("".join(f"{line}\n" for line in lines))
    return CorpusFile.parse(f"{folder / name}{choice}")


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.mark.parametrize(
    ("name", "lines", "choice"),
    [
        ("a.tsv", ["sentence\tlabel", *map("\t".join, ROWS)], ""),
        ("a.txt", list(map("\t".join, ROWS)), ""),
        ("a.tsv", [f"{n}\t{label}\t{text}" for n, (text, label) in enumerate(ROWS)], ""),
        ("a.csv", ["My reviews", "id;Sentiment;Review", *(f"7;{label}.0;{quoted(text)}" for text, label in ROWS)], ""),
        ("a.csv", ["body,stars,note", *(f"{quoted(text)},{label},x" for text, label in ROWS)], ":body+stars"),
        ("a.jsonl", [json.dumps({"label": int(label), "idx": 0, "text": text}) for text, label in ROWS], ""),
    ],
)
def test_labelled_sentences_are_read_alike_in_any_form(tmp_path, name, lines, choice):
    file = written(tmp_path, name, lines, choice)
    assert labelled.kind_of(file) == "sentences"
    assert [(one.text, one.label) for one in labelled.read_sentences(file)] == ROWS


def test_a_pair_is_taken_in_its_own_order(tmp_path):
    file = written(tmp_path, "a.tsv", ["hypothesis\tgenre\tpremise\tgold_label\tlabel", "then\tx\tif\tyes\tno"])
    assert labelled.read_sentences(file)[0][1:4] == ("if", "then", "yes")


def test_words_and_plain_text_are_told_apart(tmp_path):
    conll = written(tmp_path, "a.txt", ["New B-loc", "York I-loc", "is O", "", "#big O", ". O", "! O"])
    text = written(tmp_path, "b.txt", ["New York", "is big, they say.", "", "It is."])
    assert [labelled.kind_of(file) for file in (conll, text)] == ["words", "text"]
    assert [one.labels for one in labelled.read_words(conll, None, None)] == [["B-loc", "I-loc", "O"], ["O"] * 3]


def test_numbered_labels_get_the_names_in_a_parquet_schema(tmp_path):
    about = {"info": {"features": {"ner_tags": {"feature": {"names": ["O", "B-loc"]}}}}}
    table = pa.table({"ner_tags": [[1, 0]], "tokens": [["Oslo", "is"]]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), tmp_path / "a.parquet")
    file = CorpusFile.parse(tmp_path / "a.parquet")
    assert labelled.kind_of(file) == "words"
    (example,) = labelled.read_words(file, None, None)
    assert (example.text, example.labels) == ("Oslo is", ["B-loc", "O"])


def test_a_number_that_the_schema_does_not_name_is_no_class(tmp_path):
    about = {"info": {"features": {"label": {"names": ["no", "yes"]}}}}
    table = pa.table({"text": ["so dull", "so good", "so so"], "label": [0, 1, -1]})
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="line 3 has the label -1, which is none of the 2 classes"):
        labelled.read_sentences(CorpusFile.parse(tmp_path / "a.parquet"))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["body\tstars", *map("\t".join, ROWS * 2)], "line 1 may be a header.*a.tsv:body\\+stars"),
        (["text\tstars", *map("\t".join, ROWS)], "cannot tell whether any of text, stars is a label"),
        (["text\tlabel", "fine\t1", "dull\t"], "line 3 has an empty label"),
        (["text\tlabel", "fine\t1", "dull\tNaN"], "line 3 has 'NaN' in place of a label"),
        (["text\tlabel", "fine\t", "dull\t"], "line 2 has an empty label"),
        (["text\tgold_label", "fine\tyes", "dull\tno", "odd\t-"], "line 4 has '-' in place of a label"),
        ([f"t{n}\t{text}\t{label}" for n, (text, label) in enumerate(ROWS)], "whether column 1 holds texts or ids"),
        (["title\tbody\tlabel", "a\tb\t1"], "cannot tell which of title, body, label"),
    ],
)
def test_doubtful_files_are_refused(tmp_path, lines, message):
    file = written(tmp_path, "a.tsv", lines)
    with pytest.raises(InputError, match=message):
        labelled.kind_of(file) and labelled.read_sentences(file)


def test_entities_are_those_that_a_regular_expression_finds():
    """Two letters a tag. An entity is one tag that ends it at once, or an opening, any insides, and perhaps an end."""
    pattern = re.compile(r"[SE]([xy])|[BI]([xy])(?:I\2)*(?:E\2)?")
    generator = np.random.default_rng(0)
    for _ in range(300):
        tags = generator.choice(["O", *(f"{place}-{kind}" for place in "BIIES" for kind in "xy")], 7).tolist()
        spelt = "".join(tag.replace("-", "").ljust(2, ".") for tag in tags)
        expected = [(one.start() // 2, one.end() // 2, one[1] or one[2]) for one in pattern.finditer(spelt)]
        assert list(scores.entities(tags)) == expected


def test_an_entity_counts_only_whole_and_within_its_sentence():
    label, prediction = ["B-a", "I-a", "B-b", "B-b", "O"], ["B-a", "O", "B-b", "I-b", "B-a"]
    words = pd.DataFrame({"example": [0, 0, 0, 1, 1], "label": label, "prediction": prediction})
    assert scores.entity_scores(words) == pytest.approx({"precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7})
    assert scores.macro_f1(words) == pytest.approx((2 / 3 + 0 + 2 / 3 + 0) / 4)


@pytest.mark.parametrize(("skill", "least", "most"), [(0, 0.01, 0.07), (0.25, 0.9, 1)])
def test_the_test_of_chance_has_its_level_and_power_in_clusters(skill, least, most):
    generator, found = np.random.default_rng(0), []
    for _ in range(400):
        label, guess = generator.choice(2, (2, 200))
        prediction = np.where(generator.random(200) < skill, label, guess)
        rows = pd.DataFrame({"example": range(200), "label": label, "prediction": prediction})
        found.append(scores.p_of_chance(pd.concat([rows] * 4)) < 0.05)  # A sentence's words are all alike.
    assert least <= np.mean(found) <= most


def test_a_run_no_better_than_the_commonest_label_is_at_chance():
    rows = pd.DataFrame({"example": range(200), "label": [0] * 180 + [1] * 20})
    assert scores.p_of_chance(rows.assign(prediction=0)) == 1
    assert scores.p_of_chance(rows.assign(prediction=[0] * 150 + [1] * 50)) == 1
    assert scores.p_of_chance(rows.assign(prediction=[0] * 190 + [1] * 10)) < 0.01
