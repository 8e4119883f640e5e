"""Classifiers of sentences, pairs and tokens, against transformers."""

import jax
import numpy as np
import pytest
import torch
import transformers

import geomjax
from geomjax.experiments.inference.loop import packed_rows
from geomjax.models import Batch, Transformer
from tests.parity.comparing import batch_of, logits_of
from tests.parity.tiny_models import FAMILIES, build, save

LABELS = {0: "no", 1: "maybe", 2: "yes"}
ROWS = [[5, 9, 11, 7, 30, 8, 12], [6, 2, 41, 2], [17]]  # 2 is the pad token, which a decoder passes over at the end.
SENTENCES = ["bert", "roberta", "xlm-roberta", "distilbert", "gpt2", "gptj", "gpt-neox", "llama", "mistral"]
SENTENCES += ["qwen2", "qwen3", "qwen3-moe", "gemma3"]
HEADS = [(name, "Sequence") for name in SENTENCES]
HEADS += [(name, "Token") for name in ("bert", "roberta", "distilbert", "gpt2", "gpt-neox", "llama", "qwen3")]


def tiny(name, kind, folder):
    family = FAMILIES[name][0].split("For")[0].removesuffix("LMHeadModel").replace("Gemma3", "Gemma3Text")
    pad = {} if "bert" in name else {"pad_token_id": 2}
    reference = build(name, f"{family}For{kind}Classification", id2label=LABELS, **pad)
    return reference, geomjax.load(save(reference, folder))


@pytest.mark.parametrize(("name", "kind"), HEADS)
def test_logits_in_padded_and_packed_rows(name, kind, tmp_path):
    reference, model = tiny(name, kind, tmp_path)
    assert model.labels == ("no", "maybe", "yes")
    theirs = [reference(torch.tensor([row])).logits[0].numpy() for row in ROWS]
    left, (packed,) = batch_of(ROWS, None, "left"), packed_rows(ROWS, (3, 7))
    assert not packed.mask[2].any()
    ours, ours_packed = (np.asarray(logits_of(model, batch)) for batch in (left, Batch(packed)))
    for number, (row, expected) in enumerate(zip(ROWS, theirs, strict=True)):
        each = np.broadcast_to(expected, (len(row), 3))
        np.testing.assert_allclose(ours[number, -len(row) :], each, atol=1e-4, rtol=0)
        np.testing.assert_allclose(ours_packed[packed.sequences == number + 1], each, atol=1e-4, rtol=0)
        if kind == "Sequence":
            np.testing.assert_allclose(ours[number, 0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "kind"), [("bert", "Sequence"), ("roberta", "Sequence"), ("distilbert", "Sequence"), ("gpt2", "Token")]
)
def test_dropout_spreads_the_logits_as_in_transformers(name, kind, tmp_path):
    reference, model = tiny(name, kind, tmp_path)
    for part, module in reference.named_children():
        module.train(part != reference.base_model_prefix)
    torch.manual_seed(0)
    theirs = reference(torch.tensor([ROWS[0][:2]] * 20_000)).logits.reshape(20_000, -1, 3)[:, 0].numpy()
    embedding = np.tile(model.apply(batch_of([ROWS[0][:2]], None)).embedding[:, 0], (20_000, 1))
    training = model.transformer.clone(dropout_rate=0.1)
    ours = training.apply(model.params, embedding, jax.random.key(0), method=Transformer.logits)
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.04)
    without = model.transformer.apply(model.params, embedding, jax.random.key(0), method=Transformer.logits)
    assert np.ptp(without, axis=0).max() < 1e-5


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "Sequence"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "Sequence"),
        ("dslim/bert-base-NER", "Token"),
    ],
)
def test_real_weights_on_a_text_and_a_pair(name, kind, downloaded, record_property):
    reference = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(downloaded(name))
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), geomjax.load(name)
    assert list(model.labels) == list(reference.config.id2label.values())
    errors = []
    for texts in [("Ada Lovelace found London dull.",), ("Where is Oslo?", "Oslo is in Norway.")]:
        theirs, ours = reference(**tokenizer(*texts, return_tensors="pt")).logits[0].numpy(), model.logits(*texts)
        assert ours.shape == theirs.shape
        errors.append(float(abs(ours - theirs).max()))
    record_property("error", max(errors))
    assert max(errors) < 1e-4


def test_a_new_head_starts_from_the_trained_pooler(tmp_path):
    base = build("bert", "BertModel")
    model = geomjax.load(save(base, tmp_path)).with_labels(["no", "yes"])
    assert model.untrained == ("classifier/output",)
    kernel = model.params["params"]["classifier"]["output"]["kernel"]
    expected = base(torch.tensor(ROWS[:1])).pooler_output.numpy() @ kernel
    np.testing.assert_allclose(logits_of(model, batch_of(ROWS[:1], None))[:, 0], expected, atol=1e-5)
