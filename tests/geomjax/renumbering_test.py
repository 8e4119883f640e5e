"""The renumbering that other tests rest on."""

import functools

import jax
import numpy as np
import pytest

from geomjax.checkpoints import Checkpoint
from geomjax.interventions import AtSite, chain
from tests.experiments.tiny_checkpoints import quick_compiling  # noqa: F401
from tests.renumbering import renumbered
from tests.tiny_models import CONFIGS, MIXTURE, batch_for, random_model

close = functools.partial(np.testing.assert_allclose, atol=1e-4)


def outputs(checkpoint, batch):
    reading = chain(AtSite("neurons"), AtSite("heads"))
    return jax.jit(checkpoint.model.apply)(checkpoint.params, batch, intervention=reading)


@pytest.mark.parametrize("config", [*CONFIGS, pytest.param(MIXTURE, id="experts")])
def test_a_renumbered_model_computes_the_same_with_its_units_in_the_stated_order(config):
    model, params = random_model(config)
    original, batch = Checkpoint(model=model, params=params, tokenizer=None), batch_for(model)
    copy, orders = renumbered(original, 1)
    old, new = outputs(original, batch), outputs(copy, batch)
    close(new.logits, old.logits)
    close(new.embedding, old.embedding[..., orders["stream"]])
    heads, neurons = (orders[model.config.last_stack, kind][1] for kind in ("self_attention", "neurons"))
    close(new.readings["values"][1], old.readings["values"][1][:, heads])
    close(new.readings["neurons"][1], old.readings["neurons"][1][..., neurons])
    assert all((order != np.sort(order)).any() for order in (orders["stream"], neurons))
