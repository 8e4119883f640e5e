"""Relations' Jacobians and the regression baseline, against PyTorch's autograd on whole prompts."""

import jax
import numpy as np
import pytest
import torch
import transformers

from geomjax.checkpoints import load_pretrained
from geomjax.experiments.analyses.relations.prompts import Encoded, PromptTokenizer, few_shot
from geomjax.experiments.analyses.relations.runner import Runner
from geomjax.experiments.data.facts import Fact
from geomjax.experiments.relating import Relation, estimate_operator
from geomjax.relations import baselines
from tests.parity.tiny_models import build, save


@pytest.fixture(autouse=True)
def one_thread():
    """PyTorch's threads spin between its many small steps, while another test needs the core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def rows_of_jacobian(model, ids, subject, layer, directions):
    """`directions` @ J, then s and o. Layer 0 is the output of the token embedding."""
    body, seen = model.base_model, {}
    blocks = body.h if hasattr(body, "h") else body.layers

    def keep(name):
        return lambda _, __, output: seen.update({name: output[0] if isinstance(output, tuple) else output})

    site = blocks[layer - 1] if layer else model.get_input_embeddings()
    with site.register_forward_hook(keep("s")), blocks[-1].register_forward_hook(keep("o")), torch.enable_grad():
        body(torch.tensor([ids]), use_cache=False)
        o = seen["o"][0, -1]
        rows = [torch.autograd.grad(o, seen["s"], row, retain_graph=True)[0][0, subject] for row in directions]
    return [x.detach().numpy() for x in (torch.stack(rows), seen["s"][0, subject], o)]


def assert_close(ours, theirs):
    assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", ["gptj", "gemma3"])
def test_tiny_models_at_every_layer(tmp_path, name):
    reference, prompt = build(name), Encoded((3, 9, 27, 4, 11, 40, 8, 21, 5), 6)
    operators, _ = Runner(load_pretrained(save(reference, tmp_path))).estimate([prompt], range(3))
    for layer, operator in enumerate(operators):
        jacobian, s, o = rows_of_jacobian(reference, prompt.ids, prompt.subject, layer, torch.eye(len(operator.bias)))
        assert_close(operator.weight, jacobian)
        assert_close(operator.bias, o - jacobian @ s)


def test_gpt2_from_text(downloaded):
    name, template = downloaded("openai-community/gpt2"), "The capital of {} is"
    checkpoint, tokenizer = load_pretrained(name), transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    facts = [Fact("Nigeria", "Abuja"), Fact("São Tomé", "São Tomé")]
    operator = estimate_operator(
        checkpoint, Relation(name="capital", facts=facts, templates=[template]), layer=9, examples=2
    )

    directions, weights, biases = torch.randn(4, 768, generator=torch.Generator().manual_seed(0)), [], []
    for shown, asked in (facts, facts[::-1]):
        text = f"<|endoftext|>{template.format(shown.subject)} {shown.object}\n{template.format(asked.subject)}"
        ids = tokenizer(text).input_ids
        assert PromptTokenizer(checkpoint).encode(few_shot(template, facts, asked.subject))[:2] == (
            tuple(ids),
            len(ids) - 2,
        )
        rows, s, o = rows_of_jacobian(reference, ids, len(ids) - 2, 9, directions)
        weights.append(rows)
        biases.append(directions.numpy() @ o - rows @ s)
    assert_close(directions.numpy() @ operator.weight, np.mean(weights, 0))
    assert_close(directions.numpy() @ operator.bias, np.mean(biases, 0))


def test_the_regression_baseline():
    (s, o), key = np.random.default_rng(0).normal(size=(2, 8, 10)).astype(np.float32), jax.random.key(0)
    weight, bias = (torch.tensor(np.array(x), requires_grad=True) for x in baselines.regression_start(10, key, s.dtype))
    optimiser = torch.optim.Adam([weight, bias], lr=0.05, weight_decay=0.02)
    with torch.enable_grad():
        for _ in range(100):
            optimiser.zero_grad()
            torch.nn.functional.mse_loss(torch.tensor(s) @ weight.T + bias, torch.tensor(o)).backward()
            optimiser.step()
    fitted = baselines.regression(s, o, key)
    assert_close(fitted.weight, weight.detach().numpy())
    assert_close(fitted.bias, bias.detach().numpy())
