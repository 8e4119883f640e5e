"""Corpora in markup give their sentences, and none of their tags."""

import gzip

import pandas as pd
import pytest
from sacrebleu.dataset.wmt_xml import WMTXMLDataset

from geomjax.checkpoints.storage import sha256
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.data.corpus import content_of, formats_of
from tests.experiments.corpus_formats_test import pairs, save, texts  # noqa: F401
from tests.stand_ins import skip_drawing
from tests.tiny_study import ROOT

INPUTS = ROOT / "tests/fixtures/inputs/wmt-markup"
BOTH = f"{INPUTS}/test-src.en.sgm+{INPUTS}/test-ref.de.sgm"
PLAIN = [tuple(line.split("\t")) for line in (INPUTS / "plain-reference.tsv").read_text("utf-8").splitlines()]
PAIRS = [("Salt & pepper.", "Salz & Pfeffer."), ("Press OK now.", "Drück jetzt OK.")]

WMT = """<?xml version='1.0' encoding='utf-8'?>
<dataset id="demo"><collection id="news">
  <doc id="a" origlang="en">
    <src lang="en"><p><seg id="1">Salt &amp; pepper.</seg><seg id="2">Press OK now.</seg></p></src>
    <supplemental type="clean_source"><p><seg id="1">Other.</seg></p></supplemental>
    <ref lang="de" translator="A"><p>
      <seg id="2">Drück jetzt OK.</seg>
      <seg id="1">Salz &amp; Pfeffer.</seg>
    </p></ref>
    <hyp lang="de" system="mine"><p><seg id="1">Salz.</seg><seg id="2">OK.</seg></p></hyp>
  </doc>
  <doc id="b" origlang="en"><src lang="en"><p><seg id="1">Not translated.</seg></p></src></doc>
  <doc id="c" origlang="en" testsuite="x">
    <src lang="en"><seg id="1">A trap.</seg></src><ref lang="de" translator="A"><seg id="1">Eine Falle.</seg></ref>
  </doc>
</collection></dataset>"""
TMX = """<?xml version="1.0" encoding="UTF-16"?>
<!DOCTYPE tmx SYSTEM "tmx14.dtd">
<tmx version="1.4"><header srclang="en-GB"><note>No sentence.</note></header><body>
<tu><prop type="score">1</prop><tuv xml:lang="de"><seg>Salz &amp; Pfeffer.</seg></tuv>
  <tuv xml:lang="en-GB"><seg><![CDATA[Salt & pepper.]]></seg></tuv></tu>
<tu><tuv xml:lang="EN-GB"><seg>Press <bpt i="1">&lt;b></bpt>OK<ept i="1">&lt;/b></ept>
    now.</seg></tuv><tuv xml:lang="de"><seg>Drück <hi>jetzt</hi> OK.</seg></tuv></tu>
</body></tmx>"""
XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2"><file source-language="en"><body>
<trans-unit id="1"><source>Salt &amp; pepper.</source><target>Salz &amp; Pfeffer.</target>
  <alt-trans><source>Salt.</source><target>Salz.</target></alt-trans></trans-unit>
<trans-unit id="2"><source>Press <g id="1">OK</g> now.<x id="2"/></source><target>Drück jetzt OK.</target></trans-unit>
<trans-unit id="3"><source>Not translated.</source></trans-unit>
</body></file></xliff>"""
XLIFF_2 = """<xliff version="2.0" srcLang="en" trgLang="de"><file id="f"><unit id="1">
<segment><source>Salt &amp; pepper.</source><target>Salz &amp; Pfeffer.</target></segment>
<ignorable><source> </source></ignorable>
<segment><source>Press <pc id="1">OK</pc> now.</source><target>Drück jetzt OK.</target></segment>
</unit></file></xliff>"""


def sgm(kind, *documents):
    """Each document is its attributes, and then its sentences."""
    lines = [f"<{kind} setid=x>"]
    for attributes, *sentences in documents:
        lines += [f"<DOC {attributes}>", *(f"<seg id={n}> {one} </seg>" for n, one in enumerate(sentences)), "</DOC>"]
    return "\n".join([*lines, f"</{kind}>"])


def test_wmt_s_sgml_gives_what_its_plain_copy_does():
    assert pairs(BOTH) == pairs(BOTH, need_targets=False) == PLAIN
    assert texts(INPUTS / "test-ref.de.sgm") == [target for _, target in PLAIN]
    assert pairs(INPUTS / "test-src.en.sgm", need_targets=False) == [(source, "") for source, _ in PLAIN]


def test_decompose_measures_only_the_sentences(tmp_path, monkeypatch):
    skip_drawing(monkeypatch)
    model = [f"--model={ROOT}/tests/fixtures/study_v1", "--run=numbers-s0", "--heat_maps=0"]
    for out, name in (("markup", BOTH), ("plain", INPUTS / "plain-reference.tsv")):
        assert cli.run(["decompose", *model, f"--input={name}", f"--out={tmp_path / out}"]) == 0
    pd.testing.assert_frame_equal(*(pd.read_csv(tmp_path / out / "geometry.csv") for out in ("markup", "plain")))


@pytest.mark.parametrize("content", [WMT, TMX, XLIFF_1, XLIFF_2], ids=["wmt", "tmx", "xliff1", "xliff2"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_one_file_holds_both_sides_whatever_its_name(save, content, encoding):  # noqa: F811
    assert pairs(save("corpus.gz", gzip.compress(content.replace("\n", "\r\n").encode(encoding)))) == PAIRS


def test_wmt_s_xml_is_read_as_sacrebleu_reads_it(save):  # noqa: F811
    theirs = WMTXMLDataset._unwrap_wmt21_or_later(save("a.xml", WMT))
    assert pairs("a.xml") == list(zip(theirs["src"], theirs["ref:A"], strict=True))
    assert texts("a.xml:hyp") == theirs["mine"]


def test_a_choice_reverses_a_memory_or_takes_one_language(save):  # noqa: F811
    assert pairs(save("a.tmx:de+en-GB", TMX)) == [pair[::-1] for pair in PAIRS]
    assert texts("a.tmx:de") == [target for _, target in PAIRS]


def test_segments_are_matched_by_document_and_may_hold_what_xml_forbids(save):  # noqa: F811
    save("src", sgm("srcset", ("docid=a", "R&D < 5 &copy=1"), ("docid=b", "Two &quot;x&#34;")))
    save("ref", sgm("refset", ('docid="b" sysid=r', "Zwei"), ("docid='a' sysid=r", "F&E")))
    assert pairs("src+ref") == [("R&D < 5 &copy=1", "F&E"), ('Two "x"', "Zwei")]
    save("plain", "F&E\nZwei\n")
    assert pairs("src+plain") == pairs("src+ref")


def test_one_of_several_references_is_chosen(save):  # noqa: F811
    save("src.sgm", sgm("srcset", ("docid=a", "One")))
    save("ref.sgm", sgm("refset", ("docid=a sysid=r1", "Eins"), ("docid=a sysid=r2", "Ein")))
    with pytest.raises(InputError, match=r"several texts of each sentence: ref\.r1, ref\.r2"):
        pairs("src.sgm+ref.sgm")
    assert pairs("src.sgm+ref.sgm:src+ref.r2") == [("One", "Ein")]


def test_lines_of_tags_are_left_out_of_running_text(save):  # noqa: F811
    talk = "<url>http://example.org</url>\n<talkid>1</talkid>\n<title>A talk</title>\n{}\n<3 <unk>\n"
    assert pairs(f"{save('tags.de', talk.format('Hallo.'))}+{save('tags.en', talk.format('Hello.'))}") == [
        ("Hallo.", "Hello."),
        ("<3 <unk>", "<3 <unk>"),
    ]
    assert texts(save("wiki_00", '<doc id="1" title="A">\nA is a letter.\n</doc>')) == ["A is a letter."]
    assert texts(save("a.txt", "<s> Go. </s>\n<unk> <p>")) == ["<s> Go. </s>", "<unk> <p>"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tmx", TMX.replace('srclang="en-GB"', 'srclang="*all*"'), "which of de, en-gb are the source and"),
        ("a.tmx", TMX[:-20], "line 7: the XML is malformed or cut short"),
        ("a.xml", WMT.replace('<hyp lang="de" system="mine"', "<ref translator='B' lang='de'"), r"ref\.A, ref\.B"),
        ("a.xml", WMT[:-40], "cut short"),
        ("a.xml", WMT.replace("pepper.</seg>", ""), "line 4: a <seg> is not closed"),
        ("a.xml", "<?xml version='1.0'?>\n<book>\nText.\n</book>", r"markup, but not .* write a\.xml:0"),
        ("a.sgm", sgm("srcset", ("docid=a", "One")), "only one side of each pair"),
        ("a.xml", "<book>\nText.\n</book>", "markup, but not"),
        ("a.txt", "<doc>\n<p>Text.</p>\n</doc>", "markup, but not"),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\nText.", "markup, but not"),
        ("a.sgm", sgm("srcset"), "no sentences"),
    ],
    ids=range(11),
)
def test_a_doubt_or_a_fault_is_named(save, name, content, message):  # noqa: F811
    with pytest.raises(InputError, match=message):
        pairs(save(name, content))


def test_files_of_different_test_sets_are_refused(save):  # noqa: F811
    save("a.sgm", sgm("srcset", ("docid=a", "One")))
    save("b.sgm", sgm("refset", ("docid=b", "Eins")))
    with pytest.raises(InputError, match=r"a\.sgm, line 3: b\.sgm has no segment 0 of the document a"):
        pairs("a.sgm+b.sgm")


def test_each_reading_of_the_same_bytes_is_another_input():
    path = INPUTS / "test-ref.de.sgm"
    assert len(texts(f"{path}:0")) == 13
    assert len({sha256(path), content_of(path), content_of(f"{path}:0")}) == 3
    assert content_of(INPUTS / "plain-reference.tsv") == sha256(INPUTS / "plain-reference.tsv")
    assert formats_of(["a.txt", "a.en", "a.jsonl.gz:de", "a.CSV"]) == ["lines", "lines", "JSON", "CSV"]
