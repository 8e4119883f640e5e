"""Translates Marian's settings into our config, and names where it stores our weights."""

import re

import numpy as np

from geomjax.errors import InputError
from geomjax.models import HeadConfig, StackConfig, TransformerConfig
from geomjax.models.positions import timing_signal

from ..huggingface.plan import Conversion, Stored, Table, under
from ..huggingface.settings import Settings

_POSITIONS = 1024  # Marian has no limit, but by default reads at most 1,000 tokens.
_NEVER = -10_000.0  # A logit whose probability is exactly 0, even in float64.
# After release 1.12.0, pre-norm began to normalise keys and values too, and GELU became exact.
_OLDEST_CHECKED = (1, 12, 31)

_REQUIRED = {
    "type": "transformer",
    "factors-dim-emb": 0,
    "lemma-dependency": "",
    "lemma-dim-emb": 0,
    "right-left": False,
    "special-vocab": [],
    "transformer-attention-mask": "default",
    "transformer-decoder-autoreg": "self-attention",
    "transformer-disable-position-embeddings": False,
    "transformer-ffn-depth": 2,
    "transformer-no-affine": False,
    "transformer-no-bias": False,
    "transformer-no-projection": False,
    "transformer-pool": False,
    "transformer-tied-layers": [],
    "transformer-train-position-embeddings": False,
    "transformer-train-positions": False,
    "ulr": False,
}
_READ = re.compile(
    r"version|input-types|dim-(emb|vocabs)|(enc|dec)-depth|output-omit-bias|tied-embeddings(-all|-src)?"
    r"|transformer-(heads|(decoder-)?dim-ffn|decoder-ffn-depth|ffn-activation|preprocess|postprocess(-emb|-top)?)"
)
# These matter only to other types of model, to training, or to a setting that is refused.
_IDLE = re.compile(
    r"(bert|ulr)-.*|(enc|dec)-cell.*|enc-type|dim-rnn|skip|layer-normalization|factors-combine|separator-symbol"
    r"|transformer-(aan-.*|alibi-.*|dim-aan|rnn-projection|guided-alignment-layer)"
)


def make_plan(settings: Settings) -> Conversion:
    """Marian's decoder starts from a vector of zeros. That is one more token here, which is never predicted."""
    _check(settings)
    tied_all = settings.flag("tied-embeddings-all", False)
    shared = tied_all or settings.flag("tied-embeddings-src", False)
    source_size, target_size = vocabulary_sizes(settings)
    encoder = _stack(settings, "enc", source_size + 1 if shared else source_size)
    decoder = _stack(settings, "dec", target_size + 1)
    head = HeadConfig(tied=tied_all or settings.flag("tied-embeddings", False), bias=True)
    table: Table = {
        "encoder/token_embedding": Stored("Wemb", added_row=0) if shared else "encoder_Wemb",
        "decoder/token_embedding": Stored("Wemb" if shared else "decoder_Wemb", added_row=0),
        "head/unembedding": Stored("decoder_ff_logit_out_Wt", added_row=0),
        "head/bias": Stored("decoder_ff_logit_out_b", as_row=True, added_row=_NEVER),
    }
    positions = timing_signal(0, _POSITIONS, encoder.width)
    computed = {"encoder/position_embedding": positions, "decoder/position_embedding": positions}
    if settings.flag("output-omit-bias", False):
        computed["head/bias"] = np.append(np.zeros(target_size), _NEVER)
    return Conversion(
        config=TransformerConfig(encoder=encoder, decoder=decoder, head=head),
        table=table | _table("encoder", encoder) | _table("decoder", decoder),
        computed=computed,
        first_layer=1,
        described_by=settings.file,
    )


def vocabulary_sizes(settings: Settings) -> tuple[int, int]:
    sizes = settings.items("dim-vocabs")
    if len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
        settings.refuse("dim-vocabs", "the sizes of one source and one target")
    return sizes[0], sizes[1]


def _check(settings: Settings) -> None:
    settings.require(**_REQUIRED)
    for name in settings.values:
        if name not in _REQUIRED and not _READ.fullmatch(name) and not _IDLE.fullmatch(name):
            raise InputError(f"{settings.file} has the setting {name}, which geomjax does not know, and so cannot run.")
    if any(kind != "sequence" for kind in settings.items("input-types")):
        settings.refuse("input-types", "sequence")
    if settings.integer("transformer-decoder-ffn-depth", 0, least=0) not in (0, 2):
        settings.refuse("transformer-decoder-ffn-depth", "2")
    if settings.integer("dim-emb", least=4) % 2:
        settings.refuse("dim-emb", "even widths")


def _stack(settings: Settings, side: str, vocabulary_size: int) -> StackConfig:
    width, inner = settings.integer("dim-emb"), settings.integer("transformer-dim-ffn")
    if side == "dec":
        inner = settings.integer("transformer-decoder-dim-ffn", 0, least=0) or inner
    letter = "r" if "r" in "".join(_operations(settings, when) for when in ("preprocess", "postprocess")) else "n"

    def norms(when: str, *implemented: str) -> str:
        """The operations, with n for this model's kind of norm."""
        allowed = [one.replace("n", letter) for one in implemented]
        if _operations(settings, when) not in allowed:
            settings.refuse(f"transformer-{when}", " or ".join(f'"{one}"' for one in allowed) + " here, beside d")
        return _operations(settings, when).replace(letter, "n")

    is_pre_norm = norms("preprocess", "", "n") == "n"
    norms("postprocess", "a" if is_pre_norm else "an")
    if is_pre_norm:
        _require_recent(settings, "transformer-preprocess", "did not normalise keys and values")
    activation = settings.text("transformer-ffn-activation")
    if activation not in ("relu", "swish", "gelu"):
        settings.refuse("transformer-ffn-activation", "relu, swish and gelu")
    if activation == "gelu":
        _require_recent(settings, "transformer-ffn-activation", "approximated GELU by a sigmoid")
    return StackConfig(
        vocabulary_size=vocabulary_size,
        width=width,
        layers=settings.integer(f"{side}-depth"),
        heads=settings.integer("transformer-heads"),
        head_width=settings.head_width("dim-emb", "transformer-heads"),
        feed_forward_width=inner,
        max_positions=_POSITIONS,
        embedding_scale=width**0.5,
        embedding_norm=norms("postprocess-emb", "", "n") == "n",
        absolute_positions="learned",
        norm="rms" if letter == "r" else "layer",
        norm_epsilon=1e-6,
        norm_placement="before" if is_pre_norm else "after",
        final_norm=norms("postprocess-top", "", "n") == "n",
        activation=activation,
    )


def _operations(settings: Settings, when: str) -> str:
    """The operations around a branch, without dropout: a adds the residual, n is LayerNorm and r is RMSNorm."""
    return settings.text(f"transformer-{when}", "").replace("d", "")


def _require_recent(settings: Settings, name: str, formerly: str) -> None:
    version = re.match(r"v?(\d+)\.(\d+)\.(\d+)", str(settings.values.get("version")))
    if version is None or tuple(map(int, version.groups())) < _OLDEST_CHECKED:
        raise InputError(
            f"{settings.file} has {name} = {settings.text(name)}, and the version {version and version[0]}. Marian "
            f"{formerly} until after 1.12.0, so geomjax reads this setting only from version "
            f"{'.'.join(map(str, _OLDEST_CHECKED))} on."
        )


def _table(side: str, stack: StackConfig) -> Table:
    kind = "rms" if stack.norm == "rms" else "ln"

    def norm(ours: str, theirs: str, suffix: str) -> Table:
        return {
            f"{ours}/gain": Stored(f"{theirs}_{kind}_scale{suffix}", as_row=True),
            f"{ours}/offset": Stored(f"{theirs}_{kind}_bias{suffix}", as_row=True),
        }

    def linear(ours: str, theirs: str, suffix: str) -> Table:
        return {
            f"{ours}/kernel": Stored(f"{theirs}_W{suffix}", transposed=False),
            f"{ours}/bias": Stored(f"{theirs}_b{suffix}", as_row=True),
        }

    placed = "_pre" if stack.norm_placement == "before" else ""
    block = linear("feed_forward/up", "ffn", "1") | linear("feed_forward/down", "ffn", "2")
    block |= norm("norm_feed_forward", "ffn_ffn", placed)
    for ours, theirs in [("self_attention", "self"), ("cross_attention", "context")]:
        block |= norm(f"norm_{ours}", f"{theirs}_Wo", placed)
        for projection in ("query", "key", "value", "output"):
            block |= linear(f"{ours}/{projection}", theirs, projection[0])
    table = under("blocks/", "l{}_", block) | norm("embedding_norm", "emb", "_pre") | norm("final_norm", "top", "")
    return under(f"{side}/", f"{side}_", table)
