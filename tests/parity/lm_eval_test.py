"""Our class for lm-evaluation-harness, against the harness's own Hugging Face back end."""

import numpy as np
import pytest
import torch
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import geomjax
from benchmarks.lm_harness import arc_easy, evaluate
from geomjax.errors import InputError
from geomjax.experiments.lm_eval import GeomjaxLM
from tests.parity.tiny_models import build

LONG = "The quick brown fox jumps over the lazy dog. " * 14


@pytest.fixture(scope="module")
def folder(downloaded, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded("openai-community/gpt2"))
    build("gpt2", vocab_size=len(tokenizer), n_positions=96).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def both(folder):
    return GeomjaxLM(folder), HFLM(str(folder), device="cpu")


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, one, number) for number, one in enumerate(arguments)])


def test_likelihoods_with_no_context_a_cut_one_and_a_greedy_continuation(both):
    (greedy,) = ask(both[1], "generate_until", ("A cat", {"until": [], "max_gen_toks": 1}))
    pairs = [("A cat ", "sat"), ("A cat", " ran off"), ("", "Hello there"), (LONG, " The end"), ("A cat", greedy)]
    ours, theirs = (np.array(ask(model, "loglikelihood", *pairs)) for model in both)
    assert ours[:, 1].tolist() == [0, 0, 0, 0, 1]
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_whole_texts_longer_than_the_window(both):
    np.testing.assert_allclose(*(ask(model, "loglikelihood_rolling", (LONG,), ("Hi",)) for model in both), rtol=1e-5)


def test_generation_stops_at_a_string_or_a_length(both):
    (free,) = ask(both[1], "generate_until", ("Once upon", {"until": [], "max_gen_toks": 40}))
    stop = free[len(free) // 2 :][:4]
    asked = [("Once upon", {"until": [stop], "max_gen_toks": 40}), (LONG, {"until": ["\n"], "max_gen_toks": 40})]
    ours, theirs = (ask(model, "generate_until", *asked) for model in both)
    assert ours == theirs
    assert ours[0] == free.partition(stop)[0] != free
    with pytest.raises(InputError, match="samples"):
        ask(both[0], "generate_until", ("Once", {"do_sample": True, "temperature": 1.0}))


def test_an_edit_is_scored_as_the_model_with_that_head_cut_out(folder, both):
    model, cut = geomjax.load(folder), HFLM(str(folder), device="cpu")
    with torch.no_grad():
        cut.model.transformer.h[1].attn.c_proj.weight[8:16] = 0
    edited = GeomjaxLM(model, intervention=model.ablation("heads", layers=2, heads=1))
    ours, theirs, unedited = (ask(one, "loglikelihood", ("A cat", " ran off"))[0][0] for one in (edited, cut, both[0]))
    assert abs(ours - theirs) < 1e-4 < abs(ours - unedited)
    with pytest.raises(InputError, match="from 0"):
        GeomjaxLM(model, intervention=model.ablation("heads", positions=-1))


def test_the_harness_gives_the_same_answers_on_arc_easy(both, shared):
    task = arc_easy(shared / "data/choice/arc_easy/ARC-Easy-Dev.jsonl.gz")
    (ours, our_sums), (theirs, their_sums) = (evaluate(model, task, limit=20) for model in both)
    assert ours == theirs
    np.testing.assert_allclose(our_sums, their_sums, atol=1e-3)
