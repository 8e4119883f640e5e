"""Start tokens, end tokens and generation settings, against the Hugging Face back end of lm-evaluation-harness."""

import json

import numpy as np
import pytest
import tokenizers
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from geomjax.checkpoints import load_pretrained
from geomjax.errors import InputError
from geomjax.experiments.lm_eval import GeomjaxLM
from tests.parity.tiny_models import VOCABULARY, build

WORDS = ["<pad>", "<eos>", "<bos>", *(f"w{number}" for number in range(3, VOCABULARY))]
PROMPTS = ["w5 w9 w31", "w4"]


def write(folder, name="llama", *, special=(), tokens=None, generation=None):
    model = build(name, **({"max_position_embeddings": 96} if name == "llama" else {}))
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokens = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"} | (tokens or {})
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **tokens)
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(generation or {}))
    return folder


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, one, number) for number, one in enumerate(arguments)])


def continuations(model, **asked):
    return ask(model, "generate_until", *((prompt, {"until": [], "max_gen_toks": 40} | asked) for prompt in PROMPTS))


@pytest.fixture(scope="module")
def free(tmp_path_factory):
    return continuations(HFLM(str(write(tmp_path_factory.mktemp("free"))), device="cpu"))


def test_gemma_with_vision_starts_from_the_tokenizers_start_token(tmp_path):
    """As released, its config.json names only end tokens."""
    write(tmp_path, "gemma3-with-vision", generation={"eos_token_id": [1, 6]})
    config = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": [1, 6], "bos_token_id": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    checkpoint = load_pretrained(tmp_path)
    assert (checkpoint.start_id, checkpoint.end_ids) == (WORDS.index("<bos>"), (1, 6))


@pytest.mark.parametrize("tokens", [{}, {"bos_token": None, "eos_token": "w7"}], ids=["start", "no start"])
def test_a_text_without_context_follows_the_tokenizers_token_and_not_the_configs(tmp_path, tokens):
    write(tmp_path, tokens=tokens, generation={"bos_token_id": 9, "eos_token_id": 8})
    ours, theirs = GeomjaxLM(tmp_path), HFLM(str(tmp_path), device="cpu")
    assert (ours.prefix_token_id, ours.eot_token_id) == (theirs.prefix_token_id, theirs.eot_token_id)
    np.testing.assert_allclose(*(ask(one, "loglikelihood", ("", "w5 w9")) for one in (ours, theirs)), atol=1e-4)


@pytest.mark.parametrize("stopping", ["special stop string", "second end token", "tokenizer's end token"])
def test_it_stops_where_the_harness_does(tmp_path, free, stopping):
    word = list(dict.fromkeys(free[0].split()))[2]
    files, asked = {
        "special stop string": ({"special": [word]}, {"until": [word]}),
        "second end token": ({"generation": {"eos_token_id": [1, WORDS.index(word)]}}, {}),
        "tokenizer's end token": ({"tokens": {"eos_token": word}}, {}),
    }[stopping]
    write(tmp_path, **files)
    ours = continuations(GeomjaxLM(tmp_path), **asked)
    assert ours == continuations(HFLM(str(tmp_path), device="cpu"), **asked)
    assert ours[0].removesuffix(word).split() == free[0].split()[: free[0].split().index(word)]


@pytest.mark.parametrize(
    ("generation", "asked"),
    [
        ({"repetition_penalty": 1.5, "do_sample": True, "top_k": 5}, {}),
        ({"num_beams": 3, "max_new_tokens": 45}, {"num_beams": 1, "no_repeat_ngram_size": 2}),
        ({"eos_token_id": list(range(1, 20)), "min_new_tokens": 35}, {"encoder_repetition_penalty": 1.5}),
    ],
)
def test_it_writes_under_the_models_rules_and_the_tasks(tmp_path, free, generation, asked):
    write(tmp_path, generation=generation)
    assert (
        continuations(GeomjaxLM(tmp_path), **asked) == continuations(HFLM(str(tmp_path), device="cpu"), **asked) != free
    )


@pytest.mark.parametrize(
    ("generation", "asked", "remedy"),
    [
        ({"num_beams": 3}, {}, "num_beams=1"),
        ({}, {"num_beams": 2}, "num_beams=1"),
        ({"guidance_scale": 2.0}, {}, "guidance_scale=None"),
        ({}, {"setting_of_the_future": 1}, "setting_of_the_future"),
    ],
)
def test_what_it_cannot_do_is_refused_with_the_remedy(tmp_path, generation, asked, remedy):
    with pytest.raises(InputError, match=remedy):
        continuations(GeomjaxLM(write(tmp_path, generation=generation)), **asked)
