import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from geomjax.generation import continue_texts
from geomjax.interventions import Replace
from geomjax.models import Batch, Tokens
from geomjax.models.sites import Intervention, Patch, Visit
from tests.tiny_models import ReadStates, random_model

MODEL, PARAMS = random_model("parallel decoder")
ROWS = [[3, 4, 5, 6, 7, 8], [3, 4, 5, 9, 1]]
WHOLE = Tokens.pad(ROWS)
close = functools.partial(np.testing.assert_allclose, atol=2e-5)


@functools.partial(jax.jit, static_argnames="method")
def call(*arguments, method="run", **options):
    return MODEL.apply(PARAMS, *arguments, method=method, **options)


def test_states_run_from_the_token_embedding_to_the_logits():
    output = call(Batch(WHOLE), intervention=ReadStates())
    states = output.readings["state"]
    close(states[0, 0], PARAMS["params"]["decoder"]["token_embedding"][ROWS[0]])
    close(call(states[-1], method="decode_state"), call(Batch(WHOLE), method="__call__").logits)
    resumed = call(states[1], WHOLE, jnp.array([2, 3]), intervention=ReadStates(), method="resume")
    close(resumed.readings["state"], states[2:])


def test_rows_that_continue_one_prefix_match_the_whole_rows():
    prefix = call(Tokens.pad([ROWS[0][:3]], (1, 5)), method="read_prefix")
    rest = Tokens.pad([row[3:] for row in ROWS])
    continued = call(Batch(rest._replace(positions=rest.positions + 3)), prefix=prefix).state
    close(continued[rest.mask], call(Batch(WHOLE)).state[:, 3:][rest.mask])


def test_a_patch_is_the_same_as_resuming_from_the_patched_stream():
    states = call(Batch(WHOLE), intervention=ReadStates()).readings["state"]
    new = np.random.default_rng(0).normal(size=(2, 12)).astype(np.float32)
    patched = call(Batch(WHOLE), intervention=Patch(1, jnp.array([2, 3]), new)).state
    expected = call(states[1].at[[0, 1], [2, 3]].set(new), WHOLE, jnp.array([2, 3]), method="resume").state
    close(patched, expected)
    assert np.abs(patched - states[-1])[0].max(-1).astype(bool).tolist() == [False] * 2 + [True] * 4


class OnlyOwnMessage(Intervention):
    def at_values(self, site):
        by_value = (site.weights * site.diagonal).sum(-1, keepdims=True) * site.own_value
        return Visit(by_value, jnp.abs(by_value - site.mix(site.weights * site.diagonal)).max())


def test_each_head_is_given_its_own_value_and_diagonal():
    close(call(Batch(WHOLE), intervention=OnlyOwnMessage()).readings["values"], 0)


@pytest.mark.parametrize(
    "intervention",
    [
        OnlyOwnMessage(),
        Patch(2, jnp.array([1, 6]), jnp.ones((2, 12))),
        Replace.of("keys", MODEL.config, np.ones((3, 2, 4)), positions=[1, 6, 7]),
    ],
)
def test_cached_generation_matches_reading_the_whole_text_again(intervention):
    prompts = Tokens.from_mask(np.array([ROWS[0], [0, *ROWS[1]]]), np.array([[1] * 6, [0] + [1] * 5]))
    continued = continue_texts(MODEL, PARAMS, prompts, 5, intervention).tolist()
    texts = Tokens.pad([row + more for row, more in zip(ROWS, continued, strict=True)])
    likeliest = call(Batch(texts), intervention=intervention, method="__call__").logits.argmax(-1)
    assert [likeliest[0, 5:10].tolist(), likeliest[1, 4:9].tolist()] == continued


def test_jit_never_takes_one_class_of_intervention_for_another():
    classes = [type("Own", (Intervention,), {"number": number}) for number in range(200)]
    assert jax.tree.structure(classes[0]()) != jax.tree.structure(classes[1]())
    read = jax.jit(lambda intervention: intervention.number)
    assert [int(read(own())) for own in classes] == list(range(200))
