"""Writes one of our translation runs as a Marian folder that transformers loads."""

import dataclasses
import json
import os
import pathlib
from typing import Any

import numpy as np
import safetensors.numpy
from flax import traverse_util

from geomjax.beam_search import Search
from geomjax.errors import InputError
from geomjax.models import TransformerConfig

from ..bundle import Checkpoint
from ..storage import atomic_folder
from ..vocabulary import PAD_ID, Vocabulary, VocabularyPair
from .families import make_plan
from .plan import Conversion
from .settings import Settings


def export_marian(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Writes the weights, tokenizer and search settings of a run that geomjax trained.

    `MarianMTModel`, `MarianTokenizer` and `load_pretrained` all read the folder. It must be new or empty, and
    appears only once it is whole.
    """
    tokenizer, search, folder = checkpoint.tokenizer, checkpoint.search, pathlib.Path(os.path.expanduser(folder))
    if not isinstance(tokenizer, VocabularyPair) or search is None:
        raise InputError("only translation runs that geomjax trained can be exported.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Export to a new one.")
    settings = _model_settings(checkpoint.model.config, search)
    plan = make_plan(Settings(settings), ())
    _check_is_marian(checkpoint.model.config, plan.config)
    documents = {
        "config.json": settings,
        "generation_config.json": _generation_settings(search),
        "tokenizer_config.json": {
            "tokenizer_class": "MarianTokenizer",
            "separate_vocabs": True,
            "split_unknown_tags": True,  # For `load_pretrained`: as the run did, where transformers would not.
            "clean_up_tokenization_spaces": False,
            "model_max_length": settings["max_position_embeddings"],
        },
        "vocab.json": _ids(tokenizer.source),
        "target_vocab.json": _ids(tokenizer.target),
    }
    files = {name: json.dumps(content, indent=2).encode() for name, content in documents.items()} | {
        "source.spm": tokenizer.source.serialised,
        "target.spm": tokenizer.target.serialised,
        "model.safetensors": safetensors.numpy.save(_tensors(plan, checkpoint.params), {"format": "pt"}),
    }
    with atomic_folder(folder.resolve()) as unfinished:
        for name, content in files.items():
            (unfinished / name).write_bytes(content)


def _model_settings(config: TransformerConfig, search: Search) -> dict[str, Any]:
    encoder, decoder = config.stack("encoder"), config.stack("decoder")
    settings = {
        "model_type": "marian",
        "architectures": ["MarianMTModel"],
        "is_encoder_decoder": True,
        "vocab_size": encoder.vocabulary_size,
        "decoder_vocab_size": decoder.vocabulary_size,
        "share_encoder_decoder_embeddings": False,
        "tie_word_embeddings": config.head is None or config.head.tied,
        "d_model": decoder.width,
        "max_position_embeddings": decoder.max_positions,
        "scale_embedding": decoder.embedding_scale != 1,
        "activation_function": "gelu_new" if decoder.activation == "gelu_tanh" else decoder.activation,
    }
    for side, stack in [("encoder", encoder), ("decoder", decoder)]:
        settings[f"{side}_layers"] = stack.layers
        settings[f"{side}_attention_heads"] = stack.heads
        settings[f"{side}_ffn_dim"] = stack.feed_forward_width
    return settings | _token_settings(search)


def _token_settings(search: Search) -> dict[str, int]:
    return {
        "decoder_start_token_id": search.start_id,
        "eos_token_id": search.end_id,
        "forced_eos_token_id": search.end_id,
        "pad_token_id": PAD_ID,
    }


def _generation_settings(search: Search) -> dict[str, Any]:
    return _token_settings(search) | {
        "max_length": search.max_length + 1,  # transformers counts the start token.
        "num_beams": search.beam_size,
        "length_penalty": search.length_penalty,
        "early_stopping": search.early_stopping,
        "bad_words_ids": [[banned] for banned in search.banned_ids] or None,
        "forced_bos_token_id": search.first_id,
        "renormalize_logits": search.renormalise,
    }


def _check_is_marian(config: TransformerConfig, read_back: TransformerConfig) -> None:
    """Whatever config.json cannot say would be lost, so the config must come back from it unchanged."""
    ours, marian = (traverse_util.flatten_dict(dataclasses.asdict(one), sep=".") for one in (config, read_back))
    if differing := [f"{name} = {value}" for name, value in ours.items() if marian.get(name) != value]:
        raise InputError(f"this run cannot be exported, since no Marian model has {', '.join(differing)}.")


def _tensors(plan: Conversion, params: Any) -> dict[str, np.ndarray]:
    tensors = {}
    for path, weight in traverse_util.flatten_dict(params["params"], sep="/").items():
        stored, weight = plan.stored(str(path)), np.asarray(weight, np.float32)
        prefix = "" if str(path).startswith("head/") else "model."
        for layer, x in enumerate(weight if "/blocks/" in path else [weight]):
            x = x.T if stored.transposed else x
            tensors[prefix + stored.name.format(layer)] = np.ascontiguousarray(x[None] if stored.as_row else x)
    return tensors


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(vocabulary.pieces(range(len(vocabulary))))}
