"""Encoder-decoders that share their weights' names: post-norm BART and Marian; pre-norm mBART, M2M100 and NLLB."""

from typing import Any

from geomjax.models import HeadConfig, StackConfig, TransformerConfig
from geomjax.models.positions import sinusoids, timing_signal

from ..plan import Contents, Conversion, Stored, Table, attention, under
from ..settings import Settings

_SIDES = ("encoder", "decoder")
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_BLOCK: Table = {
    **attention("self_attention", "self_attn.", *_PROJECTIONS),
    **attention("cross_attention", "encoder_attn.", *_PROJECTIONS),
    "feed_forward/up": "fc1",
    "feed_forward/down": "fc2",
    "norm_self_attention": "self_attn_layer_norm",
    "norm_cross_attention": "encoder_attn_layer_norm",
    "norm_feed_forward": "final_layer_norm",
}


def marian(settings: Settings, contents: Contents) -> Conversion:
    settings.require(normalize_embedding=False, static_position_embeddings=True)
    shared = settings.flag("share_encoder_decoder_embeddings", True)
    source_size = settings.integer("vocab_size")
    target_size = source_size if shared else settings.integer("decoder_vocab_size", source_size)
    encoder = _stack(settings, "encoder", vocabulary_size=source_size, absolute_positions="sinusoidal")
    decoder = _stack(settings, "decoder", vocabulary_size=target_size, absolute_positions="sinusoidal")
    bias = contents.saved_as == "language_model" or "final_logits_bias" in contents.names
    positions = sinusoids(settings.integer("max_position_embeddings"), encoder.width)
    fixed = {f"{side}.embed_positions.weight": positions for side in _SIDES}
    return _plan(settings, contents, encoder, decoder, shared=shared, bias=bias, fixed=fixed)


def bart(settings: Settings, contents: Contents) -> Conversion:
    settings.require(normalize_embedding=True, static_position_embeddings=False, extra_pos_embeddings=2)
    encoder, decoder = _stacks(settings, embedding_norm=True)
    # BART's own releases have no bias, and transformers then takes zeros.
    return _plan(settings, contents, encoder, decoder, shared=True, bias="final_logits_bias" in contents.names)


def mbart(settings: Settings, contents: Contents) -> Conversion:
    settings.require(normalize_embedding=True, static_position_embeddings=False, extra_pos_embeddings=2)
    encoder, decoder = _stacks(settings, embedding_norm=True, norm_placement="before", final_norm=True)
    return _plan(settings, contents, encoder, decoder, shared=True, bias="final_logits_bias" in contents.names)


def m2m_100(settings: Settings, contents: Contents) -> Conversion:
    """NLLB too. As in fairseq, positions are numbered from after the id of padding."""
    settings = settings.with_defaults(scale_embedding=True, activation_function="relu", max_position_embeddings=1024)
    encoder, decoder = _stacks(settings, norm_placement="before", final_norm=True)
    first = settings.integer("pad_token_id", 1, least=0) + 1
    positions = timing_signal(first, settings.integer("max_position_embeddings"), encoder.width)
    computed = {f"{side}/position_embedding": positions for side in _SIDES}
    return _plan(settings, contents, encoder, decoder, shared=True, bias=False, computed=computed)


def token_embeddings(contents: Contents, *, shared: bool, tied: bool) -> Table:
    """One table may be stored under up to four names. T5 has the same ones."""
    encoder, decoder = separate = [f"{side}.embed_tokens.weight" for side in _SIDES]
    head = ("lm_head.weight",) if tied else ()
    if shared and (tied or not all(name in contents.names for name in separate)):
        entries = [Stored("shared.weight", copies=(encoder, decoder, *head))] * 2
    else:
        entries = [Stored(encoder), Stored(decoder, copies=head)]
    table: Table = {f"{side}/token_embedding": entry for side, entry in zip(_SIDES, entries, strict=True)}
    return table | {"head/unembedding": "lm_head.weight"}


def _stacks(settings: Settings, **particular: Any) -> list[StackConfig]:
    """Both, with one vocabulary and a table of positions."""
    size = settings.integer("vocab_size")
    return [_stack(settings, side, vocabulary_size=size, absolute_positions="learned", **particular) for side in _SIDES]


def _stack(settings: Settings, side: str, **particular: Any) -> StackConfig:
    width = settings.integer("d_model")
    return StackConfig(
        width=width,
        layers=settings.integer(f"{side}_layers"),
        heads=settings.integer(f"{side}_attention_heads"),
        head_width=settings.head_width("d_model", f"{side}_attention_heads"),
        feed_forward_width=settings.integer(f"{side}_ffn_dim"),
        max_positions=settings.integer("max_position_embeddings"),
        embedding_scale=width**0.5 if settings.flag("scale_embedding", False) else 1.0,
        activation=settings.activation("activation_function", "gelu"),
        **particular,
    )


def _plan(
    settings: Settings,
    contents: Contents,
    encoder: StackConfig,
    decoder: StackConfig,
    *,
    shared: bool,
    bias: bool,
    **particular: Any,
) -> Conversion:
    settings.require(normalize_before=decoder.norm_placement == "before", add_final_layer_norm=decoder.final_norm)
    tied = settings.flag("tie_word_embeddings", True)
    head = HeadConfig(tied=tied, bias=bias) if contents.has_head(None if tied else "lm_head.weight") else None
    table = token_embeddings(contents, shared=shared, tied=tied)
    table["head/bias"] = Stored("final_logits_bias", as_row=True)
    for side in _SIDES:
        table[f"{side}/position_embedding"] = Stored(f"{side}.embed_positions.weight", skipped_rows=2)
        table[f"{side}/embedding_norm"] = f"{side}.layernorm_embedding"
        table[f"{side}/final_norm"] = f"{side}.layer_norm"
        table |= under(f"{side}/blocks/", side + ".layers.{}.", _BLOCK)
    return Conversion(
        config=TransformerConfig(encoder=encoder, decoder=decoder, head=head),
        table=table,
        redundant=("shared.weight", "encoder.version", "decoder.version", "*.embed_positions.weights"),
        set_aside=("classification_head.*", "qa_outputs.*"),
        **particular,
    )
