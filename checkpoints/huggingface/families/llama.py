"""Llama, Mistral, Qwen and Gemma 3: decoders with RMSNorm, rotary positions and a gated feed-forward."""

import dataclasses
from collections.abc import Callable
from typing import Any

from geomjax.models import HeadConfig, StackConfig
from geomjax.models.config import Experts

from ..plan import Contents, Conversion, Stored, Table, attention, under
from ..settings import Settings
from .gpt import decoder_plan
from .rotary import Rotation, is_yarn, rope_settings, rotary, yarn

_PROJECTIONS: Table = {
    **attention("self_attention", "self_attn.", "q_proj", "k_proj", "v_proj", "o_proj"),
    "feed_forward/gate": "mlp.gate_proj",
    "feed_forward/up": "mlp.up_proj",
    "feed_forward/down": "mlp.down_proj",
}
_NORMS = {
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
    "norm_self_attention": "input_layernorm",
    "norm_feed_forward": "post_attention_layernorm",
}
_GEMMA_NORMS = _NORMS | {
    "output_norm_self_attention": "post_attention_layernorm",
    "norm_feed_forward": "pre_feedforward_layernorm",
    "output_norm_feed_forward": "post_feedforward_layernorm",
}
# Gemma's releases leave out whatever equals the default of transformers.
_GEMMA_DEFAULTS = {
    "vocab_size": 262_208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_WINDOWED, _FULL = "sliding_attention", "full_attention"


def llama(settings: Settings, contents: Contents) -> Conversion:
    stack = _stack(settings, feed_forward_bias=settings.flag("mlp_bias", False))
    return _plan(settings, contents, stack)


def mistral(settings: Settings, contents: Contents) -> Conversion:
    windows = _every_layer_windowed(settings)
    return _plan(settings, contents, _stack(settings.with_defaults(num_key_value_heads=8), **windows))


def qwen2(settings: Settings, contents: Contents) -> Conversion:
    stack = _stack(settings, query_key_value_bias=True, attention_output_bias=False, **_qwen_windows(settings))
    return _plan(settings, contents, stack)


def qwen3(settings: Settings, contents: Contents) -> Conversion:
    stack = _stack(settings.with_defaults(head_dim=128), query_key_norm=True, **_qwen_windows(settings))
    return _plan(settings, contents, stack)


def qwen3_moe(settings: Settings, contents: Contents) -> Conversion:
    settings.require(decoder_sparse_step=1, mlp_only_layers=[])  # Scanned layers must all be alike.
    count = settings.integer("num_experts" if "num_experts" in settings else "num_local_experts", 128)
    experts = Experts(
        count=count,
        per_token=settings.integer("num_experts_per_tok", 8),
        renormalise=settings.flag("norm_topk_prob", False),
    )
    width = count * settings.integer("moe_intermediate_size", 768)
    windows = _every_layer_windowed(settings) if settings.flag("use_sliding_window", False) else {}
    settings = settings.with_defaults(num_key_value_heads=4, intermediate_size=width)
    stack = _stack(settings, query_key_norm=True, feed_forward_width=width, experts=experts, **windows)
    plan = _plan(settings, contents, stack)
    table: Table = {"router": "gate"}
    for name, axis in [("gate", 1), ("up", 1), ("down", 0)]:
        table[name] = Stored(f"experts.{{}}.{name}_proj", experts=count, expert_axis=axis)
    return dataclasses.replace(plan, table=plan.table | under("decoder/blocks/feed_forward/", "layers.{}.mlp.", table))


def gemma3_text(settings: Settings, contents: Contents) -> Conversion:
    settings = settings.with_defaults(**_GEMMA_DEFAULTS)
    settings.require(attn_logit_softcapping=None, final_logit_softcapping=None, use_bidirectional_attention=False)
    by_kind = settings.section("rope_parameters")
    far = settings.section("rope_scaling").with_defaults(**by_kind.section(_FULL).values)
    far = far.with_defaults(rope_theta=settings.number("rope_theta", 1_000_000))
    near = by_kind.section(_WINDOWED).with_defaults(rope_theta=settings.number("rope_local_base_freq", 10_000))
    period = settings.integer("sliding_window_pattern", 6)
    stack = _stack(
        settings,
        embedding_scale=settings.integer("hidden_size") ** 0.5,
        rotary=rotary(far, settings.integer("head_dim")),
        windowed_rotary=rotary(near, settings.integer("head_dim")),
        norm_placement="both",
        attention_scale=settings.number("query_pre_attn_scalar", 256) ** -0.5,
        query_key_norm=True,
        activation=settings.activation("hidden_activation", "gelu_pytorch_tanh"),
        **_windows(settings, lambda layer: layer % period != 0),
    )
    return _plan(settings, contents, stack, _GEMMA_NORMS, gain_less=1.0)


def gemma3(settings: Settings, contents: Contents) -> Conversion:
    """The language model inside a Gemma 3 that also reads images."""
    text = settings.section("text_config").with_defaults(tie_word_embeddings=settings.flag("tie_word_embeddings", True))
    plan = gemma3_text(text, contents)
    return dataclasses.replace(plan, set_aside=(*plan.set_aside, "vision_tower.*", "multi_modal_projector.*"))


def _stack(settings: Settings, **particular: Any) -> StackConfig:
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    head_width = settings.integer("head_dim", width // heads)
    rope = rope_settings(settings, rope_theta=settings.number("rope_theta", 10_000))
    settings.require(partial_rotary_factor=1, rope_interleaved=False)
    rope.require(partial_rotary_factor=1)
    bias = settings.flag("attention_bias", False)
    if is_yarn(rope):  # Versions of transformers disagree on which of the two counts.
        settings.require(original_max_position_embeddings=rope.values.get("original_max_position_embeddings"))
    positions = settings.integer("max_position_embeddings")
    rotation = yarn(rope, head_width, positions) if is_yarn(rope) else Rotation(rotary(rope, head_width), positions)
    usual = StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=width,
        layers=settings.integer("num_hidden_layers"),
        heads=heads,
        head_width=head_width,
        feed_forward_width=settings.integer("intermediate_size"),
        max_positions=rotation.positions,
        rotary=rotation.rotary,
        attention_scale=rotation.attention_scale,
        norm="rms",
        norm_epsilon=settings.number("rms_norm_eps", 1e-6),
        norm_placement="before",
        final_norm=True,
        key_value_heads=settings.integer("num_key_value_heads", heads),
        query_key_value_bias=bias,
        attention_output_bias=bias,
        activation=settings.activation("hidden_act", "silu"),
        gated=True,
        feed_forward_bias=False,
    )
    return dataclasses.replace(usual, **particular)


def _every_layer_windowed(settings: Settings) -> dict[str, Any]:
    if "sliding_window" in settings.nulls:
        return {}
    return _windows(settings.with_defaults(sliding_window=4096), lambda _: True)


def _qwen_windows(settings: Settings) -> dict[str, Any]:
    if not settings.flag("use_sliding_window", False):
        return {}
    full_layers = settings.integer("max_window_layers", 28, least=0)
    return _windows(settings, lambda layer: layer > full_layers and "sliding_window" in settings)


def _windows(settings: Settings, usually_windowed: Callable[[int], bool]) -> dict[str, Any]:
    """`layer_types` says which layers have a window. Older configs have a rule, of the layer from 1."""
    layers = range(1, settings.integer("num_hidden_layers") + 1)
    kinds = settings.items("layer_types") or [_WINDOWED if usually_windowed(n) else _FULL for n in layers]
    if len(kinds) != len(layers) or any(kind not in (_WINDOWED, _FULL) for kind in kinds):
        settings.refuse("layer_types", f"{_WINDOWED} or {_FULL} for each of {len(layers)} layers")
    windowed = tuple(layer for layer in layers if kinds[layer - 1] == _WINDOWED)
    return {"window": settings.integer("sliding_window"), "windowed_layers": windowed} if windowed else {}


def _plan(
    settings: Settings,
    contents: Contents,
    stack: StackConfig,
    norms: dict[str, str] = _NORMS,
    gain_less: float = 0,
) -> Conversion:
    """Gemma stores each norm's gain less 1."""
    block = _PROJECTIONS | {ours: Stored(theirs, plus=gain_less) for ours, theirs in norms.items()}
    table = under("blocks/", "layers.{}.", block) | {"final_norm": Stored("norm", plus=gain_less)}
    head = HeadConfig(tied=settings.flag("tie_word_embeddings", False))
    return decoder_plan(contents, stack, head, table, "embed_tokens", "lm_head")
