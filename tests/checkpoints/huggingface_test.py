"""The loader's strictness and messages, on a tiny GPT-2 written here. tests/parity checks its numbers."""

import json
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from geomjax.checkpoints import load_pretrained
from geomjax.checkpoints.huggingface.families import make_plan
from geomjax.checkpoints.huggingface.settings import Settings
from geomjax.errors import InputError
from tests.checkpoints.tiny_gpt2 import random_tensors, write_model

LLAMA = {
    "model_type": "llama",
    "hidden_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 4,
    "max_position_embeddings": 6,
}


def test_weights_land_in_their_places(tmp_path):
    tensors, checkpoint = random_tensors(), load_pretrained(write_model(tmp_path))
    key = checkpoint.params["params"]["decoder"]["blocks"]["self_attention"]["key"]
    np.testing.assert_array_equal(key["kernel"][1], tensors["transformer.h.1.attn.c_attn.weight"][:, 4:8])
    np.testing.assert_array_equal(key["bias"][0], tensors["transformer.h.0.attn.c_attn.bias"][4:8])
    assert checkpoint.search is None


def test_checkpoints_of_one_shape_compile_once(tmp_path):
    traces = []

    def total(model, params):
        traces.append(model)
        return params["params"]["decoder"]["token_embedding"].sum()

    loaded = [load_pretrained(write_model(tmp_path / str(n), random_tensors(n), resid_pdrop=n / 10)) for n in (0, 1)]
    totals = {float(jax.jit(total, static_argnums=0)(one.model, one.params)) for one in loaded}
    assert (len(totals), len(traces)) == (2, 1)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_shards(tmp_path, dtype):
    halves = {name: x.astype(dtype) for name, x in random_tensors().items()}
    whole = load_pretrained(write_model(tmp_path, {name: x.astype(np.float32) for name, x in halves.items()}))
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"part-{n % 2}.safetensors" for n, name in enumerate(halves)}
    for shard in set(places.values()):
        safetensors.numpy.save_file({name: x for name, x in halves.items() if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    sharded = load_pretrained(tmp_path)
    jax.tree.map(lambda x, y: np.testing.assert_array_equal(x, y, strict=True), sharded.params, whole.params)

    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(InputError, match=r"part-1\.safetensors is missing"):
        load_pretrained(tmp_path)


def test_float64_is_never_rounded_quietly(tmp_path):
    with pytest.raises(InputError, match="enable_x64"):
        load_pretrained(write_model(tmp_path), dtype=np.float64)
    with jax.enable_x64():
        params = load_pretrained(tmp_path, dtype=np.float64).params
    assert {x.dtype for x in jax.tree.leaves(params)} == {np.dtype(np.float64)}


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("transformer.h.1.ln_2.bias", None, r"lack h\.1\.ln_2\.bias"),
        ("transformer.h.2.ln_1.bias", np.zeros(4), r"unknown tensors transformer\.h\.2\.ln_1\.bias"),
        (
            "transformer.h.0.mlp.c_fc.weight",
            np.zeros((16, 4)),
            r"c_fc\.weight has shape \(16, 4\).*\(4, 16\)",
        ),
        ("transformer.ln_f.bias", np.zeros(4, np.int8), r"ln_f\.bias is quantised"),
        ("lm_head.weight", np.zeros((8, 4)), r"ties transformer\.wte\.weight to lm_head\.weight"),
        ("ln_f.bias", np.zeros(4), "stored twice"),
    ],
)
def test_a_faulty_tensor_is_refused_by_name(tmp_path, name, value, message):
    tensors = {key: x for key, x in (random_tensors() | {name: value}).items() if x is not None}
    with pytest.raises(InputError, match=message):
        load_pretrained(write_model(tmp_path, tensors))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "mamba"}, "family, mamba, .* marian"),
        ({"activation_function": "mish"}, 'activation_function = "mish"'),
        ({"add_cross_attention": True}, "add_cross_attention = true"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "never runs"),
        ({"n_layer": None}, "lacks the setting n_layer"),
        ({"n_layer": "2"}, "n_layer .* whole number"),
        ({"n_head": 3}, "n_head = 3 does not divide"),
        ({"tie_word_embeddings": False}, r"lack lm_head\.weight"),
        ({"vocab_size": 2**31 - 1, "n_embd": 2**14}, "GiB is free"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2}}, 'rope_scaling .* type = "dynamic"'),
        (LLAMA | {"rope_parameters": {"rope_type": "longrope"}}, 'rope_type = "longrope"'),
        (LLAMA | {"model_type": "qwen3_moe", "mlp_only_layers": [0]}, "mlp_only_layers"),
        (LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "num_key_value_heads": 1}, "8 of 4 experts"),
        (LLAMA | {"model_type": "gpt_neox", "rope_scaling": {"type": "yarn", "factor": 2}}, 'type = "yarn"'),
        (LLAMA | {"model_type": "gemma3_text", "rope_scaling": {"type": "yarn", "factor": 2}}, 'type = "yarn"'),
        (LLAMA | {"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        (
            LLAMA | {"model_type": "bert", "position_embedding_type": "relative_key"},
            "position_embedding_type",
        ),
    ],
)
def test_a_setting_is_refused_by_name(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        load_pretrained(write_model(tmp_path, **settings))


def test_what_only_long_texts_would_show():
    def stack(**settings):
        return make_plan(Settings(LLAMA | {"vocab_size": 8, "num_key_value_heads": 2} | settings), ()).config.stack()

    assert stack(model_type="mistral").window == 4096
    assert stack(model_type="mistral", sliding_window=None).window is None
    assert stack(rope_scaling={"type": "yarn", "factor": 4, "original_max_position_embeddings": 5}).max_positions == 20


@pytest.mark.parametrize(
    ("settings", "names", "head"),
    [
        ({"tie_word_embeddings": True}, [], (True, 1)),
        ({"tie_word_embeddings": True}, ["lm_head.weight"], (False, 1)),
        ({"tie_word_embeddings": True, "transformers_version": "4.57.1"}, [], (True, 0.5)),
    ],
)
def test_the_head_of_mt5_is_that_of_the_version_that_saved_it(settings, names, head):
    sizes = dict.fromkeys(["vocab_size", "d_model", "d_kv", "d_ff", "num_layers", "num_heads"], 4)
    found = make_plan(Settings({"model_type": "mt5"} | sizes | settings), names).config.head
    assert (found.tied, found.input_scale) == head


def test_a_task_head_is_set_aside_aloud(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("geomjax"), "propagate", True)
    tensors = random_tensors() | {
        "qa_outputs.weight": np.zeros((2, 4)),
        "transformer.h.0.attn.bias": np.ones(1, bool),
    }
    with caplog.at_level(logging.INFO, "geomjax"):
        checkpoint = load_pretrained(write_model(tmp_path, tensors, architectures=["GPT2ForQuestionAnswering"]))
    assert checkpoint.model.config.head is None
    assert "qa_outputs.weight" in caplog.text
    assert "attn.bias" not in caplog.text


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "vocab.json", "merges.txt"])
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_a_missing_or_damaged_file_is_named(tmp_path, file, fault):
    path = write_model(tmp_path) / file
    if fault == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match=file):
        load_pretrained(tmp_path)


def test_a_pickle_without_pytorch_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (write_model(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="pip install torch"):
        load_pretrained(tmp_path)


def test_byte_level_pieces_are_readable(tmp_path):
    tokenizer = load_pretrained(write_model(tmp_path)).tokenizer
    (ids,) = tokenizer.encode(["a bé\n<|endoftext|>"])
    assert ids == [0, 3, 4, 5, 6, 7]
    assert tokenizer.pieces(np.array(ids)) == ["a", "▁b", r"\xc3", r"\xa9", r"\n", "<|endoftext|>"]
    assert tokenizer.decode(np.array(ids)) == "a bé\n"


def test_word_pieces_from_a_file_saved_on_windows(tmp_path):
    (write_model(tmp_path) / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\ncat\n##s\n", "utf-8-sig", newline="\r\n")
    assert load_pretrained(tmp_path).tokenizer.encode(["Cats dog", ""]) == [[1, 3, 4, 0, 2], [1, 2]]


def test_stored_truncation_and_padding_are_switched_off(tmp_path):
    padding = {
        "strategy": {"Fixed": 2},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "?",
    }
    description = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "padding": padding,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {token: n for n, token in enumerate("?abcdefgh")},
            "unk_token": "?",
        },
    }
    (write_model(tmp_path) / "tokenizer.json").write_text(json.dumps(description))
    tokenizer = load_pretrained(tmp_path).tokenizer
    assert tokenizer.encode(["a b c", "a"]) == [[1, 2, 3], [1]]
    with pytest.raises(InputError, match="'h' has id 8, but the model embeds only 8"):
        tokenizer.encode(["h"])


def test_languages_are_refused_where_they_would_do_nothing(tmp_path):
    with pytest.raises(InputError, match="no tokens for languages"):
        load_pretrained(write_model(tmp_path), target_language="fr")


def test_a_path_that_is_no_folder(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        load_pretrained(tmp_path / "absent")
    with pytest.raises(InputError, match="it is a file"):
        load_pretrained(write_model(tmp_path) / "config.json")
    with pytest.raises(InputError, match="no revision step8"):
        load_pretrained(tmp_path, revision="step8")
