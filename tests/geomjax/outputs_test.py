"""Terms as auxiliary outputs: `apply(params, batch, scheme=...)`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from geomjax.decomposition import whole_terms
from geomjax.errors import InputError
from geomjax.models import Intervention, Visit
from tests.tiny_models import batch_for, random_model

TRANSLATOR = "pre-norm translator"


class HalveAndRead(Intervention):
    """Halves what each feed-forward branch adds, and reads that."""

    def at_update(self, site):
        return Visit(site.value / 2, site.value / 2) if site.branch.kind == "feed_forward" else Visit(site.value)


def applied(model, params, **options):
    return jax.device_get(jax.jit(functools.partial(model.apply, **options))(params, batch_for(model)))


@pytest.mark.parametrize("chunk", [None, 4])
def test_logits_readings_and_terms_are_those_of_the_plain_pass(chunk):
    model, params = random_model(TRANSLATOR)
    plain, real = applied(model, params, intervention=HalveAndRead()), batch_for(model).tokens.mask
    out = applied(model, params, intervention=HalveAndRead(), scheme="sublayer", reduce=whole_terms, chunk=chunk)
    assert plain.decomposition is None
    assert list(out.readings) == ["feed_forward"]
    assert out.decomposition.names[-2:] == ("bias", "intervention")
    np.testing.assert_allclose(out.logits, plain.logits, atol=1e-5)
    np.testing.assert_allclose(out.readings["feed_forward"], plain.readings["feed_forward"], atol=1e-5)
    np.testing.assert_allclose(out.decomposition.values[-1].sum(0)[real], plain.embedding[real], atol=1e-5)
    # Before the final norm, the edit's term is what the halving took away.
    np.testing.assert_allclose(
        out.decomposition.values[1, -1][real], -plain.readings["feed_forward"][0][real], atol=1e-5
    )


def test_the_terms_of_several_schemes_cost_no_second_pass():
    model, params = random_model(TRANSLATOR)

    def softmaxes(**options):
        program = jax.make_jaxpr(functools.partial(model.apply, **options))(params, batch_for(model))
        return str(program).count("reduce_max")

    assert softmaxes(scheme=("sublayer", "heads"), intervention=HalveAndRead()) == softmaxes() > 0
    coarse, fine = applied(model, params, scheme=("sublayer", "heads")).decomposition
    assert (coarse.names[1], fine.names[1]) == ("self_attention", "self_attention.1.0")
    assert max(coarse.error.max(), fine.error.max()) < 1e-5


def test_the_encoder_of_a_translator_has_terms_and_no_logits():
    model, params = random_model(TRANSLATOR)
    out = jax.eval_shape(functools.partial(model.apply, scheme="sublayer", stack="encoder"), params, batch_for(model))
    assert out.logits is None
    assert out.decomposition.error.shape[1:] == out.embedding.shape[:2] == batch_for(model).source.ids.shape


@pytest.mark.parametrize("scheme", ["sublayer", "tokenwise"])
def test_the_gradient_of_a_penalised_loss_over_seeds_is_a_finite_difference(scheme):
    with jax.enable_x64():
        models = [random_model("parallel decoder", np.float64, seed) for seed in range(3)]
        model, direction = models.pop()
        seeds, batch = jax.tree.map(lambda *x: np.stack(x), *(params for _, params in models)), batch_for(model)

        def losses(params):
            out = model.apply(params, batch, scheme=scheme)
            fit = optax.softmax_cross_entropy_with_integer_labels(out.logits, batch.tokens.ids)
            penalty = out.decomposition.values["norm_ratio"][-1, -2] ** 2
            return jnp.stack([fit.sum(where=batch.tokens.mask), penalty.sum(where=batch.tokens.mask)])

        jacobian = jax.device_get(jax.jit(jax.vmap(jax.jacrev(losses)))(seeds))
        each = jax.jit(jax.vmap(losses))
        below, above = (each(jax.tree.map(lambda p, d, h=h: p + h * d, seeds, direction)) for h in (-1e-6, 1e-6))
        slopes = np.asarray(above - below) / 2e-6
    along = jax.tree.map(lambda rows, d: (rows * d).reshape(2, 2, -1).sum(-1), jacobian, direction)
    assert np.abs(slopes).min() > 1e-3
    np.testing.assert_allclose(sum(jax.tree.leaves(along)), slopes, rtol=1e-6)


def test_it_gives_terms_inside_another_flax_module():
    model, _ = random_model("parallel decoder")

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, batch):
            return type(model)(model.config)(batch, scheme="sublayer").decomposition

    split, _ = jax.eval_shape(Outer().init_with_output, jax.random.key(0), batch_for(model))
    assert split.names == ("input", "self_attention", "feed_forward", "bias")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "sublayer", "dropout_key": jax.random.key(0)}, "without dropout_key"),
        ({"scheme": ("sublayer", "heads"), "chunk": 2}, "terms of one scheme"),
        ({"stack": "encoder"}, "no encoder"),
    ],
)
def test_mistakes_are_named(options, message):
    model, params = random_model("parallel decoder")
    with pytest.raises(InputError, match=message):
        model.apply(params, batch_for(model), **options)
