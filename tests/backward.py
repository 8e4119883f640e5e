"""The forward scheme that attribution by token must agree with, and the comparison of the two."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from geomjax.attribution import Asked, by_token
from geomjax.decomposition import decompose, logit_contributions, whole_terms
from geomjax.schemes import PerToken

SCHEMES = {"secant": "tokens_secant", "tangent": "tokens"}


def through_encoder(rule, encoder_terms):
    """`tokens`, but each source term is what the encoder's own `tokens` scheme gave for that token."""

    @dataclasses.dataclass(frozen=True)
    class Through(PerToken):
        def _split_source(self, slots, branch):
            return slots.put_each(slots.layout.length, jax.vmap(branch.linear_in_source)(encoder_terms))

    Through.rule = rule
    return Through()


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0})
def _both_ways(model, rule, params, batch, ids):
    scheme, (rows, length) = SCHEMES[rule], ids.shape
    if batch.source:
        encoded = decompose(model, params, batch, scheme, reduce=whole_terms, stack="encoder")
        scheme = through_encoder(rule, encoded.values[-1])
    forward = logit_contributions(model, params, batch, ids, scheme)
    classifier = model.config.classifier
    columns = classifier.read_at(batch.tokens) if classifier else jnp.tile(jnp.arange(length), (rows, 1))
    logits, parts = by_token(model, params, batch, Asked(columns, ids, batch.tokens.mask.sum(-1)), rule, chunk=2)
    backward = jnp.concatenate(
        [parts["target"], *([parts["source"]] if batch.source else []), parts["bias"][..., None]], -1
    )
    whole = model.apply(params, batch).logits
    whole = jnp.take_along_axis(whole, ids[..., None], -1)[..., 0] - whole.mean(-1)
    return jnp.moveaxis(forward, 0, -1), backward, logits, whole


def assert_backward_is_forward(model, params, batch, rule):
    """At every real position of rows that are padded on the right, in float64. Returns the contributions."""
    ids = np.random.default_rng(0).integers(0, 3, batch.tokens.ids.shape)
    with jax.enable_x64():
        found = _both_ways(model, rule, jax.tree.map(lambda x: np.asarray(x, np.float64), params), batch, ids)
    forward, backward, logits, whole = (np.asarray(x)[batch.tokens.mask] for x in found)
    assert abs(backward[:, :-1]).max() > 1e-3
    np.testing.assert_allclose(backward, forward, atol=1e-9, rtol=0)
    np.testing.assert_allclose(backward.sum(-1), whole, atol=1e-9, rtol=0)
    np.testing.assert_allclose(logits, whole, atol=1e-9, rtol=0)
    return backward
