"""Users' labelled files, and what is said of a malformed line."""

import pytest

from geomjax.errors import InputError
from geomjax.experiments.analyses.probe.options import Probing
from geomjax.experiments.analyses.probe.splits import make_splits
from geomjax.experiments.data.conll import read_conll
from geomjax.experiments.data.senses import read_senses
from geomjax.experiments.data.sentences import read_text
from tests.tiny_study import ROOT

INPUTS = ROOT / "tests/fixtures/inputs/labels"


def labelled(sentences):
    return [[(one.text[word.start : word.end], *word.labels) for word in one.words] for one in sentences]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (b"#\tO\nZo\xc3\xa9\tB-per\n\n#tag\tO\n", {}),
        ("\ufeffToken\tLabel\r\n# \t O\t\r\nZoé\tB-per\r\n\t\r\n\r\n#tag\tO".encode("utf-16-le"), {}),
        ('"tag"\t"word"\t"x"\n"O"\t"#"\t""\n"B-per"\t"Zoé"\t""\n\n"O"\t"#tag"\t""'.encode(), {}),
        ("-DOCSTART- -X- O\n\n# SYM O\nZoé  NNP B-per\n\n#tag NN O\n".encode(), {}),
        (
            "# text = x\n1-2\t#Zoé\t_|1\t#\tO|2\tZoé\tB-per|\n# newdoc\n1\t#tag\tO|".replace(
                "|", "\t_" * 7 + "\n"
            ).encode(),
            {"token_column": 2, "label_column": 3},
        ),
    ],
)
def test_conll_as_people_save_it(content, columns, tmp_path):
    (tmp_path / "file").write_bytes(content)
    assert labelled(read_conll(tmp_path / "file", **columns)) == [[("#", "O"), ("Zoé", "B-per")], [("#tag", "O")]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tO\nb\tO\n#c\n", "line 3 has one column"),
        ("a O\nb O\n\nNew York B-loc\n", "line 4 has 3 columns, but most lines have 2"),
        ("a\tO\nb\tO\n\tO\n", "line 3 has an empty word"),
        ("a,O\nb,O\n", "line 1 has one column"),
        ("1\ta\tO\n2\tb\tO\n", "column 1 holds numbers"),
        ("\n\n", "has no words"),
        ("NOUN\tdog\nVERB\tbites\nNOUN\tman\n", "column 1 .NOUN, VERB. varies less"),
        ("t1\ta\tO\nt2\tb\tO\n", "looks like ids"),
        ("a\tB-x\tchecked\nb\tO\tchecked\n", r"in column 2 .* or 3 .*Choose the --label_column"),
        ("a DT O\n\n# sentence two\nb NN O\n", "line 3 is a comment, or the word #"),
    ],
)
def test_malformed_conll(content, message, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match=message):
        read_conll(tmp_path / "file")


def test_multiconer_s_comments_are_no_words():
    found = labelled(read_conll(INPUTS / "multiconer.conll"))
    assert found[0] == [("ada", "B-PER"), ("visits", "O"), ("oslo", "B-LOC")]
    assert {label for words in found for _, label in words} == {"B-PER", "B-LOC", "O"}


@pytest.mark.parametrize(
    ("comment", "separator"),
    [("# id 1\tdomain=en", "\t"), ("# id 1 domain=en", " "), ("# id 1", " "), ("# a note", " "), ("#sent_id=1", "\t")],
)
def test_a_comment_is_told_from_a_hashtag(comment, separator, tmp_path):
    (tmp_path / "file").write_text(f"{comment}\n" + "#a=b _ _ O\n# _ _ O\nc _ _ B-x".replace(" ", separator))
    assert labelled(read_conll(tmp_path / "file")) == [[("#a=b", "O"), ("#", "O"), ("c", "B-x")]]


def test_no_document_of_conll_u_is_on_both_sides_of_a_split():
    found = read_conll(INPUTS / "newdoc.conllu", token_column=2, label_column=4)
    assert (len(found), len({one.document for one in found})) == (10, 5)
    splits = make_splits(found, None, None, Probing()).sentences.values()
    assert sum(len({one.text.split()[0] for one in own}) for own in splits) == 5  # Each is about one person.


@pytest.mark.parametrize("openings", [["# doc_id = a", "# doc_id = a", "# doc_id = b"], ["", "", "O\t-DOCSTART-"]])
def test_other_marks_of_a_document(openings, tmp_path):
    (tmp_path / "file").write_text("".join(f"{opening}\nO\tword\n\n" for opening in openings))
    first, second, third = (one.document for one in read_conll(tmp_path / "file", token_column=2, label_column=1))
    assert first == second != third


@pytest.mark.parametrize(
    ("name", "label_column", "expected"),
    [
        ("labelfirst.bio", 1, [[("show", "O"), ("me", "O"), ("bruce", "B-ACTOR")]]),
        ("sid.tsv", None, [[("EU", "B-ORG"), ("rejects", "O")], [("Peter", "B-PER")]]),
    ],
)
def test_labels_and_ids_are_not_taken_for_words(name, label_column, expected):
    with pytest.raises(InputError, match=r"cannot tell which column holds the words.*--token_column"):
        read_conll(INPUTS / name)
    assert labelled(read_conll(INPUTS / name, token_column=2, label_column=label_column)) == expected


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("word label pos\na X NN\n", [("a", "X")]),
        ("word pos\na NN\n", [("a", "NN")]),
        ("a 0\na 1\nb 2\n", [("a", "0"), ("a", "1"), ("b", "2")]),
        ("a B-x\na I-x\na O\n", [("a", "B-x"), ("a", "I-x"), ("a", "O")]),
        ("a t1 X\na t2 X\na t3 X\n", [("a", "X")] * 3),
        ("#\tsym\na\tnoun\n", [("#", "sym"), ("a", "noun")]),
    ],
)
def test_columns_that_can_be_read_in_one_way_only(content, expected, tmp_path, caplog):
    (tmp_path / "file").write_text(content)
    assert labelled(read_conll(tmp_path / "file")) == [expected]
    assert not caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("tokens ner_tags pos_tags\na B-x NN\n", "--label_column: 2 for ner_tags, 3 for pos_tags"),
        ("a B-x O\nb I-x B-y\nc O O\n", r"column 2 \(B-x, I-x, O\) or 3"),  # Outer and nested entities.
        ("a NOUN _\nb VERB _\nc NOUN _\nd VERB Space=No\n", r"column 2 \(NOUN, VERB\) or 3"),
    ],
)
def test_of_several_columns_of_labels_none_is_guessed(tmp_path, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match=message):
        read_conll(tmp_path / "file")
    assert labelled(read_conll(tmp_path / "file", label_column=2))[0][0] in [("a", "B-x"), ("a", "NOUN")]


def test_the_entities_of_conll_2003_are_its_labels(tmp_path):
    (tmp_path / "file").write_text("EU NNP B-NP B-ORG\nrejects VBZ B-VP O\nit PRP B-NP O\n")
    assert labelled(read_conll(tmp_path / "file")) == [[("EU", "B-ORG"), ("rejects", "O"), ("it", "O")]]


def test_a_blank_line_inside_a_sentence_of_conll_u_is_named(tmp_path):
    (tmp_path / "file").write_text((INPUTS / "newdoc.conllu").read_text().replace("2\tsings", "\t\t\n2\tsings", 1))
    with pytest.raises(InputError, match="line 5 goes on with word 2 after a blank line"):
        read_conll(tmp_path / "file", token_column=2, label_column=4)


def test_word_numbers_that_start_again_part_sentences(tmp_path):
    (tmp_path / "file").write_text("1 a O\n2 b O\n1 c B-x\n")
    assert [one.text for one in read_conll(tmp_path / "file", token_column=2)] == ["a b", "c"]


XML = """<?xml version="1.0" encoding="UTF-8" ?>
<corpus><text><sentence>
<wf>R&amp;D</wf>
<instance id="a" lemma="set_up" pos="VERB">sets up</instance>
</sentence></text><text><sentence>
<instance id="b" lemma="café" pos="NOUN">cafés</instance>
</sentence></text></corpus>"""
KEYS = "a s%1 s%2\n\nb c%1"


def senses(folder, xml, keys, encoding="utf-8"):
    (folder / "x.data.xml").write_text(xml, encoding, newline="\r\n")
    (folder / "x.gold.key.txt").write_text(keys, encoding, newline="\r\n")
    return read_senses(folder / "x.data.xml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_senses(encoding, tmp_path):
    sentences = senses(tmp_path, XML, KEYS, encoding)
    assert labelled(sentences) == [[("sets up", "s%1", "s%2")], [("cafés", "c%1")]]
    assert [(one.text, one.line, one.document) for one in sentences] == [("R&D sets up", 2, 1), ("cafés", 5, 2)]


@pytest.mark.parametrize(
    ("xml", "keys", "message"),
    [
        (XML.replace("&amp;", "&"), KEYS, "xml, line 3: the XML is malformed"),
        (XML.replace('lemma="café"', ""), KEYS, "xml, line 6: an <instance> needs"),
        (XML.replace('id="b"', 'id="a"'), KEYS, "xml, line 6: the id a is used twice"),
        (XML, "a s%1", "xml, line 6: .* has no sense for b"),
        (XML, "a s%1\nb", "txt, line 2: b has no sense"),
        (XML, KEYS + "\nc c%1", "txt, line 4: .* has no instance c"),
        (XML, KEYS + "\nb c%2", "txt, line 4: b has other senses on line 3"),
    ],
)
def test_malformed_senses(xml, keys, message, tmp_path):
    with pytest.raises(InputError, match=message):
        senses(tmp_path, xml, keys)


def test_running_text_is_cut_into_sentences():
    first, second = (
        "H. gammarus is a lobster that lives in the eastern sea .",
        "It may well grow to a length of 60 cm !",
    )
    found = read_text([f" = {'Title ' * 12}= ", f" {first} Too short . {second} "], running=True)
    assert [(one.text, one.document) for one in found] == [(first, 1), (second, 1)]
