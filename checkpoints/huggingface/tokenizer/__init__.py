"""Tokenizers that give the ids transformers would, never cut or padded."""

from geomjax.errors import InputError
from geomjax.models import TransformerConfig

from ..files import ModelFiles
from . import pipeline, sentence_piece
from .chat import ChatTemplate
from .multilingual import Bilingual
from .options import Options
from .sides import Side, SidedTokenizer

_VOCABULARIES = ("tokenizer.json", "vocab.txt", "vocab.json", *sentence_piece.FILES)
TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "merges.txt"),
    *("source.spm", "target.spm", "target_vocab.json"),
)


def has_tokenizer(files: ModelFiles) -> bool:
    return any(file in files for file in _VOCABULARIES)


def read_tokenizer(
    files: ModelFiles, model_type: str, config: TransformerConfig, bilingual: Bilingual | None = None
) -> SidedTokenizer:
    options = Options.read(files)
    if bilingual:
        source, target = bilingual.source, bilingual.target
    else:
        source, target = _read_sides(files, model_type, options)
    sizes = (config.encoder or config.stack()).vocabulary_size, config.stack().vocabulary_size
    return SidedTokenizer(source, target, *sizes, ChatTemplate.read(files, model_type, options))


def _read_sides(files: ModelFiles, model_type: str, options: Options) -> tuple[Side, Side]:
    if "source.spm" in files or (model_type == "marian" and "tokenizer.json" not in files):
        return sentence_piece.marian(files, options)
    side = pipeline.read(files, model_type, options) or sentence_piece.read(files, model_type, options)
    if side is None:
        raise InputError("it has no tokenizer.json or other vocabulary. Save its tokenizer there with save_pretrained.")
    return side, side
