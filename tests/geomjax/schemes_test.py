"""Which term gets what, on one block worked out in NumPy. Terms can sum and still be wrongly divided."""

import jax
import numpy as np
import pytest
import scipy.special

from geomjax.decomposition import decompose, whole_terms
from geomjax.models import Batch, Tokens, TransformerConfig
from tests.tiny_models import random_model, stack

TARGET, SOURCE = [3, 4, 5], [9, 8]
_STACK = stack(layers=1, activation="relu")
MODEL, PARAMS = random_model(TransformerConfig(encoder=_STACK, decoder=_STACK))
BLOCK = jax.tree.map(lambda x: x[0].astype(float), PARAMS["params"]["decoder"]["blocks"])


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def attention(weights, x, memory, visible):
    """What each head writes without biases, and what the biases write."""
    queries, keys = linear(weights["query"], x).reshape(-1, 4, 4), linear(weights["key"], memory).reshape(-1, 4, 4)
    mixing = scipy.special.softmax(np.where(visible, np.einsum("thc,shc->hts", queries, keys) / 2, -np.inf), -1)
    values, output = (memory @ weights["value"]["kernel"]).reshape(-1, 4, 4), weights["output"]["kernel"]
    by_head = np.einsum("hts,shc,hcd->htd", mixing, values, output.reshape(4, 4, -1))
    return by_head, linear(weights["output"], weights["value"]["bias"])


@pytest.fixture(scope="module")
def expected():
    """The terms of the scheme `heads`, and the scale of the last two norms."""
    memory = np.asarray(jax.jit(lambda: MODEL.apply(PARAMS, Tokens.pad([SOURCE]), method="encode").embedding[0])())
    x = PARAMS["params"]["decoder"]["token_embedding"][TARGET].astype(float)
    terms = {"input": x, "bias": 0 * x}
    for kind in ("self_attention", "cross_attention", "feed_forward"):
        weights, norm, x = BLOCK[kind], BLOCK[f"norm_{kind}"], sum(terms.values())
        if kind == "feed_forward":
            terms["feed_forward.1"] = np.maximum(linear(weights["up"], x), 0) @ weights["down"]["kernel"]
            constant = weights["down"]["bias"]
        else:
            seen = (x, np.tri(3, dtype=bool)) if kind == "self_attention" else (memory, True)
            by_head, constant = attention(weights, x, *seen)
            terms |= {f"{kind}.1.{head}": written for head, written in enumerate(by_head)}
        terms["bias"] = terms["bias"] + constant
        x = sum(terms.values())
        terms["bias"] = terms["bias"] - x.mean(-1, keepdims=True)
        terms = {name: z * norm["gain"] / np.sqrt(x.var(-1, keepdims=True) + 1e-5) for name, z in terms.items()}
        terms["bias"] = terms["bias"] + norm["offset"]
    return terms


def found(scheme, params=PARAMS):
    batch = Batch(Tokens.pad([TARGET]), Tokens.pad([SOURCE]))
    split = jax.jit(lambda p: decompose(MODEL, p, batch, scheme, reduce=whole_terms))(params)
    return dict(zip(split.names, np.asarray(split.values)[-1, :, 0], strict=True))


@pytest.mark.parametrize("scheme", ["sublayer", "heads"])
def test_each_term_holds_what_its_branches_wrote(expected, scheme):
    for name, z in found(scheme).items():
        np.testing.assert_allclose(z, sum(part for own, part in expected.items() if own.startswith(name)), atol=1e-5)


def test_the_source_gives_nothing_when_only_the_biases_of_cross_attention_write():
    params = jax.tree.map(np.copy, PARAMS)
    params["params"]["decoder"]["blocks"]["cross_attention"]["value"]["kernel"][:] = 0
    assert np.abs(found("tokenwise", params)["source"]).max() < 1e-5
    assert np.abs(found("tokenwise")["source"]).max() > 0.1
