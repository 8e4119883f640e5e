"""M2M100, NLLB and mBART, which are told the language of each side by a token."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from geomjax.errors import InputError

from ...spans import Spelling
from ..files import ModelFiles
from ..settings import Settings
from . import pipeline
from .options import Options, id_of, read_ids
from .sentence_piece import SentencePieceSide, open_model
from .sides import Side

_LOG = logging.getLogger(__name__)
_PIECES = "sentencepiece.bpe.model"
_LANGUAGE_TOKEN = re.compile(r"__(?P<name>[a-z]{2,3})__|[a-z]{2}_[A-Z]{2}|[a-z]{3}_[A-Z][a-z]{3}")

# In the order of their ids, which the older folders do not store.
_M2M100 = {
    "m2m100": "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl gu ha he hi hr "
    "ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn mr ms my ne nl no ns oc or pa pl ps "
    "pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur uz vi wo xh yi yo zh zu",
    "wmt21": "en ha is ja cs ru zh de",
}
_MBART = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV my_MM ne_NP "
    "nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_MBART_50 = (
    f"{_MBART} af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE "
    "sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
)


class Languages(NamedTuple):
    """A pair of languages as the model names them, such as "en", "eng_Latn" or "en_XX"."""

    source: str | None = None
    target: str | None = None


class Bilingual(NamedTuple):
    languages: Languages
    source: Side
    target: Side
    generation: Mapping[str, int | None]  # The settings that make it translate into the target language.


@dataclasses.dataclass(frozen=True)
class _Marked:
    """A vocabulary, with tokens around every text."""

    side: Side
    before: list[int]
    after: list[int]

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*self.before, *ids, *self.after] for ids in self.side.encode(texts)]

    def piece(self, number: int) -> str | None:
        return self.side.piece(number)

    def spelling(self, number: int) -> Spelling:
        return self.side.spelling(number)

    def decode(self, ids: Sequence[int]) -> str:
        return self.side.decode([number for number in ids if number not in self.before])


def read(files: ModelFiles, config: Settings, options: Options, asked: Languages) -> Bilingual | None:
    """The vocabularies for translating between these languages, or None if the model has no language tokens."""
    usual = {"m2m_100": "Nllb" if "tokenizer.json" in files else "M2M100", "mbart": "MBart"}
    if config.text("model_type") not in usual:
        return None
    kind = options.text("tokenizer_class", config.text("tokenizer_class", usual[config.text("model_type")]))
    kind = kind.removesuffix("Fast").removesuffix("Tokenizer")
    side = _unmarked(files, config.text("model_type"), kind, options)
    ids = {piece: n for n in range(config.integer("vocab_size")) if (piece := side.piece(n))}
    known = {match["name"] or piece: n for piece, n in ids.items() if (match := _LANGUAGE_TOKEN.fullmatch(piece))}
    if not known:
        return None
    if kind not in ("M2M100", "Nllb", "MBart", "MBart50"):
        raise InputError(f"its tokenizer, {kind}, marks languages in a way that is not implemented.")
    options.require(legacy_behaviour=False)
    languages = _chosen(asked, options, known, files.name)
    source, target = (known[name or ""] for name in languages)
    end = id_of(options.token("eos", "</s>"), ids)
    if kind == "MBart":  # The source ends with its language, and the target's starts the decoder.
        generation = {"decoder_start_token_id": target, "forced_bos_token_id": None}
        return Bilingual(languages, _Marked(side, [], [end, source]), _Marked(side, [], [end]), generation)
    generation = {"decoder_start_token_id": end, "forced_bos_token_id": target}
    return Bilingual(languages, _Marked(side, [source], [end]), _Marked(side, [target], [end]), generation)


def _unmarked(files: ModelFiles, model_type: str, kind: str, options: Options) -> Side:
    """The vocabulary, adding no token of its own."""
    if kind == "M2M100":
        codes = _M2M100.get(options.text("language_codes", "m2m100")) or options.refuse(
            "language_codes", "m2m100, wmt21"
        )
        ids, special = read_ids(files, "vocab.json"), [f"__{code}__" for code in codes.split()]
        ids |= {token: number for number, token in enumerate(special, len(ids))}
        return SentencePieceSide(open_model(files, _PIECES), ids, options, special=["<s>", "</s>", *special])
    if "tokenizer.json" in files or kind not in ("MBart", "MBart50"):
        return pipeline.PipelineSide(pipeline.described(files, model_type, options) | {"post_processor": None})
    processor = open_model(files, _PIECES)
    special = [*(_MBART if kind == "MBart" else _MBART_50).split(), "<mask>"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *processor.id_to_piece(list(range(3, len(processor)))), *special]
    ids = {piece: number for number, piece in enumerate(pieces)}
    return SentencePieceSide(processor, ids, options, special=["<s>", "</s>", *special])


def _chosen(asked: Languages, options: Options, known: dict[str, int], name: str) -> Languages:
    """transformers takes English where it is told nothing, and saves that. So only a saved pair counts."""
    saved = Languages(options.text("src_lang", ""), options.text("tgt_lang", ""))
    if asked == Languages() and all(saved) and saved.source != saved.target:
        _LOG.info("Taking %s to translate from %s into %s, as its tokenizer says.", name, *saved)
        asked = saved
    for side, language in asked._asdict().items():
        if language not in known:
            fault = (
                f"it has no language {language!r}" if language else f"it is multilingual, and lacks a {side} language"
            )
            near = [one for one in known if language and one[:2] == language[:2].lower()]
            names = near or list(known)[:10]
            raise InputError(f"{fault}. Give source_language and target_language, such as {', '.join(names)}.")
    return asked
