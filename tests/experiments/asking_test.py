"""A call answers the question that was asked: which token, after which tokens, at which position, and less what."""

import dataclasses
import json
import pathlib

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import geomjax
from geomjax import Model
from geomjax.checkpoints import load_operator, save_operator
from geomjax.checkpoints.huggingface.tokenizer.chat import Verbatim
from geomjax.checkpoints.huggingface.tokenizer.pipeline import PipelineSide
from geomjax.checkpoints.huggingface.tokenizer.sides import SidedTokenizer
from geomjax.checkpoints.running_text import RunningText
from geomjax.checkpoints.vocabulary import Vocabulary
from geomjax.errors import InputError
from geomjax.experiments import cli, relating
from geomjax.experiments.analyses.heads.analysis import Heads
from geomjax.experiments.analyses.relations import library
from geomjax.experiments.data.prompts import read_prompts
from geomjax.experiments.inference.averaging import Exactness
from geomjax.experiments.inference.language_model import encode_open
from geomjax.experiments.inference.terms import preparing
from geomjax.models import Batch, Intervention, Visit
from geomjax.models.trained_under import TRAINED_UNDER
from tests.experiments.tiny_checkpoints import END, PIECES, quick_compiling, tiny  # noqa: F401
from tests.stand_ins import serve, skip_drawing

DOUBLE_BOS = pathlib.Path(__file__).parents[1] / "fixtures/inputs/double-bos"
SPECIAL = ["</s>", "<s>", "<unk>", "<mask>", "<|endoftext|>"]
WORDS = [*SPECIAL, "▁sie", "▁ist", "▁Lehrer", "▁in", "in", "▁innen", "nen", "▁Buch", "Buch", "▁Haus", "▁Buchin", "."]
ID = {word: number for number, word in enumerate(WORDS)}


def pieces_model(*stacks, before=(), after=()):
    """Its tokenizer is like SentencePiece's, which opens every text with a space."""
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    own = {"Sequence": {"id": "A", "type_id": 0}}
    single = [own if one is None else {"SpecialToken": {"id": one, "type_id": 0}} for one in (*before, None, *after)]
    special = {one: {"id": one, "ids": [ID[one]], "tokens": [one]} for one in (*before, *after)}
    description = {
        "version": "1.0",
        "added_tokens": [{"id": ID[one], "content": one} | flags for one in SPECIAL],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, space]},
        "model": {"type": "Unigram", "unk_id": ID["<unk>"], "vocab": [[word, -1.0] for word in WORDS]},
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": special},
        "decoder": space,
    }
    side = PipelineSide(description)
    tokenizer = SidedTokenizer(side, side, len(PIECES), len(PIECES))
    mask_id = ID["<mask>"] if stacks == ("encoder",) else None
    return Model.of(dataclasses.replace(tiny(*stacks), tokenizer=tokenizer, mask_id=mask_id))


@pytest.fixture(scope="module")
def decoder():
    return pieces_model("decoder")


@pytest.fixture(scope="module")
def masked():
    return pieces_model("encoder", before=["<s>"], after=["</s>"])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    skip_drawing(monkeypatch)
    return lambda *arguments: cli.run([*arguments, "--out=out"])


def write_prompts(*prompts):
    pathlib.Path("p.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    return "--input=p.jsonl"


@pytest.mark.parametrize(
    ("token", "after", "expected"),
    [
        ("in", "sie ist Lehrer", "in"),
        (" in", "sie ist Lehrer", "▁in"),
        ("▁in", "sie ist Lehrer", "▁in"),
        ("in", "sie ist ", "▁in"),
        ("in", "", "▁in"),
        ("in", "Buch", "in"),  # The tokenizer would make one token of the two.
        ("Haus", "sie ist", "▁Haus"),
        ("</s>", "sie ist", "</s>"),
        ("Haus", None, "▁Haus"),
        (" in", None, "▁in"),
    ],
)
def test_a_token_is_found_in_its_context(decoder, token, after, expected):
    assert WORDS[decoder.token_id(token, after=after)] == expected


@pytest.mark.parametrize(
    ("token", "after", "message"),
    [
        ("in", None, "may be the word '▁in', or the piece 'in'"),
        ("Buch", "sie ist", "may be the word '▁Buch', or the piece 'Buch'"),
        ("innen", "Lehrer", "not one token straight after 'Lehrer'. A word is ' innen'"),
    ],
)
def test_a_doubtful_token_is_refused(decoder, token, after, message):
    with pytest.raises(InputError, match=message):
        decoder.token_id(token, after=after)


def test_a_suffix_is_attributed_where_it_continues_the_text(decoder):
    logits = decoder.logits("sie ist Lehrer")[-1]
    for text, where in [("sie ist Lehrer", {}), ("sie ist Lehrerin.", {"position": 2})]:
        found = decoder.attribute(text, "in", versus=".", **where)
        assert found.logit == pytest.approx(logits[ID["in"]] - logits[ID["."]], abs=1e-5)


def test_heads_centre_a_suffix_s_logit_and_keep_first_tokens_out_of_the_mean(decoder, run, monkeypatch):
    serve(monkeypatch, lambda _: decoder.checkpoint)
    texts = ["sie ist Lehrer", "Buch ist in Lehrer"]
    prompts = write_prompts(*({"text": text, "answer": "in"} for text in texts))
    assert run("heads", "--model=tiny", prompts, "--methods=direct,mean") == 0

    def score(intervention=None):
        logits = np.array([decoder.logits(text, intervention=intervention)[-1] for text in texts])
        return np.mean(logits[:, ID["in"]] - logits.mean(1))

    assert pd.read_csv("out/score.csv").estimate[0] == pytest.approx(score(), abs=1e-5)
    table = pd.read_csv("out/heads.csv").set_index(["method", "head"]).estimate
    direct = np.mean([decoder.attribute(text, ID["in"]).contributions["self_attention.1.1"] for text in texts])
    assert table["direct", 1] == pytest.approx(direct, abs=1e-5)
    ablated = score(decoder.ablation("heads", heads=1, mean_of=texts))
    assert table["mean", 1] == pytest.approx(ablated - score(), abs=1e-5)


def test_what_all_logits_share_earns_no_term_any_credit(decoder):
    params = jax.tree.map(np.copy, decoder.checkpoint.params)
    params["params"]["head"]["bias"] += 5
    shifted = Model.of(dataclasses.replace(decoder.checkpoint, params=params))
    before, after = (model.attribute("sie ist", " in").contributions for model in (decoder, shifted))
    pd.testing.assert_series_equal(before, after, atol=1e-5)


def test_a_chat_template_s_start_token_is_not_doubled(run):
    model = geomjax.load(DOUBLE_BOS / "tiny-llama")
    vocabulary = json.loads((DOUBLE_BOS / "tiny-llama/tokenizer.json").read_text())["model"]["vocab"]
    scores = []
    for prompt in read_prompts(DOUBLE_BOS / "prompts.jsonl"):
        ids = [vocabulary[word] for word in prompt.text.replace("><", "> <").split()]
        logits = model.apply(Batch.from_ids(np.array([ids]))).logits[0, -1]
        scores.append(logits[vocabulary["cat"]] - logits[vocabulary["dog"]])
    flags = [f"--model={DOUBLE_BOS / 'tiny-llama'}", f"--input={DOUBLE_BOS / 'prompts.jsonl'}", "--methods=direct"]
    assert run("heads", *flags) == 0
    assert pd.read_csv("out/score.csv").estimate[0] == pytest.approx(np.mean(scores), abs=1e-4)
    assert np.mean(scores) == pytest.approx(4.213, abs=1e-3)  # As in transformers.


def test_tokens_that_a_text_spells_are_not_added_again(masked):
    tokenizer = masked.checkpoint.tokenizer
    plain, *spelt = tokenizer.encode(["sie ist", "<s>sie ist", "<s> sie ist</s>", "sie ist </s>"])
    assert spelt == [plain] * 3
    assert tokenizer.spans("<s>sie ist") == [(0, 3), (3, 6), (7, 10), (0, 0)]
    assert encode_open(masked.checkpoint, ["sie ist", "sie ist</s>"]) == [plain[:-1], plain]
    assert tokenizer.encode(["<s><s>sie"])[0].count(ID["<s>"]) == 2


def test_a_chat_keeps_its_last_token_where_other_texts_get_an_end_token(masked):
    plain = masked.tokenizer.encode(["sie ist"])[0]
    assert encode_open(masked, [Verbatim("sie ist"), Verbatim("sie ist</s>")]) == [plain[1:-1], plain[1:]]


def test_a_masked_model_is_read_at_its_mask(masked):
    logits = masked.logits("sie <mask> Buch.")[2]
    found = masked.attribute("sie <mask> Buch.", "in", versus="ist")
    assert (found.position, found.of) == (2, ("▁in", "▁ist"))
    assert found.logit == pytest.approx(logits[ID["▁in"]] - logits[ID["▁ist"]], abs=1e-5)
    assert masked.attribute("<mask> Lehrer<mask>", "in", versus=".", position=3).of == ("in", ".")
    for text in ("sie ist", "<mask> <mask>"):
        with pytest.raises(InputError, match="Write <mask> once, or give position"):
            masked.attribute(text, " in")


def test_a_masked_run_of_our_own_reads_its_mask_token():
    vocabulary = Vocabulary.train(["the cat sat.", "a cat ran.", "the dog sat on a cat."] * 20, 30, tags=["[MASK]"])
    tokenizer = RunningText(vocabulary)
    start, rest = tokenizer.encode(["the"])[0], tokenizer.encode(["the sat."])[0]
    (ids,) = tokenizer.encode(["the [MASK] sat."])
    assert ids == [*start, vocabulary.id_of("[MASK]"), *rest[len(start) :]]
    assert tokenizer.spans("the [MASK] sat.")[len(start)] == (4, 10)


def test_an_added_end_token_is_not_where_a_text_goes_on():
    model = Model.of(tiny("decoder"))
    logits = model.logits("cat")[2]
    assert model.attribute("cat", "a").logit == pytest.approx(logits[PIECES.index("a")] - logits.mean(), abs=1e-5)


def translating(monkeypatch, ids):
    """Beam search finds these ids, or as many as its limit allows."""

    def translate(inference, sources, search, *, length_factor, **_):
        limits = [preparing.length_limit(inference.checkpoint, search, length_factor, len(one)) for one in sources]
        return [[*ids[: limit - 1], END] for limit in limits]

    monkeypatch.setattr(preparing, "translate", translate)


def test_without_a_target_a_token_is_attributed_where_the_translation_has_it(monkeypatch):
    model = pieces_model("encoder", "decoder", after=["</s>"])
    translating(monkeypatch, [ID[word] for word in ["▁sie", "▁Buch", "▁sie", "▁Lehrer", "in"]])
    logits = model.logits("ist", "sie Buch sie Lehrerin")
    for token, word, position in [(" Buch", "▁Buch", 1), ("Buch", "▁Buch", 1), ("in", "in", 4)]:
        found = model.attribute("ist", token)
        assert found.position == position
        assert found.logit == pytest.approx(logits[position, ID[word]] - logits[position].mean(), abs=1e-5)
    assert model.attribute("ist", " Haus", versus=" Buch").position == 1
    with pytest.raises(InputError, match="has no token ' Haus'"):
        model.attribute("ist", " Haus")
    with pytest.raises(InputError, match=r"positions \[0, 2\]"):
        model.attribute("ist", " sie")

    for end_bias, position in [(50, 1), (-50, 2)]:  # A given target is whole, or is to be continued.
        params = jax.tree.map(np.copy, model.checkpoint.params)
        params["params"]["head"]["bias"][END] = end_bias
        biased = Model.of(dataclasses.replace(model.checkpoint, params=params))
        assert biased.attribute("ist", " Buch", target="sie Buch").position == position


@pytest.mark.parametrize(("length", "kept"), [(10, 10), (30, 7)])
def test_only_a_translation_that_never_ends_is_cut(monkeypatch, length, kept):
    translating(monkeypatch, [PIECES.index("a")] * length)
    assert Model.of(tiny("encoder", "decoder")).translate("кот", length_factor=0) == "a" * kept


class Swell(Intervention):
    """Makes the feed-forward output at a full stop a thousand times as long."""

    def intervention(self):
        return self

    def at_update(self, site):
        is_stop = (site.tokens.ids == ID["."]) & (site.branch.kind == "feed_forward")
        return Visit(site.value * (1 + 999 * is_stop[..., None]))


def test_tokens_that_would_swamp_a_mean_have_their_own(masked):
    model = dataclasses.replace(masked, params=masked.params | {TRAINED_UNDER: {"edit": Swell()}})
    texts = ["sie ist Lehrer.", "Buch. in Haus"]
    one, two = (model.read("feed_forward", text)[0] for text in texts)
    first, end, stop = (one[0] + two[0]) / 2, (one[5] + two[5]) / 2, (one[4] + two[2]) / 2
    usual = np.mean([*one[1:4], two[1], *two[3:5]], 0)
    found = model.read("feed_forward", "ist. sie", intervention=model.ablation("feed_forward", mean_of=texts))[0]
    np.testing.assert_allclose(found, [first, usual, stop, usual, end], rtol=1e-5, atol=1e-6)


def test_a_mean_of_first_tokens_alone_is_refused_elsewhere(decoder):
    ablation = decoder.ablation("feed_forward", positions=-1, mean_of=["sie", "ist"])
    with pytest.raises(InputError, match="only first or end tokens"):
        decoder.logits("sie ist", intervention=ablation)


@pytest.mark.parametrize("embedding_norm", [False, True])
def test_layer_0_of_the_stream_is_the_embedding_that_is_decomposed(decoder, embedding_norm):
    config = decoder.checkpoint.model.config
    config = dataclasses.replace(config, decoder=dataclasses.replace(config.decoder, embedding_norm=embedding_norm))
    transformer = decoder.checkpoint.model.clone(config=config)
    params = transformer.initial_params(jax.random.key(0)) if embedding_norm else decoder.checkpoint.params
    model = Model.of(dataclasses.replace(decoder.checkpoint, model=transformer, params=params))
    expected = model.decompose("sie ist", vectors=True).embeddings[0]
    np.testing.assert_allclose(model.read("stream", "sie ist")[0], expected, atol=1e-6)
    patch = model.patch("stream", "sie ist", layers=0)
    np.testing.assert_allclose(model.logits("Buch in", intervention=patch), model.logits("sie ist"), atol=1e-5)


@pytest.fixture(scope="module")
def operator(decoder):
    relation = relating.Relation(name="r", facts=[("sie", "Lehrer"), ("Buch", "Haus")], templates=["{} ist"])
    return relating.estimate_operator(decoder, relation, layer=0, examples=1)


@pytest.mark.parametrize("text", ["sie ist", "<|endoftext|> sie ist"])
def test_the_logit_lens_ends_in_the_model_s_own_probabilities(decoder, operator, text):
    for own in (None, operator):
        table = relating.attribute_lens(decoder, own, text, top=1).to_frame()
        last = table.query("lens == 'logit' and layer == 1")
        np.testing.assert_allclose(last.probability, softmax(decoder.logits(text), -1).max(-1), atol=1e-5)


def test_an_edit_of_rank_0_changes_nothing_at_layer_0(decoder, operator, monkeypatch):
    patches = []
    monkeypatch.setattr(library, "continue_texts", lambda *given: patches.append(given[-1]) or [np.array([END])])
    relating.generate_edited(decoder, operator, "{} ist", subject="sie", target="Buch", rank=0)
    text = "<|endoftext|> sie ist"
    np.testing.assert_allclose(decoder.logits(text, intervention=patches[0]), decoder.logits(text), atol=1e-5)


def test_an_operator_is_refused_on_other_weights(decoder, operator, run, monkeypatch, capsys):
    params = jax.tree.map(np.copy, decoder.checkpoint.params)
    params["params"]["decoder"]["blocks"]["self_attention"]["value"]["kernel"][0, 0, 0] += 1
    other = dataclasses.replace(decoder.checkpoint, params=params)
    save_operator(operator, "r.safetensors")
    loaded = load_operator("r.safetensors")
    for call in [
        lambda: relating.attribute_lens(other, loaded, "sie"),
        lambda: relating.predict_objects(other, loaded, "{} ist", ["sie"]),
        lambda: relating.generate_edited(other, loaded, "{} ist", subject="sie", target="Buch", rank=1),
    ]:
        with pytest.raises(InputError, match=r"estimated on other weights.*transfer=True"):
            call()

    rounded = jax.tree.map(lambda x: x.astype("bfloat16").astype("float32"), decoder.checkpoint.params)
    serve(monkeypatch, lambda name: other if name == "other" else dataclasses.replace(other, params=rounded))
    flags = ["lens", "--operator=r.safetensors", "--prompt=sie", "--overwrite"]
    assert run(*flags, "--model=other") == 2
    assert "or pass --transfer" in capsys.readouterr().err
    assert run(*flags, "--model=other", "--transfer") == run(*flags, "--model=rounded") == 0

    save_operator(loaded.replace(weights_checksum="", model="first"), "r.safetensors")  # As a release saved it.
    assert (run(*flags, "--model=other"), run(*flags, "--model=first")) == (2, 0)


def test_terms_that_rounding_has_spoilt_are_refused():
    Exactness(1e-3, 1e-7, 1e4).require_digits("the text", "--dtype=float64", "float32")
    with pytest.raises(InputError, match=r"miss by 20%\. Use --dtype=float64"):
        Exactness(0.2, 1e-7, 2e6).require_digits("the text", "--dtype=float64", "float32")


def test_a_misspelt_key_of_a_prompt_is_refused(run):
    write_prompts({"text": "a", "answer": "b", "Versus": "c"})
    with pytest.raises(InputError, match=r"line 1: the key 'Versus' is not read\. Write it as versus"):
        read_prompts("p.jsonl")
    write_prompts({"text": "a", "answer": "b", "id": 3, "source_id": 1, "answers": ["b"]})
    assert read_prompts("p.jsonl")[0].versus is None


def test_an_older_scan_of_heads_is_not_resumed(decoder, run, monkeypatch, capsys):
    serve(monkeypatch, lambda _: decoder.checkpoint)
    flags = ["heads", "--model=tiny", write_prompts({"text": "sie", "answer": "in"}), "--methods=direct"]
    with monkeypatch.context() as older:
        older.setattr(Heads, "version", 1)
        assert run(*flags) == 0
    assert run(*flags) == 2
    assert "--overwrite" in capsys.readouterr().err
