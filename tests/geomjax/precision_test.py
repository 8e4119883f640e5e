"""The precision that a GPU or a TPU would be asked for."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from geomjax.experiments.training.translation.design import marian
from geomjax.experiments.training.translation.settings import TranslationOptions
from geomjax.models import Batch, Tokens, Transformer
from geomjax.training import Objective, initial_state, train_step


def precisions(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return {"HIGHEST, HIGHEST" in line for line in text.splitlines() if "dot_general" in line}


def gradient_of_the_module():
    model = Transformer(marian(TranslationOptions(size="tiny", layers=3), 20)[0])
    tokens = Tokens.pad([[3, 4, 5]])
    params = jax.eval_shape(model.initial_params, jax.random.key(0))
    return jax.grad(lambda params: model.apply(params, Batch(tokens, tokens)).logits.sum()), params


def test_the_module_and_its_gradient_multiply_in_all_bits():
    assert precisions(*gradient_of_the_module()) == {True}


def test_a_precision_that_the_user_chose_is_kept():
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions(*gradient_of_the_module()) == {False}


def test_a_users_own_loss_is_trained_in_all_bits():
    objective = Objective(
        initial=lambda key: jnp.ones((4, 4)),
        loss=lambda weights, batch, key, condition: ((batch @ weights).sum(), {}),
        optimiser=lambda condition: optax.sgd(0.1),
    )
    key = jax.random.key(0)
    state = initial_state(objective, key, {})
    assert precisions(lambda batch: train_step(objective, state, batch, key, {}), np.ones((2, 4), "f")) == {True}
