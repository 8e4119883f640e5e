"""The backward pass against the forward ledger. tests/parity has every family, and PyTorch's own gradients."""

import dataclasses

import jax
import numpy as np
import pytest

from geomjax.models import ClassifierConfig
from geomjax.models.layers import ACTIVATIONS, slope
from tests.backward import assert_backward_is_forward
from tests.tiny_models import CONFIGS, batch_for, random_model

CLASSIFIER = dataclasses.replace(
    CONFIGS["masked encoder"], head=None, classifier=ClassifierConfig(labels=("a", "b", "c"), hidden="tanh")
)


@pytest.mark.parametrize(
    ("config", "rule"),
    [("post-norm translator", "secant"), ("parallel decoder", "tangent"), (CLASSIFIER, "secant")],
    ids=["translator", "decoder", "classifier"],
)
def test_the_backward_pass_gives_the_forward_terms(config, rule):
    model, params = random_model(config)
    assert_backward_is_forward(model, params, batch_for(model), rule)


@pytest.mark.parametrize("name", ["gelu", "swish", "tanh"])
def test_a_secant_passes_through_the_origin(name):
    activate, x = ACTIVATIONS[name], np.array([-2, 0.5, 1e-6, 0], np.float32)
    slopes = np.asarray(jax.jit(slope, static_argnums=(0, 2))(activate, x, "secant"))
    np.testing.assert_allclose(slopes * x, jax.jit(activate)(x), rtol=1e-5)
    assert slopes[3] == pytest.approx(slopes[2], abs=1e-5)
