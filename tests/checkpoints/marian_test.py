"""Marian's own files, against the scores that Marian gave them. marian_scored/make.py wrote the tiny models."""

import dataclasses
import json
import pathlib
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import sentencepiece
import yaml

import geomjax
from geomjax.beam_search import beam_search
from geomjax.checkpoints.bundle import token_spans
from geomjax.checkpoints.digests import model_digest, tokenizer_digest
from geomjax.checkpoints.marian import loading
from geomjax.checkpoints.references import find_models
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses.decompose.analysis import Decompose
from geomjax.experiments.analyses.driver import run_analysis
from geomjax.models import Batch, Tokens

SCORED = pathlib.Path(__file__).parent / "marian_scored"
SCORES = json.loads((SCORED / "scores.json").read_text("utf-8"))


def log_probabilities(checkpoint, sources, targets):
    encode = checkpoint.tokenizer.encode
    read = Tokens.pad([[checkpoint.search.start_id, *ids[:-1]] for ids in encode(targets)])
    batch = Batch(read, Tokens.pad(encode(sources, source=True)))
    scores = np.asarray(jax.nn.log_softmax(jax.jit(checkpoint.model.apply)(checkpoint.params, batch).logits))
    return [row[range(len(ids)), ids].sum() for row, ids in zip(scores, encode(targets), strict=True)]


def rewrite(file, settings=None, change=None):
    arrays = dict(np.load(file))
    values = yaml.safe_load(arrays["special:model.yml"].tobytes().rstrip(b"\0")) | (settings or {})
    arrays["special:model.yml"] = np.frombuffer(yaml.dump(values).encode(), np.int8)
    np.savez(file, **(change(arrays) if change else arrays))


@pytest.fixture
def copy(tmp_path):
    return lambda name, to="run": shutil.copytree(SCORED / name, tmp_path / to) / "model.npz"


@pytest.fixture(scope="module")
def golden(shared):
    pairs = [line.split("\t") for line in (shared / "golden/pairs.tsv").read_text("utf-8").splitlines()]
    return *map(list, zip(*pairs, strict=True)), pd.read_csv(shared / "golden/marian-native.csv")


@pytest.mark.parametrize("name", SCORES)
def test_random_models_give_marians_scores(name):
    sources, targets, expected = map(list, zip(*SCORES[name], strict=True))
    found = log_probabilities(geomjax.load(SCORED / name / "model.npz").checkpoint, sources, targets)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("step", [600, 1200])
def test_a_trained_model_gives_marians_scores_and_translations(shared, golden, step):
    sources, targets, expected = *golden[:2], golden[2].query(f"step == {step}")
    model = geomjax.load(shared / f"golden/marian-native/model.iter{step}.npz")
    assert list(map(len, model.checkpoint.tokenizer.encode(targets))) == list(expected.tokens)
    found = log_probabilities(model.checkpoint, sources, targets)
    np.testing.assert_allclose(found, expected.log_probability, rtol=0, atol=1e-3)
    if step == 1200:
        assert model.translate(sources, beam_size=1, length_factor=3) == list(expected.greedy)


def test_measure_makes_a_study_of_a_run(shared, golden, tmp_path, capsys):
    run = shutil.copytree(shared / "golden/marian-native", tmp_path / "run", copy_function=shutil.copyfile)
    (tmp_path / "models.csv").write_text("task,run,step,model\nru,a,600,run/model.iter600.npz\nru,a,1200,run\n")
    (tmp_path / "test.tsv").write_text("".join(f"{golden[0][n]}\t{golden[1][n]}\n" for n in (0, 2)), "utf-8")
    flags = [f"--study={tmp_path / 'out'}", f"--models={tmp_path / 'models.csv'}", f"--test={tmp_path / 'test.tsv'}"]
    assert cli.run(["measure", *flags, "--scheme=sublayer", "--beam_size=1"]) == 0
    sums = golden[2].query("sentence in (0, 2)").groupby("step").sum()
    found = pd.read_csv(tmp_path / "out/quality.csv").set_index("step").loss
    assert found.to_dict() == pytest.approx((-sums.log_probability / sums.tokens).to_dict(), abs=1e-4)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["max_reconstruction_error"] < 1e-5
    for old, new in (("600", "0"), ("1200", "600"), ("0", "1200")):  # The two change places.
        (run / f"model.iter{old}.npz").rename(run / f"model.iter{new}.npz")
    assert cli.run(["measure", *flags]) == 2
    assert "gives other weights" in capsys.readouterr().err


@pytest.mark.slow
def test_a_study_stops_as_marian_does_unless_it_began_under_another_rule(copy, tmp_path):
    copy("post-norm")
    (tmp_path / "models.csv").write_text("task,run,step,model\nt,a,1,run/model.npz\n")
    (tmp_path / "test.tsv").write_text("one two\tthree four\n")
    flags = [f"--study={tmp_path / 'out'}", f"--models={tmp_path / 'models.csv'}", f"--test={tmp_path / 'test.tsv'}"]
    file = tmp_path / "out/manifest.json"
    for rule in ("marian", False):
        assert cli.run(["measure", *flags, "--scheme=sublayer", "--beam_size=2"]) == 0
        manifest = json.loads(file.read_text())
        assert manifest["early_stopping"] == {"a": rule}
        # As a release left it, with a checkpoint still to measure.
        newer = ("stops_as_marian", "decoding_rules", "early_stopping")
        file.write_text(json.dumps({name: value for name, value in manifest.items() if name not in newer}))
        (tmp_path / "out/measurements/a-0000001.json").replace(tmp_path / "out/measurements/b-0000001.json")


@pytest.mark.slow
def test_decompose_takes_up_no_translations_that_stopped_by_another_rule(copy, tmp_path, monkeypatch):
    checkpoint, rules = geomjax.load(copy("post-norm")).checkpoint, []
    older = dataclasses.replace(checkpoint, search=dataclasses.replace(checkpoint.search, early_stopping=False))
    (tmp_path / "test.txt").write_text("one two\n")
    options = Decompose.Options(model="m", input=str(tmp_path / "test.txt"), out=str(tmp_path / "out"), beam_size=2)

    def measure(self, piece):
        rules.append(self.checkpoint.search.early_stopping)
        return {"tokens": 2}

    def interrupt(self, saved):
        raise InterruptedError

    monkeypatch.setattr(Decompose, "measure", measure)
    monkeypatch.setattr(Decompose, "summarise", interrupt)
    for model in (older, older, checkpoint, checkpoint):
        with pytest.raises(InterruptedError):
            run_analysis(Decompose, options, model)
    assert rules == [False, "marian"]


def test_the_digest_holds_the_way_to_stop(copy):
    checkpoint = geomjax.load(copy("post-norm")).checkpoint
    older = dataclasses.replace(checkpoint, search=dataclasses.replace(checkpoint.search, early_stopping=False))
    released = "0b6101d9892de2bdac8b05a4dc4d2779717bbd7621f3e7f41c807b475610e8de"  # As commit 0e4ba47 stored it.
    assert model_digest(older) == released != model_digest(checkpoint)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["dissect"], ["similarity", "--match=none", "--untrained=2", "--stack=encoder"]])
def test_a_folder_whose_digests_lack_the_way_to_stop_goes_on(command, copy, tmp_path, monkeypatch, capsys):
    def scaled(arrays):
        return {name: x * 1.1 if x.dtype.kind == "f" else x for name, x in arrays.items()}

    first, second = copy("post-norm", "a"), copy("post-norm", "b")
    rewrite(second, change=scaled)
    (tmp_path / "text.txt").write_text("".join(f"one two {n} three\n" for n in range(12)))
    flags = [f"--model={first}", f"--model={second}", f"--input={tmp_path / 'text.txt'}"]
    search = loading._search
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_search", lambda *a, **k: dataclasses.replace(search(*a, **k), early_stopping=False))
        assert cli.run([*command, *flags, f"--out={tmp_path / 'out'}"]) == 0
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    assert cli.run([*command, *flags, f"--out={tmp_path / 'out'}"]) == 0
    stored = (tmp_path / "out/manifest.json").read_text()
    assert all(model_digest(geomjax.load(one)) in stored for one in (first, second))
    rewrite(second, change=scaled)
    assert cli.run([*command, *flags, f"--out={tmp_path / 'other'}"]) == 2
    assert "other weights" in capsys.readouterr().err


def test_a_folder_is_a_run_with_checkpoints(copy, tmp_path):
    last = copy("post-norm")
    assert [one.location for one in find_models(last.parent).models] == [str(last)]
    for name in ("model.iter1000.npz", "model.iter200.npz", "model.npz.optimizer.npz", "model.npz.best-bleu.npz"):
        shutil.copy(last, last.with_name(name))

    def steps(source, **which):
        return [(one.step, pathlib.Path(one.location).name) for one in find_models(source, **which).models]

    early, late = (200, "model.iter200.npz"), (1000, "model.iter1000.npz")
    assert steps(last.parent, steps="all") == [early, late]
    assert steps(last.parent) == [late]
    assert steps(last.parent, steps=200) == steps(last.with_name(early[1])) == [early]
    assert steps([last.parent, shutil.copytree(last.parent, tmp_path / "other")], steps=200) == [early, early]
    assert geomjax.load(last.with_name("model.npz.best-bleu.npz")).checkpoint.search.beam_size == 12
    (tmp_path / "models.csv").write_text("task,run,step,model\nt,a,300,run\n")
    with pytest.raises(InputError, match=r"no checkpoint at 300\. Saved: 200, 1000"):
        geomjax.load(tmp_path / "models.csv")
    shutil.copy(last, last.with_name("big.iter200.npz"))
    with pytest.raises(InputError, match=r"several models: big\.npz, model\.npz"):
        geomjax.load(last.parent)


def test_vocabularies_are_found_as_they_lay_from_the_model_and_never_in_the_working_directory(copy, monkeypatch):
    model = copy("pre-norm", "runs/first")
    home = model.parents[2]
    for side in ("source", "target"):
        (home / side).mkdir()
        model.with_name(f"{side}.yml").rename(home / side / "vocab.yml")
    paths = "models: [runs/first/model.npz]\nvocabs: [source/vocab.yml, target/vocab.yml]"
    model.with_name("model.npz.decoder.yml").write_text(paths)
    assert geomjax.load(model).checkpoint.tokenizer.encode(["no  yes null"]) == [[7, 9, 1, 0]]
    monkeypatch.chdir(home)
    shutil.copy(home / "source/vocab.yml", model.parent)
    with pytest.raises(InputError, match=r"vocabulary source/vocab\.yml is missing"):
        geomjax.load(shutil.copytree(model.parent, home / "far/away/first"))


def test_the_layout_of_opus_mt_splits_raw_text_before_its_list_numbers_it(copy):
    model = copy("post-norm")
    whole = geomjax.load(model).checkpoint.tokenizer
    pieces = sentencepiece.SentencePieceProcessor(str(model.with_name("both.spm"))).id_to_piece(list(range(28)))
    model.with_name("vocab.yml").write_text(yaml.dump({piece: 27 - n for n, piece in enumerate(pieces)}))
    model.with_name("model.npz.decoder.yml").unlink()
    model.with_name("decoder.yml").write_text("models: [model.npz]\nvocabs: [vocab.yml, vocab.yml]")
    for side in ("source", "target"):
        shutil.copy(model.with_name("both.spm"), model.with_name(f"{side}.spm"))
    listed = geomjax.load(model).checkpoint.tokenizer
    assert listed.encode(["one two"]) == [[27 - number for number in whole.encode(["one two"])[0]]]
    for tokenizer in (whole, listed):
        assert tokenizer.decode([28, *tokenizer.encode(["one two"])[0]]) == "one two"
        assert token_spans(tokenizer, "one two")[-2][1] == 7


def test_an_older_unembedding_is_turned_round(copy):
    def older(arrays):
        arrays["decoder_ff_logit_out_W"] = arrays.pop("decoder_ff_logit_out_Wt").T
        return arrays

    model = copy("untied")
    params = geomjax.load(model).checkpoint.params
    rewrite(model, change=older)
    jax.tree.map(np.testing.assert_array_equal, geomjax.load(model).checkpoint.params, params)


@pytest.mark.parametrize(
    "settings",
    [
        {"type": "s2s"},
        {"right-left": True},
        {"transformer-decoder-autoreg": "rnn"},
        {"transformer-ffn-depth": 3},
        {"transformer-decoder-ffn-depth": 1},
        {"transformer-ffn-activation": "sigmoid"},
        {"transformer-postprocess": "dhn"},
        {"transformer-postprocess-top": "a"},
        {"transformer-postprocess-emb": "r"},
        {"transformer-tied-layers": [1, 1]},
        {"transformer-train-position-embeddings": True},
        {"transformer-of-the-future": 1},
        {"dim-vocabs": [28, 28, 28]},
        {"transformer-preprocess": "n", "transformer-postprocess": "da", "version": "v1.12.0 65bf82f"},
        {"transformer-ffn-activation": "gelu", "version": "v1.11.0"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(copy, settings):
    rewrite(model := copy("post-norm"), settings)
    with pytest.raises(InputError, match=f"special:model.yml has (the setting )?{next(iter(settings))}"):
        geomjax.load(model)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda model: model.unlink(), "no such file"),
        (lambda model: model.write_bytes(model.read_bytes()[:-99]), "cut short"),
        (lambda model: np.savez(model, adam_mt=np.zeros(3)), "not a model of Marian's"),
        (lambda model: rewrite(model, {"dec-depth": 3}), "lack decoder_l3_"),
        (lambda model: rewrite(model, {"dec-depth": 1}), "unknown tensors decoder_l2_"),
        (lambda model: model.with_name("model.npz.decoder.yml").unlink(), "no file names its vocabularies"),
        (lambda model: model.with_name("model.npz.decoder.yml").write_text("vocabs: ["), "is not YAML"),
        (lambda model: shutil.copy(SCORED / "untied/source.spm", model.with_name("both.spm")), "has 19 pieces"),
    ],
)
def test_a_faulty_file_is_named(copy, fault, message):
    fault(model := copy("post-norm"))
    with pytest.raises(InputError, match=message):
        geomjax.load(model)


@pytest.mark.parametrize("kind", ["yml", "json", "txt"])
def test_a_vocabulary_may_hold_raw_control_characters(copy, kind):
    pieces = ["</s>", "<unk>", "\x01", "a\x7f", "\x85", "b\x9cc", "d\u2028e", "f\rg", "\ufeffh"]
    written = {
        "yml": "".join(f"{piece}: {number}\n" for number, piece in enumerate(pieces)),
        "json": "{" + ", ".join(f'"{piece}": {number}' for number, piece in enumerate(pieces)) + "}",
        "txt": "".join(f"{piece}\n" for piece in pieces),
    }
    model = with_source_vocabulary(copy("pre-norm"), f"listed.{kind}", written[kind])
    tokenizer = geomjax.load(model).checkpoint.tokenizer
    assert tokenizer.encode([" ".join(pieces[2:])], source=True) == [[*range(2, len(pieces)), 0]]


def with_source_vocabulary(model, name, content):
    model.with_name(name).write_bytes(content.encode())
    model.with_name("model.npz.decoder.yml").write_text(f"vocabs: [{name}, target.yml]")
    return model


@pytest.mark.parametrize(
    ("pieces", "split", "raw"),
    [
        ("▁a ▁cat cat s", "▁a ▁cat s", "a cats"),
        ("a cat@@ s cat", "a cat@@ s", "a cats"),
        ("a cat . the", "the cat .", "the cat."),
        ("a cat . the", "the cat .", "The cat ."),
    ],
)
def test_a_list_of_pieces_refuses_text_that_was_not_split_into_them(copy, pieces, split, raw):
    listed = ["</s>", "<unk>", *pieces.split()]
    checkpoint = geomjax.load(with_source_vocabulary(copy("pre-norm"), "listed.txt", "\n".join(listed))).checkpoint
    assert checkpoint.tokenizer.encode([f"{split} zebra"], source=True) == [[*map(listed.index, split.split()), 1, 0]]
    with pytest.raises(InputError, match=r"is not split into them.*source\.spm"):
        checkpoint.tokenizer.encode([raw], source=True)
    assert len(tokenizer_digest(checkpoint)) == 64


@pytest.mark.parametrize("line", ["output-sampling: [full]", "shortlist: [lex.bin]", "models: [model.npz, other.npz]"])
def test_another_way_of_decoding_is_refused_when_it_is_to_translate(copy, line):
    model = copy("post-norm")
    model.with_name("model.npz.decoder.yml").write_text(f"vocabs: [both.spm, both.spm]\n{line}")
    with pytest.raises(InputError, match=f"{line.partition(':')[0]}.*--beam_size"):
        geomjax.load(model).translate("one two")


def test_the_word_penalty_decides_among_finished_translations(copy):
    """Marian scores a translation as (log-probability - penalty * length) / length ** normalize."""
    model, source = copy("post-norm"), SCORES["post-norm"][0][0]
    settings = model.with_name("model.npz.decoder.yml")
    usual, lengths = yaml.safe_load(settings.read_text()) | {"beam-size": 4, "normalize": 0.5}, []
    for penalty in (3, -3):
        settings.write_text(yaml.dump(usual | {"word-penalty": penalty}))
        run = geomjax.load(model).checkpoint
        sources = Tokens.pad(run.tokenizer.encode([source], source=True))
        best = beam_search(run.model, run.params, sources, dataclasses.replace(run.search, max_length=6))
        ids = best.ids[0, : best.lengths[0]].tolist()
        batch = Batch(Tokens.pad([[run.search.start_id, *ids[:-1]]]), sources)
        chosen = jax.nn.log_softmax(jax.jit(run.model.apply)(run.params, batch).logits)[0, np.arange(len(ids)), ids]
        total = float(chosen[:5].sum())  # An end token at the limit is forced, and costs nothing.
        assert float(best.scores[0]) == pytest.approx((total - penalty * len(ids)) / len(ids) ** 0.5, abs=1e-4)
        lengths.append(len(ids))
    assert lengths[0] <= lengths[1]
