"""Twenty steps of `geomjax.train` from a loaded model, against transformers with PyTorch's AdamW."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
import torch
import transformers

import geomjax
from geomjax.models import Batch, Tokens
from tests.parity.tiny_models import VOCABULARY, build, save

STEPS, DECAY, TOLERANCE = 20, 0.1, 1e-3


def ours(model, batches, rate, out, **options):
    """The loss of each step. A batch is (Batch, labels)."""

    def loss(transformer, params, given, key):
        (batch, labels), is_step = given
        logits = transformer.apply(params, batch).logits
        value = optax.softmax_cross_entropy_with_integer_labels(logits[:, 0] if labels.ndim == 1 else logits, labels)
        return value.mean(), {f"at_{step}": STEPS * value.mean() * is_step[step] for step in range(STEPS)}

    def data(task, seed, step):
        return batches[step - 1], np.arange(STEPS) == step - 1

    adamw = optax.adamw(rate, weight_decay=DECAY)
    runs = geomjax.train(model, data, loss, optimiser=adamw, seeds=1, steps=STEPS, out=out, **options)
    return runs.log.iloc[-1][[f"at_{step}" for step in range(STEPS)]].to_numpy(float)


def theirs(reference, batches, rate):
    """In evaluation mode, which has no dropout."""
    trained = [weight for weight in reference.parameters() if weight.requires_grad]
    adamw, losses = torch.optim.AdamW(trained, rate, weight_decay=DECAY), []
    for batch, labels in batches:
        with torch.enable_grad():
            logits = reference(**inputs_of(batch)).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), torch.tensor(labels).flatten())
            adamw.zero_grad()
            loss.backward()
        adamw.step()
        losses.append(loss.item())
    return np.array(losses)


def inputs_of(batch):
    read = batch.source or batch.tokens
    inputs = {"input_ids": torch.tensor(read.ids).long(), "attention_mask": torch.tensor(read.mask).long()}
    return inputs | ({"decoder_input_ids": torch.tensor(batch.tokens.ids).long()} if batch.source else {})


def random_batches(model):
    """Four batches, five times over, so that the loss falls."""
    ids, source, labels = np.random.default_rng(0).integers(3, VOCABULARY, size=(3, 4, 6, 7))
    labels = labels[..., 0] % len(model.labels) if model.labels else labels
    has_source = model.transformer.config.is_encoder_decoder
    return [(Batch.from_ids(ids[n], source[n] if has_source else None), labels[n]) for n in range(4)] * 5


def compare(found, expected, record_property):
    record_property("error", float(abs(found - expected).max()))
    np.testing.assert_allclose(found, expected, atol=TOLERANCE, rtol=0)
    assert expected[:4].mean() - expected[-4:].mean() > 20 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("bert", "BertForSequenceClassification"), ("gptj", None), ("marian", None), ("m2m-100", None), ("t5", None)],
)
def test_tiny_models_with_their_tied_and_fixed_weights(name, architecture, tmp_path, record_property):
    reference = build(name, architecture)
    for weight_name, weight in reference.named_parameters():
        weight.requires_grad_(not (name == "marian" and "embed_positions" in weight_name))  # As it is when loaded.
    model = geomjax.load(save(reference, tmp_path / "model"))
    batches = random_batches(model)
    rate = 1e-3 if name == "t5" else 3e-3  # At the higher, PyTorch's own float32 and float64 part by 5e-3 in loss.
    compare(ours(model, batches, rate, tmp_path / "out"), theirs(reference, batches, rate), record_property)
    trained = geomjax.load(tmp_path / "out", run="task-s0").apply(batches[0][0]).logits
    expected = reference(**inputs_of(batches[0][0])).logits
    np.testing.assert_allclose(trained[:, 0] if model.labels else trained, expected, atol=5e-3)


def test_adapters_beside_a_frozen_model(tmp_path, record_property):
    """By peft's formula, y = W x + (alpha / r) B A x, from the same first A."""
    reference = build("llama").requires_grad_(False)
    model = geomjax.load(save(reference, tmp_path / "model"))
    batches, out = random_batches(model), tmp_path / "out"
    found = ours(model, batches, 1e-2, out, adapter_rank=2, adapter_alpha=6, checkpoint_start=True)
    first = geomjax.load(out, run="task-s0", step=0, dtype="bfloat16").params["params"]["decoder"]["blocks"]
    for number, layer in enumerate(reference.model.layers):
        for ours_name, linear in [("query", layer.self_attn.q_proj), ("value", layer.self_attn.v_proj)]:
            linear.a = torch.nn.Parameter(torch.tensor(np.array(first["self_attention"][ours_name]["lora_a"][number])))
            linear.b = torch.nn.Parameter(torch.zeros(2, linear.out_features))
            linear.register_forward_hook(lambda own, given, y: y + 3 * given[0] @ own.a @ own.b)
    compare(found, theirs(reference, batches, 1e-2), record_property)


def test_a_real_model_on_sst2(downloaded, shared, tmp_path, record_property):
    name = downloaded("sentence-transformers/all-MiniLM-L6-v2")
    model = geomjax.load(name).with_labels(["negative", "positive"])
    examples = pd.read_csv(shared / "data/sst2/train.tsv.gz", sep="\t", quoting=3)
    short = examples.loc[examples["sentence"].str.len() < 60].groupby("label").head(16).sample(frac=1, random_state=0)
    rows, labels = model.tokenizer.encode(list(short["sentence"])), short["label"].to_numpy()
    tokens = Tokens.pad(rows)
    batches = [(Batch(jax.tree.map(lambda x, n=n: x[n::4], tokens)), labels[n::4]) for n in range(4)] * 5
    found = ours(model, batches, 3e-5, tmp_path, checkpoint_start=True)

    first = geomjax.load(tmp_path, run="task-s0", step=0)
    assert first.tokenizer.encode(list(short["sentence"])) == rows
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=2)
    reference.classifier.weight.copy_(
        torch.tensor(np.array(first.params["params"]["classifier"]["output"]["kernel"].T))
    )
    compare(found, theirs(reference, batches, 3e-5), record_property)
