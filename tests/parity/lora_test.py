"""Merged adapters against the same adapters run unmerged in PyTorch, by peft's formula: y = W x + (alpha / r) B A x."""

import json

import jax
import numpy as np
import pytest
import safetensors.torch
import torch

import geomjax
from geomjax.checkpoints import load_pretrained
from tests.parity.comparing import batch_of, logits_of
from tests.parity.tiny_models import build, save

IDS = [5, 9, 31, 4, 17, 8]


def attach(model, targets, scale_of):
    """Adds a random adapter to each module whose name ends so. Returns their tensors, under the names of peft."""
    tensors = {}
    for name, module in model.named_modules():
        if not name.endswith(targets):
            continue
        is_embedding, rank = isinstance(module, torch.nn.Embedding), 2 + len(name) % 3
        inputs, outputs = module.weight.shape[:: -1 if isinstance(module, torch.nn.Linear) else 1]
        a, b, scale = 0.1 * torch.randn(rank, inputs), 0.1 * torch.randn(outputs, rank), scale_of(name, rank)

        def add(_, given, output, a=a, b=b, scale=scale, is_embedding=is_embedding):
            return output + scale * (a.T[given[0]] if is_embedding else given[0] @ a.T) @ b.T

        module.register_forward_hook(add)
        names = ("lora_embedding_A", "lora_embedding_B") if is_embedding else ("lora_A.weight", "lora_B.weight")
        tensors |= {f"base_model.model.{name}.{factor}": x for factor, x in zip(names, (a, b), strict=True)}
    return tensors


@pytest.mark.parametrize(
    ("name", "targets", "settings", "scale_of"),
    [
        ("gpt2", ("c_attn", "c_proj", "lm_head"), {}, lambda _, rank: 6 / rank),
        (
            "qwen3",
            ("q_proj", "v_proj", "down_proj", "embed_tokens"),
            {"use_rslora": True, "alpha_pattern": {r"layers\.1\..*_proj": 2, "proj": 99}},
            lambda name, rank: (2 if ".1." in name else 6) / rank**0.5,
        ),
        ("bart", ("k_proj", "out_proj", "fc1"), {"bias": "lora_only"}, lambda _, rank: 6 / rank),
    ],
)
def test_a_merged_adapter_gives_the_logits_of_an_unmerged_one(name, targets, settings, scale_of, tmp_path):
    reference = build(name)
    save(reference, tmp_path / "base")
    inputs = {"input_ids": torch.tensor([IDS])} | ({"decoder_input_ids": torch.tensor([IDS])} if name == "bart" else {})
    before = reference(**inputs).logits
    tensors = attach(reference, targets, scale_of)
    if "bias" in settings:
        bias = reference.model.decoder.layers[1].fc1.bias.normal_()
        tensors["base_model.model.model.decoder.layers.1.fc1.base_layer.bias"] = bias
    (folder := tmp_path / "adapter").mkdir()
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "base_model_name_or_path": "../base", "lora_alpha": 6, "use_dora": False}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))

    expected = reference(**inputs).logits
    assert (expected - before).abs().max() > 0.1
    found = logits_of(load_pretrained(folder), batch_of([IDS], [IDS] if name == "bart" else None))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2-scaled-by-layer", ("c_attn", "c_proj", "wte")),
        ("gpt-neox-serial", ("query_key_value", "1.mlp.dense_h_to_4h")),
        ("gemma3", ("q_proj", "v_proj", "down_proj")),
    ],
)
def test_bfloat16_keeps_a_small_adapter_and_the_gains_of_a_model_released_in_it(name, targets, tmp_path):
    reference = build(name)
    for weight in reference.parameters():
        weight.copy_(weight.to(torch.bfloat16))
    save(reference, tmp_path / "base")
    before = reference(torch.tensor([IDS])).logits
    (folder := tmp_path / "adapter").mkdir()
    tensors = attach(reference, targets, lambda _, rank: 0.1 / rank)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "base_model_name_or_path": "../base", "lora_alpha": 0.1}
    (folder / "adapter_config.json").write_text(json.dumps(settings))

    expected, narrow = reference(torch.tensor([IDS])).logits, geomjax.load(folder, dtype="bfloat16")
    assert (expected - before).abs().max() > 2e-3
    for checkpoint in (narrow.checkpoint, narrow.widened()):
        np.testing.assert_allclose(logits_of(checkpoint, batch_of([IDS], None)), expected, rtol=0, atol=2e-5)
    blocks = narrow.checkpoint.params["params"]["decoder"]["blocks"]
    assert blocks["self_attention"]["value"]["kernel"].dtype == "bfloat16"
    assert not any("lora" in str(path) for path, _ in jax.tree.leaves_with_path(narrow.widened().params))
