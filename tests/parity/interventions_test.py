"""Patching and attribution, against hooks on transformers' own GPT-2."""

import jax
import numpy as np
import pytest
import torch

from geomjax import heads
from geomjax.checkpoints import load_pretrained
from geomjax.models import Batch
from tests.parity.tiny_models import build, save

IDS, OTHER, ANSWER, VERSUS = np.array([[5, 9, 3, 7, 5]]), np.array([[8, 9, 4, 7, 2]]), 11, 17
PROMPTS = heads.Prompts(Batch.from_ids(IDS), np.array([4]), np.array([ANSWER]), np.array([VERSUS]))
LAYERS, HEADS, WIDTH = 3, 3, 8


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    reference = build("gpt2")
    return reference, load_pretrained(save(reference, tmp_path_factory.mktemp("gpt2")))


def hooked(reference, ids, module, hook):
    with module.register_forward_pre_hook(lambda _, inputs: hook(inputs[0])):
        logits = reference(torch.tensor(ids)).logits[0, -1]
    return float(logits[ANSWER] - logits[VERSUS])


def input_of(reference, ids, module):
    seen = []
    hooked(reference, ids, module, seen.append)
    return seen[0]


def test_patching_each_head(gpt2):
    reference, ours = gpt2
    outputs = heads.head_outputs(ours.model, ours.params, Batch.from_ids(OTHER))
    found = jax.jit(heads.scan_heads, static_argnums=0)(ours.model, ours.params, PROMPTS, outputs)
    expected = np.zeros((LAYERS, HEADS))
    for layer, head in np.ndindex(expected.shape):
        projection, mine = reference.transformer.h[layer].attn.c_proj, torch.arange(HEADS * WIDTH) // WIDTH == head
        theirs = input_of(reference, OTHER, projection)
        expected[layer, head] = hooked(reference, IDS, projection, lambda x, at=mine, new=theirs: new.where(at, x))
    expected -= hooked(reference, IDS, reference.lm_head, lambda _: None)
    assert np.abs(expected).min() > 1e-3
    np.testing.assert_allclose(found[0, 0], expected, atol=1e-4)


def test_each_heads_direct_effect(gpt2):
    reference, ours = gpt2
    norm, unembedding = reference.transformer.ln_f, reference.lm_head.weight
    scale = torch.rsqrt(input_of(reference, IDS, norm)[0, -1].var(correction=0) + norm.eps)
    direction, expected = scale * norm.weight * (unembedding[ANSWER] - unembedding[VERSUS]), []
    for block in reference.transformer.h:
        mixed = input_of(reference, IDS, block.attn.c_proj)[0, -1] - block.attn.c_attn.bias[-HEADS * WIDTH :]
        by_head = torch.einsum("hc,hcd->hd", mixed.view(HEADS, WIDTH), block.attn.c_proj.weight.view(HEADS, WIDTH, -1))
        expected.append((by_head - by_head.mean(-1, keepdim=True)) @ direction)
    found = jax.jit(heads.direct_effects, static_argnums=0)(ours.model, ours.params, PROMPTS)
    np.testing.assert_allclose(found[0, 0], torch.stack(expected), atol=1e-4)
