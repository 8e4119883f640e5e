"""A suppressed run's weights carry their edit through every documented way of running them."""

import pathlib

import jax
import numpy as np
import pytest

import geomjax
from geomjax.checkpoints import Checkpoint
from geomjax.decomposition import decompose
from geomjax.directional import Edit
from geomjax.interventions import chain
from geomjax.models import Batch, Tokens, Transformer

STUDY = pathlib.Path(__file__).parents[1] / "fixtures/suppression_v1"
TEXT = "one two three"


@pytest.fixture(scope="module")
def model():
    """Gated, since removing a share twice differs from removing it once."""
    return geomjax.load(STUDY, run="gated-s0")


@pytest.fixture(scope="module")
def batch(model):
    return Batch(Tokens.pad(model.checkpoint.tokenizer.encode([TEXT])))


def logits(model, params, batch, intervention=None):
    return jax.jit(model.apply)(params, batch, intervention=intervention).logits


def test_the_edit_is_applied_once_whether_or_not_it_is_passed(model, batch):
    run = model.checkpoint
    bare, halved = {"params": run.params["params"]}, Edit.of("mlp", run.model.config.stack().layers, parallel=0.5)
    expected = logits(run.model, bare, batch, run.intervention)
    assert np.abs(expected - logits(run.model, bare, batch)).max() > 0.01
    for intervention in (None, run.intervention):
        np.testing.assert_allclose(
            logits(Transformer(run.model.config), run.params, batch, intervention), expected, atol=1e-5
        )
    edited = logits(run.model, bare, batch, chain(run.intervention, halved))
    np.testing.assert_allclose(logits(run.model, run.params, batch, halved), edited, atol=1e-5)


def test_the_pure_function_decomposes_the_model_that_was_trained(model, batch):
    split, expected = decompose(model.checkpoint.model, model.checkpoint.params, batch), model.decompose(TEXT)
    assert split.names == tuple(expected.terms)
    np.testing.assert_allclose(split.embedding, model.apply(batch).embedding, atol=1e-5)
    assert split.error.max() < 1e-5


def test_a_checkpoint_made_of_its_parts_keeps_the_edit(model):
    run = model.checkpoint
    rebuilt = Checkpoint(model=run.model, params=run.params, tokenizer=run.tokenizer)
    jax.tree.map(np.testing.assert_array_equal, rebuilt.intervention, run.intervention)
