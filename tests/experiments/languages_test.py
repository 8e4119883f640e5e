"""Targets in other scripts, and in several languages."""

import json
import shutil

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geomjax.checkpoints import load_pretrained
from geomjax.checkpoints.study import StudyCheckpoints, load_run
from geomjax.checkpoints.vocabulary import Vocabulary
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.training.translation.design import translation_design
from geomjax.experiments.training.translation.settings import TranslationOptions
from tests.tiny_study import ROOT, table, write_corpora

pytestmark = pytest.mark.slow

FIXTURES = ROOT / "tests/fixtures"
ALPHABET = "ab ，！…ﬁ½①\t\u00a0\u200b\u2585é"
TINY = ["--seeds=1", "--width=16", "--layers=1", "--heads=2", "--feed_forward=16", "--holdout_one_in=8"]


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


@pytest.fixture(scope="module", params=["pieces", "bytes"])
def vocabulary(request):
    rare = "".join(map(chr, range(0x4E00, 0x4F00))) if request.param == "bytes" else ""
    return Vocabulary.train(["ab ba，ab！"] * 5, 400, alphabet=ALPHABET + rare)


@given(st.text(ALPHABET, max_size=12))
def test_a_target_vocabulary_gives_back_its_text(vocabulary, text):
    assert vocabulary.decode(vocabulary.encode([text])[0]) == text


def test_a_model_that_solves_chinese_scores_100(tmp_path, capsys):
    flags = ["--seeds=1", "--size=tiny", "--steps=600", "--checkpoint_every=600", "--batch_size=16"]
    assert (
        cli.run(["train", f"--out={tmp_path}", f"--task=zh={FIXTURES}/en-zh.tsv", "--holdout_one_in=10", *flags]) == 0
    )
    assert cli.run(["measure", f"--study={tmp_path}", "--scheme=sublayer"]) == 0
    assert table(tmp_path, "quality")[["bleu", "chrf"]].values.tolist() == [pytest.approx([100, 100])]
    assert "tok:zh" in manifest(tmp_path)["signatures"]["bleu"]
    assert "another language" not in capsys.readouterr().err

    assert cli.run(["measure", f"--study={tmp_path}", "--bleu_tokenizer=char"]) == 2
    assert "--bleu_tokenizer was zh, not char" in capsys.readouterr().err
    shutil.rmtree(tmp_path / "measurements")
    assert cli.run(["measure", f"--study={tmp_path}", "--bleu_tokenizer=13a"]) == 0
    assert table(tmp_path, "quality").bleu.item() == 0


def test_a_stored_study_keeps_an_unfit_tokenizer_of_scores_only_if_asked(stored_study, capsys):
    test = pd.read_parquet(stored_study / "test.parquet")
    test.assign(reference="对，我今天要喝茶！").to_parquet(stored_study / "test.parquet")
    next(stored_study.glob("measurements/*.json")).unlink()
    assert cli.run(["measure", f"--study={stored_study}"]) == 2
    assert "splits words at spaces, which its references lack" in capsys.readouterr().err
    assert cli.run(["measure", f"--study={stored_study}", "--bleu_tokenizer=13a"]) == 0
    assert all("tok:13a" in path.read_text() for path in stored_study.glob("measurements/*.json"))


@pytest.fixture
def corpora(tmp_path):
    """English into the made-up languages a and b, with and without tags."""
    write_corpora(tmp_path)
    for name in "ab":
        pairs = [line.split("\t") for line in (tmp_path / f"{name}.tsv").read_text().splitlines()]
        for file, tag in ((f"to-{name}", ""), (f"tagged-{name}", f">>{name}_Latn<< ")):
            (tmp_path / f"{file}.tsv").write_text("\n".join(f"{tag}{english}\t{other}" for other, english in pairs))
    pairs = (line.split("\t") for line in (tmp_path / "a.tsv").read_text().splitlines())
    spelt_backwards = (f"{source[::-1]}\t{target}" for source, target in pairs)  # The same letters, in other words.
    (tmp_path / "reversed.tsv").write_text("\n".join(spelt_backwards))
    return tmp_path


@pytest.mark.parametrize(
    ("tasks", "doubt"),
    [
        (["x=to-a.tsv", "y=to-b.tsv"], "the targets of y seem to be in another language"),
        (["x=to-a.tsv", "y=to-a.tsv,to-b.tsv"], "nothing tells the model which to write"),
        (
            ["x=tagged-a.tsv,tagged-b.tsv", "y=tagged-a.tsv"],
            "of y seem to be in another language than the test's references for >>b_Latn<<",
        ),
        (["x=tagged-a.tsv", "y=tagged-a.tsv,tagged-b.tsv"], None),
        (["x=a.tsv", "y=a.tsv,b.tsv"], None),
        (["x=a.tsv", "y=b.tsv"], "y knows no piece for"),
        (["x=a.tsv", "y=reversed.tsv"], "the sources of y seem to be in another language"),
    ],
)
def test_a_task_in_other_languages_than_the_test_is_refused(corpora, tasks, doubt):
    def prepare(**options):
        settings = TranslationOptions(
            task=tuple(tasks), data_dir=str(corpora), holdout_one_in=8, size="tiny", **options
        )
        return translation_design(settings).prepare(StudyCheckpoints(corpora / "study"), settings)

    if doubt:
        with pytest.raises(InputError, match=f"{doubt}.*--nocheck_languages"):
            prepare()
    assert {run.task for run in prepare(check_languages=not doubt).runs} == {"x", "y"}


def test_an_exported_run_reads_its_tags_as_it_did(corpora, capsys):
    study, flags = corpora / "study", ["--task=x=tagged-a.tsv,tagged-b.tsv", f"--data_dir={corpora}", "--steps=1"]
    assert cli.run(["train", f"--out={study}", *flags, *TINY]) == 0
    assert cli.run(["export", f"--study={study}", "--run=x-s0", f"--out={corpora / 'marian'}"]) == 0
    assert "plain text" not in capsys.readouterr().err
    sources = [">>a_Latn<< one two", ">>b_Latn<<one", ">>c<< two", "one >>a_Latn<<"]
    run, exported = load_run(study, "x-s0").tokenizer, load_pretrained(corpora / "marian").tokenizer
    ids = run.encode(sources, source=True)
    assert run.pieces(ids[0], source=True)[0] == ">>a_Latn<<"
    assert exported.encode(sources, source=True) == ids


def test_a_stored_run_that_saw_tags_as_text_is_exported_so(stored_study, tmp_path, capsys):
    test = pd.read_parquet(stored_study / "test.parquet")
    test.assign(source=">>en<< " + test.source).to_parquet(stored_study / "test.parquet")
    command = ["export", f"--study={stored_study}", "--run=numbers-s0", f"--out={tmp_path / 'marian'}"]
    assert cli.run(command) == 2
    assert "this run read >>en<< as plain text" in capsys.readouterr().err
    assert cli.run([*command, "--spelt_tags"]) == 0
    run, exported = load_run(stored_study, "numbers-s0").tokenizer, load_pretrained(tmp_path / "marian").tokenizer
    assert exported.encode([">>en<< ena"], source=True) == run.encode([">>en<< ena"], source=True)
