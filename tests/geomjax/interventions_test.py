"""Ready-made interventions against edits of the weights, and the terms under them."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from geomjax import Model, heads
from geomjax.decomposition import decompose, logit_contributions, whole_terms
from geomjax.directional import Edit
from geomjax.errors import InputError
from geomjax.interventions import SITES, Replace, chain, read
from geomjax.models import Batch, Rotary, Tokens, TransformerConfig, attention
from tests.experiments.tiny_language_model import CHECKPOINT
from tests.tiny_models import CONFIGS, MIXTURE, batch_for, random_model, stack

TRANSLATOR, DECODER = "post-norm translator", "parallel decoder"
ROTARY = TransformerConfig(
    decoder=stack(norm="rms", norm_placement="before", rotary=Rotary(frequencies=(1.0, 0.1)), key_value_heads=2)
)
SCHEMES = ["sublayer", "components", "heads", "tokenwise", "tokens"]
close = functools.partial(np.testing.assert_allclose, atol=2e-5, rtol=0)


@functools.partial(jax.jit, static_argnums=0)
def embed(model, params, batch, intervention=None):
    return model.apply(params, batch, intervention=intervention).embedding


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def split(model, scheme, chunk, params, batch, intervention):
    return decompose(model, params, batch, scheme, reduce=whole_terms, chunk=chunk, intervention=intervention)


values_at = jax.jit(read, static_argnums=(0, 3))


@pytest.mark.parametrize(
    ("site", "stack", "branch"),
    [
        ("heads", "decoder", "self_attention"),
        ("weights", "encoder", "self_attention"),
        ("cross_heads", "decoder", "cross_attention"),
        ("cross_weights", "decoder", "cross_attention"),
    ],
)
def test_ablating_a_head_is_zeroing_its_rows_of_the_output_projection(site, stack, branch):
    model, params = random_model(TRANSLATOR)
    batch, cut = batch_for(model), jax.tree.map(np.copy, params)
    cut["params"][stack]["blocks"][branch]["output"]["kernel"][1, 8:12] = 0
    ablated = embed(model, params, batch, Replace.of(site, model.config, layers=2, heads=2, stack=stack))
    real = batch.tokens.mask
    close(ablated[real], embed(model, cut, batch)[real])
    assert np.abs(ablated - embed(model, params, batch))[real].max() > 1e-3


@pytest.mark.parametrize(
    ("name", "site", "weights"),
    [
        (DECODER, "values", "self_attention/value"),
        (TRANSLATOR, "cross_queries", "cross_attention/query"),
        (TRANSLATOR, "cross_keys", "cross_attention/key"),
        (ROTARY, "keys", "self_attention/key"),
    ],
    ids=lambda one: one if isinstance(one, str) else "rotary",
)
def test_a_constant_at_a_projection_is_a_bias_without_a_kernel(name, site, weights):
    model, params = random_model(name)
    batch, cut, (branch, part) = batch_for(model), jax.tree.map(np.copy, params), weights.split("/")
    linear = cut["params"]["decoder"]["blocks"][branch][part]
    linear["kernel"][1, :, 4:8] = 0
    edit = Replace.of(site, model.config, linear["bias"].reshape(3, -1, 4), layers=2, heads=1)
    edited, real = embed(model, params, batch, edit), batch.tokens.mask
    close(edited[real], embed(model, cut, batch)[real])
    assert np.abs(edited - embed(model, params, batch))[real].max() > 1e-3


def test_the_change_cancels_both_heads_that_share_ablated_values():
    config = TransformerConfig(decoder=dataclasses.replace(ROTARY.decoder, query_key_value_bias=False))
    model, params = random_model(config)
    edit = Replace.of("values", config, layers=2, heads=1)
    found = split(model, "heads", None, params, Batch(Tokens.pad([[3, 4, 5]])), edit)
    served = sum(found.values[:, found.names.index(f"self_attention.2.{head}")] for head in (2, 3))
    close(found.values[:, -1], -served)
    assert np.abs(served).max() > 0.01


@pytest.mark.parametrize("name", [TRANSLATOR, MIXTURE], ids=["plain", "gated experts"])
def test_ablating_neurons_is_zeroing_their_rows_of_the_output_projection(name):
    model, params = random_model(name)
    batch, cut, neurons = batch_for(model), jax.tree.map(np.copy, params), [1, 6, 7, 12, 19]
    cut["params"]["decoder"]["blocks"]["feed_forward"]["down"]["kernel"][1, neurons] = 0
    ablated = embed(model, params, batch, Replace.of("neurons", model.config, layers=2, neurons=neurons))
    real = batch.tokens.mask
    close(ablated[real], embed(model, cut, batch)[real])
    assert np.abs(ablated - embed(model, params, batch))[real].max() > 1e-3


def test_the_change_cancels_the_expert_whose_neurons_are_ablated():
    model, params = random_model(MIXTURE)
    edit = Replace.of("neurons", MIXTURE, layers=2, neurons=range(4, 8))
    found = split(model, "experts", None, params, Batch(Tokens.pad([range(3, 12)])), edit)
    expert = found.values[:, found.names.index("feed_forward.2.1")]
    close(found.values[:, -1], -expert)
    assert np.abs(expert).max() > 0.01
    assert found.error.max() < 1e-5


def test_a_mean_replaces_only_the_chosen_neurons():
    model = Model.of(CHECKPOINT)
    own, other = model.read("neurons", "a cat"), model.read("neurons", "some dogs")
    edit = model.ablation("neurons", layers=2, neurons=[3, 8], mean_of="some dogs")
    own[1, :, [3, 8]] = other[1, 1:, [3, 8]].mean(-1, keepdims=True)
    own[1, 0, [3, 8]] = other[1, 0, [3, 8]]
    close(model.read("neurons", "a cat", intervention=edit), own)


@pytest.mark.parametrize("site", SITES)
def test_a_patch_puts_the_other_inputs_values_where_it_is_told_and_nowhere_else(site):
    model, params = random_model(TRANSLATOR)
    mine, other = batch_for(model, [[3, 4, 5, 6]], [[7, 8, 9]]), batch_for(model, [[9, 1, 2, 8]], [[2, 5, 3]])
    expected, theirs = (np.array(values_at(model, params, batch, site))[:, 0] for batch in (mine, other))
    head = {"heads": 1} if SITES[site].has_heads else {}
    patch = Replace.of(site, model.config, theirs, layers=3, positions=[1, -1], **head)
    for position in (1, -1):
        where = (-1, *head.values(), position)
        expected[where] = theirs[where]
    close(values_at(model, params, mine, site, intervention=patch)[:, 0], expected)


def test_positions_count_within_each_sequence_however_rows_are_padded_or_packed():
    model, params = random_model(DECODER)
    edit = Replace.of("feed_forward", model.config, layers=1, positions=[1, -1])
    alone = [embed(model, params, Batch(Tokens.pad([ids])), edit)[0] for ids in ([3, 4, 5, 6], [7, 8, 9])]
    packed = Tokens(
        *np.array([[[0, 3, 4, 5, 6, 7, 8, 9, 0]], [[0, 0, 1, 2, 3, 0, 1, 2, 0]], [[0, 1, 1, 1, 1, 2, 2, 2, 0]]])
    )
    close(embed(model, params, Batch(packed), edit)[0, 1:-1], np.concatenate(alone))


def at_every_site(config):
    draw = np.random.default_rng(1).normal
    steps = [
        Replace.of("stream", config, draw(size=(4, 12)), layers=0, positions=1),
        Replace.of("stream", config, draw(size=(4, 12)), layers=[2, 3], positions=2),
        Replace.of("self_attention", config, layers=1, positions=0),
        Replace.of("feed_forward", config, draw(size=(3, 12)), layers=2),
        Replace.of("heads", config, draw(size=(3, 4, 4)), layers=3, heads=0),
        Replace.of("weights", config, layers=2, heads=3),
        Replace.of("queries", config, layers=[1, 2], heads=1),
        Replace.of("keys", config, layers=2, heads=0, positions=1),
        Replace.of("values", config, layers=3, heads=1, positions=-1),
        Replace.of("neurons", config, draw(size=(3, 20)), layers=[1, 3], neurons=[0, 7]),
        Edit.of("exclude_self", 3, layers=[1]),
    ]
    if config.is_encoder_decoder:
        steps += [Replace.of("cross_heads", config, heads=1), Replace.of("cross_weights", config, layers=1, heads=2)]
        steps += [Replace.of(f"cross_{part}", config, heads=0, positions=1) for part in ("queries", "keys", "values")]
    return chain(*steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_terms_sum_to_the_edited_embedding(name, scheme):
    model, params = random_model(name)
    batch, edit = batch_for(model), at_every_site(model.config)
    found, real = split(model, scheme, 5 if scheme == "tokens" else None, params, batch, edit), batch.tokens.mask
    assert found.names[-1] == "intervention"
    np.testing.assert_allclose(found.values[-1].sum(0)[real], embed(model, params, batch, edit)[real], atol=1e-4)
    assert 0 < found.error.max() < 1e-4
    assert np.abs(found.values[-1, -1][real]).max() > 0.1


def test_the_change_cancels_the_ablated_head_and_is_nothing_before_it():
    config = TransformerConfig(decoder=stack(norm="rms", norm_placement="before", query_key_value_bias=False))
    model, params = random_model(config)
    found = split(
        model, "heads", None, params, Batch(Tokens.pad([[3, 4, 5]])), Replace.of("heads", config, layers=2, heads=1)
    )
    head = found.values[:, found.names.index("self_attention.2.1")]
    close(found.values[:, -1], -head)
    assert np.abs(head).max((1, 2, 3)).astype(bool).tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", [TRANSLATOR, DECODER, "masked encoder"])
def test_contributions_sum_to_the_edited_difference_of_logits(name):
    model, params = random_model(name)
    batch, edit = batch_for(model), Replace.of("heads", model.config, layers=2, heads=1)
    ids, versus = np.full((2, 5), 3), np.full((2, 5), 7)
    logits = jax.jit(model.apply)(params, batch, intervention=edit).logits
    found = jax.jit(lambda p: logit_contributions(model, p, batch, ids, "heads", versus=versus, intervention=edit))(
        params
    )
    close(found.sum(0)[batch.tokens.mask], (logits[..., 3] - logits[..., 7])[batch.tokens.mask])


def test_experts_sum_to_their_branch_and_only_the_chosen_ones_give_anything():
    model, params = random_model(MIXTURE)
    batch = Batch(Tokens.pad([[3, 4, 5, 6]]))
    fine, coarse = (split(model, scheme, None, params, batch, None) for scheme in ("experts", "components"))
    by_expert = np.stack([fine.values[-1, fine.names.index(f"feed_forward.2.{n}")] for n in range(5)])
    close(by_expert.sum(0), coarse.values[-1, coarse.names.index("feed_forward.2")])
    assert (np.abs(by_expert).max(-1) > 0).sum(0).tolist() == [[2] * 4]


@pytest.mark.parametrize("edit", [Edit.of("attention", 3, layers=[3]), Replace.of("heads", CONFIGS[DECODER], layers=3)])
def test_an_edit_for_another_depth_is_refused(edit):
    model, params = random_model(TransformerConfig(decoder=stack(layers=6)))
    with pytest.raises(InputError, match=r"made for 3 layers.* has 6"):
        embed(model, params, batch_for(model), edit)


@pytest.mark.parametrize(
    ("site", "choices", "message"),
    [
        ("head", {}, "no site 'head'"),
        ("cross_heads", {}, "only the decoder of an encoder-decoder"),
        ("heads", {"layers": 0}, "no layer 0: they run from 1 to 3"),
        ("heads", {"heads": 4}, "no head 4: they run from 0 to 3"),
        ("keys", {"heads": 2}, "no key-value head 2: they run from 0 to 1"),
        ("stream", {"heads": 0}, "has no heads"),
        ("feed_forward", {"neurons": 0}, "has no neurons"),
        ("neurons", {"neurons": 20}, "no neuron 20: they run from 0 to 19"),
        ("stream", {"layers": 1.5}, "whole number"),
        ("stream", {"values": np.zeros((3, 12))}, r"shape \(4, 12\)"),
    ],
)
def test_mistakes_are_named(site, choices, message):
    with pytest.raises(InputError, match=message):
        Replace.of(site, CONFIGS[DECODER], **choices)


def test_the_scan_equals_patching_one_head_at_a_time_and_traces_the_model_once(monkeypatch):
    model, params = random_model(TRANSLATOR)
    mine, other = batch_for(model, [[3, 4, 5]], [[7, 8, 9]]), batch_for(model, [[9, 1, 2]], [[2, 5, 3]])
    prompts = heads.Prompts(mine, np.array([2]), np.array([6]), np.array([11]))
    outputs = jax.jit(heads.head_outputs, static_argnums=0)(model, params, other)
    traces, scores = [], heads.scores
    monkeypatch.setattr(heads, "scores", lambda *given: traces.append(1) or scores(*given))
    found = jax.jit(heads.scan_heads, static_argnums=0)(model, params, prompts, outputs)
    assert (found.shape, len(traces)) == ((1, 2, 3, 4), 1)

    @jax.jit
    def score(intervention):
        return model.apply(params, mine, intervention=intervention).logits[0, 2, np.array([6, 11])] @ np.array([1, -1])

    for kind, site in enumerate(["heads", "cross_heads"]):
        theirs = values_at(model, params, other, site)[:, 0]
        for layer, head in np.ndindex(3, 4):
            patch = Replace.of(site, model.config, theirs, layers=layer + 1, heads=head)
            close(found[0, kind, layer, head], score(patch) - score(None))


@pytest.mark.parametrize("name", ["pre-norm translator", DECODER])
def test_attention_in_blocks_gives_the_same_terms(name, monkeypatch):
    model, params = random_model(name)
    batch = batch_for(model, [[*range(1, 8)], [5, 6, 7]], [[*range(2, 12)], [4]])

    def terms():
        return jax.jit(lambda p: decompose(model, p, batch, "tokenwise", reduce=whole_terms).values)(params)

    whole = terms()
    monkeypatch.setattr(attention, "LONGEST_WHOLE", 4)
    monkeypatch.setattr(attention, "QUERY_BLOCK", 3)
    np.testing.assert_allclose(terms()[:, :, batch.tokens.mask], whole[:, :, batch.tokens.mask], atol=1e-4)


@pytest.mark.parametrize("name", ["pre-norm translator", DECODER])
def test_causal_blocks_that_skip_later_keys_give_the_same_terms_weights_and_gradients(name, monkeypatch):
    model, params = random_model(name)
    batch = batch_for(model, [[*range(1, 8)], [5, 6, 7]], [[*range(2, 12)], [4]])

    def results(params):
        terms = decompose(model, params, batch, "tokenwise", reduce=whole_terms).values
        gradients = jax.grad(lambda p: model.apply(p, batch).logits[batch.tokens.mask][:, 3].sum())(params)
        return terms[:, :, batch.tokens.mask], read(model, params, batch, "weights"), gradients

    whole = jax.jit(lambda p: results(p))(params)
    monkeypatch.setattr(attention, "CAUSAL_BLOCK", 3)
    in_blocks = jax.jit(lambda p: results(p))(params)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-5), in_blocks, whole)


def test_a_long_row_never_holds_all_its_weights():
    config = dataclasses.replace(CONFIGS[DECODER], decoder=dataclasses.replace(CONFIGS[DECODER].decoder, heads=16))
    model, params = random_model(config)
    length = 4 * attention.LONGEST_WHOLE
    program = jax.jit(lambda p, b: decompose(model, p, b).values).lower(params, Batch(Tokens.pad([[1] * length])))
    assert program.compile().memory_analysis().temp_size_in_bytes < 16 * length**2 * 4 / 3
