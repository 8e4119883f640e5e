import jax
import numpy as np
import optax
import pytest

from geomjax.directional.suppression import split_off_edit, with_gate
from geomjax.models import HeadConfig, Tokens, Transformer, TransformerConfig
from geomjax.models.sites import Intervention, Visit
from geomjax.recipe import Examples, Recipe
from geomjax.training import initial_state, train_step
from tests.tiny_models import TARGETS, batch_for, stack

STACK = stack(layers=2, norm_placement="before", final_norm=True)
MODEL = Transformer(TransformerConfig(decoder=STACK, head=HeadConfig()))
EXAMPLES = Examples(batch_for(MODEL), Tokens.pad([row[::-1] for row in TARGETS]).ids)
KEY = jax.random.key(0)


def along(y, r):
    return (y * r).sum(-1, keepdims=True) / (r * r).sum(-1, keepdims=True) * r


class ByHand(Intervention):
    """The method's formulas, without the package's edits. Each share is how much is removed."""

    residual: float
    value: float
    gate: dict | None = None

    def at_values(self, site):
        return Visit(site.value - self.value * along(site.value, site.own_value))

    def at_update(self, site):
        if site.branch.kind != "self_attention":
            return Visit(site.value)
        removed = self.residual
        if self.gate:
            weights, bias = (self.gate[name][site.layer - 1] for name in ("weights", "bias"))
            removed = jax.nn.sigmoid(site.stream @ weights + bias)[..., None]
        return Visit(site.value - removed * along(site.value, site.stream))


@pytest.fixture(scope="module")
def params():
    return jax.jit(MODEL.initial_params)(KEY)


@pytest.mark.parametrize("variant", ["residual", "value", "gated"])
def test_a_step_follows_the_gradient_of_the_suppressed_model_through_its_reference(params, variant):
    recipe = Recipe(steps=9, learning_rate=0.1, warmup_steps=1, clip_norm=1e9, label_smoothing=0, suppression=variant)
    weights = with_gate(params, variant, STACK)
    if variant == "gated":
        weights["gate"] = jax.tree.map(
            lambda x: np.random.default_rng(0).normal(size=x.shape).astype("f"), weights["gate"]
        )

    def loss_of(weights):
        by_hand = ByHand(variant == "residual", variant == "value", weights.get("gate"))
        logits = MODEL.apply({"params": weights["params"]}, EXAMPLES.batch, intervention=by_hand).logits
        return optax.softmax_cross_entropy_with_integer_labels(logits, EXAMPLES.labels).mean(
            where=EXAMPLES.batch.tokens.mask
        )

    @jax.jit
    def step(weights):
        objective = recipe.objective(MODEL.config)
        state = initial_state(objective, KEY, {})._replace(params=weights)
        state, scalars = train_step(objective, state, EXAMPLES, KEY, {})
        return scalars["loss"], jax.tree.map(lambda mean: mean / (1 - 0.9), optax.tree.get(state.optimiser, "mu"))

    found, expected = step(weights), jax.jit(jax.value_and_grad(loss_of))(weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-4), found, expected)


def test_a_gate_starts_half_open_and_none_has_no_edit(params):
    own, edit = split_off_edit(with_gate(params, "gated", STACK), "gated", STACK)
    assert own["params"] is params["params"]
    assert not any(np.any(array) for array in edit.parallel)
    assert split_off_edit(params, "none", STACK)[1] is None


def test_the_cosine_schedule_is_optax_s():
    recipe = Recipe(steps=20, learning_rate=2.0, warmup_steps=4, decay="cosine")
    expected = optax.warmup_cosine_decay_schedule(0, 2.0, 4, 20, end_value=0.2)
    steps = np.arange(1, 21)
    np.testing.assert_allclose(recipe.rate(steps), expected(steps), rtol=1e-5)
