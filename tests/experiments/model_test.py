"""What `geomjax.load` returns: text in, named terms out."""

import dataclasses
import html.parser
import pathlib
import re
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest

import geomjax
from geomjax import Model
from geomjax.checkpoints import export_marian
from geomjax.errors import InputError
from geomjax.experiments.inference.terms import budget, splitting
from geomjax.experiments.inference.terms.request import Request
from geomjax.models import Batch, Tokens
from geomjax.schemes import Sublayer
from tests.experiments.tiny_checkpoints import PIECES, quick_compiling, tiny, unpadded  # noqa: F401
from tests.random_run import random_run

BOTH = ("encoder", "decoder")


@pytest.fixture(scope="module")
def translated():
    return Model.of(tiny(*BOTH)).decompose("кот$", "a<$", scheme="tokens", vectors=True, logits=True)


def test_load_waits_to_import_jax():
    code = "import sys, geomjax; assert 'load' in dir(geomjax) and 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=pathlib.Path(geomjax.__file__).parents[1])
    assert not hasattr(geomjax, "loads")


def test_padding_is_gone_and_terms_carry_their_tokens(translated):
    split, _ = unpadded(tiny(*BOTH), "tokens", "a<$", source="кот$")
    assert translated.tokens == ("<s>", "a", "<", "$")
    assert translated.source_tokens == ("К", "О", "Т", "$", "</S>")
    assert translated.terms == split.names
    assert (translated.term_tokens["target.1"], translated.term_tokens["source.1"]) == ("a", "О")
    for name, values in split.values.items():
        np.testing.assert_allclose(translated.indicators[name], values[:, :, 0], atol=1e-5)
    np.testing.assert_allclose(translated.embeddings[-1], split.embedding[0], atol=1e-5)
    np.testing.assert_allclose(translated.vectors.sum(1), translated.embeddings, atol=1e-5)


def against_first_token(z, e):
    return (z * e[:, :1]).sum(-1)


@pytest.mark.parametrize("options", [{"logits": True}, {"indicators": [against_first_token]}])
def test_neighbours_in_a_batch_change_nothing(options):
    model, sources, targets = Model.of(tiny(*BOTH)), ["кот$", "т", "кок"], ["a", "a<$a", "<$"]
    together = model.decompose(sources, targets, **options)
    for result, source, target in zip(together, sources, targets, strict=True):
        alone = model.decompose(source, target, **options)
        pd.testing.assert_frame_equal(result.to_frame(), alone.to_frame(), atol=1e-5)
        if alone.logits:
            pd.testing.assert_frame_equal(result.logits.to_frame(), alone.logits.to_frame(), atol=1e-5)


def test_contributions_sum_to_the_next_target_token_s_logit(translated):
    _, logits = unpadded(tiny(*BOTH), "tokens", "a<$", source="кот$")
    assert translated.logits.chosen == ("a", "<", "$", "</s>")
    expected = logits[range(4), [PIECES.index(token) for token in translated.logits.chosen]] - logits.mean(1)
    np.testing.assert_allclose(translated.logits.contributions.sum(0), expected, atol=1e-5)
    row = translated.logits.to_frame().query("term == 'source.2' and position == 1").iloc[0]
    table = tiny(*BOTH).params["params"]["decoder"]["token_embedding"]
    unembedding = table[PIECES.index("<")] - table.mean(0)
    term = translated.vectors[-1, translated.terms.index("source.2"), 1]
    assert (row["token"], row["chosen"]) == ("a", "<")
    assert row["contribution"] == pytest.approx(term @ unembedding, abs=1e-5)


def test_which_logit_is_split():
    model, (_, logits) = Model.of(tiny("decoder")), unpadded(tiny("decoder"), "sublayer", "cat")
    predicted = tuple(PIECES[number] for number in logits.argmax(-1))
    assert model.decompose("cat", logits=True).logits.chosen == ("a", "t", "</s>", predicted[-1])
    assert model.decompose("cat", logits="predicted").logits.chosen == predicted
    for token, number in [("b", PIECES.index("b")), ("<s>", 1), (7, 7)]:
        split = model.decompose("cat", logit_of=token).logits
        np.testing.assert_allclose(split.contributions.sum(0), logits[:, number] - logits.mean(1), atol=1e-5)


def test_frames_match_the_arrays(translated):
    frame = translated.to_frame().set_index(["layer", "term", "position", "indicator"])
    assert len(frame) == 2 * 10 * 4 * 4
    expected = translated.indicators["cosine"][1, translated.terms.index("source.3"), 2]
    assert frame.loc[(1, "source.3", 2, "cosine")].tolist() == ["<", expected]
    assert np.isnan(frame.loc[(0, "source.3", 2, "cosine"), "value"])
    assert translated.table("cosine").loc["source.3", (2, "<")] == expected


def test_notebook_display_keeps_text_as_text(translated):
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(dataclasses.replace(translated, text="<script>$x$")._repr_html_())
    assert tags == {"p", "div", "b", "table", "tr", "th", "td", "span"}
    assert "<script>$x$" in "".join(texts)
    assert "<s>" in texts
    assert all(text.count("$") < 2 for text in texts)


def test_a_list_keeps_its_order_and_chunks_change_nothing():
    model, texts = Model.of(tiny("decoder")), ["a longer one", "cat"]
    whole = model.decompose(texts, scheme="tokens", vectors=True)
    limit = budget.Budget(request=Request.of(tiny("decoder").model.config, "tokens"), itemsize=4, gigabytes=7e-5)
    assert limit.plan(16, 2).chunk < 17
    chunked = model.decompose(texts, scheme="tokens", memory_gb=limit.gigabytes)
    assert [result.text for result in whole] == texts
    for one, other in zip(whole, chunked, strict=True):
        pd.testing.assert_frame_equal(one.to_frame(), other.to_frame(), atol=1e-5)


def test_without_a_target_the_decoder_reads_its_own_translation():
    model = Model.of(tiny(*BOTH))
    result = model.decompose("кот", scheme="tokens", vectors=True, logits=True)
    assert result.text == model.translate("кот")
    assert (result.source, result.tokens[0]) == ("кот", "<s>")
    assert result.text.startswith("".join(token for token in result.tokens if len(token) == 1))


def test_float64_and_the_encoder_stack_from_a_folder(tmp_path):
    export_marian(random_run(), tmp_path / "model")
    result = geomjax.load(tmp_path / "model", dtype="float64").decompose("кошка", stack="encoder")
    assert result.terms == ("input", "self_attention", "feed_forward", "bias")
    assert "".join(result.tokens) == "▁кошка</s>"
    assert result.indicators["cosine"].shape[0] == 3
    assert 0 < result.error.max() < 1e-12
    assert not jax.config.jax_enable_x64


def test_a_study_is_loaded_by_its_run(stored_study):
    with pytest.raises(InputError, match="Say which run, or all: numbers-s0, numbers-s1"):
        geomjax.load(stored_study)
    with pytest.raises(InputError, match="no checkpoint at 7"):
        geomjax.load(stored_study, run="numbers-s0", step=7)
    with pytest.raises(InputError, match=r"that is 2 models.*load_runs"):
        geomjax.load(stored_study, run="all")
    params = geomjax.load(stored_study, run="numbers-s0", dtype=np.float64).checkpoint.params
    assert {str(weight.dtype) for weight in jax.tree.leaves(params)} == {"float64"}


def test_a_scheme_that_does_not_sum_is_refused(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Forgetful(Sublayer):
        def split_branch(self, slots, terms, branch):
            return slots.put(branch.kind, branch.output - branch.constant)

    warnings = []
    monkeypatch.setattr("geomjax.experiments.inference.averaging._LOG.warning", warnings.append)
    Model.of(tiny("decoder")).decompose("cat", logits=True)
    assert not warnings
    with pytest.raises(InputError, match="do not sum"):
        Model.of(tiny("decoder")).decompose("cat", scheme=Forgetful())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": ["a", "b" * 60]}, "text 1 has 61 tokens, but the model has 60 positions"),
        ({"text": ""}, "the text is ''"),
        ({"text": ["a", None]}, "text 1 is None"),
        ({"target": "b"}, "only the decoder of an encoder-decoder"),
        ({"stack": "encoder"}, "has no encoder"),
        ({"scheme": "token"}, "no scheme 'token'"),
        ({"logit_of": "ab"}, "not one token, but ['a', 'b']"),
        ({"logit_of": "ü"}, "not one token"),
        ({"logit_of": 99}, "an id from 0 to"),
        ({"indicators": {"cosine": np.dot}}, "two indicators are called cosine"),
        ({"indicators": {"flat": lambda z, e: z.sum()}}, "a number for each term and token"),
        ({"memory_gb": 1e-6, "vectors": True}, "or leave out vectors"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Model.of(tiny("decoder")).decompose(**{"text": "cat"} | arguments)


def test_weights_that_give_nan_are_refused():
    checkpoint = tiny("decoder")
    broken = dataclasses.replace(checkpoint, params=jax.tree.map(lambda x: x * np.nan, checkpoint.params))
    with pytest.raises(InputError, match="not finite"):
        Model.of(broken).decompose("cat", logits=True)


def test_the_memory_estimate_covers_what_the_compiler_allots():
    checkpoint, tokens = tiny(*BOTH), Tokens.pad([[1]], (1, 48))
    request = Request.of(checkpoint.model.config, "tokens")
    lowered = jax.jit(splitting._compute, static_argnums=(0, 1, 2)).lower(
        checkpoint.model, request, 32, checkpoint.params, None, Batch(tokens, tokens), None, None
    )
    allotted = lowered.compile().memory_analysis()
    estimate = budget.Budget(request=request, itemsize=4).needed(48, budget.Chunking(1, 32))
    assert 1 <= estimate / (allotted.temp_size_in_bytes + allotted.output_size_in_bytes) < 6
