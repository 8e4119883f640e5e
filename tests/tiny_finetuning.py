"""Tiny Hugging Face folders that need no PyTorch to write, and examples that they can learn."""

import json
import random

import jax
import numpy as np

from geomjax.checkpoints import Checkpoint
from geomjax.checkpoints.huggingface.export import export_pretrained
from geomjax.checkpoints.huggingface.families import make_plan
from geomjax.checkpoints.huggingface.settings import Settings
from geomjax.models import Transformer

FILLERS, NAMES = ["the", "a", "film", "was", "very", "it"], ["ann", "bob"]
PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "##s", *FILLERS, *NAMES]
CONFIGS = {
    "bert": {"architectures": ["BertForMaskedLM"], "hidden_size": 16, "intermediate_size": 16}
    | {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 24},
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24},
    "bart": {"architectures": ["BartForConditionalGeneration"], "d_model": 16, "max_position_embeddings": 24}
    | {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 3, "forced_eos_token_id": 3, "bos_token_id": 2}
    | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
    },
}


def write_model(folder, family):
    settings = CONFIGS[family] | {"model_type": family, "vocab_size": len(PIECES)}
    model, generator = Transformer(make_plan(Settings(settings), ()).config), np.random.default_rng(0)

    def drawn(path, shape):
        return generator.normal(float(path[-1].key == "gain"), 0.2, shape.shape).astype(np.float32)

    params = jax.tree.map_with_path(drawn, jax.eval_shape(model.initial_params, jax.random.key(0)))
    if family == "bart":
        params["params"]["encoder"]["token_embedding"] = params["params"]["decoder"]["token_embedding"]
    files = {
        "config.json": json.dumps(settings).encode(),
        "vocab.txt": "\n".join(PIECES).encode(),
        "tokenizer_config.json": b'{"tokenizer_class": "BertTokenizer"}',
    }
    export_pretrained(Checkpoint(model=model, params=params, tokenizer=None), files, folder)
    return folder


def sentences(count, seed):
    """Each has "good" or "bad" somewhere, which is its label. No two seeds give the same one."""
    draw, made = random.Random(seed), []
    for _ in range(count):
        words, label = draw.choices(FILLERS + NAMES, k=draw.randint(2, 9)), draw.choice(["good", "bad"])
        words.insert(draw.randrange(len(words)), label)
        made.append((" ".join([*words, FILLERS[seed]]), label))
    return made


def write_examples(folder):
    for name, count, seed in (("train", 200, 0), ("dev", 40, 1)):
        made = sentences(count, seed)
        lines = {
            "tsv": ["sentence\tlabel", *map("\t".join, made)],
            "pairs.tsv": ["premise\thypothesis\tlabel", *(f"it was\t{text}\t{label}" for text, label in made)],
            "txt": [text for text, _ in made],
            "parallel.tsv": [f"{text}\t{label} {text.split()[-1]}" for text, label in made],
            "conll": [
                word and (f"{word}s\tB-name" if word in NAMES else f"{word}\tO")
                for text, _ in made
                for word in [*text.split(), ""]
            ],
        }
        for ending, content in lines.items():
            (folder / f"{name}.{ending}").write_text("".join(f"{line}\n" for line in content))
