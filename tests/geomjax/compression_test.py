"""Compression and its error, against loops in NumPy that hold weights as the papers do: W[out, in]."""

import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from geomjax.compression import quantising
from geomjax.compression.blocks import blocks_of
from geomjax.compression.errors import block_errors, isotropic_shares, split_error
from geomjax.compression.methods import method_named
from geomjax.compression.weights import check_pattern, compress_weights
from geomjax.errors import InputError
from geomjax.models import HeadConfig, Tokens, TransformerConfig
from geomjax.models.sites import Intervention, Visit
from geomjax.models.trained_under import TRAINED_UNDER
from tests.tiny_models import random_model, stack

CONFIG = TransformerConfig(
    decoder=stack(
        width=8,
        heads=2,
        feed_forward_width=24,
        key_value_heads=1,
        absolute_positions="learned",
        max_positions=9,
        norm="rms",
        norm_placement="before",
        final_norm=True,
        gated=True,
        activation="swish",
    ),
    head=HeadConfig(),
)
ROWS = [[3, 4, 5, 9, 2, 7, 11, 1], [6, 7, 8], [12, 3, 3, 18, 5, 4], [1, 2, 14, 15, 16, 17, 8, 9]]
BATCHES = [Tokens.pad(ROWS[:2]), Tokens.pad(ROWS[2:])]
GROUP = 5  # Leaves a shorter last group in every map.


def prune(w, x, zeros, group):
    w, scores = w.copy(), np.abs(w) * np.linalg.norm(x, axis=0)
    for row in range(len(w)):
        for start in range(0, w.shape[1], group):
            w[row, sorted(range(start, start + group), key=scores[row].__getitem__)[:zeros]] = 0
    return w


def rounded(w, bits=4):
    w, top = w.copy(), 2**bits - 1
    for row in w:
        for start in range(0, len(row), GROUP):
            part = row[start : start + GROUP]
            step = max((part.max() - part.min()) / top, 1e-12)
            zero = np.clip(np.round(-part.min() / step), 0, top)
            part[:] = (np.clip(np.round(part / step) + zero, 0, top) - zero) * step
    return w


def clipped(w, x):
    w = w.copy()
    for row in w:
        for start in range(0, len(row), GROUP):
            part, seen = row[start : start + GROUP], x[:, start : start + GROUP]
            limits = np.abs(part).max() * np.linspace(1, 0.55, 10)
            tried = [rounded(np.clip(part, -limit, limit)[None])[0] for limit in limits]
            part[:] = tried[np.argmin([np.linalg.norm(seen @ (one - part)) for one in tried])]
    return w


def activation_aware(w, x, clip=False):
    scales = [np.abs(x).mean(0) ** g for g in np.linspace(0, 0.95, 20)]
    k = min(scales, key=lambda k: np.linalg.norm(x @ (rounded(w * k) / k - w).T))
    return (clipped(w * k, x / k) if clip else rounded(w * k)) / k


BY_HAND = {
    "wanda50": lambda w, x: prune(w, x, w.shape[1] // 2, w.shape[1]),
    "wanda25": lambda w, x: prune(w, x, w.shape[1] // 4, w.shape[1]),
    "wanda4:8": lambda w, x: prune(w, x, 4, 8),
    "wanda2:4": lambda w, x: prune(w, x, 2, 4),
    "wanda3:4": lambda w, x: prune(w, x, 1, 4),
    "rtn4": lambda w, x: rounded(w),
    "rtn2": lambda w, x: rounded(w, 2),
    "awq4": activation_aware,
    "awq4_clip": functools.partial(activation_aware, clip=True),
}


def block_by_hand(block, x, attention_kept=1):
    """One unpadded sequence through one block: the inputs of its maps, and its three updates."""

    def linear(branch, name, x):
        return x @ block[branch][name]["kernel"] + block[branch][name]["bias"]

    def norm(branch, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * block[f"norm_{branch}"]["gain"]

    first = norm("self_attention", x)
    query, key, value = (linear("self_attention", name, first) for name in ("query", "key", "value"))
    weights = [np.tril(np.exp(head @ key.T / 2)) for head in np.split(query, 2, axis=1)]
    mixed = np.hstack([head / head.sum(1, keepdims=True) @ value for head in weights])
    attention = attention_kept * linear("self_attention", "output", mixed)
    second = norm("feed_forward", x + attention)
    gate = linear("feed_forward", "gate", second)
    hidden = gate / (1 + np.exp(-gate)) * linear("feed_forward", "up", second)
    mlp = linear("feed_forward", "down", hidden)
    return (first, mixed, second, hidden), (attention, mlp, attention + mlp)


def layers_by_hand(params):
    blocks = blocks_of(params)
    return [jax.tree.map(lambda x, n=n: np.array(x[n], float), blocks) for n in range(CONFIG.decoder.layers)]


def embedded(params, row):
    decoder = params["params"]["decoder"]
    return decoder["token_embedding"][row].astype(float) + decoder["position_embedding"][: len(row)]


class HalveAttention(Intervention):
    def at_update(self, site):
        return Visit(site.value / 2 if site.branch.kind == "self_attention" else site.value)

    def intervention(self):
        return self


def trained_under(params, kept):
    return params if kept == 1 else params | {TRAINED_UNDER: {"edit": HalveAttention()}}


@pytest.fixture(scope="module")
def dense():
    return random_model(CONFIG)


@pytest.fixture
def layer():
    """W, and inputs whose features differ in size and are correlated."""
    generator = np.random.default_rng(0)
    x = (generator.normal(size=(50, 24)) + generator.normal(size=(50, 1))) * np.exp(generator.normal(size=24))
    return generator.normal(size=(7, 24)), x


def compressed_map(name, w, x):
    method = method_named(name, GROUP)

    @jax.jit
    def compress(w, x):
        return method.compress(w.T, None if name.startswith("rtn") else method.sums(x, len(x))).T

    return np.asarray(compress(w, x))


@pytest.mark.parametrize("name", BY_HAND)
def test_each_method_matches_its_definition(name, layer):
    assert method_named(name).name == name
    np.testing.assert_allclose(compressed_map(name, *layer), BY_HAND[name](*layer), atol=1e-5)


def test_scaling_lowers_the_output_error_and_clipping_finds_something_to_clip(layer):
    w, x = layer
    plain, scaled, both = (compressed_map(name, w, x) for name in ("rtn4", "awq4", "awq4_clip"))
    assert np.linalg.norm(x @ (scaled - w).T) < np.linalg.norm(x @ (plain - w).T)
    assert not np.allclose(scaled, both, atol=1e-3)


@pytest.mark.parametrize(("name", "group"), [("wanda50", 24), ("wanda4:8", 8), ("wanda2:4", 4)])
def test_masks_are_exactly_half_zero_even_where_scores_tie(name, group, layer):
    for w, x in [layer, (np.ones((7, 24)), np.ones((50, 24))), (layer[0], 0 * layer[1])]:
        assert ((compressed_map(name, w, x) == 0).reshape(7, -1, group).sum(-1) == group // 2).all()


def test_awq_with_exponent_zero_is_round_to_nearest(layer, monkeypatch):
    monkeypatch.setattr(quantising, "EXPONENTS", np.zeros(1))
    np.testing.assert_array_equal(compressed_map("awq4", *layer), compressed_map("rtn4", *layer))


def test_a_silent_input_and_a_group_of_zeros_stay_finite(layer):
    w, x = layer
    w[0, :GROUP], x[:, 7] = 0, 0
    result = compressed_map("awq4_clip", w, x)
    assert np.isfinite(result).all()
    assert not result[0, :GROUP].any()


@pytest.mark.parametrize(("name", "kept"), [("wanda50", 0.5), ("awq4", 1), ("rtn4", 1)])
def test_blocks_are_compressed_in_order_on_real_tokens(name, kept, dense):
    model, params = dense
    before = copy.deepcopy(params)
    on_device = jax.tree.map(jnp.asarray, params)
    found = compress_weights(model, trained_under(on_device, kept), method_named(name, GROUP), BATCHES)
    jax.tree.map(np.testing.assert_array_equal, on_device, before)
    np.testing.assert_array_equal(*(one["params"]["decoder"]["token_embedding"] for one in (found, before)))

    streams = [embedded(params, row) for row in ROWS]
    maps = [("query", "key", "value"), ("output",), ("gate", "up"), ("down",)]
    for block, found_block in zip(layers_by_hand(params), layers_by_hand(found), strict=True):
        inputs = map(np.vstack, zip(*(block_by_hand(block, x, kept)[0] for x in streams), strict=True))
        expected = copy.deepcopy(block)
        for names, x in zip(maps, inputs, strict=True):
            branch = expected["self_attention" if names in maps[:2] else "feed_forward"]
            rows = list(BY_HAND[name](np.vstack([branch[one]["kernel"].T for one in names]), x))
            for one in names:
                branch[one]["kernel"] = np.array([rows.pop(0) for _ in branch[one]["bias"]]).T
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found_block, expected)
        streams = [x + block_by_hand(expected if name == "wanda50" else block, x, kept)[1][2] for x in streams]


@pytest.mark.parametrize("kept", [1, 0.5])
def test_each_block_errs_on_the_dense_input(kept, dense):
    model, params = dense
    rough = compress_weights(model, params, method_named("rtn4", GROUP))
    errors_of = jax.jit(functools.partial(block_errors, model))
    found = np.asarray(errors_of(trained_under(params, kept), trained_under(rough, kept), BATCHES[0]))
    for number, row in enumerate(ROWS[:2]):
        x = embedded(params, row)
        for layer, blocks in enumerate(zip(layers_by_hand(params), layers_by_hand(rough), strict=True)):
            y, y_rough = (np.array(block_by_hand(block, x, kept)[1]) for block in blocks)
            total = np.linalg.norm(y_rough - y, axis=-1) / np.linalg.norm(y, axis=-1)
            alpha = ((y_rough - y) * y).sum(-1) / (y * y).sum(-1)
            expected = np.stack([abs(alpha), np.sqrt(total**2 - alpha**2), total, alpha], -1)
            np.testing.assert_allclose(found[layer, :, number, : len(row)], expected, atol=1e-5)
            x = x + y[2]
    real = BATCHES[0].mask
    assert np.isnan(found[:, :, ~real]).all()
    assert not np.asarray(errors_of(params, params, BATCHES[0]))[:, :, real].any()  # Uncompressed weights: e = 0.


def test_small_updates_are_split_and_zero_ones_are_undefined():
    y = jnp.array([[2e-5, 0.0], [0.0, 0.0]])
    found = split_error(y + jnp.array([-0.6e-5, 0.8e-5]), y)
    np.testing.assert_allclose(found, [[0.3, 0.4, 0.5, -0.3], [np.nan] * 4], rtol=1e-5)


@pytest.mark.parametrize("width", [2, 3, 64])
def test_the_isotropic_control_is_the_mean_of_random_errors(width):
    errors = np.random.default_rng(0).normal(size=(40_000, width))
    cosine = errors[:, 0] / np.linalg.norm(errors, axis=1)
    for part, drawn in {"parallel": abs(cosine), "perpendicular": np.sqrt(1 - cosine**2)}.items():
        assert abs(isotropic_shares(width)[part] - drawn.mean()) < 4 * drawn.std() / 200


@pytest.mark.parametrize("name", ["gptq4", "wanda", "wanda0", "wanda100", "wanda4:4", "wanda0:4", "rtn1", "rtn4_clip"])
def test_unknown_methods_are_refused(name):
    with pytest.raises(InputError, match=f"no compression method '{name}'"):
        method_named(name)


def test_a_pattern_must_tile_the_inputs_and_calibration_is_needed(dense):
    with pytest.raises(InputError, match="groups of 3, but this model has weights with 8 inputs"):
        check_pattern(method_named("wanda1:3"), CONFIG.decoder)
    with pytest.raises(InputError, match="awq4 needs a calibration text"):
        compress_weights(*dense, method_named("awq4"))
