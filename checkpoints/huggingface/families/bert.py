"""BERT, RoBERTa (and XLM-R, which differs only in its tokenizer) and DistilBERT."""

from geomjax.models import HeadConfig, StackConfig, TransformerConfig
from geomjax.models.config import Activation

from ..plan import Contents, Conversion, Stored, Table, attention, embeddings, under
from ..settings import Settings

_BLOCK: Table = {
    **attention("self_attention", "attention.", "self.query", "self.key", "self.value", "output.dense"),
    "feed_forward/up": "intermediate.dense",
    "feed_forward/down": "output.dense",
    "norm_self_attention": "attention.output.LayerNorm",
    "norm_feed_forward": "output.LayerNorm",
}
_DISTILLED_BLOCK: Table = {
    **attention("self_attention", "attention.", "q_lin", "k_lin", "v_lin", "out_lin"),
    "feed_forward/up": "ffn.lin1",
    "feed_forward/down": "ffn.lin2",
    "norm_self_attention": "sa_layer_norm",
    "norm_feed_forward": "output_layer_norm",
}
_TASK_HEADS = (
    "pooler.*",
    "cls.*",
    "lm_head.*",
    "vocab_*",
    "classifier.*",
    "pre_classifier.*",
    "qa_outputs.*",
)


def bert(settings: Settings, contents: Contents) -> Conversion:
    stack = _stack(settings, skipped_positions=0)
    table = under("encoder/blocks/", "encoder.layer.{}.", _BLOCK) | _head(
        settings, contents, "cls.predictions.", "transform.dense", "transform.LayerNorm"
    )
    return _plan(settings, contents, stack, table, stack.activation, "cls.predictions.decoder.weight")


def roberta(settings: Settings, contents: Contents) -> Conversion:
    skipped = settings.integer("pad_token_id", 1, least=0) + 1  # Positions count on from the pad token's id.
    table = under("encoder/blocks/", "encoder.layer.{}.", _BLOCK) | _head(
        settings, contents, "lm_head.", "dense", "layer_norm"
    )
    table["encoder/position_embedding"] = Stored("embeddings.position_embeddings.weight", skipped_rows=skipped)
    return _plan(settings, contents, _stack(settings, skipped), table, "gelu", "lm_head.decoder.weight")


def distilbert(settings: Settings, contents: Contents) -> Conversion:
    stack = StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=settings.integer("dim"),
        layers=settings.integer("n_layers"),
        heads=settings.integer("n_heads"),
        head_width=settings.head_width("dim", "n_heads"),
        feed_forward_width=settings.integer("hidden_dim"),
        max_positions=settings.integer("max_position_embeddings"),
        embedding_norm=True,
        absolute_positions="learned",  # With sinusoidal_pos_embds, the table is stored all the same.
        norm_epsilon=1e-12,
        activation=settings.activation("activation", "gelu"),
    )
    table: Table = {
        **under("encoder/blocks/", "layer.{}.", _DISTILLED_BLOCK),
        "head/transform": "vocab_transform",
        "head/norm": "vocab_layer_norm",
        "head/bias": "vocab_projector.bias",
    }
    return _plan(settings, contents, stack, table, stack.activation, "vocab_projector.weight")


def _stack(settings: Settings, skipped_positions: int) -> StackConfig:
    settings.require(position_embedding_type="absolute", is_decoder=False)
    return StackConfig(
        vocabulary_size=settings.integer("vocab_size"),
        width=settings.integer("hidden_size"),
        layers=settings.integer("num_hidden_layers"),
        heads=settings.integer("num_attention_heads"),
        head_width=settings.head_width("hidden_size", "num_attention_heads"),
        feed_forward_width=settings.integer("intermediate_size"),
        max_positions=settings.integer("max_position_embeddings", least=skipped_positions + 1) - skipped_positions,
        embedding_norm=True,
        token_types=settings.integer("type_vocab_size", 2),
        absolute_positions="learned",
        norm_epsilon=settings.number("layer_norm_eps", 1e-12),
        activation=settings.activation("hidden_act", "gelu"),
    )


def _head(settings: Settings, contents: Contents, prefix: str, dense: str, norm: str) -> Table:
    """The bias has two names. Where they are not tied, the one in `decoder` is the one in use."""
    outer, inner = f"{prefix}bias", f"{prefix}decoder.bias"
    apart = not settings.flag("tie_word_embeddings", True) and inner in contents.names
    bias = Stored(inner) if apart else Stored(outer, copies=(inner,))
    return {"head/transform": prefix + dense, "head/norm": prefix + norm, "head/bias": bias}


def _plan(
    settings: Settings,
    contents: Contents,
    stack: StackConfig,
    table: Table,
    transform: Activation,
    decoder: str,
) -> Conversion:
    tied = settings.flag("tie_word_embeddings", True)
    head = HeadConfig(tied=tied, bias=True, transform=transform)
    has_head = contents.has_head(f"{table['head/transform']}.weight")
    common: Table = {
        **embeddings("encoder", "embeddings.word_embeddings.weight", decoder, tied and has_head),
        "encoder/position_embedding": "embeddings.position_embeddings.weight",
        "encoder/type_embedding": "embeddings.token_type_embeddings.weight",
        "encoder/embedding_norm": "embeddings.LayerNorm",
    }
    return Conversion(
        config=TransformerConfig(encoder=stack, head=head if has_head else None),
        table=common | table,
        redundant=("embeddings.position_ids", "embeddings.token_type_ids"),
        set_aside=_TASK_HEADS,
    )
