"""The terms of a mixture of experts, against what transformers' own router and experts compute."""

import jax
import numpy as np
import pytest
import torch

from geomjax.checkpoints import load_pretrained
from geomjax.models.layers import FeedForward
from tests.parity.tiny_models import build, save


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    reference = build("qwen3-moe")
    return reference, load_pretrained(save(reference, tmp_path_factory.mktemp("mixture")))


def test_terms_pass_through_the_tangent_with_the_routing_held_fixed(mixture):
    reference, checkpoint = mixture
    mlp, (x, z) = reference.model.layers[1].mlp, torch.randn(2, 7, 32)
    _, weights, chosen = mlp.gate(x)
    with torch.enable_grad():
        _, expected = torch.autograd.functional.jvp(lambda x: mlp.experts(x, chosen, weights), x, z)

    @jax.jit
    def tangent(blocks, x, z):
        params = jax.tree.map(lambda every: every[1], blocks["feed_forward"])
        branch = FeedForward(checkpoint.model.config.decoder)
        return branch.apply({"params": params}, method=lambda module: module(x, 2).linear(z))

    found = tangent(checkpoint.params["params"]["decoder"]["blocks"], x[None].numpy(), z[None].numpy())
    np.testing.assert_allclose(found[0], expected, rtol=0, atol=1e-4)
