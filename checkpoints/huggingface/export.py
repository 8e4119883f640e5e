"""Writes one of our runs as a folder that transformers loads: a translation run as Marian, or a fine-tuned model."""

import dataclasses
import json
import os
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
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
from .generation import GENERATION_FILE
from .plan import Conversion, Stored
from .settings import Settings
from .tensors import EXTRA_FILE

# For each model_type: how its classes' names begin, how its language model's ends, and its base model's prefix.
_CLASSES = {
    "bart": ("Bart", "ForConditionalGeneration", "model."),
    "bert": ("Bert", "ForMaskedLM", "bert."),
    "distilbert": ("DistilBert", "ForMaskedLM", "distilbert."),
    "gemma3_text": ("Gemma3", "ForCausalLM", "model."),
    "gpt2": ("GPT2", "LMHeadModel", "transformer."),
    "gpt_neox": ("GPTNeoX", "ForCausalLM", "gpt_neox."),
    "gptj": ("GPTJ", "ForCausalLM", "transformer."),
    "llama": ("Llama", "ForCausalLM", "model."),
    "m2m_100": ("M2M100", "ForConditionalGeneration", "model."),
    "marian": ("Marian", "MTModel", "model."),
    "mbart": ("MBart", "ForConditionalGeneration", "model."),
    "mistral": ("Mistral", "ForCausalLM", "model."),
    "mt5": ("MT5", "ForConditionalGeneration", ""),
    "qwen2": ("Qwen2", "ForCausalLM", "model."),
    "qwen3": ("Qwen3", "ForCausalLM", "model."),
    "qwen3_moe": ("Qwen3Moe", "ForCausalLM", "model."),
    "roberta": ("Roberta", "ForMaskedLM", "roberta."),
    "t5": ("T5", "ForConditionalGeneration", ""),
    "xlm-roberta": ("XLMRoberta", "ForMaskedLM", "roberta."),
}
_OF_THE_OLD_HEAD = ("id2label", "label2id", "num_labels", "_num_labels")


def export_marian(checkpoint: Checkpoint, folder: str | os.PathLike[str]) -> None:
    """Writes the weights, tokenizer and search settings of a run that geomjax trained.

    `MarianMTModel`, `MarianTokenizer` and `load_pretrained` all read the folder. It must be new or empty, and
    appears only once it is whole.
    """
    tokenizer, search = checkpoint.tokenizer, checkpoint.search
    if not isinstance(tokenizer, VocabularyPair) or search is None:
        raise InputError(
            "only translation runs that geomjax trained, and fine-tuned Hugging Face models, can be exported."
        )
    settings = _model_settings(checkpoint.model.config, search)
    documents = {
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
    }
    _write(checkpoint, settings, files, folder)


def export_pretrained(checkpoint: Checkpoint, files: Mapping[str, bytes], folder: str | os.PathLike[str]) -> None:
    """Writes a model that began as a Hugging Face one, whose config.json and tokenizer are among `files`."""
    config, classifier = checkpoint.model.config, checkpoint.model.config.classifier
    settings = json.loads(files["config.json"].decode("utf-8-sig"), strict=False)
    if settings["model_type"] == "gemma3":  # Its vision tower was never loaded.
        tied = {"tie_word_embeddings": settings.get("tie_word_embeddings", True)}
        settings = tied | settings["text_config"] | {"model_type": "gemma3_text"}
    family, kind, _ = _CLASSES[settings["model_type"]]
    settings = {name: value for name, value in settings.items() if name not in (*_OF_THE_OLD_HEAD, "torch_dtype")}
    if classifier:
        kind = "ForTokenClassification" if classifier.reads == "each" else "ForSequenceClassification"
        kind = f"Text{kind}" if family == "Gemma3" else kind
        if classifier.softmax:
            settings.pop("problem_type", None)
        numbers = {label: number for number, label in enumerate(classifier.labels)}
        settings |= {"id2label": dict(enumerate(classifier.labels)), "label2id": numbers}
    elif config.head is None:
        kind = "Model"
    others = {name: content for name, content in files.items() if config.head or name != GENERATION_FILE}
    _write(checkpoint, settings | {"architectures": [family + kind], "dtype": "float32"}, others, folder)


def _write(
    checkpoint: Checkpoint, settings: dict[str, Any], files: Mapping[str, bytes], out: str | os.PathLike[str]
) -> None:
    folder = pathlib.Path(os.path.expanduser(out))
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Export to a new one.")
    plan = make_plan(Settings(json.loads(json.dumps(settings))), list(_optional_tensors(checkpoint)))
    _check_same_model(checkpoint.model.config, plan.config, settings["architectures"][0])
    base = _CLASSES[settings["model_type"]][2]
    tensors = _tensors(plan, checkpoint.params, base)
    if plan.config.is_encoder_decoder and settings.get("share_encoder_decoder_embeddings", True):
        # Where each stack has its own table, transformers never reads this one, but still looks for it.
        tensors.setdefault(f"{base}shared.weight", tensors.get(f"{base}encoder.embed_tokens.weight", np.empty(0)))
    with atomic_folder(folder.resolve()) as unfinished:
        for name, content in {**files, "config.json": json.dumps(settings, indent=2).encode()}.items():
            (unfinished / name).write_bytes(content)
        (unfinished / "model.safetensors").write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        if extra := checkpoint.params.get("extra"):
            _save_extra(extra, unfinished / EXTRA_FILE)


def _save_extra(extra: Mapping[str, Any], path: pathlib.Path) -> None:
    """As `np.savez` does, but for any names: it would take `file` and `allow_pickle` for its own arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in extra.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, np.asarray(array, np.float32))


def _optional_tensors(checkpoint: Checkpoint) -> Iterator[str]:
    """Those of an encoder-decoder whose presence, and not config.json, says what it is."""
    config, weights = checkpoint.model.config, checkpoint.params["params"]
    if config.is_encoder_decoder and config.head:
        yield from ["final_logits_bias"] * config.head.bias + ["lm_head.weight"] * (not config.head.tied)
        if not np.array_equal(weights["encoder"]["token_embedding"], weights["decoder"]["token_embedding"]):
            yield from ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")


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


def _check_same_model(config: TransformerConfig, read_back: TransformerConfig, architecture: str) -> None:
    """Whatever config.json cannot say would be lost, so the config must come back from it unchanged."""
    ours, theirs = (traverse_util.flatten_dict(dataclasses.asdict(one), sep=".") for one in (config, read_back))
    ours.pop("classifier.pad_id", None)  # transformers needs it to find a text's end. Our batches say that themselves.
    if differing := [f"{name} = {value}" for name, value in ours.items() if theirs.get(name) != value]:
        raise InputError(f"this run cannot be exported, since no {architecture} has {', '.join(differing)}.")


def _tensors(plan: Conversion, params: Any, base: str) -> dict[str, np.ndarray]:
    """Undoes `convert`. `base` is the prefix of all names but the head's."""
    parts: dict[str, dict[int | None, np.ndarray]] = {}  # A fused tensor has three.
    layouts: dict[str, Stored] = {}
    weights: Any = traverse_util.flatten_dict(params["params"], sep="/")
    for path in (path for path in weights if path not in plan.computed):
        stored, weight = plan.stored(path), np.asarray(weights[path], np.float32)
        prefix = "" if path.startswith(("head/", "classifier/")) and not stored.name.startswith("pooler.") else base
        prefix += "transformer." * (base == "distilbert." and "/blocks/" in path)
        # transformers makes the copies of a tied tensor, but only where the embeddings are tied.
        names = [stored.name, *(() if plan.config.head is None or plan.config.head.tied else stored.copies)]
        for layer, whole in enumerate(weight if "/blocks/" in path else [weight]):
            scaled = (whole - stored.plus) * np.float32(layer + 1 if stored.over_layer_number else 1)
            for expert, x in enumerate(np.split(scaled, stored.experts, stored.expert_axis)):
                for name in (prefix + one.format(layer, expert) for one in names):
                    if not np.array_equal(parts.setdefault(name, {}).setdefault(stored.third, x), x):
                        raise InputError(f"this run cannot be exported: it has two versions of what is one {name}.")
                    layouts[name] = stored
    return {name: _as_stored(layouts[name], of_tensor) for name, of_tensor in parts.items()}


def _as_stored(stored: Stored, parts: Mapping[int | None, np.ndarray]) -> np.ndarray:
    x = parts[stored.third]
    if stored.third is not None:
        grouped = [parts[third].reshape(*x.shape[:-1], stored.fused_groups, -1) for third in range(3)]
        x = np.stack(grouped, -2).reshape(*x.shape[:-1], -1)
    x = np.pad(x, [(stored.skipped_rows, 0), *[(0, 0)] * (x.ndim - 1)])  # Only padding reads those rows.
    x = x.T if stored.transposed else x
    return np.ascontiguousarray(x[None] if stored.as_row else x)


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    return {piece: number for number, piece in enumerate(vocabulary.pieces(range(len(vocabulary))))}
