"""T5 and mT5, with plain or gated feed-forward branches."""

from geomjax.models import HeadConfig, RelativeBias, StackConfig, TransformerConfig

from ..plan import Contents, Conversion, Table, attention, under
from ..settings import Settings
from .bart import token_embeddings


def t5(settings: Settings, contents: Contents) -> Conversion:
    # transformers 4 scales the head's input if it is tied. Version 5 calls every T5 tied, and has a flag.
    said_tied = settings.flag("tie_word_embeddings", True)
    scaled = settings.flag("scale_decoder_outputs", said_tied)
    tied = said_tied and (scaled or "lm_head.weight" not in contents.names)
    return _plan(settings, contents, tied=tied, scaled=scaled)


def mt5(settings: Settings, contents: Contents) -> Conversion:
    # transformers 5 calls every mT5 tied, and scales none. Version 4 did as for T5, but by default did not tie.
    said_tied = settings.flag("tie_word_embeddings", False)
    scaled = said_tied and settings.text("transformers_version", "").startswith("4.")
    tied = said_tied and (scaled or "lm_head.weight" not in contents.names)
    return _plan(settings.with_defaults(feed_forward_proj="gated-gelu"), contents, tied=tied, scaled=scaled)


def _plan(settings: Settings, contents: Contents, *, tied: bool, scaled: bool) -> Conversion:
    encoder = _stack(settings, settings.integer("num_layers"))
    decoder = _stack(settings, settings.integer("num_decoder_layers", encoder.layers))
    head = HeadConfig(tied=tied, input_scale=encoder.width**-0.5 if scaled else 1.0)
    if any(
        str(name).endswith(("T5EncoderModel", "T5ForTokenClassification")) for name in settings.items("architectures")
    ):
        config = TransformerConfig(encoder=encoder)
    else:
        has_head = contents.has_head(None if tied else "lm_head.weight")
        config = TransformerConfig(encoder=encoder, decoder=decoder, head=head if has_head else None)
    return Conversion(
        config=config,
        table=token_embeddings(contents, shared=True, tied=tied)
        | _table("encoder", encoder.gated)
        | _table("decoder", decoder.gated),
        # Early releases store a bias for cross-attention that no version of T5 reads.
        redundant=("shared.weight", "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"),
        set_aside=("classification_head.*", "classifier.*", "qa_outputs.*"),
    )


def _stack(settings: Settings, layers: int) -> StackConfig:
    kind = settings.text("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=settings.integer("d_model"),
        layers=layers,
        heads=settings.integer("num_heads"),
        head_width=settings.integer("d_kv"),
        feed_forward_width=settings.integer("d_ff"),
        relative_bias=RelativeBias(
            buckets=settings.integer("relative_attention_num_buckets", 32, least=4),
            max_distance=settings.integer("relative_attention_max_distance", 128),
        ),
        norm="rms",
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-6),
        norm_placement="before",
        final_norm=True,
        attention_scale=1.0,
        query_key_value_bias=False,
        attention_output_bias=False,
        activation=settings.with_defaults(dense_act_fn=activation).activation("dense_act_fn", activation),
        gated=settings.flag("is_gated_act", kind.startswith("gated-")),
        feed_forward_bias=False,
    )


def _table(side: str, gated: bool) -> Table:
    last = 1 if side == "encoder" else 2
    block: Table = {
        **attention("self_attention", "0.SelfAttention.", *"qkvo"),
        **attention("cross_attention", "1.EncDecAttention.", *"qkvo"),
        "feed_forward/gate": f"{last}.DenseReluDense.wi_0",
        "feed_forward/up": f"{last}.DenseReluDense.{'wi_1' if gated else 'wi'}",
        "feed_forward/down": f"{last}.DenseReluDense.wo",
        "norm_self_attention": "0.layer_norm",
        "norm_cross_attention": "1.layer_norm",
        "norm_feed_forward": f"{last}.layer_norm",
    }
    stack: Table = {
        "relative_bias": "block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        **under("blocks/", "block.{}.layer.", block),
        "final_norm": "final_layer_norm",
    }
    return under(f"{side}/", f"{side}.", stack)
