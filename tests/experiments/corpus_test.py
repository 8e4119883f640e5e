import collections
import csv
import gzip
import io
import zlib

import pytest

from geomjax.errors import InputError
from geomjax.experiments.data.corpus import CorpusFile, parse_tasks
from geomjax.experiments.data.test_pairs import hold_out, read_test, training_pairs

PAIRS = [('"Да", — сказал он.', '"Yes," he said.'), ("Раз\u2028два\x85три", "One\rtwo three")]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)


def saved(folder, content, name="corpus.tsv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(folder / name)


def read(text):
    return [pair[1:] for pair in CorpusFile.parse(text).pairs()]


@pytest.mark.parametrize(
    "content",
    [
        TSV,
        TSV.removesuffix("\n"),
        TSV.replace("\n", "\r\n"),
        TSV.replace("\n", "\n\n"),
        TSV.replace("\t", "  \t "),
        TSV.replace("\n", "\t\t\n"),
        "Source\tTarget\n" + TSV,
        "id\ttarget\tsource\n" + "".join(f"7\t{target}\t{source}\n" for source, target in PAIRS),
        TSV.encode("utf-8-sig"),
        TSV.encode("utf-16"),
        gzip.compress(TSV.encode()),
        "".join(f"rus_Cyrl\teng\t{source}\t{target}\n" for source, target in PAIRS),
        "".join(f"12\t{source}\t34\t{target}\n" for source, target in PAIRS),
    ],
    ids=range(13),
)
def test_files_as_people_save_them_give_the_same_pairs(tmp_path, content):
    assert read(saved(tmp_path, content, "mon corpus é+.tsv")) == PAIRS


@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
def test_a_spreadsheets_quotes_are_removed(tmp_path, quoting):
    pairs, text = [PAIRS[0], ("Ja.", "Yes."), ('"Lauf!"', '"Run!"')], io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows([("source", "target"), *pairs])
    assert read(saved(tmp_path, text.getvalue())) == pairs


@pytest.mark.parametrize(
    ("content", "first"),
    [
        ('"a"\t"b"\n"c"\t"d"', ("a", "b")),
        ('"a, a"\tb\n"c, c"\t"d, d"\ne\tf', ("a, a", "b")),  # As Excel saves commas.
        ('"Lauf!"\t"Run!"\n"Geh!"\t"Go!"\nJa, gut.\tYes.', ('"Lauf!"', '"Run!"')),
        ('"a"\t"b"\n"c" "c"\t"d"', ('"a"', '"b"')),
    ],
)
def test_quotes_are_text_unless_they_follow_a_spreadsheets_rule(tmp_path, content, first):
    assert read(saved(tmp_path, content))[0] == first


def test_aligned_files_may_hold_tabs_and_end_in_blank_lines(tmp_path):
    source, target = saved(tmp_path, gzip.compress(b"a\tb\nc\n"), "s.gz"), saved(tmp_path, "x\ny\n\n", "t")
    assert read(f"{source}+{target}") == [("a\tb", "x"), ("c", "y")]


def test_misaligned_files_are_refused_with_both_counts(tmp_path):
    source, target = saved(tmp_path, "a\nb\nc\n", "s"), saved(tmp_path, "x\ny\n", "t")
    with pytest.raises(InputError, match=r"s has 3 lines but .*t has 2"):
        read(f"{source}+{target}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\tb\nc\n", "line 2: 1 tab-separated column"),
        ("a\tb\nc\td\te\n", "line 2: 3 tab-separated column"),
        ("one column\n", r"line 1: no tab.*SOURCE\+TARGET"),
        ("a b\tc d\te f\n", "line 1: cannot tell which of 3 columns"),
        ("no\tno\ta\tb\nsome text\tmore text\tc\td\n", "line 2: cannot tell which of 4 columns"),
        ("a\tb\nc\té\n".encode("latin-1"), "line 2: this is not UTF-8"),
        (gzip.compress(TSV.encode())[:-12], "line 2: the file is damaged"),
        ("a\tb\rc\td\re\tf", "carriage returns"),
        ("", "no sentence pairs"),
        ("a\t\n", "no sentence pairs"),
    ],
    ids=range(10),
)
def test_bad_files_are_refused_by_name_and_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"corpus.tsv.*{message}"):
        read_test(CorpusFile.parse(saved(tmp_path, content)), collections.Counter())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("good_lines", [0, 1, 1365, 1366, 5000])
def test_a_bad_byte_is_named_by_its_line_in_any_block(tmp_path, encoding, good_lines):
    content = ("é\té\n" * good_lines).encode(encoding) + b"a\t\xe9b\nc\td\n"
    with pytest.raises(InputError, match=f"line {good_lines + 1}: this is not UTF-8"):
        read(saved(tmp_path, content))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (["corpus.tsv"], "NAME=FILE"),
        (["a=corpus.tsv", "A=corpus.tsv"], "two tasks"),
        (["a=corpus.tsv,corpus.tsv"], "twice"),
        (["a=corpus.tsv+absent.en"], "no file .*absent.en"),
    ],
)
def test_bad_tasks_are_refused(tmp_path, tasks, message):
    saved(tmp_path, TSV)
    with pytest.raises(InputError, match=message):
        parse_tasks(tasks, str(tmp_path))


def test_no_test_sentence_reaches_training_in_any_language(tmp_path):
    test = read_test(CorpusFile.parse(saved(tmp_path, "Кафе\tThe café\n", "test.tsv")), collections.Counter())
    other = saved(tmp_path, "Das Café\tThe  cafe\u0301\nКафе\tA bar\nLeer\t\nJa\tYes\n")
    dropped = collections.Counter()
    assert [pair[1:] for pair in training_pairs(CorpusFile.parse(other), test, dropped)] == [("Ja", "Yes")]
    assert dropped == {"target_in_test": 1, "source_in_test": 1, "empty_side": 1}


def test_the_held_out_pairs_depend_on_the_text_and_not_its_order(tmp_path):
    lines = [f"s{number}\tt{number}\n" for number in range(200)]
    forwards, backwards = (
        {pair.reference for pair in hold_out([CorpusFile.parse(saved(tmp_path, "".join(order)))], 5, 10)}
        for order in (lines, lines[::-1])
    )
    assert forwards == backwards
    assert len(forwards) == 10
    assert all(zlib.crc32(target.encode()) % 5 == 0 for target in forwards)


def test_the_baseline_s_430_pairs_are_held_out(shared):
    assert len(hold_out([CorpusFile.parse(str(shared / "data/tatoeba/rus-eng.tsv.gz"))], 40, 1000)) == 430


def test_the_built_in_phrases_have_russian_plural_forms():
    pairs = dict(read("cldr:ru"))
    assert (pairs["через 1 год"], pairs["через 2 года"], pairs["через 5 лет"]) == (
        "in 1 year",
        "in 2 years",
        "in 5 years",
    )
    with pytest.raises(InputError, match="no language 'zz'"):
        read("cldr:zz")
