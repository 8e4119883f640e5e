"""Attribution by token: for every family against the forward scheme, and with real weights against PyTorch."""

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

import geomjax
from geomjax.checkpoints import load_pretrained
from geomjax.checkpoints.huggingface.families import make_plan
from geomjax.checkpoints.huggingface.files import find_files
from geomjax.checkpoints.huggingface.settings import Settings
from geomjax.checkpoints.huggingface.tokenizer import read_tokenizer
from geomjax.experiments.inference.terms.words import find_words
from tests.backward import assert_backward_is_forward
from tests.parity.comparing import batch_of
from tests.parity.tiny_models import FAMILIES, build, save
from tests.tiny_study import ROOT

GOLDEN = ROOT.parent / "shared/golden/attribution.csv"
HEADS = {"bert": "BertForSequenceClassification", "gpt2": "GPT2ForSequenceClassification"}
# Each family under the default rule, and each kind of feed-forward or head under the other.
CASES = [(name, None, "secant") for name in FAMILIES] + [(name, head, "secant") for name, head in HEADS.items()]
CASES += [(name, None, "tangent") for name in ("marian", "t5-gated", "bert", "gpt2", "qwen3-moe")]


@pytest.mark.parametrize(("name", "head", "rule"), CASES)
def test_the_backward_pass_gives_the_forward_terms(name, head, rule, tmp_path):
    labels = {"num_labels": 3} if head else {}
    checkpoint = load_pretrained(save(build(name, head, **labels), tmp_path))
    sources = [[9, 8, 7], [5, 4, 6, 7, 3]] if checkpoint.model.config.is_encoder_decoder else None
    batch = batch_of([[3, 4, 5, 20, 31, 8, 9], [6, 7]], sources)
    assert_backward_is_forward(checkpoint.model, checkpoint.params, batch, rule)


@pytest.mark.skipif(not GOLDEN.exists(), reason="the reference data in ../shared is absent")
def test_the_reference_values(downloaded, record_property):
    table, errors = pd.read_csv(GOLDEN, keep_default_na=False), []
    for (name, rule, text, target, token, versus), rows in table.groupby(list(table)[:6]):
        model = geomjax.load(downloaded(name))
        found = model.attribute(text, token, versus=versus or None, target=target or None, by="token", rule=rule)
        expected = rows.set_index(rows["side"] + "." + rows["position"].astype(str))["contribution"]
        assert sorted(found.contributions.index) == sorted([*expected.index, "bias"])
        errors += [*abs(found.contributions - expected).dropna(), abs(found.logit - rows["logit"].iloc[0])]
        assert found.contributions.sum() == pytest.approx(found.logit, abs=1e-3)
    record_property("error", float(max(errors)))
    assert len(errors) == len(table) + 3
    assert max(errors) < 1e-3


def test_neurons_against_pytorchs_activations(downloaded):
    name, text = downloaded("distilbert/distilgpt2"), "The Eiffel Tower is in"
    model, reference = geomjax.load(name), transformers.AutoModelForCausalLM.from_pretrained(name)
    found, seen = model.attribute(text, " Paris", versus=" London", by="neuron"), []
    blocks, norm = reference.transformer.h, reference.transformer.ln_f
    for module in [*(block.mlp.c_proj for block in blocks), norm]:
        module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, -1]))
    reference(torch.tensor(model.tokenizer.encode([text])))
    paris, london = (reference.lm_head.weight[model.token_id(word)] for word in (" Paris", " London"))
    direction = (paris - london) * norm.weight * torch.rsqrt(seen.pop().var(correction=0) + norm.eps)
    expected = [
        x * (block.mlp.c_proj.weight @ (direction - direction.mean())) for x, block in zip(seen, blocks, strict=True)
    ]
    neurons = found.to_frame().dropna(subset="neuron").pivot(index="layer", columns="neuron", values="contribution")
    np.testing.assert_allclose(neurons, torch.stack(expected), atol=1e-4)
    assert found.contributions.sum() == pytest.approx(found.logit, abs=1e-3)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small", "dslim/bert-base-NER"])
def test_words_from_each_kind_of_tokenizer(name, downloaded):
    files = find_files(downloaded(name), None)
    settings = Settings(files.json("config.json"))
    tokenizer = read_tokenizer(files, settings.text("model_type"), make_plan(settings, ()).config)
    text = "Überraschend, Zoë's 1234 façades aren't sleeping."
    (ids,) = tokenizer.encode([text])
    words = ["Überraschend", ",", "Zoë's", "1234", "façades", "aren't", "sleeping", "."]
    specials = {"[CLS]", "[SEP]", "</s>"}
    assert [word for word in find_words(tokenizer, ids, text).labels if word not in specials] == words
    if "gpt2" in name:  # As for what a model wrote, where a token may be part of a character.
        (ids,) = tokenizer.encode([f"{text} Привет 猫が"])
        assert find_words(tokenizer, ids, "").labels == [*words, "Привет", "猫", "が"]
