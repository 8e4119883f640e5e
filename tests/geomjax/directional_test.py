"""The invariants of directional decomposition, and its edits against NumPy."""

import functools

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from geomjax.directional import audit, diagonal, measuring
from geomjax.directional.edits import SITES, Edit, Gate
from geomjax.directional.parts import split
from geomjax.errors import InputError
from geomjax.generation import continue_texts
from geomjax.models import Batch, Tokens
from geomjax.models.sites import Intervention, Visit, chain
from tests.tiny_models import batch_for, random_model

MODEL, PARAMS = random_model("parallel decoder")  # Grouped queries, a window, and norms after its branches.
BATCH = batch_for(MODEL)
REAL, DEPTH = BATCH.tokens.mask, 3
close = functools.partial(assert_allclose, atol=2e-5, rtol=1e-4)
vectors = arrays.arrays(np.float32, 5, elements=st.floats(-10, 10, width=32))


class Spy(Intervention):
    def at_values(self, site):
        shift = diagonal.value_shift
        others = site.value - diagonal.self_message(site)
        shifted = {
            name: site.mix(site.weights + site.diagonal * shift(y, site.own_value, 0.0)[..., None])
            for name, y in (("value", site.value), ("exclude_self", others))
        }
        rows = diagonal.without_diagonal(site, renormalise=True).sum(-1)
        own = {"v": site.own_value, "own_output": site.project(site.own_value)}
        return Visit(site.value, {"o": site.value, "A": site.weights, "rows": rows, "x": site.stream} | own | shifted)

    def at_update(self, site):
        return Visit(site.value, {"y": site.value, "r": site.stream, "raw": site.branch.output})


@jax.jit
def _run(intervention):
    return MODEL.apply(PARAMS, BATCH, intervention=chain(intervention, Spy()), method="run")


def run(*steps):
    return jax.device_get(_run(chain(*steps)))


def first_block(key, name, *steps):
    """The first block's input is the same under every edit."""
    return run(*steps).readings[key][name][0]


def edit(site, parallel=0.0, perpendicular=1.0, **options):
    return Edit.of(site, DEPTH, parallel=parallel, perpendicular=perpendicular, **options)


def along(y, r):
    return (y * r).sum(-1, keepdims=True) / np.maximum((r * r).sum(-1, keepdims=True), 1e-6) * r


def self_message():
    return np.einsum("bhtt->bht", first_block("values", "A"))[..., None] * first_block("values", "v")


def norm(x):
    return np.linalg.norm(x, axis=-1)


@hypothesis.given(vectors, vectors, st.sampled_from([-3.0, 0.5, 100.0]))
def test_parts_sum_are_orthogonal_and_ignore_the_scale_of_the_reference(y, r, factor):
    hypothesis.assume(norm(r) > 0.1)
    parts = split(y, r)
    close(parts.parallel + parts.perpendicular, y)
    assert abs(parts.perpendicular @ r) <= 1e-5 * (1 + norm(y)) * norm(r)
    close(split(y, factor * r).parallel, parts.parallel)


def test_a_zero_reference_has_no_parallel_part_and_a_finite_gradient():
    y, zero = jnp.array([1.0, 2.0], jnp.bfloat16), jnp.zeros(2)
    parts = split(y, zero)
    assert parts.parallel.tolist() == [0, 0]
    assert parts.perpendicular.dtype == np.float32
    assert np.isfinite(jax.grad(lambda r: split(y, r).perpendicular.sum())(zero)).all()


@pytest.mark.parametrize("site", SITES)
def test_scales_of_one_change_nothing(site):
    close(run(edit(site, 1, 1)).embedding, run().embedding)
    assert abs(run(edit(site)).embedding - run().embedding)[REAL].max() > 0.01


@pytest.mark.parametrize(("site", "kind"), [("attention", "self_attention"), ("mlp", "feed_forward")])
def test_a_residual_edit_scales_the_parts_of_what_joins_the_stream(site, kind):
    y, r = first_block(kind, "y"), first_block(kind, "r")
    close(first_block(kind, "y", edit(site, 0.5, -2)), 0.5 * along(y, r) - 2 * (y - along(y, r)))


@pytest.mark.parametrize("group", [1, 2, None])
def test_heads_of_a_group_share_one_alpha(group):
    o, v, d = first_block("values", "o"), first_block("values", "v"), self_message()
    found, size = first_block("values", "o", edit("exclude_self", 0.25, 2, heads_per_group=group)), group or 4
    for first in range(0, 4, size):
        c, own, kept, new = (np.concatenate(x.swapaxes(0, 1)[first : first + size], -1) for x in (o - d, v, d, found))
        close(new, kept + 0.25 * along(c, own) + 2 * (c - along(c, own)))


def test_exclude_self_less_full_removal_is_the_self_message():
    full, excluding = (first_block("values", "o", edit(site)) for site in ("value", "exclude_self"))
    close(excluding - full, self_message())
    close(full[:, :, 0], 0)
    close(excluding[:, :, 0], first_block("values", "o")[:, :, 0])


@pytest.mark.parametrize("site", ["attention", "exclude_self"])
def test_removal_is_idempotent(site):
    close(run(edit(site), edit(site)).embedding[REAL], run(edit(site)).embedding[REAL])


@pytest.mark.parametrize("site", ["value", "exclude_self"])
def test_a_shift_of_the_diagonal_reproduces_a_value_edit(site):
    close(first_block("values", site), first_block("values", "o", edit(site)))


def test_a_shift_of_the_diagonal_matches_a_residual_edit_along_the_stream():
    y, x, own = first_block("self_attention", "raw"), first_block("values", "x"), first_block("values", "own_output")
    shifted = y + diagonal.residual_shift(y, x, own, 0.25)[..., None] * own
    close(along(shifted, x)[REAL], 0.25 * along(y, x)[REAL])
    floored = diagonal.residual_shift(jnp.ones(1), jnp.ones(1), jnp.array([[-1e-20], [0.0]]), 0)
    assert_allclose(floored, [1e8, -1e8], rtol=1e-6)


@pytest.mark.parametrize("renormalise", [False, True])
def test_removing_the_diagonal_spares_the_first_token(renormalise):
    o, own_weight = first_block("values", "o"), np.einsum("bhtt->bht", first_block("values", "A"))[..., None]
    found = first_block("values", "o", diagonal.RemoveDiagonal(np.ones(DEPTH, bool), renormalise))
    idle = first_block("values", "o", diagonal.RemoveDiagonal(np.zeros(DEPTH, bool), renormalise))
    assert_array_equal(found[:, :, 0], idle[:, :, 0])  # One compiled program, so that both round alike.
    close(idle, o)
    expected = (o - self_message())[1, :, 1:] / (1 - renormalise * own_weight[1, :, 1:])
    close(found[1, :, 1:], expected)
    close(run().readings["values"]["rows"][:, 1, :, 1:], 1)


def test_only_the_chosen_layers_are_edited_and_scales_do_not_recompile():
    run(edit("attention"))
    compiled = _run._cache_size()
    updates = run(edit("attention", layers=[2])).readings["self_attention"]
    assert (abs(along(updates["y"], updates["r"]))[:, REAL].max((1, 2)) < 1e-5).tolist() == [False, True, False]
    assert _run._cache_size() == compiled


def test_a_gate_sets_the_parallel_scale_of_each_token():
    gate = Gate(np.random.default_rng(0).normal(size=(DEPTH, 12)).astype(np.float32), np.array([0.3, 0, 0], np.float32))
    y, x = first_block("self_attention", "y"), first_block("self_attention", "r")
    removed = 1 / (1 + np.exp(-(x @ gate.weights[0] + 0.3)))
    found = first_block("self_attention", "y", Edit(gate, np.ones(DEPTH), "attention"))
    close(found, y - removed[..., None] * along(y, x))


@pytest.mark.parametrize(("site", "key", "name"), [("mlp", "feed_forward", "y"), ("exclude_self", "values", "o")])
def test_the_control_is_as_long_as_the_edit_in_another_direction(site, key, name):
    steps = [edit(site), *[edit(site, random_key=jax.random.key(seed)) for seed in range(64)]]
    real, *controls = np.array([first_block(key, name, step) for step in steps]) - first_block(key, name)
    close(norm(controls[0]), norm(real))
    # The mean of 64 independent directions is about an eighth as long as each.
    assert 0.08 < np.linalg.norm(np.mean(controls, 0)) / np.linalg.norm(real) < 0.18


def test_edits_hold_during_cached_generation():
    steps = chain(
        edit("exclude_self", -2, heads_per_group=2),
        edit("mlp", random_key=jax.random.key(0)),
        diagonal.RemoveDiagonal(np.array([False, False, True]), renormalise=True),
    )
    prompts = Tokens.from_mask(np.array([[0, 0, 3, 4], [6, 7, 8, 9]]), np.array([[0, 0, 1, 1], [1, 1, 1, 1]]))
    written = np.asarray(continue_texts(MODEL, PARAMS, prompts, 6, steps))
    whole = Tokens.from_mask(np.hstack([prompts.ids, written]), np.hstack([prompts.mask, np.ones_like(written)]))
    predict = jax.jit(lambda steps: MODEL.apply(PARAMS, Batch(whole), intervention=steps).logits.argmax(-1)[:, 3:-1])
    assert_array_equal(written, predict(steps))
    assert (written != predict(None)).any()


def test_measures_match_numpy_and_leave_out_padding_and_wholly_parallel_tokens():
    found = jax.device_get(jax.jit(lambda: measuring.measure_parts(MODEL, PARAMS, BATCH))())
    readings = run().readings
    attention, mlp, values = (readings[key] for key in ("self_attention", "feed_forward", "values"))
    others = values["o"] - np.einsum("lbhtt->lbht", values["A"])[..., None] * values["v"]
    pairs = {
        "attention": (attention["y"], attention["r"]),
        "mlp": (mlp["y"], attention["r"] + attention["y"]),
        "block": (attention["y"] + mlp["y"], attention["r"]),
        "value": (values["o"], values["v"]),
        "exclude_self": (others, values["v"]),
    }
    assert found.keys() == pairs.keys()
    for site, pair in pairs.items():
        y, r = (x[:, 1, ..., 1:, :] for x in pair)
        par = along(y, r)
        expected = [
            norm(par) / norm(y - par),
            (norm(par) / norm(y)) ** 2,
            norm(y) / norm(r),
            (y * r).sum(-1) / norm(r) ** 2,
        ]
        for name, value in zip(measuring.MEASURES, expected, strict=True):
            close(found[site][name][:, 1, 1:], value.mean(1) if value.ndim == 3 else value, rtol=1e-3)
            assert np.isnan(found[site][name][:, ~REAL]).all()
    assert np.isnan(found["value"]["parallel_ratio"][:, :, 0]).all()


@pytest.mark.parametrize(("stack", "length", "crosses"), [("encoder", 4, False), ("decoder", 5, True)])
def test_either_stack_of_a_translator_is_measured(stack, length, crosses):
    model, params = random_model("post-norm translator")
    found = jax.eval_shape(lambda: measuring.measure_parts(model, params, batch_for(model), stack=stack))
    assert ("cross_attention" in found) == crosses
    assert {x.shape for x in jax.tree.leaves(found)} == {(DEPTH, 2, length)}


def test_the_audit_compares_each_block_on_the_unedited_input():
    @jax.jit
    def audited(step):
        unedited = audit.read_unedited(MODEL, PARAMS, BATCH.tokens)
        return audit.audit(MODEL, PARAMS, BATCH.tokens, unedited, step, "self_attention")

    found = jax.device_get(audited(edit("value")))
    for layer in range(DEPTH):
        y, new = (
            run(*steps).readings["self_attention"]["y"][layer] for steps in ([], [edit("value", layers=[layer + 1])])
        )
        expected = norm(new - y) / norm(y), (norm(new - y) / norm(y)) ** 2, norm(new) / norm(y)
        for name, value in zip(audit.AUDIT_MEASURES, expected, strict=True):
            close(found[name][layer], np.where(REAL, value, np.nan))


def test_mistakes_are_named():
    with pytest.raises(InputError, match="no site 'block'"):
        edit("block")
    with pytest.raises(InputError, match="numbered 1 to 3"):
        edit("mlp", layers=[0])
    with pytest.raises(InputError, match="Choose from 1, 2, 4"):
        run(edit("value", heads_per_group=3))
