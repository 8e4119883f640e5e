"""The encoder experiments, on a tiny random encoder that reads a letter a token."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pandas as pd
import pytest

from geomjax.checkpoints import Checkpoint
from geomjax.decomposition import decompose, whole_terms
from geomjax.errors import InputError
from geomjax.experiments import cli, dissection
from geomjax.experiments.analyses.dissect.encoder import TERMS
from geomjax.experiments.analyses.dissect.measuring import choose_sentences
from geomjax.experiments.analyses.dissect.options import DissectOptions
from geomjax.experiments.analyses.probe import learning
from geomjax.experiments.analyses.probe import tables as scoring
from geomjax.experiments.analyses.probe.extraction import Examples, Extractor
from geomjax.experiments.analyses.probe.options import Probing
from geomjax.experiments.analyses.probe.tables import SUBSETS, WHOLE, Answers
from geomjax.experiments.data.sentences import Sentence, read_text
from geomjax.experiments.inference.loop import Inference
from geomjax.models import Batch, HeadConfig, Tokens, TransformerConfig
from tests.stand_ins import serve
from tests.tiny_models import random_model, stack

pytestmark = pytest.mark.slow

START, END, MASK = 0, 1, 2
LETTERS = "abcdefghijklmnop"
QUICK = {"trials": 2, "epochs": 1, "seeds": 2}


class Letters:
    def encode(self, texts, *, source=False):
        return [[START, *(3 + LETTERS.index(c) for c in text if c in LETTERS), END] for text in texts]

    def spans(self, text, *, source=False):
        return [(0, 0), *((place, place + 1) for place, c in enumerate(text) if c in LETTERS), (0, 0)]

    def pieces(self, ids, *, source=False):
        return [f"<>?{LETTERS}"[number] for number in ids]


@functools.cache
def tiny(seed=0, layers=2):
    config = stack(layers=layers, absolute_positions="learned", max_positions=40, embedding_norm=True)
    model, params = random_model(TransformerConfig(encoder=config, head=HeadConfig(transform="gelu")), seed=seed)
    return Checkpoint(model=model, params=params, tokenizer=Letters(), mask_id=MASK)


def sentences(count, seed=0):
    generator = np.random.default_rng(seed)

    def word():
        return "".join(generator.choice(list(LETTERS), generator.integers(1, 4)))

    return [" ".join(word() for _ in range(generator.integers(4, 9))) for _ in range(count)]


TEXT = sentences(41)


@functools.partial(jax.jit, static_argnums=0)
def _plain(model, params, batch):
    return decompose(model, params, batch, reduce=whole_terms).values, model.apply(params, batch).logits


def plainly(checkpoint, rows):
    """Each sentence's terms (layers, terms, tokens, width) and logits, a sentence to a row and with no packing."""
    terms, logits = jax.device_get(_plain(checkpoint.model, checkpoint.params, Batch(Tokens.pad(rows, (41, 32)))))
    return [(terms[:, :, row, : len(ids)], logits[row, : len(ids)]) for row, ids in enumerate(rows)]


def last_layer(table):
    return table.query("layer == 2").set_index("term")["estimate"]


def test_importance_and_anisotropy_are_those_of_each_token_and_each_pair_of_tokens():
    chosen = [one.text for one in choose_sentences(TEXT, DissectOptions())]
    terms = [z[-1] for z, _ in plainly(tiny(), Letters().encode(chosen))]
    z = np.concatenate(terms, 1)
    expected = np.mean(np.sum(z * z.sum(0), -1) / np.sum(z.sum(0) ** 2, -1), 1)
    np.testing.assert_allclose(last_layer(dissection.importance(tiny(), TEXT))[list(TERMS)], expected, atol=1e-5)

    found = last_layer(dissection.anisotropy(tiny(), TEXT))
    for name, members in {"embedding": [0, 1, 2, 3], "feed_forward": [2], "without_bias": [0, 1, 2]}.items():
        units = [(x := z[members, 1:-1].sum(0)) / np.linalg.norm(x, axis=-1, keepdims=True) for z in terms]
        cosines = [(a @ b.T).ravel() for a, b in zip(units[::2], units[1::2], strict=False)]
        assert found[name] == pytest.approx(np.concatenate(cosines).mean(), abs=1e-5)


def test_a_feed_forward_layer_that_is_linear_scores_one():
    def never_below_zero(path, x):
        return x + 30 if [key.key for key in path[-2:]] == ["up", "bias"] else x

    checkpoint = dataclasses.replace(tiny(), params=jax.tree.map_with_path(never_below_zero, tiny().params))
    linear, bent = (dissection.linearity(model, TEXT).iloc[0] for model in (checkpoint, tiny()))
    assert (linear["fitted"], linear["estimate"]) == pytest.approx((1, 1), abs=1e-5)
    assert bent["low"] < bent["estimate"] < bent["high"] < 0.99
    assert bent["n_units"] == 9
    assert dissection.bias_rank(tiny(), TEXT)["rank"].tolist() == [2, 6, 10]


def test_differences_are_paired():
    nudged = jax.tree.map(lambda x, y: x + 0.01 * y, tiny().params, tiny(1).params)
    models = {"before": tiny(), "after": dataclasses.replace(tiny(), params=nudged)}
    table = dissection.compare_models(models, TEXT).query("measure == 'importance' and layer > 0")
    before, after = (dissection.importance(model, TEXT).query("layer > 0") for model in models.values())
    np.testing.assert_allclose(table["estimate"], after["estimate"].to_numpy() - before["estimate"], atol=1e-12)
    assert np.all((table["high"] - table["low"]).to_numpy() < 0.2 * (before["high"] - before["low"]))
    close = dataclasses.replace(tiny(), params=jax.tree.map(lambda x: x * np.float32(1 + 2e-7), tiny().params))
    assert dissection.compare_models({"a": tiny(), "b": close}, TEXT).query("measure == 'importance'")["p"].isna().all()
    with pytest.raises(InputError, match="a has 2, b has 1"):
        dissection.compare_models({"a": tiny(), "b": tiny(layers=1)}, TEXT)


def test_the_encoder_of_a_translator_is_dissected_and_a_decoder_alone_is_refused():
    def checkpoint(name):
        model, params = random_model(name)
        return Checkpoint(model=model, params=params, tokenizer=Letters())

    table = dissection.importance(checkpoint("pre-norm translator"), TEXT)
    np.testing.assert_allclose(table.groupby("layer")["estimate"].sum(), [1] * 4, atol=1e-5)
    with pytest.raises(InputError, match="no encoder"):
        dissection.importance(checkpoint("parallel decoder"), TEXT)
    with pytest.raises(InputError, match="no option 'layer'"):
        dissection.importance(tiny(), TEXT, layer=3)
    with pytest.raises(InputError, match="text 41 has 52 tokens"):
        dissection.importance(tiny(), [*TEXT, "a" * 50])


def test_all_terms_together_give_the_models_own_masked_word_predictions(monkeypatch):
    read, examples = [], Extractor._examples
    monkeypatch.setattr(Extractor, "_examples", lambda *a, **k: read.append(a[2]) or examples(*a, **k))
    probes = dissection.probe_masked_words(tiny(), sentences(60, 1), test=TEXT, words=5, **QUICK)
    own = [logits.argmax(-1) for _, logits in plainly(tiny(), read[-1])]
    head = dict(list(probes.predictions.query("probe == 'head'").groupby("subset", observed=True)))
    expected = Letters().pieces([own[row.sentence][row.position] for row in head[WHOLE].itertuples()])
    assert len(set(expected)) > 1
    assert head[WHOLE]["predicted"].tolist() == expected
    assert head["input"]["predicted"].tolist() != expected
    assert probes.predictions.query("probe == 'learned'")["label"].nunique() == 5


def test_masking_follows_berts_shares(monkeypatch):
    monkeypatch.setattr(Extractor, "_examples", lambda _, __, ids, targets, **___: (ids, targets))
    text = read_text(sentences(1500))
    corrupted, targets = Extractor(Inference(tiny()), Probing()).masked_tokens(text)
    seen, true = np.array([(ids[t.positions[0]], t.labels[0]) for ids, own in zip(corrupted, targets) for t in own]).T  # noqa: B905
    assert true.min() > MASK
    assert len(true) / sum(len(ids) - 2 for ids in corrupted) == pytest.approx(0.15, abs=0.01)
    assert np.mean(seen == MASK) == pytest.approx(0.8, abs=0.03)
    assert np.mean(seen == true) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(
    ("rule", "weights"), [("mean", [1 / 3] * 3), ("sum", [1, 1, 1]), ("first", [1, 0, 0]), ("last", [0, 0, 1])]
)
def test_the_pieces_of_a_word(rule, weights):
    sentence = Sentence.from_words([("ab", (), ""), ("??", ("X",), ""), ("cde", ("Y",), "")], "file", 1, 0)
    examples = Extractor(Inference(tiny()), Probing()).labelled_words([sentence], rule)
    ((terms, _),) = plainly(tiny(), Letters().encode([sentence.text]))
    np.testing.assert_allclose(examples.terms[0], np.array(weights) @ terms[-1, :, 3:6], atol=1e-5)
    assert (len(examples), examples.without_tokens) == (1, 1)


def examples_of(terms, labels, lemmas=""):
    about = pd.DataFrame({"sentence": np.arange(len(labels)) // 4, "lemma": lemmas})
    return Examples(lambda: {"terms": terms}, np.reshape(labels, (len(labels), -1)), about)


@pytest.mark.parametrize("kind", ["learned", "neighbours"])
def test_a_signal_planted_in_one_term_is_found_there_and_nowhere_else(kind):
    generator = np.random.default_rng(0)

    def planted():
        lemmas, senses = generator.integers(2, size=400), generator.choice(3, 400, p=[0.4, 0.3, 0.3])
        terms = generator.normal(size=(400, 4, 6)).astype(np.float32)
        terms[np.arange(400), TERMS.index("feed_forward"), senses] += 10
        return examples_of(terms, 3 * lemmas + senses, lemmas.astype(str))

    splits, settings = (
        {name: planted() for name in ("train", "dev", "test")},
        Probing(trials=5, epochs=4, seeds=2, probe_batch_size=32),
    )
    outcome = (
        learning.learned(splits, "accuracy", settings) if kind == "learned" else learning.neighbours(splits, settings)
    )
    scores = scoring.score_table(outcome.answers, "accuracy", 0).set_index(["condition", "subset"])["estimate"]
    gaps = scoring.difference_table(outcome.answers, "accuracy", 0).set_index("subset")
    for subset in SUBSETS:
        assert scores["real", subset] > 0.95 if "feed_forward" in subset else scores["real", subset] < 0.48
        assert scores["shuffled", subset] < 0.6
        assert "feed_forward" in subset or gaps.loc[subset, "high"] < -0.4
    assert scores["majority", "none"] == np.mean(splits["test"].labels % 3 == 0)
    assert np.all(outcome.answers.shuffled // 3 == splits["test"].labels[:, 0] // 3)


def test_probes_trained_a_few_at_a_time_are_the_same_probes():
    generator = np.random.default_rng(0)
    train = examples_of(generator.normal(size=(40, 4, 6)).astype(np.float32), generator.integers(3, size=40))
    chosen = learning.Hyperparameters(*np.linspace([0.01, 0.1, 0], [0.1, 1, 0.3], 15, dtype=np.float32).T)
    data = learning.Inputs(train.terms, np.zeros(40, int)), np.tile(train.labels.T, (2, 1)), np.zeros(3, int)
    arguments = jax.random.split(jax.random.key(0)), learning.Features.of(train.terms), chosen, *data, data[0]
    together, apart = (
        learning.train_and_predict(*arguments, epochs=3, batch_size=8, at_once=at_once) for at_once in [(2, 15), (1, 5)]
    )
    np.testing.assert_array_equal(together, apart)
    assert np.any(together[0] != together[1])


def test_macro_f1_and_several_right_senses():
    examples = examples_of(np.zeros((6, 4, 1)), list("aaabbc"))
    predicted = np.array([list("aabbzc")])  # F1 is 4/5 for a, 2/4 for b and 1 for c.
    assert scoring.score(predicted, examples, "macro_f1") == pytest.approx([2.3 / 3])
    every = np.tile(predicted, (1, 15, 1))
    table = scoring.score_table(Answers(examples, every, every, predicted[0]), "macro_f1", 0)
    np.testing.assert_allclose(table["estimate"], 2.3 / 3)
    either = examples_of(np.zeros((2, 4, 1)), [["a", "b"], ["c", "c"]])
    assert scoring.score(np.array([["b", "b"]]), either, "accuracy") == [0.5]


def write_conll(path, texts):
    lines = ["".join(f"{word}\t{'$long' if len(word) > 1 else '<i>'}\n" for word in text.split()) for text in texts]
    path.write_text("\n".join(lines))
    return path


def test_no_test_sentence_reaches_tuning(tmp_path, monkeypatch):
    """The test's sentences are planted in both other files, and all that tuning's probes read is recorded."""
    train, dev, test = sentences(30, 1), sentences(10, 2), sentences(10, 3)
    texts = {"train": [*train, *test[:5], dev[0]], "dev": [*test[3:], *dev], "test": test}
    files = {name: write_conll(tmp_path / name, own) for name, own in texts.items()}
    calls, by_the_end, fit, tune = [], [], learning.train_and_predict, learning.tune
    monkeypatch.setattr(learning, "train_and_predict", lambda *a, **k: calls.append(a) or fit(*a, **k))
    monkeypatch.setattr(learning, "tune", lambda *a: (tune(*a), by_the_end.extend(calls))[0])
    probes = dissection.probe_labels(
        tiny(), files["train"], dev=files["dev"], test=files["test"], pieces="first", **QUICK
    )

    test_tokens = np.concatenate([z[-1] for z, _ in plainly(tiny(), Letters().encode(test))], 1).swapaxes(0, 1)

    def from_the_test(inputs):
        return np.abs(np.asarray(inputs.terms)[:, None] - test_tokens).max((2, 3)).min(1) < 1e-4

    assert len(by_the_end) == QUICK["trials"]
    assert not any(from_the_test(call[3]).any() or from_the_test(call[6]).any() for call in by_the_end)
    assert from_the_test(calls[-1][6]).all()
    assert probes.data["repeats_removed"].tolist() == [6, 7, 0]


@pytest.fixture
def command(monkeypatch, tmp_path):
    serve(monkeypatch, lambda name: tiny(int(name[-1])))
    return lambda *flags: cli.run([*flags, f"--out={tmp_path / 'out'}"])


def test_a_test_split_that_can_show_nothing_is_refused(command, tmp_path, capsys):
    train, test = write_conll(tmp_path / "train", sentences(30, 1)), write_conll(tmp_path / "test", sentences(5, 3))
    test.write_text(test.read_text().replace("<i>", "$long"))
    flags = ["--task=labels", f"--input={train}", f"--test={test}", "--trials=1", "--epochs=1", "--seeds=1"]
    assert command("probe", "--model=m0", *flags) == 2
    assert "every test word has the same label" in capsys.readouterr().err
    write_conll(test, sentences(5, 3))
    test.write_text(test.read_text().replace("<i>", "NOUN").replace("$long", "VERB"))
    assert command("probe", "--model=m0", *flags) == 2
    assert "most test words have a label that training lacks" in capsys.readouterr().err


def test_linearity_is_not_estimated_from_too_few_tokens(command, tmp_path):
    short = [sentence[:5] for sentence in TEXT[:10]]
    (tmp_path / "text").write_text("\n".join(short))
    assert command("dissect", "--model=m0", "--model=m1", f"--input={tmp_path / 'text'}") == 0
    table = pd.read_csv(tmp_path / "out/linearity.csv")
    assert table[["fitted", "estimate"]].isna().all(axis=None)
    assert table["note"].str.contains("too few to fit .* --sentences=").all()
    assert set(pd.read_csv(tmp_path / "out/differences.csv")["measure"]) == {"importance", "anisotropy"}
    with pytest.raises(InputError, match="too few to fit"):
        dissection.linearity(tiny(), short)


def test_the_dissect_command(command, tmp_path, capsys):
    (tmp_path / "text").write_text("\n".join(TEXT))
    out, flags = tmp_path / "out", ["dissect", f"--input={tmp_path / 'text'}", "--model=<b>$0"]
    assert command(*flags, "--model=tuned1") == 0
    assert set(pd.read_csv(out / "differences.csv")["measure"]) == {"importance", "linearity", "anisotropy"}
    saved = pd.read_csv(out / "importance.csv").query("model == 'tuned1'")
    np.testing.assert_allclose(saved["estimate"], dissection.importance(tiny(1), TEXT)["estimate"])
    assert json.loads((out / "manifest.json").read_text())["max_reconstruction_error"] < 1e-5
    assert "tuned1 differ from &lt;b&gt;$0" in (out / "report.html").read_text()

    assert command(*flags) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert command("probe", *flags[1:], "--task=words", "--overwrite") == 2
    assert "holds other results" in capsys.readouterr().err
    assert command(*flags, "--overwrite") == 0
    assert not [*out.glob("differences.csv"), *out.glob("figures/*tuned1*")]


def test_the_probe_command_splits_senses_by_document_and_resumes(command, tmp_path, monkeypatch, capsys):
    xml, keys = ["<corpus>"], []
    for number, text in enumerate(sentences(50)):
        first, rest = text.split(" ", 1)
        instance = f'<sentence><instance id="i{number}" lemma="x" pos="N">{first}</instance><wf>{rest}</wf></sentence>'
        xml += ["<text>"] * (number % 5 == 0) + [instance] + ["</text>"] * (number % 5 == 4)
        keys.append(f"i{number} x%{len(first)}")
    (tmp_path / "a.data.xml").write_text("\n".join([*xml, "</corpus>"]))
    (tmp_path / "a.gold.key.txt").write_text("\n".join(keys))
    flags = ["probe", "--model=m0", "--task=senses", f"--input={tmp_path / 'a.data.xml'}", "--trials=2", "--seeds=2"]
    assert command(*flags) == 0
    data = json.loads((tmp_path / "out/manifest.json").read_text())["data"]
    assert [(split["documents"], split["sentences"]) for split in data.values()] == [(6, 30), (2, 10), (2, 10)]
    scores = pd.read_csv(tmp_path / "out/scores.csv")
    assert scores.groupby("probe").size().to_dict() == {"learned": 31, "neighbours": 31}
    assert "social bias" in (tmp_path / "out/report.html").read_text()

    again = dissection.probe_senses(tiny(), tmp_path / "a.data.xml", trials=2, seeds=2)
    np.testing.assert_allclose(again.scores["estimate"], scores["estimate"])

    (tmp_path / "out/scores.csv").unlink()
    monkeypatch.setattr("geomjax.experiments.inference.loop.map_rows", None)
    monkeypatch.setattr(learning, "train_and_predict", None)
    assert command(*flags) == 0
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/scores.csv"), scores)
    assert command(*flags, "--words=5") == 2
    assert "--words is for --task=words" in capsys.readouterr().err
