"""Path patching against two plain patches, and gradient estimates against finite differences."""

import functools

import jax
import numpy as np
import pytest

from geomjax import heads, patching
from geomjax.errors import InputError
from geomjax.interventions import Replace, chain, read
from tests.tiny_models import CONFIGS, batch_for, random_model

values_at = jax.jit(read, static_argnums=(0, 3))
scores = jax.jit(heads.scores, static_argnums=0)


def one_prompt(model):
    mine, other = batch_for(model, [[3, 4, 5]], [[7, 8, 9]]), batch_for(model, [[9, 1, 2]], [[2, 5, 3]])
    return heads.Prompts(mine, np.array([2]), np.array([6]), np.array([11])), other


def test_paths_to_cross_attention_are_two_patches_one_after_the_other():
    model, params = random_model("post-norm translator")
    (prompts, other), sites = one_prompt(model), ("heads", "cross_heads")
    ends = patching.Receivers.of("cross_queries", [(2, 1), (3, 0)], model.config)
    senders = np.array([[0, 0, 2], [1, 0, 3], [1, 1, 1], [0, 2, 0], [1, 2, 0]], np.int32)
    assert ends.are_after(senders).tolist() == [True] * 4 + [False]
    found = jax.jit(patching.path_effects, static_argnums=(0, 1))(model, ends, params, senders, prompts, other)

    own, theirs = (
        [np.array(values_at(model, params, x, site))[:, 0] for site in sites] for x in (prompts.batch, other)
    )
    replace, expected = functools.partial(Replace.of, config=model.config), []
    for kind, layer, head in senders:
        outputs = np.copy(own)
        outputs[kind, layer, head] = theirs[kind][layer, head]
        held = chain(*(replace(site, values=values) for site, values in zip(sites, outputs, strict=True)))
        seen = values_at(model, params, prompts.batch, "cross_queries", intervention=held)[:, 0]
        edit = chain(*(replace("cross_queries", values=seen, layers=n, heads=one) for n, one in ends.heads))
        expected.append((scores(model, params, prompts, edit) - scores(model, params, prompts))[0])
    np.testing.assert_allclose(found[0], expected, atol=2e-6)
    assert np.abs(expected[:4]).min() > 1e-5


def test_receivers_that_share_their_keys_are_named_together():
    config = CONFIGS["parallel decoder"]
    assert patching.Receivers.of("keys", [(3, 2), (3, 3)], config).heads == ((3, 1),)
    with pytest.raises(InputError, match="heads 0 to 1 of layer 3 share their keys"):
        patching.Receivers.of("keys", [(3, 1)], config)


def test_an_estimate_is_the_slope_of_the_score_towards_the_other_texts_values():
    """BERT's head has a norm of its own, which the ledger's derivatives would hold fixed."""
    with jax.enable_x64(True):
        model, params = random_model("masked encoder", np.float64)
        prompts, other = one_prompt(model)
        found = jax.jit(patching.patching_estimates, static_argnums=0)(model, params, prompts, other)
        for site, choice in [("heads", {"layers": 2, "heads": 3}), ("neurons", {"layers": 1, "neurons": 17})]:
            own, theirs = (np.array(values_at(model, params, x, site))[:, 0] for x in (prompts.batch, other))
            edits = [Replace.of(site, model.config, own + step * (theirs - own), **choice) for step in (1e-5, -1e-5)]
            slope = np.subtract(*(scores(model, params, prompts, edit)[0] for edit in edits)) / 2e-5
            layer, number = choice.values()
            assert float(found[site][0, layer - 1, number]) == pytest.approx(slope, rel=1e-5)
