"""Tiny models of every family, built by transformers with random weights, gains and biases.

Settings are spelt as transformers 4 spelt them; `save_pretrained` writes the spelling of version 5.
"""

import copy
import json

import torch
import transformers

VOCABULARY = 50

_BART = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 20,
    "decoder_ffn_dim": 28,
    "max_position_embeddings": 32,
    "decoder_start_token_id": 2,
    "pad_token_id": 2,
    "eos_token_id": 0,
    "forced_eos_token_id": 0,
}
_FAIRSEQ = _BART | {"pad_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": 2}
_T5 = {
    "d_model": 24,
    "d_kv": 5,
    "d_ff": 20,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 3,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 9,
    "decoder_start_token_id": 0,
    "eos_token_id": 1,
}
_USUAL = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 20,
    "max_position_embeddings": 32,
}
_GPT = {"n_embd": 24, "n_layer": 3, "n_head": 3, "n_positions": 32}
_DISTILBERT = {"dim": 24, "n_layers": 3, "n_heads": 3, "hidden_dim": 20, "max_position_embeddings": 32}
_LLAMA = _USUAL | {"num_key_value_heads": 2, "rope_theta": 50.0}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 28,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
_YARN_TUNED = {"beta_fast": 3.0, "beta_slow": 0.5, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
_MIXTURE = _LLAMA | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_GEMMA = _LLAMA | {
    "head_dim": 6,
    "query_pre_attn_scalar": 9,
    "sliding_window": 4,
    "sliding_window_pattern": 2,
    "rope_local_base_freq": 7.0,
    "rope_scaling": {"rope_type": "linear", "factor": 2.0},
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_UNTIED = {"tie_word_embeddings": False}

FAMILIES = {
    "marian": ("MarianMTModel", _BART | {"scale_embedding": True, "activation_function": "swish"}),
    "bart": ("BartForConditionalGeneration", _BART),
    "mbart": ("MBartForConditionalGeneration", _FAIRSEQ | {"scale_embedding": True}),
    "m2m-100": ("M2M100ForConditionalGeneration", _FAIRSEQ),
    "t5": ("T5ForConditionalGeneration", _T5),
    "t5-gated": ("T5ForConditionalGeneration", _T5 | _UNTIED | {"feed_forward_proj": "gated-gelu"}),
    "mt5": ("MT5ForConditionalGeneration", _T5),
    "bert": ("BertForMaskedLM", _USUAL),
    "roberta": ("RobertaForMaskedLM", _USUAL | {"type_vocab_size": 1}),
    "xlm-roberta": ("XLMRobertaForMaskedLM", _USUAL | {"hidden_act": "relu"}),
    "distilbert": ("DistilBertForMaskedLM", _DISTILBERT),
    "gpt2": ("GPT2LMHeadModel", _GPT),
    "gptj": ("GPTJForCausalLM", _GPT | {"rotary_dim": 4}),
    "gpt-neox": ("GPTNeoXForCausalLM", _USUAL | {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    "llama": ("LlamaForCausalLM", _LLAMA | {"rope_scaling": _LLAMA3_ROPE}),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 4, "head_dim": 6}),
    "qwen2": (
        "Qwen2ForCausalLM",
        _LLAMA | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3": ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 6, "tie_word_embeddings": True}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", _MIXTURE | {"norm_topk_prob": True}),
    "gemma3": ("Gemma3ForCausalLM", _GEMMA),
}
VARIANTS = {
    "marian-two-vocabularies": (
        "MarianMTModel",
        _BART | {"share_encoder_decoder_embeddings": False, "decoder_vocab_size": VOCABULARY + 7},
    ),
    "marian-untied": ("MarianMTModel", _BART | _UNTIED),
    "t5-encoder": ("T5EncoderModel", _T5),
    "bert-untied": ("BertForMaskedLM", _USUAL | _UNTIED | {"hidden_act": "gelu_new"}),
    "distilbert-sinusoidal": ("DistilBertForMaskedLM", _DISTILBERT | {"sinusoidal_pos_embds": True}),
    "gpt2-scaled-by-layer": (
        "GPT2LMHeadModel",
        _GPT | _UNTIED | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 20},
    ),
    "gpt-neox-serial": (
        "GPTNeoXForCausalLM",
        _USUAL | {"use_parallel_residual": False, "attention_bias": False},
    ),
    "llama-biased": (
        "LlamaForCausalLM",
        _LLAMA | {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 3.0}},
    ),
    "mistral-without-window": (
        "MistralForCausalLM",
        _LLAMA | {"sliding_window": None, "rope_scaling": _YARN | _YARN_TUNED},
    ),
    "qwen3-moe-yarn": (
        "Qwen3MoeForCausalLM",
        _MIXTURE | {"head_dim": 16, "rope_scaling": _YARN, "use_sliding_window": True, "sliding_window": 9},
    ),
    "gemma3-with-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA | {"vocab_size": VOCABULARY}, "vision_config": _VISION},
    ),
}


def settings_of(name):
    architecture, settings = (FAMILIES | VARIANTS)[name]
    model_type = getattr(transformers, architecture).config_class.model_type
    return copy.deepcopy(settings) | {
        "vocab_size": VOCABULARY,
        "architectures": [architecture],
        "model_type": model_type,
    }


def build(name, architecture=None, seed=0, **changes):
    settings = settings_of(name) | changes
    kind = getattr(transformers, architecture or settings["architectures"][0])
    torch.manual_seed(seed)
    model = kind(kind.config_class(**settings, attn_implementation="eager")).eval()
    if name in ("t5-gated", "mt5") and hasattr(model, "lm_head"):  # As released. A new model is always tied.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    biases = [(key, x) for key, x in model.named_buffers() if key == "final_logits_bias"]
    with torch.no_grad():
        for key, x in [*model.named_parameters(), *biases]:
            if not (name.startswith("marian") and "embed_positions" in key):
                is_gain = x.ndim == 1 and key.endswith("weight") and not name.startswith("gemma")
                x.normal_(float(is_gain), 0.25)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    words = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": words}))
    return folder
