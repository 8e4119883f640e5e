"""Corpora as their publishers and Hugging Face datasets save them."""

import gzip
import json

import pandas as pd
import pyarrow as pa
import pytest

from geomjax.checkpoints.study import StudyCheckpoints
from geomjax.errors import InputError
from geomjax.experiments.analyses.compress.calibration import read_opening
from geomjax.experiments.data.corpus import CorpusFile, content_of
from geomjax.experiments.data.documents import Documents
from geomjax.experiments.data.sentences import read_text
from geomjax.experiments.data.text import read_lines
from geomjax.experiments.training.language import text as language
from geomjax.experiments.training.language.settings import LanguageModelOptions
from geomjax.experiments.training.translation import preparation
from geomjax.experiments.training.translation.settings import TranslationOptions
from tests.tiny_study import ROOT

INPUTS = ROOT / "tests/fixtures/inputs/corpora"
GERMAN = [("Geh.", "Go."), ("Hallo, schöne Welt!", "Hello, world!"), ("Lauf!", "Run!")]
WEATHER = [("Es regnet.", "It rains."), ("Setz dich.", "Sit down.")]
AWKWARD = [('"Ja", sagte er; gut.', 'It\'s "yes", he said.'), ("Zwei\nZeilen", "Two\tlines"), ("NA", "007")]
SAVERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "indexed.csv.gz": lambda table, path: table.to_csv(path),
    "excel.CSV": lambda table, path: table.to_csv(path, index=False, sep=";", encoding="utf-8-sig"),
    "jsonl": lambda table, path: table.to_json(path, orient="records", lines=True),
    "lines.json": lambda table, path: table.to_json(path, orient="records", lines=True),
    "json": lambda table, path: table.to_json(path, orient="records", indent=2),
    "parquet": lambda table, path: table.to_parquet(path),
}


def pairs(name, **options):
    return [pair[1:] for pair in CorpusFile.parse(name).pairs(**options)]


def texts(name):
    return [text for _, text in CorpusFile.parse(name).texts()]


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes the file that a name, with any choice of columns, refers to."""
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name.partition(":")[0]).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


@pytest.mark.parametrize("need_targets", [True, False])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("title-rev.tsv", GERMAN),
        ("p.csv", GERMAN),
        ("header-four-columns.tsv", [("Il pleut.", "It rains."), ("", ""), ("Bonjour.", "Hello.")]),
        ("anki.txt", [("Sit down.", "Assieds-toi."), ("It rains.", "Il pleut.")]),
        ("translation.jsonl:de+en", WEATHER),
        ("translation.parquet:de+en", WEATHER),
        ("translation.parquet:en+de", [pair[::-1] for pair in WEATHER]),
        ("anki.txt:2+1", [("Assieds-toi.", "Sit down."), ("Il pleut.", "It rains.")]),
    ],
)
def test_the_pairs_of_files_from_the_wild(name, expected, need_targets):
    assert pairs(f"{INPUTS}/{name}", need_targets=need_targets) == expected


def test_bare_carriage_returns_are_named():
    with pytest.raises(InputError, match=r"x\.de: lines end in bare carriage returns"):
        pairs(f"{INPUTS}/x.de+{INPUTS}/x.en")


@pytest.mark.parametrize("content", ["a\rb", "a\rb\r\n\n\n", "a\rb\rc\r", "title\na\rb\rc\rd\n"])
def test_bare_carriage_returns_however_the_file_ends(save, content):
    with pytest.raises(InputError, match="bare carriage returns"):
        list(read_lines(save("a.txt", content)))


@pytest.mark.parametrize("ending", SAVERS)
def test_every_format_gives_the_same_pairs_and_texts(tmp_path, ending):
    flat, nested, single = (tmp_path / f"{name}.{ending}" for name in ("flat", "nested", "single"))
    sources, targets = map(list, zip(*AWKWARD, strict=True))
    SAVERS[ending](pd.DataFrame({"id": [1, 2, 3], "target": targets, "source": sources}), flat)
    SAVERS[ending](pd.DataFrame({"id": [1, 2, 3], "translation": [{"id": a, "en": b} for a, b in AWKWARD]}), nested)
    SAVERS[ending](pd.DataFrame({"source": "web", "text": sources}), single)
    assert pairs(flat) == pairs(f"{nested}:id+en") == AWKWARD
    assert texts(single) == texts(f"{flat}:source") == texts(f"{nested}:id") == sources
    assert pairs(f"{single}:text", need_targets=False) == [(source, "") for source in sources]


@pytest.mark.parametrize("ending", SAVERS)
def test_running_text_is_the_same_in_every_format(tmp_path, ending):
    path = tmp_path / f"wiki.{ending}"
    SAVERS[ending](pd.DataFrame({"text": [" = A = \n", "", " One; two, three.\nFour.\n", " = B = \n", "Five"]}), path)
    expected = [" = A = \n\n One; two, three.\nFour.", " = B = \nFive"]
    assert ["".join(document) for document in Documents.read(path, "^ = ")] == expected
    assert read_opening(path) == "\n".join(expected)
    assert [one.text for one in read_text(path)] == ["= A =", "One; two, three.\nFour.", "= B =", "Five"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "Corpus\n\nof 2024\ntgt\tsrc\nb\ta\ntgt\tsrc\nd\tc\n"),
        ("a.tsv:de+en", "de\ten\na\tb\nc\td\n"),
        ("a.tsv:German+eng_Latn", "id\tGerman\teng_Latn\n1\ta\tb\n2\tc\td\n"),
        ("a.tsv", "source\ttarget\tsource\ttarget\nde\ten\ta\tb\nde\ten\tc\td\n"),
        ("a.tsv:Satz+Übersetzung", "Übersetzung\tSatz\nb\ta\nd\tc\n"),
        ("a.csv", "a\tb\nc\td\n"),
        ("a.csv", "sep=;\nsource;target;;\na;b;;\nc;d;;\n"),
        ("a.csv", 'source,target,note\na,b,x\nc,d,"y; text; z; w"\n'),
        ("a.tsv", "source;target\na;b\nc;d\n"),
        ("a.txt", "a\tb\tCC-BY 2.0\t\nc\td\tCC-BY 2.0\t\n"),
        ("a.csv:1+2", "a,b\nc,d\n"),
        ("a.tsv", "source\toutput\treference\na\tx\tb\nc\ty\td\n"),
        ("a.tsv", "id\tsource\ttarget\tsource_text\ttarget_text\n1\tde\ten\ta\tb\n2\tde\ten\tc\td\n"),
    ],
)
def test_headers_and_titles_are_never_pairs(save, name, content):
    assert pairs(save(name, content)) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "Satz,Übersetzung\na,b\n", r"whether 'Satz' and 'Übersetzung' are a header.*a\.csv:1\+2"),
        ("a.csv", "source,target\na,b, c\n", "line 2: 3 columns parted by ','"),
        ("a.csv", 'source,target\na,b\n"c,d\ne,f\n', "line 3 is not valid CSV"),
        ("a.tsv", "source\treference\toutput\na\tb\tc\n", r"which of source, reference, output .*:SOURCE\+TARGET"),
        ("a.tsv", "source\ttarget\treference\na\tb\tc\n", "which of source, target, reference"),
        ("a.tsv", "id\ten\n1\ta\n", "which of id, en"),
        ("a.tsv", "id\ttarget\n1\ta\n", "which of id, target"),
        ("a.tsv", "Saved\ttoday\ntarget\tsource\na\tb\n", "line 2 looks like a header"),
        ("a.tsv", "source\ttarget\na\tb\ntarget\tsource\nd\tc\n", "line 3 is a header in another order"),
        ("a.tsv:1+3", "a\tb\n", "3 does not name one column"),
        ("a.tsv:1+1", "a\tb\n", "1 does not name one column of its own"),
        ("a.tsv:1", "a\tb\n", "a source and a target are needed"),
        ("a.jsonl", '{"translation": {"de": "a", "en": "b", "fr": "c"}}', "which of de, en, fr"),
        ("a.jsonl:de+en", '{"de": "a", "en": "b"}\n{"fr": "a", "en": "b"}', "line 2 has no de"),
        ("a.jsonl", '{"source": "a", "target": ["b"]}', r"line 1: target is \['b'\], which is not text"),
        ("a.jsonl", '{"source": "a", "target": "b", "target": "c"}', "line 1: the key 'target' is given twice"),
        ("a.jsonl", '{"source": "a", "target": "b"}\n{"source": "a", "tar', "line 2 is not JSON"),
        ("a.jsonl:de+xx", '{"de": "a", "en": "b"}', "xx does not name one column.*its columns are de, en"),
        ("a.parquet", (INPUTS / "translation.parquet").read_bytes()[:-20], "cannot read a.parquet as Parquet"),
    ],
    ids=range(19),
)
def test_a_doubt_or_a_fault_is_named(save, name, content, message):
    with pytest.raises(InputError, match=message):
        pairs(save(name, content))


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"translation": {"de": "a", "en": "b"}}'), ("a.tsv", "de\ten\na\tb\n")]
)
def test_a_direction_is_never_guessed(save, name, content):
    with pytest.raises(InputError, match=rf"which language is the source.*{name}:de\+en.*{name}:en\+de"):
        pairs(save(name, content))
    assert (pairs(f"{name}:de+en"), pairs(f"{name}:en+de")) == ([("a", "b")], [("b", "a")])


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
def test_a_table_without_a_header_is_not_one_text(save, name):
    with pytest.raises(InputError, match=rf"which column is the text.*{name}:COLUMN.*{name}:0"):
        texts(save(name, "1\tGood film.\n0\tBad film.\n"))
    assert texts(f"{name}:2") == ["Good film.", "Bad film."]
    assert texts(f"{name}:0") == ["1\tGood film.", "0\tBad film."]


def test_aligned_files_may_be_tables_or_records(save):
    source, target = save("de.csv", 'text\n"Ja, gut."\n'), save("en.jsonl", '{"id": 1, "text": "Yes, good."}')
    assert pairs(f"{source}+{target}") == pairs(f"{source}+{target}:text+text") == [("Ja, gut.", "Yes, good.")]


def test_plain_text_stays_as_typed_and_pairs_are_not_one_text(save):
    lines = ["text", ' "a ""b"""\tc ', "", '{"text": "d"}']
    assert texts(save("a.txt.gz", gzip.compress("\n".join(lines).encode()))) == lines
    assert texts(save("sst.tsv", "sentence\tlabel\nGood.\t1\n")) == ["Good."]
    for name in ("translation.parquet", "p.csv", "title-rev.tsv"):
        with pytest.raises(InputError, match=f"is the text.*{name}:COLUMN"):
            texts(INPUTS / name)


def test_a_lone_column_s_header_is_never_text(save):
    with pytest.raises(InputError, match="line 2 looks like a header"):
        texts(save("titled.csv", "My reviews\ntext\nGood.\n"))
    name = save("reviews.csv", 'review\n"Good, really."\n')
    with pytest.raises(InputError, match=r"If it is a header, write reviews\.csv:review; if not, reviews\.csv:1"):
        texts(name)
    assert texts(f"{name}:review") == ["Good, really."]
    assert texts(f"{name}:1") == ["review", "Good, really."]


def test_other_columns_are_another_corpus(save):
    rows = [{"de": f"der {n}\nda", "en": f"the {n}\nhere"} for n in range(40)]
    name = save("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert len({content_of(name), content_of(f"{name}:de"), content_of(f"{name}:en")}) == 3
    for columns, word in (("de+en", "the"), ("en+de", "der")):
        settings = TranslationOptions(task=(f"x={name}:{columns}",), holdout_one_in=4, size="tiny")
        prepared = preparation.prepare(preparation.Inputs.find(settings), settings, StudyCheckpoints("study"))
        references, target = [pair.reference for pair in prepared.test], prepared.tokenizers["x"].target
        assert {text[:3] for text in references} == {word}
        assert list(map(target.decode, target.encode(references))) == references
    for column, word in (("de", "da"), ("en", "here")):
        settings = LanguageModelOptions(input=(f"{name}:{column}",), test=save("test.txt", word))
        text = language.prepare(language.TextFiles.find(settings), settings, StudyCheckpoints("study"))
        assert (text.counts["lines"], text.counts["in_test"]) == (40, 40)


def test_a_renamed_file_is_not_taken_from_the_cache_of_its_old_format(save):
    content = "\n".join(json.dumps({"text": "word" if n % 2 else f"word {n}"}) for n in range(40))
    for name, in_test in (("a.txt", 0), ("a.jsonl", 20)):
        settings = LanguageModelOptions(input=(save(name, content),), test=save("test.txt", "word"))
        text = language.prepare(language.TextFiles.find(settings), settings, StudyCheckpoints("study"))
        assert text.counts["lines"] == 40 - in_test


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, it rains.", "Go.", "One, two, and 3,000 more."],
        ["Go.", '"Yes," he said.', "Run; now."],
        ["Go."] * 300 + ["Well, it rains."],
    ],
)
def test_plain_sentences_in_a_csv_are_read_whole(save, lines):
    name = save(f"{len(lines[0])}-{len(lines)}.csv", "\n".join(lines))
    assert texts(name) == lines
    assert pairs(name, need_targets=False) == [(line, "") for line in lines]


def test_a_table_is_not_taken_for_plain_sentences(save):
    assert texts(save("a.csv", "text\nWell, it rains.\nGo.\n")) == ["Well, it rains.", "Go."]
    assert texts(save("a.csv", '"Well,\nit rains, now."\nGo.\n')) == ["Well,\nit rains, now.", "Go."]
    for content, message in [
        ("Good film, 1\nBad film, 0\n", r"write a\.csv:0"),
        ('review,stars\n"Well,\nyes,\nand\nno.",5\n', "which of 2 columns"),
        ("My reviews\ntext\nWell, yes.\n", "line 2 looks like a header"),
        ("1,Well, it rains.\n2,Go.\n3,A, b, c.\n", "which of 3 columns"),
        ('text\n"Well, yes."\nWell, no.\n', "line 3: 2 columns"),
        ('"Well, yes."\nGo.\n"Well, n', "line 3 is not valid CSV"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(save("a.csv", content))


def test_a_last_row_that_may_be_a_total_is_refused(save):
    assert texts(save("last.csv", "text,count\nTotal,1\nGo.,2\n")) == ["Total", "Go."]
    with pytest.raises(InputError, match="line 3 looks like a row of totals"):
        texts(save("last.csv", "text,count\nGo.,2\nTotal,2\n"))


def save_shards(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        table = pa.table({"translation": [{"de": name, "en": "b"}]})
        if name.endswith(".parquet"):
            table.to_pandas().to_parquet(folder / name)
        else:
            with pa.ipc.new_stream(str(folder / name), table.schema) as writer:
                writer.write_table(table)


@pytest.mark.parametrize(
    ("names", "others"),
    [
        (["train-00000-of-00002-9f.parquet", "train-00001-of-00002-a1.parquet"], ["._train.parquet"]),
        (["part-2.parquet", "part-10.parquet"], []),
        (["data-00000-of-00002.arrow", "data-00001-of-00002.arrow"], ["cache-1f.arrow"]),
    ],
)
def test_a_folder_of_shards_is_one_corpus(tmp_path, names, others):
    folder = tmp_path / "corpus"
    save_shards(folder, names + others)
    assert list(CorpusFile.parse(f"{folder}:de+en").pairs()) == [(1, names[0], "b"), (2, names[1], "b")]
    before = content_of(folder)
    (folder / names[1]).write_bytes((folder / names[1]).read_bytes()[:-30])
    assert content_of(folder) != before
    with pytest.raises(InputError, match=f"cannot read .*{names[1]}"):
        texts(f"{folder}:de")


@pytest.mark.parametrize(
    ("inside", "names", "message"),
    [
        ("", ["train-00000-of-00001.parquet", "test-00000-of-00001.parquet"], "several splits: test-.*, train-"),
        ("", ["data-00000-of-00003.arrow", "data-00002-of-00003.arrow"], "has 2 shards, but their names count 3"),
        ("train", ["data-00000-of-00001.arrow"], "one of its folders: train"),
    ],
)
def test_a_folder_that_is_not_one_whole_split_is_refused(tmp_path, inside, names, message):
    save_shards(tmp_path / "corpus" / inside, names)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path / "corpus")
