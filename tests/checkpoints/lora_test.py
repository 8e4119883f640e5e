"""A folder with an adapter is never read as its base model. tests/parity checks the merged numbers."""

import json
import pathlib

import numpy as np
import pytest
import safetensors.numpy

import geomjax
from geomjax.checkpoints import load_pretrained
from geomjax.errors import InputError
from geomjax.experiments import cli
from tests.checkpoints.tiny_gpt2 import random_tensors, write_model

MODELS = pathlib.Path(__file__).parents[1] / "fixtures/inputs/models"
MODULE = "base_model.model.transformer.h.1.mlp.c_fc"
FACTORS = {f"{MODULE}.lora_A.weight": np.ones((2, 4), "f"), f"{MODULE}.lora_B.weight": np.ones((16, 2), "f")}


def write_adapter(folder, tensors=FACTORS, **settings):
    folder.mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "base_model_name_or_path": str(write_model(folder.parent / "base")), "lora_alpha": 3}
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder


UP = "transformer.h.1.mlp.c_fc.weight"


def up_kernel(folder):
    return load_pretrained(folder).params["params"]["decoder"]["blocks"]["feed_forward"]["up"]["kernel"][1]


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize(("alpha", "base"), [(3, "/out/of/reach"), (0.01, "../base")])
def test_an_adapter_beside_whole_weights_counts_once(tmp_path, is_merged, alpha, base):
    """A large change shows in the weights themselves. A small one needs the base."""
    tensors = random_tensors()
    folder = write_model(tmp_path / "both", tensors | {UP: tensors[UP] + np.float32(alpha * is_merged)})
    write_adapter(folder, lora_alpha=alpha, base_model_name_or_path=base)
    np.testing.assert_allclose(up_kernel(folder), tensors[UP] + alpha, atol=1e-6)


def test_weights_that_may_hold_the_adapter_beside_them_are_refused_until_it_is_settled(tmp_path):
    folder = write_adapter(write_model(tmp_path / "both", random_tensors(1)), lora_alpha=0.01)
    with pytest.raises(InputError, match=r'include it already.*base_model_name_or_path to "\."'):
        load_pretrained(folder)
    write_adapter(folder, lora_alpha=0.01, base_model_name_or_path=".")
    np.testing.assert_allclose(up_kernel(folder), random_tensors(1)[UP] + 0.01, atol=1e-6)
    (folder / "adapter_config.json").unlink()
    with pytest.raises(InputError, match=r"adapter_config\.json is missing"):
        load_pretrained(folder)


def test_a_base_with_its_adapter_has_the_terms_of_the_merged_model(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    ours, merged = (geomjax.load(MODELS / name) for name in ("base-with-adapter", "merged-reference"))
    text = "the cat sat"
    np.testing.assert_allclose(ours.decompose(text).table(), merged.decompose(text).table(), atol=1e-6)


def test_an_adapter_without_its_base_is_named_as_one(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="it is an adapter of 'base'"):
        geomjax.load(MODELS / "adapter-only")


def test_an_adapter_brings_its_own_tokenizer_if_it_has_one(tmp_path):
    folder = write_adapter(tmp_path / "adapter")
    assert load_pretrained(folder).tokenizer.encode(["a"]) == [[0]]
    (folder / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\na\n")
    assert load_pretrained(folder).tokenizer.encode(["a"]) == [[1, 3, 2]]


def test_a_study_notices_that_an_adapters_base_has_changed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_adapter(tmp_path / "adapter")
    (tmp_path / "text.txt").write_text("a b\n")
    (tmp_path / "models.csv").write_text("task,run,step,model\nt,a,1,adapter\n")
    command = ["measure", "--study=study", "--models=models.csv", "--test=text.txt", "--scheme=sublayer"]
    assert cli.run(command) == cli.run(command) == 0
    write_model(tmp_path / "base", random_tensors(1))
    assert cli.run(command) == 2
    assert "adapter now has other weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (FACTORS, {"peft_type": "IA3"}, 'peft_type = "IA3"'),
        (FACTORS, {"use_dora": True}, "use_dora = true"),
        (FACTORS, {"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        (FACTORS, {"setting_of_the_future": 1}, "setting_of_the_future"),
        (FACTORS, {"base_model_name_or_path": "/no/such/folder"}, "adapter of '/no/such/folder'.*no such folder"),
        (FACTORS, {"base_model_name_or_path": "."}, "holds an adapter too"),
        (FACTORS | {f"{MODULE}.lora_magnitude_vector": np.ones(16, "f")}, {}, "unknown tensors .*lora_magnitude"),
        (FACTORS | {f"{MODULE}.lora_A.weight": np.ones((2, 5), "f")}, {}, "do not fit h.1.mlp.c_fc.weight"),
        (dict(list(FACTORS.items())[:1]), {}, "lacks a factor"),
        ({name.replace("h.1", "h.2"): x for name, x in FACTORS.items()}, {}, r"h\.2\.mlp\.c_fc .* is not in"),
        ({}, {}, "no LoRA weights"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, tensors, settings, message):
    with pytest.raises(InputError, match=message):
        load_pretrained(write_adapter(tmp_path / "adapter", tensors, **settings))
