"""GPT-2, GPT-J and GPT-NeoX (Pythia): decoders with a LayerNorm before each branch."""

from typing import Any

from geomjax.models import HeadConfig, StackConfig, TransformerConfig

from ..plan import Contents, Conversion, Stored, Table, attention, embeddings, under
from ..settings import Settings
from .rotary import rope_settings, rotary

_BUFFERS = (
    "*.attn.bias",
    "*.attention.bias",
    "*.masked_bias",
    "*.rotary_emb.inv_freq",
    "*.attn.embed_positions",
)
_TASK_HEADS = ("score.*", "classifier.*", "qa_outputs.*", "multiple_choice_head.*")


def gpt2(settings: Settings, contents: Contents) -> Conversion:
    scale = None if settings.flag("scale_attn_weights", True) else 1.0
    stack = _stack(settings, absolute_positions="learned", attention_scale=scale)
    # Dividing a layer's queries by its number divides its attention scores.
    by_layer = settings.flag("scale_attn_by_inverse_layer_idx", False)
    block: Table = {
        "self_attention/query": Stored("attn.c_attn", transposed=False, third=0, over_layer_number=by_layer),
        "self_attention/key": Stored("attn.c_attn", transposed=False, third=1),
        "self_attention/value": Stored("attn.c_attn", transposed=False, third=2),
        "self_attention/output": Stored("attn.c_proj", transposed=False),
        "feed_forward/up": Stored("mlp.c_fc", transposed=False),
        "feed_forward/down": Stored("mlp.c_proj", transposed=False),
        "norm_self_attention": "ln_1",
        "norm_feed_forward": "ln_2",
    }
    table: Table = {
        "position_embedding": "wpe.weight",
        **under("blocks/", "h.{}.", block),
        "final_norm": "ln_f",
    }
    head = HeadConfig(tied=settings.flag("tie_word_embeddings", True))
    return decoder_plan(contents, stack, head, table, "wte", "lm_head")


def gptj(settings: Settings, contents: Contents) -> Conversion:
    stack = _stack(
        settings,
        rotary=rotary(Settings({"rope_theta": 10_000}), settings.integer("rotary_dim", 64), interleaved=True),
        parallel_branches=True,
        query_key_value_bias=False,
        attention_output_bias=False,
    )
    block: Table = {
        **attention("self_attention", "attn.", "q_proj", "k_proj", "v_proj", "out_proj"),
        "feed_forward/up": "mlp.fc_in",
        "feed_forward/down": "mlp.fc_out",
        "norm_self_attention": "ln_1",
        "norm_feed_forward": "ln_1",
    }
    head = HeadConfig(tied=settings.flag("tie_word_embeddings", False), bias=True)
    table = under("blocks/", "h.{}.", block) | {"final_norm": "ln_f"}
    return decoder_plan(contents, stack, head, table, "wte", "lm_head")


def gpt_neox(settings: Settings, contents: Contents) -> Conversion:
    heads = settings.integer("num_attention_heads")
    head_width = settings.head_width("hidden_size", "num_attention_heads")
    rope = rope_settings(
        settings,
        rope_theta=settings.number("rotary_emb_base", 10_000),
        partial_rotary_factor=settings.number("rotary_pct", 0.25),
    )
    bias = settings.flag("attention_bias", True)
    stack = StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=settings.integer("hidden_size"),
        layers=settings.integer("num_hidden_layers"),
        heads=heads,
        head_width=head_width,
        feed_forward_width=settings.integer("intermediate_size"),
        max_positions=settings.integer("max_position_embeddings", 2048),
        rotary=rotary(rope, int(head_width * rope.number("partial_rotary_factor"))),
        norm_epsilon=settings.number("layer_norm_eps", 1e-5),
        norm_placement="before",
        final_norm=True,
        parallel_branches=settings.flag("use_parallel_residual", True),
        query_key_value_bias=bias,
        attention_output_bias=bias,
        activation=settings.activation("hidden_act", "gelu"),
    )
    block: Table = {
        **{
            f"self_attention/{name}": Stored("attention.query_key_value", third=third, fused_groups=heads)
            for third, name in enumerate(["query", "key", "value"])
        },
        "self_attention/output": "attention.dense",
        "feed_forward/up": "mlp.dense_h_to_4h",
        "feed_forward/down": "mlp.dense_4h_to_h",
        "norm_self_attention": "input_layernorm",
        "norm_feed_forward": "post_attention_layernorm",
    }
    head = HeadConfig(tied=settings.flag("tie_word_embeddings", False))
    table = under("blocks/", "layers.{}.", block) | {"final_norm": "final_layer_norm"}
    unembedding = "lm_head" if "lm_head.weight" in contents.names else "embed_out"
    return decoder_plan(contents, stack, head, table, "embed_in", unembedding)


def decoder_plan(
    contents: Contents, stack: StackConfig, head: HeadConfig, table: Table, embedding: str, unembedding: str
) -> Conversion:
    """A decoder alone, given the table of its stack."""
    weight, bias = f"{unembedding}.weight", f"{unembedding}.bias"
    has_head = contents.has_head(bias if head.bias else None if head.tied else weight)
    return Conversion(
        config=TransformerConfig(decoder=stack, head=head if has_head else None),
        table={
            **under("decoder/", "", table),
            **embeddings("decoder", f"{embedding}.weight", weight, head.tied),
            "head/bias": bias,
        },
        redundant=_BUFFERS,
        set_aside=_TASK_HEADS,
    )


def _stack(settings: Settings, **particular: Any) -> StackConfig:
    width = settings.integer("n_embd")
    return StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=width,
        layers=settings.integer("n_layer"),
        heads=settings.integer("n_head"),
        head_width=settings.head_width("n_embd", "n_head"),
        feed_forward_width=settings.integer("n_inner", 4 * width),
        max_positions=settings.integer("n_positions"),
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-5),
        norm_placement="before",
        final_norm=True,
        activation=settings.activation("activation_function", "gelu_new"),
        **particular,
    )
