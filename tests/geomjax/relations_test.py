"""The operator's mathematics, and its Jacobians and edits against plain passes over whole prompts."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from geomjax.checkpoints import Checkpoint
from geomjax.errors import InputError
from geomjax.experiments.analyses.relations.budget import Budget
from geomjax.experiments.analyses.relations.prompts import Encoded
from geomjax.experiments.analyses.relations.runner import Runner
from geomjax.models import Batch, HeadConfig, Tokens, TransformerConfig
from geomjax.models.sites import Patch, Visit
from geomjax.relations import Operator, baselines, decoding
from tests.experiments.planted_relation import Words
from tests.tiny_models import CONFIGS, random_model, stack

_LIKE_GPT = stack(absolute_positions="learned", max_positions=64, norm_placement="before", final_norm=True, norm="rms")
MODELS = {
    "rotary": CONFIGS["parallel decoder"],
    "learned": TransformerConfig(decoder=_LIKE_GPT, head=HeadConfig(bias=True)),
}
LAYERS, WIDTH, LENGTH = (0, 1, 2, 3), 12, 12
SHARED = (0, 5, 9, 3, 7)
PROMPTS = [
    Encoded((*SHARED, 4, 11, 2, 6), 6, "shared"),
    Encoded((0, 8, 12, 2, 6), 2, "its own"),
    Encoded((*SHARED, 4, 13, 14, 15, 2, 6), 8, "shared"),
]
draw = np.random.default_rng(0).normal


@pytest.fixture(scope="module", autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


class Case:
    def __init__(self, name):
        self.model, self.params = random_model(MODELS[name], np.float64)
        self.checkpoint = Checkpoint(model=self.model, params=self.params, tokenizer=Words())
        self.runner = Runner(self.checkpoint)

        class PatchAndRead(Patch):
            def at_state(self, site):
                # A relation's layer 0 is the token embedding, without the positions that the stream has.
                positions = (site.layer == 0) * (site.value - site.before)
                value = Patch.at_state(self, dataclasses.replace(site, value=site.value - positions)).value
                return Visit(value + positions, value)

        @jax.jit
        def run(tokens, *patch):
            output = self.model.apply(self.params, Batch(tokens), intervention=PatchAndRead(*patch), method="run")
            return output.readings["state"][:, 0], self.model.apply(self.params, Batch(tokens)).logits[0]

        self._run = run

    def plain(self, prompt, layer=-1, s=None):
        """Every state of the whole prompt, which is padded on the left; and its logits without the patch."""
        ids = np.array([[0] * (LENGTH - len(prompt.ids)) + list(prompt.ids)])
        tokens = Tokens.from_mask(ids, np.arange(LENGTH)[None] >= LENGTH - len(prompt.ids))
        states, logits = self._run(
            tokens, layer, np.array([prompt.subject]), np.zeros((1, WIDTH)) if s is None else s[None]
        )
        return np.asarray(states)[:, -len(prompt.ids) :], np.asarray(logits)[-1]


cases = functools.cache(Case)


@pytest.fixture(params=MODELS)
def case(request):
    return cases(request.param)


def test_jacobians_agree_with_central_differences(case):
    prompt, step = PROMPTS[0], 1e-6
    operators, states = case.runner.estimate([prompt], LAYERS)
    for layer, operator, (s,) in zip(LAYERS[:-1], operators, states.s, strict=False):
        v = draw(size=WIDTH)
        above, below = (case.plain(prompt, layer, s + sign * step * v)[0][-1, -1] for sign in (1, -1))
        assert np.abs(above - below).max() > 1e-3 * step
        np.testing.assert_allclose(operator.linear(v), (above - below) / (2 * step), atol=1e-7)


def test_one_example_is_reproduced_and_several_are_averaged(case):
    singles = [case.runner.estimate([prompt], [1])[0][0] for prompt in PROMPTS]
    for prompt, single in zip(PROMPTS, singles, strict=True):
        states, _ = case.plain(prompt)
        np.testing.assert_allclose(single(states[1, prompt.subject]), states[-1, -1], atol=1e-10)
    (mean,), _ = case.runner.estimate(PROMPTS, [1])
    np.testing.assert_allclose(mean.weight, np.mean([single.weight for single in singles], 0), atol=1e-12)
    np.testing.assert_allclose(mean.bias, np.mean([single.bias for single in singles], 0), atol=1e-12)
    assert (mean.beta, mean.layer) == (1, 1)


def test_the_last_block_has_no_jacobian_unless_the_subject_ends_the_prompt():
    runner = cases("learned").runner
    assert not runner.estimate(PROMPTS[:1], [3])[0][0].weight.any()
    np.testing.assert_array_equal(runner.estimate([Encoded(SHARED, 4)], [3])[0][0].weight, np.eye(WIDTH))


def test_a_small_budget_takes_the_same_jacobian_in_chunks(monkeypatch):
    case = cases("learned")
    assert [Budget(case.runner.stack, 8, gb).jacobian_rows(3, 128, 4) for gb in (1, 4.5e-4)] == [WIDTH, 4]
    (whole, *_), _ = case.runner.estimate(PROMPTS[:1], LAYERS)
    with monkeypatch.context() as patch:
        patch.setattr(Budget, "jacobian_rows", lambda *_: 5)  # The last chunk is not full.
        (chunked, *_), _ = case.runner.estimate(PROMPTS[:1], LAYERS)
    np.testing.assert_allclose(chunked.weight, whole.weight, atol=1e-12)
    with pytest.raises(InputError, match=r"a Jacobian needs about .* Pass memory_gb"):
        Runner(case.checkpoint, memory_gb=1e-6).estimate(PROMPTS[:1], LAYERS)


def test_packing_and_padding_change_no_state_and_o_decodes_to_the_logits(case):
    s, o = case.runner.read(PROMPTS, LAYERS)
    for index, prompt in enumerate(PROMPTS):
        states, logits = case.plain(prompt)
        np.testing.assert_allclose(s[:, index], states[:, prompt.subject], atol=1e-10)
        np.testing.assert_allclose(decoding.decode(case.model, case.params, o[index]), logits, atol=1e-10)
    np.testing.assert_array_equal(s[0, 0], case.params["params"]["decoder"]["token_embedding"][11])


def test_edits_agree_with_patching_whole_prompts_which_leaves_earlier_tokens_alone(case):
    new = draw(size=(len(LAYERS), len(PROMPTS), 2, WIDTH))
    o = case.runner.patched(PROMPTS, LAYERS, new)
    for layer, index, edit in np.ndindex(new.shape[:-1]):
        prompt = PROMPTS[index]
        (patched, _), (unpatched, _) = case.plain(prompt, layer, new[layer, index, edit]), case.plain(prompt)
        np.testing.assert_allclose(o[layer, index, edit], patched[-1, -1], atol=1e-10)
        np.testing.assert_array_equal(patched[:, : prompt.subject], unpatched[:, : prompt.subject])


def test_the_sweep_over_beta_agrees_with_decoding_each(case):
    operator, s = Operator(draw(size=(WIDTH, WIDTH)), 3 * draw(size=WIDTH) + 1), 0.3 * draw(size=(30, WIDTH))
    betas = (0, 0.1, 1, 2.25, 50)
    swept = case.runner.top_over_betas(operator, s, betas)
    each = [decoding.decode(case.model, case.params, operator.replace(beta=beta)(s)).argmax(-1) for beta in betas]
    np.testing.assert_array_equal(swept.T, each)
    assert len(set(swept[:, 0])) == 1 < len(set(swept[:, -1]))


def test_unembedding_rows_come_from_the_head_tied_or_not(case):
    weights = case.params["params"]
    table = weights["decoder"]["token_embedding"] if case.model.config.head.tied else weights["head"]["unembedding"]
    np.testing.assert_array_equal(case.runner.unembedding([4, 2]), table[[4, 2]])


def test_the_inverse_projects_on_the_leading_singular_vectors():
    operator = Operator(draw(size=(WIDTH, WIDTH)), draw(size=WIDTH))
    u, _, _ = np.linalg.svd(operator.weight)
    for rank in (0, 5, WIDTH):
        np.testing.assert_allclose(operator.weight @ operator.inverse(rank), u[:, :rank] @ u[:, :rank].T, atol=1e-10)
    for rank in (None, -1, WIDTH + 1):
        with pytest.raises(InputError, match="give a rank from 0 to 12"):
            operator.inverse(rank)


@pytest.mark.parametrize("rank", [0, 3])
def test_negligible_singular_values_are_not_inverted(rank):
    weight = draw(size=(WIDTH, rank)) @ draw(size=(rank, WIDTH))
    np.testing.assert_allclose(Operator(weight, np.zeros(WIDTH)).inverse(WIDTH), np.linalg.pinv(weight), atol=1e-10)


def test_edits_ignore_beta_and_the_bias_and_may_change_nothing():
    operator, (s, change) = Operator(draw(size=(WIDTH, WIDTH)), draw(size=WIDTH), rank=4), draw(size=(2, WIDTH))
    expected = s + operator.inverse(4) @ change
    np.testing.assert_allclose(operator.replace(beta=7.0, bias=s).edit(s, change), expected, atol=1e-12)
    np.testing.assert_array_equal(operator.edit(s, change, 0), s)
    np.testing.assert_array_equal(operator.edit(s, 0 * change), s)


def test_an_operator_is_a_pytree_whose_beta_leaves_the_bias_alone():
    operator = Operator(jnp.array([[0.0, 1.0], [0.0, 0.0]]), jnp.ones(2), 3.0, layer=5)
    assert jax.jit(Operator.__call__)(operator, jnp.array([1.0, 2.0])).tolist() == [7, 1]
    assert len(jax.tree.leaves(operator)) == 3


def test_translation_adds_the_mean_difference():
    s, o = jnp.array([[0.0, 0.0], [2.0, 0.0]]), jnp.array([[1.0, 1.0], [5.0, 1.0]])
    assert baselines.translation(s, o)(jnp.array([10.0, 20.0])).tolist() == [12, 21]
