"""Users' labelled files, and what is said of a malformed line."""

import pytest

from geomjax.errors import InputError
from geomjax.experiments.data.conll import read_conll
from geomjax.experiments.data.senses import read_senses
from geomjax.experiments.data.sentences import read_text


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
    ],
)
def test_malformed_conll(content, message, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(InputError, match=message):
        read_conll(tmp_path / "file")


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
