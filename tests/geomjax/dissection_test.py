"""The mathematics of the encoder experiments, against direct computations."""

import jax
import numpy as np
import pytest

from geomjax.anisotropy import bias_rank_bound, ranks
from geomjax.decomposition import decompose, whole_terms
from geomjax.linearity import Regression, WatchingFeedForward
from geomjax.models import Batch, Tokens, TransformerConfig
from geomjax.probes import Inputs, nearest_neighbours, subsets
from tests.tiny_models import random_model, stack


def watched(config, ids):
    model, params = random_model(TransformerConfig(encoder=config))

    def run(params):
        return decompose(model, params, Batch(Tokens.pad(ids)), WatchingFeedForward(), reduce=whole_terms)

    return params["params"]["encoder"]["blocks"], jax.device_get(jax.jit(run)(params))


@pytest.mark.parametrize("placement", ["after", "before", "both"])
def test_the_watched_slots_hold_each_feed_forward_input_and_output(placement):
    blocks, split = watched(stack(norm_placement=placement, final_norm=placement != "after"), [[3, 4, 5, 6]])
    up, down = blocks["feed_forward"]["up"], blocks["feed_forward"]["down"]
    for block, (x, y) in enumerate(split.values[1:, -2:, 0]):
        hidden = np.maximum(x @ up["kernel"][block] + up["bias"][block], 0)
        np.testing.assert_allclose(y, hidden @ down["kernel"][block] + down["bias"][block], atol=1e-5)
    np.testing.assert_allclose(split.values[-1, :4].sum(0), split.embedding, atol=1e-5)


@pytest.mark.parametrize("embedding_norm", [True, False])
def test_the_bias_term_of_random_weights_reaches_its_bound_exactly(embedding_norm):
    config = stack(width=24, layers=2, embedding_norm=embedding_norm)
    _, split = watched(config, np.random.default_rng(0).integers(19, size=(30, 4)).tolist())
    for layer, bias in enumerate(split.values[:, 3].reshape(3, -1, 24).astype(float)):
        assert ranks(bias.T @ bias)[0] == bias_rank_bound(config, layer)


def test_regression_is_least_squares_on_standardised_data_even_after_a_norm():
    generator = np.random.default_rng(0)
    x = generator.normal(size=(400, 6))
    x = (x - x.mean(1, keepdims=True)) * [1, 2, 30, 1, 1, 0.1] + 5  # One dimension short, as after a LayerNorm.
    y = (np.tanh(x - 5) @ generator.normal(size=(6, 6))) * [1, 1, 100, 1, 1, 1] + 3
    regression = Regression(6)
    regression.add(x[:100].astype(np.float32), y[:100])
    regression.add(x[100:300].astype(np.float32), y[100:300])
    fit = regression.fit()

    design, standard = np.c_[x, np.ones(400)], (y - y[:300].mean(0)) / y[:300].std(0)
    residuals = standard - design @ np.linalg.lstsq(design[:300], standard[:300])[0]
    assert fit.r2 == pytest.approx(1 - np.mean(residuals[:300] ** 2), abs=1e-6)
    explained, total = fit.squares(x[300:], y[300:])
    expected = 1 - np.sum(residuals[300:] ** 2) / np.sum(standard[300:] ** 2)
    assert explained.sum() / total.sum() == pytest.approx(expected, abs=1e-6)


def test_there_are_15_subsets_and_the_last_is_the_whole():
    assert len(np.unique(subsets(4), axis=0)) == 15
    assert subsets(4).sum(1).tolist() == [1] * 4 + [2] * 6 + [3] * 4 + [4]


@pytest.mark.parametrize(("voters", "expected"), [(1, 0), (2, 0), (3, 1), (9, 0)])
def test_neighbours_vote_within_a_group_and_the_nearer_wins_a_tie(voters, expected):
    angles = np.array([0.1, 0.2, 0.3, 0.4, 0.0])
    points = np.stack([np.cos(angles), np.sin(angles)], -1) * np.array([9, 1, 1, 1, 1])[:, None]
    train, query = Inputs(points[:, None], np.array([0, 0, 0, 0, 1])), Inputs(points[4:, None], np.array([0]))
    assert nearest_neighbours(train, np.array([[0, 1, 1, 0, 2]]), query, [voters]).item() == expected
