"""Whole answers by word, and `geomjax attribute`: its masking, and the agreement of seeds."""

import dataclasses
import json
import math

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special
import scipy.stats

import geomjax
from geomjax.checkpoints.huggingface.tokenizer.chat import ChatTemplate
from geomjax.errors import InputError
from geomjax.experiments.analyses.attribute import faithfulness
from geomjax.experiments.analyses.attribute.agreement import RANKS, TOP, compare
from geomjax.experiments.data.writing_systems import space_between
from geomjax.experiments.inference.terms.words import find_words
from geomjax.models import Batch, Tokens
from tests.experiments.tiny_checkpoints import PIECES, UNKNOWN, Characters, quick_compiling, tiny  # noqa: F401
from tests.stand_ins import serve

pytestmark = pytest.mark.slow
TEXTS = ["a big cat sat", "to be or not", "кот <b>$x$"]


class WithSpans(Characters):
    def spans(self, text, *, source=False):
        return [*((place, place + 1) for place in range(len(text))), (0, 0)]


def model_of(*stacks, **fields):
    return geomjax.Model.of(dataclasses.replace(tiny(*stacks), tokenizer=WithSpans(), **fields))


def classifier(seed):
    model = model_of("encoder", mask_id=UNKNOWN).with_labels(["no", "yes"])
    generator = np.random.default_rng(int(seed))
    params = jax.tree.map(lambda x: (x + generator.normal(0, 0.2, x.shape)).astype(np.float32), model.params)
    return dataclasses.replace(model, params=params)


def test_words_are_the_same_from_spans_and_from_decoding():
    text = "the кот. 猫猫 <a>"
    (ids,) = Characters().encode([text])
    for tokenizer in (WithSpans(), Characters()):
        words = find_words(tokenizer, ids, text)
        assert words.labels == ["the", "кот", ".", "猫", "猫", "<", "a", ">", "</s>"]
        assert words.starts == [0, 3, 7, 8, 10, 11, 13, 14, 15]


def test_a_translation_is_explained_a_column_for_each_prediction(tmp_path):
    model = model_of("encoder", "decoder")
    tokens, words = (model.explain("a cat", "to <b", by=by) for by in ("token", "word"))
    assert tokens.predicted == (*"to <b", "</s>")
    assert tokens.inputs == (*"A CAT", "</S>", "<s>", *"to <b", "bias")
    logits = model.logits("a cat", "to <b")
    centred = logits[range(6), [PIECES.index(piece) for piece in tokens.predicted]] - logits.mean(1)
    np.testing.assert_allclose(tokens.contributions.sum(0), centred, atol=1e-5)
    one = model.attribute("a cat", PIECES.index("<"), target="to <b", position=3, by="word")
    assert one.term_tokens["source.1"] == "cat"
    assert one.contributions["source.1"] == pytest.approx(tokens.contributions[1:5, 3].sum(), abs=1e-5)

    assert words.predicted == ("to", "<", "b", "</s>")
    assert words.table().loc["source", 1, "cat"][0, "to"] == pytest.approx(tokens.contributions[1:5, :2].sum())
    np.testing.assert_allclose(words.contributions.sum(0), words.logits, atol=1e-5)
    source, prefix = abs(tokens.contributions[:6]).sum(0), abs(tokens.contributions[6:12]).sum(0)
    assert words.source_share == pytest.approx(np.mean(source / (source + prefix)))
    page = words.save(tmp_path / "a.html").read_text()
    assert "to &lt;b" in page
    assert "to <b" not in page
    with pytest.raises(InputError, match="no rule 'lrp'"):
        model.explain("a cat", rule="lrp")


def test_a_continuation_is_explained_under_an_edit():
    model = model_of("decoder")
    edit = model.ablation("heads", layers=1, heads=0)
    found = model.explain("a cat", " sat", by="token", intervention=edit)
    assert found.sides == (*["source"] * 5, *["prefix"] * 3, "bias", "intervention")
    logits = model.logits("a cat sat", intervention=edit)[4:8]
    centred = logits[range(4), [PIECES.index(piece) for piece in " sat"]] - logits.mean(1)
    np.testing.assert_allclose(found.contributions.sum(0), centred, atol=1e-5)
    assert (np.tril(found.contributions[5:8]) == 0).all(), "no token acts before it is read"
    assert model.explain("a cat", max_tokens=3).answer == model.generate("a cat", 3)


def test_narrow_weights_are_computed_again_to_the_same_contributions():
    model = model_of("decoder")
    narrow = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), model.params)
    model = dataclasses.replace(model, model=model.model.clone(widens=True), params=narrow)
    found, expected = (one.explain("a cat", " sat").contributions for one in (model, model.widened()))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_neurons_sum_to_their_branch():
    model = classifier(0)
    neurons, branches = (model.attribute("a cat", "yes", by=by) for by in ("neuron", "branch"))
    summed = neurons.contributions.groupby(lambda term: "feed_forward.1" if "neuron" in term else term).sum()
    pd.testing.assert_series_equal(
        summed.sort_index(), branches.contributions.sort_index(), atol=1e-5, check_dtype=False
    )


def test_the_command_masks_as_by_hand_and_compares_seeds(tmp_path, monkeypatch):
    serve(monkeypatch, lambda name: classifier(name[-1]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    rows = [f"t,s{seed},{seed},1,seed{seed}" for seed in range(3)]
    (tmp_path / "runs.csv").write_text("\n".join(["task,run,seed,step,model", *rows]))
    tables = geomjax.analyse("attribute", "runs.csv", run="all", input="texts.txt", out="out")

    model, falls = classifier(0), []
    for text in TEXTS:
        ids, label = np.array(model.tokenizer.encode([text])[0]), int(model.logits(text).argmax())
        order = np.argsort(-model.attribute(text, label, by="token").contributions.to_numpy()[: len(text)])
        masked = [
            np.where(np.isin(range(len(ids)), order[: math.ceil(n * len(text) / 10)]), UNKNOWN, ids) for n in range(10)
        ]
        chances = scipy.special.softmax(model.apply(Batch(Tokens.pad(masked, (10, 16)))).logits[:, 0], -1)[:, label]
        falls.append(chances[0] - chances[1:].mean())
    aopc = pd.read_csv("out/runs/s0/step-1/aopc.csv").set_index("order")["estimate"]
    assert aopc["attribution"] == pytest.approx(np.mean(falls), abs=1e-5)
    assert aopc.nunique() == 3

    sizes = [[abs(one.contributions[:-2, 0]) for one in classifier(seed).explain(TEXTS)] for seed in (0, 1)]
    expected = np.mean([scipy.stats.spearmanr(*two).statistic for two in zip(*sizes, strict=True)])
    assert tables["pairs"].set_index(["first", "second", "measure"])["value"]["s0", "s1", RANKS] == pytest.approx(
        expected
    )
    assert tables["agreement"][["n_runs", "n_pairs"]].to_numpy().tolist() == [[3, 3]] * 2
    assert "Do seeds rank words alike" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("prompt", "more", "space"),
    [
        ("The cat", "sleeps", " "),
        ("고양이가", "잔다", " "),
        ("猫在", "睡觉", ""),
        ("猫は", "iPhoneが好き", ""),
        ("他买了iPhone", "手机", ""),
        ("Answer：", "yes", ""),
        ("The word for cat is", "猫", " "),
        ("把下面翻译成英文 The cat", "sleeps", " "),
        ("1 + 1 =", "2", " "),
    ],
)
def test_a_space_parts_two_texts_only_where_their_script_has_them(prompt, more, space):
    assert space_between(prompt, more) == space


class Chatting(WithSpans):
    chat = ChatTemplate(
        "on {{ strftime_now('%B') | lower }}.{% for one in messages %}<{{ one.role }}> {{ one.content }}.{% endfor %}"
        "{% if add_generation_prompt %}<assistant> {% endif %}",
        {},
    )


def test_a_chats_markers_are_never_masked_and_its_reply_follows_as_in_the_template(tmp_path, monkeypatch):
    model = dataclasses.replace(model_of("decoder"), tokenizer=Chatting())
    serve(monkeypatch, lambda _: model)
    monkeypatch.chdir(tmp_path)
    chat = "on may.<user> hi.<assistant> no.<user> ok.<assistant> "
    rows = [{"a": chat, "b": "so"}, {"a": "猫", "b": "猫"}, {"a": "<user> a", "b": "b"}]
    (tmp_path / "texts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    masked, probabilities = [], faithfulness.probabilities
    monkeypatch.setattr(
        faithfulness, "probabilities", lambda run, each: masked.extend(each) or probabilities(run, each)
    )
    tables = geomjax.analyse("attribute", "tiny", input="texts.jsonl:a+b", out="out", examples=0)

    assert tables["sentences"][["text", "answer"]].to_numpy().tolist() == [
        [chat, "so"],
        ["猫", "猫"],
        ["<user> a", " b"],
    ]
    places = [{n for query, some in masked if query.sentence.number == number for n in some} for number in (0, 2)]
    assert "".join(chat[n] for n in sorted(places[0])) == "hinook"
    assert places[1] == set(range(8)), "this text is no chat"
    words = pd.read_parquet("out/words.parquet").query("sentence == 0 and not is_special")
    assert words["word"].tolist() == ["hi", "no", "ok"]


def test_agreement_is_of_sizes_and_joins_words_that_one_tokenizer_parts():
    def words(labels, values):
        return pd.DataFrame({"sentence": 0, "word": labels, "is_special": False, "contribution": values})

    whole = words(["a", "b", "cd", "e"], [1.0, 2, 7, 3])
    assert compare(whole, words(list("abcde"), [-1.0, -2, -2, -2, -3])) == {RANKS: (1, 0), TOP: (1, 0.25)}
    assert compare(whole, words(list("abcde"), [4.0, 3, 9, -8, 2])) == {RANKS: (-1, 0), TOP: (0, 0.25)}
