"""A tiny GPT-2 in a folder, written without transformers."""

import json

import numpy as np
import safetensors.numpy

CONFIG = {
    "model_type": "gpt2",
    "architectures": ["GPT2LMHeadModel"],
    "vocab_size": 8,
    "n_embd": 4,
    "n_layer": 2,
    "n_head": 2,
    "n_positions": 6,
}
TOKENS = ["a", "b", "Ġ", "Ġb", "Ã", "©", "Ċ", "<|endoftext|>"]


def random_tensors(seed=0):
    modules = {"ln_1": (4,), "ln_2": (4,), "attn.c_attn": (4, 12), "attn.c_proj": (4, 4)}
    modules |= {"mlp.c_fc": (4, 16), "mlp.c_proj": (16, 4)}
    modules = {f"h.{layer}.{name}": shape for layer in (0, 1) for name, shape in modules.items()} | {"ln_f": (4,)}
    shapes = {"wte.weight": (8, 4), "wpe.weight": (6, 4)}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    generator = np.random.default_rng(seed)
    return {f"transformer.{name}": generator.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def write_model(folder, tensors=None, **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    (folder / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(TOKENS)}))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ b\n", "utf-8")
    safetensors.numpy.save_file(tensors or random_tensors(), folder / "model.safetensors")
    return folder
