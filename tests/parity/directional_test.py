"""Directional edits and measures, against the same formulas written around transformers' own layers."""

import importlib

import jax
import numpy as np
import pytest
import torch

from geomjax.checkpoints import load_pretrained
from geomjax.directional.edits import Edit
from geomjax.directional.measuring import measure_parts
from geomjax.experiments.analyses.evaluate.perplexity import score_windows
from geomjax.experiments.analyses.evaluate.windows import Window
from geomjax.generation import continue_texts
from geomjax.models import Batch, Tokens
from tests.parity.comparing import batch_of, stacks_of, transformers_outputs
from tests.parity.tiny_models import VOCABULARY, build, save

IDS = np.random.default_rng(0).integers(3, VOCABULARY, 13).tolist()
SCALES, LAYERS = {"parallel": -0.5, "perpendicular": 1.25}, (1, 3)


def both(name, folder):
    reference = build(name)
    return reference, load_pretrained(save(reference, folder))


def rescaled(y, reference, parallel, perpendicular):
    along = (y * reference).sum(-1, keepdim=True) / reference.square().sum(-1, keepdim=True).clamp(min=1e-6) * reference
    return parallel * along + perpendicular * (y - along)


def edit_values(monkeypatch, model, exclude_self, group, scales=SCALES, layers=LAYERS):
    """For unpadded rows, whose queries are the last of the keys."""
    family = importlib.import_module(type(model).__module__)
    attend = family.eager_attention_forward

    def edited(module, queries, keys, values, *rest, **options):
        mixed_BTHC, weights = attend(module, queries, keys, values, *rest, **options)
        if module.layer_idx + 1 not in layers:
            return mixed_BTHC, weights
        rows, length, heads, width = mixed_BTHC.shape
        own = family.repeat_kv(values, module.num_key_value_groups)[:, :, -length:].transpose(1, 2)
        kept = exclude_self * weights[..., -length:].diagonal(dim1=-2, dim2=-1).transpose(1, 2)[..., None] * own
        shape = rows, length, heads // group, group * width
        return kept + rescaled((mixed_BTHC - kept).reshape(shape), own.reshape(shape), **scales).view_as(kept), weights

    monkeypatch.setattr(family, "eager_attention_forward", edited)


def assert_same_logits(reference, checkpoint, edit, unedited):
    theirs = reference(torch.tensor([IDS])).logits
    ours = jax.jit(checkpoint.model.apply)(checkpoint.params, Batch(Tokens.pad([IDS])), intervention=edit).logits
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert (theirs - unedited).abs().max() > 0.05


@pytest.mark.parametrize(
    ("name", "site", "group"),
    [("llama", "exclude_self", 1), ("gemma3", "exclude_self", 2), ("qwen3", "value", 4)],
)
def test_a_value_edit_of_a_grouped_query_model(tmp_path, monkeypatch, name, site, group):
    reference, checkpoint = both(name, tmp_path)
    assert reference.config.num_key_value_heads < reference.config.num_attention_heads
    unedited = reference(torch.tensor([IDS])).logits
    edit_values(monkeypatch, reference, site == "exclude_self", group)
    assert_same_logits(
        reference, checkpoint, Edit.of(site, 3, **SCALES, layers=LAYERS, heads_per_group=group), unedited
    )


@pytest.mark.parametrize(
    ("name", "site", "opens", "closes"),
    [
        ("llama", "mlp", "post_attention_layernorm", "mlp"),
        ("gemma3", "attention", "input_layernorm", "post_attention_layernorm"),
    ],
)
def test_a_residual_edit_uses_the_stream_before_its_norm(tmp_path, name, site, opens, closes):
    reference, checkpoint = both(name, tmp_path)
    unedited, streams = reference(torch.tensor([IDS])).logits, []
    for block in (reference.model.layers[layer - 1] for layer in LAYERS):
        getattr(block, opens).register_forward_pre_hook(lambda _, inputs: streams.append(inputs[0]))
        getattr(block, closes).register_forward_hook(lambda _, __, y: rescaled(y, streams.pop(), **SCALES))
    assert_same_logits(reference, checkpoint, Edit.of(site, 3, **SCALES, layers=LAYERS), unedited)


def test_loss_and_cached_generation_under_an_exclude_self_edit(tmp_path, monkeypatch):
    reference, checkpoint = both("llama", tmp_path)
    edit_values(monkeypatch, reference, True, 1)
    edit, ids = Edit.of("exclude_self", 3, **SCALES, layers=LAYERS), torch.tensor([IDS])
    scores = score_windows(checkpoint, [Window(IDS, 1, 1, 0, 0)], intervention=edit)
    assert (scores["nll"] / scores["tokens"]).item() == pytest.approx(reference(ids, labels=ids).loss.item(), rel=1e-5)
    theirs = reference.generate(ids, max_new_tokens=10, do_sample=False, eos_token_id=None, use_cache=True)
    ours = continue_texts(checkpoint.model, checkpoint.params, Tokens.pad([IDS]), 10, edit)
    assert ours.tolist() == theirs[:, len(IDS) :].tolist()


@pytest.mark.parametrize("name", ["gpt-neox", "marian"])
def test_the_first_blocks_parts_match_the_hidden_states(tmp_path, name):
    reference, checkpoint = both(name, tmp_path)
    config = checkpoint.model.config
    batch = batch_of([IDS, IDS[:4]], [IDS[5:], IDS[:2]] if config.is_encoder_decoder else None)
    states = transformers_outputs(reference, config, batch)
    for stack in stacks_of(config):
        x, y = torch.tensor(states[stack][0]), torch.tensor(states[stack][1] - states[stack][0])
        expected = rescaled(y, x, 1, 0).norm(dim=-1) / rescaled(y, x, 0, 1).norm(dim=-1)
        measure = jax.jit(measure_parts, static_argnames=("model", "stack"))
        found = np.asarray(
            measure(checkpoint.model, checkpoint.params, batch, stack=stack)["block"]["parallel_ratio"][0]
        )
        np.testing.assert_allclose(found[~np.isnan(found)], expected, atol=1e-4)
