"""`geomjax.train` keeps optax's whole contract: each optimiser does what it does in a plain loop."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import geomjax
from tests.own_task import CONFIG

pytestmark = pytest.mark.slow

SCHEDULE_FREE = optax.contrib.schedule_free_sgd(0.5, b1=0.5)
ALTERNATING, WITH_A_BAD_BATCH = [3, 1, 3, 1, 3, 1], [2, 2, np.nan, 2, 2, 2]


def train(out, optimiser, targets, steps=6):
    def loss(model, params, y, key):
        return 0.5 * (params["extra"]["w"] - y[0]) ** 2, {"w": params["extra"]["w"]}

    return geomjax.train(
        CONFIG,
        lambda task, seed, step: np.float32([targets[step - 1]]),
        loss,
        optimiser=optimiser,
        extra_params=lambda key: {"w": jnp.zeros(())},
        evaluate={"test": np.float32([2])},
        seeds=1,
        steps=steps,
        out=out,
    )


def in_a_plain_loop(optimiser, targets):
    w = jnp.zeros(())
    state = optimiser.init(w)
    for y in targets:
        updates, state = optimiser.update(w - y, state, w, value=0.5 * (w - y) ** 2)
        w += updates
    return w, state


def test_a_schedule_free_optimiser_is_scored_and_saved_at_its_average_and_resumed_where_it_stepped(tmp_path):
    train(tmp_path, SCHEDULE_FREE, ALTERNATING, steps=3)
    runs = train(tmp_path, SCHEDULE_FREE, ALTERNATING)
    stepped, state = in_a_plain_loop(SCHEDULE_FREE, ALTERNATING)
    averaged = float(optax.contrib.schedule_free_eval_params(state, stepped))
    assert (stepped, averaged) == pytest.approx((1.7963, 1.7780), abs=1e-4)
    assert [runs.log["test_w"].iloc[-1], runs.stacked(6)["extra"]["w"].item()] == pytest.approx(
        [averaged] * 2, abs=1e-6
    )


def test_a_batch_that_the_optimiser_skips_is_no_divergence(tmp_path):
    runs = train(tmp_path, optax.apply_if_finite(optax.sgd(0.5), 3), WITH_A_BAD_BATCH)
    assert (runs.diverged, runs.log["test_w"].item()) == ({}, 1.9375)
    assert runs.log["loss"].item() == pytest.approx(np.mean([2 / 4**step for step in range(5)]))


def test_a_run_diverges_once_the_optimiser_gives_up_skipping(tmp_path):
    with pytest.raises(geomjax.errors.InputError, match="diverged before their first checkpoint, by step 4"):
        train(tmp_path, optax.apply_if_finite(optax.sgd(0.5), 1), [2, 2, np.nan, np.nan, 2, 2])


def test_an_optimiser_is_told_the_loss(tmp_path):
    optimiser = optax.chain(optax.sgd(0.5), optax.contrib.reduce_on_plateau(patience=1))
    expected, _ = in_a_plain_loop(optimiser, ALTERNATING)
    assert expected == pytest.approx(1.3274, abs=1e-4)
    assert train(tmp_path, optimiser, ALTERNATING).log["test_w"].item() == pytest.approx(float(expected), abs=1e-6)
