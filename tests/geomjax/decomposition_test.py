import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from geomjax.decomposition import decompose, logit_contributions, whole_terms
from geomjax.errors import InputError
from geomjax.indicators import indicators
from geomjax.models import Batch, Tokens, TransformerConfig
from tests.tiny_models import CONFIGS, SOURCES, TARGETS, batch_for, random_model, stack

TRANSLATOR = "post-norm translator"


def terms_of(model, params, batch, scheme, **options):
    return jax.jit(lambda p, b: decompose(model, p, b, scheme, reduce=whole_terms, **options))(params, batch)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("scheme", ["sublayer", "tokenwise"])
@pytest.mark.parametrize("name", CONFIGS)
def test_terms_sum_to_the_plain_forward_pass(name, scheme, dtype, bound):
    with jax.enable_x64(dtype is np.float64):
        model, params = random_model(name, dtype)
        batch = batch_for(model)
        plain = np.asarray(jax.jit(model.apply)(params, batch).embedding)
        split = jax.device_get(terms_of(model, params, batch, scheme))
    miss = np.linalg.norm(split.values[-1].sum(0) - plain, axis=-1) / np.linalg.norm(plain, axis=-1)
    assert split.values.dtype == dtype
    assert miss[batch.tokens.mask].max() < bound
    assert 0 < split.error.max() < bound


@pytest.mark.parametrize("name", [TRANSLATOR, "parallel decoder"])
@pytest.mark.parametrize(
    ("fine", "coarse", "chunk"),
    [("tokens", "tokenwise", 4), ("components", "sublayer", None), ("heads", "sublayer", 7)],
)
def test_finer_schemes_sum_by_kind_to_the_coarser(name, fine, coarse, chunk):
    model, params = random_model(name)
    batch = batch_for(model)
    parts, whole = terms_of(model, params, batch, fine, chunk=chunk), terms_of(model, params, batch, coarse)
    kinds, real = np.array([term.split(".")[0] for term in parts.names]), batch.tokens.mask
    for number, kind in enumerate(whole.names):
        summed = np.asarray(parts.values)[:, kinds == kind].sum(1)
        np.testing.assert_allclose(summed[:, real], np.asarray(whole.values)[:, number][:, real], atol=2e-5)
    assert 0 < parts.error.max() < 1e-5


def test_a_token_gives_nothing_to_earlier_positions_and_padding_gives_nothing_at_all():
    model, params = random_model(TRANSLATOR)
    split = terms_of(model, params, batch_for(model), "tokens")
    size = dict(zip(split.names, np.abs(split.values[-1]).sum(-1), strict=True))
    assert (size["target.2"][1] > 0).tolist() == [False, False, True, True, True]
    assert (size["source.2"][:, 0] > 0).tolist() == [True, False]


@pytest.mark.parametrize("scheme", ["tokenwise", "tokenwise_fixed_gate"])
def test_the_feed_forward_rule_is_a_finite_difference(scheme):
    """With attention silenced, one pre-norm RMS block turns the embedding x into x + FF(k x)."""
    config = stack(layers=1, norm="rms", norm_placement="before", gated=True, activation="swish")
    with jax.enable_x64():
        model, params = random_model(TransformerConfig(encoder=config), np.float64)
        weights = params["params"]["encoder"]
        weights["blocks"]["self_attention"]["output"]["kernel"][:] = 0
        weights["blocks"]["self_attention"]["output"]["bias"][:] = 0
        target = np.asarray(terms_of(model, params, Batch(Tokens.pad([[5]])), scheme).values)[1, 0, 0, 0]

    def linear(name, x):
        return (
            x @ weights["blocks"]["feed_forward"][name]["kernel"][0]
            + weights["blocks"]["feed_forward"][name]["bias"][0]
        )

    x = weights["token_embedding"][5]
    normed = x * weights["blocks"]["norm_feed_forward"]["gain"][0] / np.sqrt(np.mean(x**2) + 1e-5)

    def feed_forward(y):
        gate = linear("gate", y if scheme == "tokenwise" else normed)
        return linear("down", gate / (1 + np.exp(-gate)) * linear("up", y))

    slope = (feed_forward(normed * (1 + 1e-6)) - feed_forward(normed * (1 - 1e-6))) / 2e-6
    np.testing.assert_allclose(target, x + slope, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_padding_and_neighbours_change_no_term(name):
    model, params = random_model(name)
    alone = terms_of(model, params, batch_for(model, TARGETS[:1], SOURCES[:1]), "tokenwise").values[:, :, 0]

    def left_padded(row):
        ids = np.array([[18, 18, *row], [18] * (len(row) + 2)])  # The second row is padding only.
        return Tokens.from_mask(ids, ids != 18)

    batch = Batch(left_padded(TARGETS[0]), left_padded(SOURCES[0]) if model.config.is_encoder_decoder else None)
    on_left = terms_of(model, params, batch, "tokenwise").values
    on_right = terms_of(model, params, batch_for(model), "tokenwise").values
    assert np.isfinite(on_left).all()
    np.testing.assert_allclose(on_left[:, :, 0, 2:], alone, atol=2e-5)
    np.testing.assert_allclose(on_right[:, :, 0, :3], alone, atol=2e-5)


def test_the_encoder_of_a_translator_is_that_encoder_alone():
    model, params = random_model(TRANSLATOR)
    encoder, _ = random_model(TransformerConfig(encoder=model.config.encoder))
    within = terms_of(model, params, batch_for(model), "sublayer", stack="encoder")
    alone = terms_of(
        encoder, {"params": {"encoder": params["params"]["encoder"]}}, Batch(Tokens.pad(SOURCES)), "sublayer"
    )
    assert within.names == ("input", "self_attention", "feed_forward", "bias")
    np.testing.assert_allclose(within.values, alone.values, atol=1e-6)


@pytest.mark.parametrize("name", ["pre-norm translator", "masked encoder"])
def test_contributions_sum_to_the_logit(name):
    model, params = random_model(name)
    batch = batch_for(model)
    ids = np.full_like(batch.tokens.ids, 7)
    parts = jax.jit(lambda p: logit_contributions(model, p, batch, ids))(params)
    logits = jax.jit(model.apply)(params, batch).logits
    np.testing.assert_allclose(parts.sum(0), logits[..., 7] - logits.mean(-1), atol=1e-5)
    if name == "pre-norm translator":
        first_term = terms_of(model, params, batch, "sublayer").values[-1, 0]
        unembedding = params["params"]["decoder"]["token_embedding"]
        np.testing.assert_allclose(parts[0], 0.5 * first_term @ (unembedding[7] - unembedding.mean(0)), atol=1e-5)


def test_a_scheme_that_loses_something_shows_in_the_error():
    from geomjax.schemes import Sublayer

    @dataclasses.dataclass(frozen=True)
    class Forgetful(Sublayer):
        def split_branch(self, slots, terms, branch):
            return slots.put(branch.kind, branch.output - branch.constant)

    model, params = random_model(TRANSLATOR)
    assert terms_of(model, params, batch_for(model), Forgetful()).error.max() > 0.1


def test_indicators_by_hand():
    z, e = jnp.array([[3.0, 0], [0, 0]]).reshape(2, 1, 1, 2), jnp.array([[[3.0, 4]]])
    found = {name: value.ravel().tolist() for name, value in indicators(z, e).items()}
    assert found["cosine"] == pytest.approx([0.6, np.nan], nan_ok=True)
    assert found["norm_ratio"] == pytest.approx([0.6, 0])
    assert found["importance"] == pytest.approx([0.36, 0])
    assert found["distance"] == pytest.approx([4, 5])


def test_decompose_composes_with_vmap_and_grad():
    with jax.enable_x64():
        (model, params), (_, direction) = (random_model("masked encoder", np.float64, seed) for seed in (0, 1))

        def along(amount):
            moved = jax.tree.map(lambda p, d: p + amount * d, params, direction)
            return jnp.nansum(decompose(model, moved, batch_for(model)).values["cosine"])

        below, above = jax.jit(jax.vmap(along))(jnp.array([-1e-6, 1e-6]))
        assert float(jax.jit(jax.grad(along))(0.0)) == pytest.approx(float(above - below) / 2e-6, rel=1e-6)


def test_mistakes_are_named():
    model, params = random_model("masked encoder")
    with pytest.raises(InputError, match=r"no scheme 'sublayr'.*sublayer"):
        decompose(model, params, batch_for(model), "sublayr")
    with pytest.raises(InputError, match="no decoder"):
        decompose(model, params, batch_for(model), stack="decoder")


def test_every_product_asks_for_full_precision():
    """A CPU gives it anyway, so only the program shows what a GPU or TPU would do."""
    model, params = random_model(TRANSLATOR)
    program = jax.jit(lambda p, b: decompose(model, p, b, "tokenwise")).lower(params, batch_for(model)).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert len(products) > 10
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
