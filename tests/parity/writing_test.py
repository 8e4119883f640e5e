"""`Model.generate`, log-probabilities, chat templates and attention's projections, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

import geomjax
from tests.parity.tiny_models import FAMILIES, VOCABULARY, build

WRITERS = [name for name, (architecture, _) in FAMILIES.items() if "Masked" not in architecture]
PROMPTS = [[5, 9, 31, 7, 12, 44], [4, 8]]
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = [
    {"role": "system", "content": 'Answer in <b>one</b> "word". {{ 1 + 1 }}'},
    {"role": "user", "content": "Où est Paris ?\n"},
    {"role": "assistant", "content": "France"},
    {"role": "user", "content": "And Oslo?"},
]


def spelt(ids):
    return " ".join(f"w{number}" for number in ids)


def both(name, folder):
    """With a tokenizer that adds nothing, and spells every id."""
    reference = build(name)
    reference.save_pretrained(folder)
    words = {"type": "WordLevel", "vocab": {f"w{number}": number for number in range(VOCABULARY)}, "unk_token": "w0"}
    description = {"version": "1.0", "added_tokens": [], "model": words, "pre_tokenizer": {"type": "WhitespaceSplit"}}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return reference, geomjax.load(folder)


@pytest.mark.parametrize("name", WRITERS)
def test_greedy_generation(name, tmp_path):
    reference, model = both(name, tmp_path)
    end = reference.generation_config.eos_token_id
    for ids, found in zip(PROMPTS, model.generate(list(map(spelt, PROMPTS)), 12), strict=True):
        # Its cache fails in a T5 whose decoder is deeper than its encoder.
        whole = reference.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False, use_cache=False)[0].tolist()
        expected = spelt(whole[1 if reference.config.is_encoder_decoder else len(ids) :]).split()
        assert [word for word in found.split() if word != f"w{end}"] == [word for word in expected if word != f"w{end}"]


@pytest.mark.parametrize(
    ("name", "site", "module"),
    [("llama", "queries", "q_proj"), ("qwen3", "keys", "k_norm"), ("llama", "values", "v_proj")],
)
def test_a_projection_is_read_and_patched_before_its_rotation(name, site, module, tmp_path):
    reference, model = both(name, tmp_path)
    projection, (mine, other) = getattr(reference.model.layers[1].self_attn, module), (PROMPTS[0], PROMPTS[0][::-1])
    seen, width = [], model.transformer.config.stack().head_width
    with projection.register_forward_hook(lambda *call: seen.append(call[2].reshape(6, -1, width))):
        reference(torch.tensor([other]))
    np.testing.assert_allclose(model.read(site, spelt(other))[1], seen[0].swapaxes(0, 1), atol=1e-4)

    def patch(_, __, output):
        if output.shape[1] > 1:  # The prompt, and not a step.
            output.view(6, -1, width)[:, 1] = seen[0][:, 1]

    with projection.register_forward_hook(patch):
        found = reference.generate(
            torch.tensor([mine]), max_new_tokens=8, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
    written, edit = found.sequences[0, 6:], model.patch(site, spelt(other), layers=2, heads=1)
    assert model.generate(spelt(mine), 8, edit).split() == spelt(written.tolist()).split()
    scored = model.log_probability(spelt(mine), f" {spelt(written.tolist())}", by_token=True, intervention=edit)
    np.testing.assert_allclose(scored, torch.cat(found.logits).log_softmax(-1).max(-1).values, atol=1e-4)


def test_a_real_chat_model(downloaded):
    model, tokenizer = geomjax.load(downloaded(CHAT_MODEL)), transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    for messages, reply in [(CONVERSATION[:3], False), (CONVERSATION, True), (CONVERSATION[3:], True)]:
        prompt = model.chat_prompt(messages, add_generation_prompt=reply)
        assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=reply, tokenize=False)
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=reply, return_dict=True).input_ids
        assert model.tokenizer.encode([prompt]) == [ids]
    reference = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    written = reference.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)[0, len(ids) :]
    assert model.generate(prompt) == tokenizer.decode(written, skip_special_tokens=True)
    loss = reference(torch.tensor([ids]), labels=torch.tensor([ids])).loss
    assert model.log_probability(prompt) == pytest.approx(-float(loss) * (len(ids) - 1), abs=1e-2)
