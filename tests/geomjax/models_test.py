import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from geomjax.models import Batch, Tokens, Transformer, TransformerConfig
from geomjax.models.attention import masked_softmax
from geomjax.models.layers import dropout, dropout_masks, for_each_token
from geomjax.threefry import random_words
from tests.tiny_models import CONFIGS, SOURCES, TARGETS, batch_for, random_model, stack


def test_hidden_keys_weigh_nothing_however_low_the_real_scores():
    scores = jnp.array([[-1e30, -1e30, 5.0], [1.0, 2.0, 3.0]])
    weights = masked_softmax(scores, jnp.array([[True, True, False], [False, False, False]]))
    assert weights.tolist() == [[0.5, 0.5, 0], [0, 0, 0]]


@pytest.mark.parametrize("name", ["post-norm translator", "pre-norm translator"])
def test_packed_sentences_do_not_see_one_another(name):
    def packed(rows):
        columns = [(token, place, number) for number, row in enumerate(rows, 1) for place, token in enumerate(row)]
        return Tokens(*np.array(columns).T[:, None])

    model, params = random_model(name)
    apart, batch = (
        jax.jit(model.apply)(params, batch_for(model)).logits,
        Batch(packed(TARGETS), packed(SOURCES)),
    )
    together = jax.jit(model.apply)(params, batch).logits[0]
    np.testing.assert_allclose(together, apart[batch_for(model).tokens.mask], atol=1e-5)


def test_a_position_beyond_the_table_is_nan_and_not_clamped():
    model, params = random_model("masked encoder")
    assert np.isnan(jax.jit(model.apply)(params, Batch(Tokens.pad([[1] * 65]))).embedding).any()


def test_the_program_does_not_grow_with_depth():
    def lines(layers):
        model, params = random_model(TransformerConfig(decoder=stack(layers=layers)))
        return jax.jit(model.apply).lower(params, batch_for(model)).as_text().count("\n")

    assert lines(4) == lines(24)


def test_dropout_keeps_the_mean_and_ignores_later_rows():
    shapes = (20, 50, 101), (40, 50, 101)
    short, long = (dropout(jnp.ones(one), 0.25, dropout_masks(0.25, jax.random.key(0), one, 2)[1]) for one in shapes)
    assert float((long == 0).mean()) == pytest.approx(0.25, abs=0.005)
    assert float(long.mean()) == pytest.approx(1, abs=0.007)
    np.testing.assert_array_equal(short, long[:20])


@pytest.mark.parametrize("shape", [(), (7,), (3, 5, 9), (4, 6)])
def test_dropout_draws_the_bits_that_jax_would(shape):
    keys = jax.random.split(jax.random.key(5), 3)
    expected = [[jax.random.bits(jax.random.fold_in(key, n), shape, jnp.uint32) for n in range(2)] for key in keys]
    np.testing.assert_array_equal(jax.vmap(lambda key: random_words(key, 2, shape))(keys), expected)
    np.testing.assert_array_equal(random_words(jax.random.key_data(keys[0]), 1, shape), expected[0][:1])


def test_a_broadcast_bias_has_the_derivatives_of_a_plain_one():
    bias, x = jax.random.normal(jax.random.key(0), (5,)), jax.random.normal(jax.random.key(1), (2, 3, 5))
    ours, plain = (lambda b: jnp.sin(x * for_each_token(b, x.shape)).sum()), (lambda b: jnp.sin(x * b).sum())
    for derivative in (jax.jacfwd, jax.grad, jax.hessian):
        np.testing.assert_allclose(derivative(ours)(bias), derivative(plain)(bias), atol=1e-5)


def test_dropout_masks_differ_by_run_layer_and_branch():
    """Each branch adds its own power of two, so the output spells out which of them survived."""
    config = TransformerConfig(decoder=stack(layers=3, width=64, norm_placement="before"))
    params = jax.tree.map(np.zeros_like, random_model(config)[1])
    blocks = params["params"]["decoder"]["blocks"]
    blocks["self_attention"]["output"]["bias"] += np.array([[1], [2], [4]]) / 2
    blocks["feed_forward"]["down"]["bias"] += np.array([[8], [16], [32]]) / 2

    def run(key):
        return Transformer(config, 0.5).apply(params, Batch(Tokens.pad([[1] * 16])), dropout_key=key).embedding

    survived = np.asarray(jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 2))).astype(int)
    masks = np.array([(run.ravel() >> bit) & 1 for run in survived for bit in range(6)])
    assert np.abs(np.corrcoef(masks) - np.eye(12)).max() < 0.15


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_survives_json(name):
    assert TransformerConfig.from_dict(json.loads(json.dumps(dataclasses.asdict(CONFIGS[name])))) == CONFIGS[name]
