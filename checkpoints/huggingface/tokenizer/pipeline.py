"""Vocabularies that the `tokenizers` library runs: tokenizer.json, or older files described as one."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from geomjax.errors import InputError

from ...spans import Spelling, spell_sentence_piece
from ..files import ModelFiles
from ..settings import Settings
from .options import Options, id_of, read_ids

Description = dict[str, Any]  # The content of a tokenizer.json.

_BERT_TOKENS = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
_ROBERTA_TOKENS = {"unk": "<unk>", "sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_OVERRIDES = [
    ("normalizer", "BertNormalizer", "lowercase", "do_lower_case"),
    ("normalizer", "BertNormalizer", "strip_accents", "strip_accents"),
    ("normalizer", "BertNormalizer", "handle_chinese_chars", "tokenize_chinese_chars"),
    ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space"),
]


class PipelineSide:
    def __init__(self, description: Description) -> None:
        text = json.dumps(description | {"truncation": None, "padding": None})
        try:
            tokenizer: Any = tokenizers.Tokenizer.from_str(text)
            # From version 1, only a compiled tokenizer encodes.
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # Before version 1, the library raises nothing narrower.
            raise InputError(f"the tokenizer cannot be read: {error}. Copy or download it again.") from error
        self._spells_bytes = (description.get("decoder") or {}).get("type") == "ByteLevel"
        model = description.get("model") or {}
        self._continuing = model.get("continuing_subword_prefix") or ""
        unknown = model.get("unk_token")
        self._unknown = self._tokenizer.token_to_id(unknown) if unknown else model.get("unk_id")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(encoding.ids) for encoding in self._tokenizer.encode_batch(list(texts))]

    def encode_pairs(self, firsts: Sequence[str], seconds: Sequence[str]) -> list[tuple[list[int], list[int]]]:
        encodings = self._tokenizer.encode_batch(list(zip(firsts, seconds, strict=True)))
        return [(list(encoding.ids), list(encoding.type_ids)) for encoding in encodings]

    def piece(self, number: int) -> str | None:
        """Byte-level tokens are shown as their text, with SentencePiece's mark for a space."""
        token = self._tokenizer.id_to_token(number)
        if not token or not self._spells_bytes or not set(token) <= _byte_of_letter().keys():
            return token
        text = bytes(map(_byte_of_letter().__getitem__, token)).decode(errors="backslashreplace")
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text).replace(" ", "▁")

    def spelling(self, number: int) -> Spelling:
        token = self._tokenizer.id_to_token(number)
        if token is None or number == self._unknown:
            return None
        if self._spells_bytes and set(token) <= _byte_of_letter().keys():
            return bytes(map(_byte_of_letter().__getitem__, token))
        return spell_sentence_piece(token.removeprefix(self._continuing) or token)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=True)


def read(files: ModelFiles, model_type: str, options: Options) -> PipelineSide | None:
    if "tokenizer.json" in files:
        description = described(files, model_type, options)
    elif "vocab.txt" in files:
        description = _word_pieces(files, options)
    elif "vocab.json" in files or "merges.txt" in files:
        description = _byte_pairs(files, model_type, options)
    else:
        return None
    return PipelineSide(description)


def described(files: ModelFiles, model_type: str, options: Options) -> Description:
    """tokenizer.json, as transformers amends it."""
    description = _with_options(files.json("tokenizer.json"), options)
    return _without_loose_spaces(description) if model_type in ("t5", "mt5", "xlm-roberta", "mbart") else description


def _with_options(description: Description, options: Options) -> Description:
    """As in transformers, tokenizer_config.json overrides a few settings, and may add tokens."""
    saved = Settings(description, "tokenizer.json")
    for part, kind, name, option in _OVERRIDES:
        if saved.section(part).values.get("type") == kind and option in options:
            description[part][name] = options.flag(option, False)
    known = {token.get("content") for token in saved.items("added_tokens") if isinstance(token, dict)}
    further = [token for token in _added_tokens({}, options, {}) if token["content"] not in known]
    return description | {"added_tokens": saved.items("added_tokens") + further}


def _without_loose_spaces(description: Description) -> Description:
    """Some files make a token of a space that ends the text. SentencePiece and transformers do not."""
    splitter = description.get("pre_tokenizer") or {}
    if splitter.get("type") == "Metaspace":
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, splitter]}
    return description | {"pre_tokenizer": splitter or None}


def _word_pieces(files: ModelFiles, options: Options) -> Description:
    ids = {token: number for number, token in enumerate(files.lines("vocab.txt"))}
    unknown = options.token("unk", "[UNK]")
    id_of(unknown, ids)
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(ids, options, _BERT_TOKENS),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": options.flag("tokenize_chinese_chars", True),
            "strip_accents": options.values.get("strip_accents"),
            "lowercase": options.flag("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {"type": "WordPiece", "vocab": ids, **model},
        "post_processor": _between(ids, options, _BERT_TOKENS),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def _byte_pairs(files: ModelFiles, model_type: str, options: Options) -> Description:
    if model_type not in ("gpt2", "gptj", "roberta", "bart"):
        raise InputError(f"tokenizer.json is missing, and vocab.json does not say how {model_type} splits text.")
    ids = read_ids(files, "vocab.json")
    merges = [line for line in files.lines("merges.txt") if line and not line.startswith("#version")]
    if not merges or any(line.count(" ") != 1 for line in merges):
        raise InputError("merges.txt should hold two tokens on each line. Copy or download it again.")
    options.require(add_bos_token=False, add_eos_token=False)
    wrapped = model_type in ("roberta", "bart")
    usual = _ROBERTA_TOKENS if wrapped else {"eos": "<|endoftext|>"}
    return {
        "version": "1.0",
        "added_tokens": _added_tokens(ids, options, usual),
        "normalizer": None,
        "pre_tokenizer": _BYTE_LEVEL | {"add_prefix_space": options.flag("add_prefix_space", False)},
        "model": {"type": "BPE", "vocab": ids, "merges": merges},
        "post_processor": _between(ids, options, usual) if wrapped else None,
        "decoder": _BYTE_LEVEL,
    }


def _between(ids: dict[str, int], options: Options, usual: dict[str, str]) -> Description:
    tokens = {role: options.token(role, usual[role]) for role in ("cls", "sep")}
    return {"type": "BertProcessing"} | {role: [token, id_of(token, ids)] for role, token in tokens.items()}


def _added_tokens(ids: dict[str, int], options: Options, usual: dict[str, str]) -> list[Description]:
    special = options.special_tokens(**usual)
    tokens = {token: {"id": ids[token], "content": token} for token in special & ids.keys()}
    tokens |= {token["content"]: token for token in options.added_tokens()}
    return [
        {"single_word": False, "lstrip": text == "<mask>", "rstrip": False}
        | {"normalized": text not in special, "special": text in special}
        | token
        for text, token in sorted(tokens.items(), key=lambda item: item[1]["id"])
    ]


@functools.cache
def _byte_of_letter() -> dict[str, int]:
    """GPT-2 spells a visible Latin-1 byte as itself, and the others, in order, from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {chr(256 + n): byte for n, byte in enumerate(hidden)}
