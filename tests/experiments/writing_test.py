"""Generating, translating and scoring under an intervention, chat templates, and `geomjax ablate`."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
import sacrebleu
import scipy.special
import scipy.stats

from geomjax.checkpoints.huggingface.files import in_folder
from geomjax.checkpoints.huggingface.tokenizer import read_tokenizer
from geomjax.errors import InputError
from geomjax.experiments import cli
from geomjax.experiments.analyses.ablate.report import missed_heads
from geomjax.experiments.analyses.heads.report import strongest
from geomjax.experiments.analyses.translation.quality import pseudo_values
from geomjax.experiments.estimates.estimate import estimate, make_sums
from geomjax.experiments.inference.model import Model
from geomjax.generation import Sampling
from geomjax.interventions import Replace
from tests.experiments.tiny_checkpoints import PIECES, quick_compiling, tiny  # noqa: F401
from tests.stand_ins import serve

pytestmark = pytest.mark.slow
MODEL, TRANSLATOR = Model.of(tiny("decoder", layers=2)), Model.of(tiny("encoder", "decoder"))
# Larger gains make it heed its input. It writes only characters, so that its text can be read again.
MODEL = dataclasses.replace(
    MODEL, params=jax.tree.map_with_path(lambda path, x: x + (path[-1].key == "gain"), MODEL.params)
)
MODEL.params["params"]["head"]["bias"][:3] = -50
STEER = np.random.default_rng(0).normal(0, 3, (3, 8)).astype(np.float32)


def steer(positions, scale=1.0):
    return Replace.of("stream", MODEL.transformer.config, scale * STEER, layers=1, positions=positions)


def test_negative_positions_count_from_each_prompts_end():
    prompts = ["abc", "to be", "cab"]
    found = MODEL.generate(prompts, 4, steer([-1, 5]))
    for prompt, written in zip(prompts, found, strict=True):
        logits = MODEL.logits(prompt + written, intervention=steer([len(prompt) - 1, 5]))
        assert written == "".join(PIECES[n] for n in logits[len(prompt) - 1 : -2].argmax(-1))
        expected = scipy.special.log_softmax(logits, -1)[len(prompt) - 1 : -2].max(-1)
        scored = MODEL.log_probability(prompt, written, by_token=True, intervention=steer([-1, 5]))
        np.testing.assert_allclose(scored, expected, atol=1e-5)
    assert found != MODEL.generate(prompts, 4, steer([4, 5]))


def test_what_depends_on_unwritten_tokens_is_refused():
    with pytest.raises(InputError, match="no position 9"):
        MODEL.generate("abc", 4, steer(9))
    with pytest.raises(InputError, match="has 3 tokens, but the one to patch from has 5"):
        MODEL.generate("abc", 4, Replace.of("stream", MODEL.transformer.config, np.zeros((3, 5, 8))))
    with pytest.raises(InputError, match="exceed the model's 60 positions"):
        MODEL.generate("abc", 59)
    with pytest.raises(InputError, match="end is not known"):
        TRANSLATOR.translate("abc", intervention=TRANSLATOR.ablation("heads", positions=-1))


def test_samples_follow_the_models_probabilities_and_their_seed():
    drawn = MODEL.generate(["ab"] * 600, 1, seed=1, temperature=2, top_k=4)
    logits = MODEL.logits("ab")[1] / 2
    top = np.argsort(-logits)[:4]
    counts = [drawn.count(PIECES[n]) for n in top]
    assert sum(counts) == 600
    assert scipy.stats.chisquare(counts, 600 * scipy.special.softmax(logits[top].astype(float))).pvalue > 0.01
    assert scipy.stats.chisquare(counts, 600 * scipy.special.softmax(2 * logits[top].astype(float))).pvalue < 0.01
    again = [MODEL.generate(["ab"] * 32, 1, seed=seed, temperature=2, top_k=4) for seed in (1, 2)]
    assert again[0] == drawn[:32] != again[1]


def test_an_encoder_decoder_samples_each_token_from_its_own_source():
    model = dataclasses.replace(TRANSLATOR, params=jax.tree.map(lambda x: 3 * x, TRANSLATOR.params))
    model = dataclasses.replace(model, search=dataclasses.replace(model.search, banned_ids=(0, 1, 2), max_length=41))
    sources = ["кот", "a b"]
    drawn = model.generate(sources * 500, 2, seed=1, top_k=2)

    def chances(source):
        """Of each text of two characters, from whole forward passes."""
        found = {"": 1.0}
        for step in range(2):
            found, shorter = {}, found
            for text, chance in shorter.items():
                logits = model.logits(source, text + "a")[step].astype(float)
                top = 3 + np.argsort(-logits[3:])[:2]
                found |= {
                    text + PIECES[n]: chance * p for n, p in zip(top, scipy.special.softmax(logits[top]), strict=True)
                }
        return found

    expected = list(map(chances, sources))
    assert expected[0].keys() != expected[1].keys()
    for own, texts in zip(expected, (drawn[::2], drawn[1::2]), strict=True):
        assert scipy.stats.chisquare(list(map(texts.count, own)), 500 * np.array(list(own.values()))).pvalue > 0.01
    assert model.generate(sources * 16, 2, seed=1, top_k=2) == drawn[:32]
    assert model.generate(sources, 40) == model.translate(sources, beam_size=1, length_factor=20)


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    kept = jax.jit(Sampling.narrowed)(Sampling(None, top_p=0.75), np.log([[0.2, 0.5, 0.05, 0.15, 0.1]]))
    assert np.isfinite(kept[0]).tolist() == [True, True, False, True, False]


def test_a_list_gives_what_each_text_does_and_the_lens_ends_at_the_logits():
    texts = ["to be or not to be that is", "a"]
    for text, logits, scored in zip(texts, MODEL.logits(texts), MODEL.log_probability(texts), strict=True):
        (ids,) = MODEL.tokenizer.encode([text])
        np.testing.assert_allclose(logits, MODEL.logits(text), atol=1e-5)
        assert scored == pytest.approx(scipy.special.log_softmax(logits, -1)[range(len(text)), ids[1:]].sum())
    last = MODEL.lens("a", top=1).to_frame().query("layer == 2")
    np.testing.assert_allclose(last.probability, scipy.special.softmax(logits, -1).max(-1), atol=1e-5)


def test_a_gradient_passes_through_a_text_level_call_or_is_told_where_to_go():
    def score(scale):
        return MODEL.log_probability("abc", "d", intervention=steer(-1, scale))

    assert jax.grad(score)(0.1) == pytest.approx((score(0.101) - score(0.099)) / 0.002, rel=5e-3)
    with pytest.raises(InputError, match=r"model\.apply"):
        jax.grad(lambda scale: MODEL.decompose("abc", intervention=steer(-1, scale)))(0.1)


def test_the_command_scores_the_translations_of_a_model_whose_head_is_cut_out(tmp_path, monkeypatch):
    sources, cut = ["кот", "a b", "ток ток"], jax.tree.map(np.copy, TRANSLATOR.params)
    cut["params"]["decoder"]["blocks"]["cross_attention"]["output"]["kernel"][0, 4:] = 0
    before, after = TRANSLATOR.translate(sources), dataclasses.replace(TRANSLATOR, params=cut).translate(sources)
    assert before != after
    references = [f"{text} a" for text in before]
    (tmp_path / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in zip(sources, references, strict=True)))
    serve(monkeypatch, lambda _: TRANSLATOR)
    flags = ["--model=tiny", f"--input={tmp_path}/pairs.tsv", f"--out={tmp_path}/out", "--heads=cross_attention.1"]
    assert cli.run(["ablate", *flags]) == 0
    found = pd.read_parquet(tmp_path / "out/translations.parquet").query("ablated == 'cross_attention.1.1'")
    assert found.translation.tolist() == after
    scores = [sacrebleu.corpus_chrf(texts, [found.reference.tolist()], word_order=2).score for texts in (after, before)]
    change = pd.read_csv(tmp_path / "out/changes.csv").query("head == 1 and metric == 'chrf'").estimate.item()
    assert change == pytest.approx(np.subtract(*scores))


def test_pseudo_values_spread_as_resampled_corpus_scores_do():
    draw = np.random.default_rng(0)
    references = [" ".join(map(str, draw.integers(30, size=draw.integers(4, 20)))) for _ in range(150)]
    texts = [
        " ".join(w for w in one.split() if draw.random() > rate) for one in references for rate in [draw.random() / 2]
    ]
    values, bleu = pseudo_values(texts, references, "13a")["bleu"], sacrebleu.BLEU()
    counts = np.array(bleu._extract_corpus_statistics(texts, [references]))
    resampled = [bleu._compute_score_from_stats(counts[draw.integers(150, size=150)].sum(0)).score for _ in range(2000)]
    assert values.mean() == pytest.approx(bleu.corpus_score(texts, [references]).score)
    assert scipy.stats.sem(values) == pytest.approx(np.std(resampled), rel=0.06)


def test_the_interval_of_a_change_in_bleu_covers_the_whole_corpus_and_finds_a_loss():
    draw, studies, size = np.random.default_rng(0), 200, 60
    references = [" ".join(map(str, draw.integers(30, size=draw.integers(4, 12)))) for _ in range(2000)]

    def spoilt(texts, share):
        return [
            " ".join(w if draw.random() > rate else "x" for w in one.split())
            for one in texts
            for rate in [0.3 * (draw.random() < share)]
        ]

    before = spoilt(references, 0.7)
    after = spoilt(before, 0.4)
    truth = sacrebleu.corpus_bleu(after, [references]).score - sacrebleu.corpus_bleu(before, [references]).score
    changes = []
    for chosen in draw.integers(2000, size=(studies, size)):
        wanted, *both = ([texts[n] for n in chosen] for texts in (references, after, before))
        changes.append(np.subtract(*(pseudo_values(texts, wanted, "13a")["bleu"] for texts in both)))
    rows = {"study": np.repeat(range(studies), size), "unit": [*range(size)] * studies, "total": np.ravel(changes)}
    found = estimate(make_sums(rows | {"weight": 1}, "sentences"), by_label=True)
    assert 0.91 <= np.mean((found.low < truth) & (truth < found.high)) <= 0.99
    assert np.mean(found.high < 0) > 0.9


def verdicts(answer, effect, units):
    """What a page says in each of 200 studies of 24 heads, of which the first has this effect."""
    values = np.random.default_rng(0).normal(size=(200, 24, units)) + effect * np.eye(24)[0, :, None]
    means, widths = values.mean(-1), scipy.stats.sem(values, -1) * scipy.stats.t.ppf(0.975, units - 1)
    labels = {"ablated": [f"head {n}" for n in range(24)], "attention": "", "layer": 1, "head": range(24)}
    ends = ({"estimate": x, "low": x - w, "high": x + w, "n_units": units} for x, w in zip(means, widths, strict=True))
    return [answer(pd.DataFrame(labels | one)).verdict for one in ends]


@pytest.mark.parametrize(
    ("answer", "units", "effect"),
    [(lambda rows: missed_heads(rows, None)[-1], 100, -0.45), (lambda rows: strongest("patch", rows, None), 8, -2.5)],
    ids=["ablate", "heads"],
)
def test_a_head_is_seldom_named_by_chance_and_a_real_one_is(answer, units, effect):
    assert np.mean(["head " in said for said in verdicts(answer, 0, units)]) <= 0.06  # Unwidened, over 0.4.
    assert np.mean([said.endswith("head 0") for said in verdicts(answer, effect, units)]) > 0.8


def chatting(folder, template):
    """A model whose tokenizer puts <s> before every text."""
    words = {"<s>": 0, "user": 1, "hi": 2, "bot": 3}
    opening = {"single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]}
    opening |= {"pair": opening["single"], "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}}
    description = {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "bot"},
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "TemplateProcessing", **opening},
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "chat_template": template}))
    return dataclasses.replace(MODEL, tokenizer=read_tokenizer(in_folder(folder), "llama", MODEL.transformer.config))


@pytest.mark.parametrize(("start", "ids"), [("{{ bos_token }} ", [0, 1, 2, 3]), ("", [1, 2, 3])])
def test_a_chat_has_just_the_start_tokens_that_its_template_spells(tmp_path, start, ids):
    turns = "{% for one in messages %}{{ one.role }} {{ one.content }}{% endfor %}"
    model = chatting(tmp_path, start + turns + "{% if add_generation_prompt %} bot{% endif %}")
    prompt = model.chat_prompt("hi")
    assert model.tokenizer.encode([prompt, prompt + " hi", "hi"]) == [ids, [*ids, 2], [0, 2]]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system turn') }}", "No system turn"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "template failed"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_gives_one_message(tmp_path, template, message):
    with pytest.raises(InputError, match=message):
        chatting(tmp_path, template).chat_prompt("hi")
