import functools

import jax
import numpy as np
import optax
import pytest

from geomjax.models import HeadConfig, Tokens, Transformer, TransformerConfig
from geomjax.models.attention import masked_softmax
from geomjax.recipe import Examples, Recipe
from geomjax.run_mesh import RunMesh
from geomjax.token_loss import total_loss
from geomjax.training import cross_entropy, initial_state, train_step
from tests.tiny_models import TARGETS, batch_for, stack

STACK = stack(layers=1, absolute_positions="sinusoidal", max_positions=8)
MODEL = Transformer(TransformerConfig(decoder=STACK, head=HeadConfig()))
RECIPE = Recipe(steps=30, learning_rate=0.03, warmup_steps=3, dropout=0.1, zero_embedding_id=2)
EXAMPLES = Examples(batch_for(MODEL), Tokens.pad([row[::-1] for row in TARGETS]).ids)


def train(runs, loop, recipe=RECIPE, spoil=None):
    mesh, keys = RunMesh.over(runs, jax.devices()[:1]), jax.vmap(jax.random.key)(np.arange(runs))
    objective = recipe.objective(MODEL.config)
    state, _ = mesh.map(lambda key, *_: (initial_state(objective, key, {}), None), loop=loop)(keys, None, None)
    if spoil is not None:
        state = state._replace(params=jax.tree.map(lambda x: x.at[spoil].set(np.nan), state.params))
    step = mesh.map(lambda state, key, _: train_step(objective, state, EXAMPLES, key, {}), loop=loop)
    losses = []
    for _ in range(recipe.steps):
        state, loss = step(state, keys, None)
        losses.append(loss["loss"])
    return state, np.array(losses)


@pytest.fixture(scope="module")
def alone():
    return train(1, loop=True)


def test_a_run_learns_and_its_pad_embedding_stays_zero(alone):
    state, losses = alone
    assert losses[-1] < losses[0] / 2
    assert not state.params["params"]["decoder"]["token_embedding"][0, 2].any()


@pytest.mark.parametrize("loop", [True, False])
def test_a_run_is_the_same_among_others_even_if_one_diverges(alone, loop):
    state, losses = train(3, loop, spoil=1)
    np.testing.assert_allclose(losses[:, 0], alone[1][:, 0], rtol=1e-4)
    assert not np.allclose(losses[:, 0], losses[:, 2], rtol=1e-2)
    assert state.progress.diverged_at.tolist() == [0, 1, 0]


def test_bfloat16_follows_float32_and_keeps_float32_weights(alone):
    state, losses = train(1, True, Recipe(**vars(RECIPE) | {"dtype": "bfloat16"}))
    np.testing.assert_allclose(losses[:5], alone[1][:5], rtol=0.03)
    assert not np.array_equal(losses, alone[1])
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}


def test_a_frequent_token_keeps_its_whole_gradient_in_bfloat16():
    model = Transformer(TransformerConfig(decoder=STACK, head=HeadConfig(tied=False)))
    examples = Examples(batch_for(model, [[3]] * 2000), np.full((2000, 1), 4))

    @functools.partial(jax.jit, static_argnums=0)
    def first_moment(dtype):
        recipe, key = Recipe(**vars(RECIPE) | {"dtype": dtype, "clip_norm": 1e9}), jax.random.key(0)
        objective = recipe.objective(model.config)
        state, _ = train_step(objective, initial_state(objective, key, {}), examples, key, {})
        return optax.tree.norm(optax.tree.get(state.optimiser, "mu")["params"]["decoder"]["token_embedding"])

    assert float(first_moment("bfloat16")) == pytest.approx(float(first_moment("float32")), rel=0.1)


def test_smoothed_loss_is_optax_s():
    logits, labels = np.random.default_rng(0).normal(size=(2, 3, 7)), np.array([[0, 1, 6], [3, 3, 2]])
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(7)[labels], 0.2))
    np.testing.assert_allclose(cross_entropy(logits, labels, 0.2), expected, rtol=1e-5)


def test_the_rate_warms_up_and_decays():
    linear = Recipe(steps=7, learning_rate=2.0, warmup_steps=4)
    assert [float(linear.rate(step)) for step in range(1, 8)] == [0.5, 1, 1.5, 2, 1.5, 1, 0.5]
    cooldown = Recipe(steps=8, learning_rate=2.0, warmup_steps=2, decay="cooldown")
    assert [float(cooldown.rate(step)) for step in range(1, 9)] == [1, 2, 2, 2, 2, 2, 2, 1]
    assert float(Recipe(steps=7, learning_rate=2.0, warmup_steps=4, decay="inverse_sqrt").rate(16)) == 1


def test_dropout_masks_differ_by_step():
    objective = RECIPE.objective(MODEL.config)
    state = initial_state(objective, jax.random.key(0), {})

    @jax.jit
    def loss_at(step):
        moved = state._replace(progress=state.progress._replace(step=step))
        return train_step(objective, moved, EXAMPLES, jax.random.key(1), {})[1]["loss"]

    assert loss_at(0) == loss_at(0) != loss_at(1)


def test_the_loss_in_chunks_has_optax_s_value_and_gradients():
    draw = np.random.default_rng(0)
    weights, x = (draw.normal(size=shape).astype(np.float32) for shape in ((5, 7), (3, 100, 5)))
    labels = draw.integers(0, 7, (3, 100))
    scored = draw.random((4, 3, 100)) < np.array([0, 0.1, 0.6, 1])[:, None, None]  # From no chunk to three.

    def ours(weights, x, scored, smoothing):
        return 3 * total_loss(lambda weights, x: x @ weights, weights, x, labels, scored, smoothing)

    def theirs(weights, x, scored, smoothing):
        targets = optax.smooth_labels(jax.nn.one_hot(labels, 7), smoothing)
        return 3 * (optax.softmax_cross_entropy(x @ weights, targets) * scored).sum()

    each = [jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (None, None, 0, 0))) for loss in (ours, theirs)]
    found, expected = (one(weights, x, scored, np.float32([0, 0.1, 0.2, 0])) for one in each)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4), found, expected)


def test_masked_softmax_has_the_gradient_of_a_softmax_over_what_is_visible():
    scores, upstream = np.random.default_rng(0).normal(size=(2, 2, 4)).astype(np.float32)
    visible = np.array([[True, False, True, True], [False] * 4])
    scores[:, 1] = np.inf
    found = jax.vjp(lambda x: masked_softmax(x, visible), scores)[1](upstream)[0]
    expected = jax.vjp(jax.nn.softmax, scores[0, visible[0]])[1](upstream[0, visible[0]])[0]
    np.testing.assert_allclose(found[visible], expected, rtol=1e-5)
    assert not found[~visible].any()
