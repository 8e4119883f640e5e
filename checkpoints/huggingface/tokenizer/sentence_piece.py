"""Vocabularies that come as SentencePiece models: Marian's, and those of folders without tokenizer.json."""

import re
from collections.abc import Sequence
from typing import Any

import sentencepiece

from geomjax.errors import InputError

from ...spans import Spelling, spell_sentence_piece
from ...vocabulary import LANGUAGE_TAG
from ..files import ModelFiles
from .options import Options, id_of, read_ids

FILES = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model")


class SentencePieceSide:
    """SentencePiece splits the text, and `ids` numbers the pieces."""

    def __init__(
        self,
        processor: Any,
        ids: dict[str, int],
        options: Options,
        *,
        before: Sequence[str] = (),
        after: Sequence[str] = (),
        special: Sequence[str] = (),
        tags: bool = False,
    ) -> None:
        added = {token["content"]: token["id"] for token in options.added_tokens()}
        self._processor, self._ids = processor, added | ids
        self._pieces = {number: piece for piece, number in self._ids.items()}
        self._unknown = id_of(options.token("unk", "<unk>"), self._ids)
        self._before, self._after = ([id_of(token, self._ids) for token in side] for side in (before, after))
        usual = options.special_tokens(unk="<unk>", pad="<pad>") | {*before, *after, *special}
        self._special = usual & self._ids.keys()
        whole = map(re.escape, sorted(self._special | added.keys(), key=len, reverse=True))
        opening = [LANGUAGE_TAG.pattern] if tags else []
        if tags and options.flag("split_unknown_tags", False):
            opening = [f"^{re.escape(piece)}" for piece in ids if LANGUAGE_TAG.fullmatch(piece)]
        self._whole = re.compile(f"({'|'.join([*opening, *whole])})")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            [
                *self._before,
                *(self._ids.get(piece, self._unknown) for piece in self._split(text)),
                *self._after,
            ]
            for text in texts
        ]

    def piece(self, number: int) -> str | None:
        return self._pieces.get(number)

    def spelling(self, number: int) -> Spelling:
        return None if number == self._unknown else spell_sentence_piece(self._pieces[number])

    def decode(self, ids: Sequence[int]) -> str:
        pieces = [piece for piece in map(self.piece, ids) if piece and piece not in self._special]
        # A piece that only the other side's model knows comes back as it went in.
        return self._processor.decode_pieces(pieces).replace("▁", " ").strip() if pieces else ""

    def _split(self, text: str) -> list[str]:
        pieces = []
        for index, part in enumerate(self._whole.split(text)):
            pieces += [part] if index % 2 else self._split_plain(part)
        return pieces

    def _split_plain(self, text: str) -> list[str]:
        return self._processor.encode(text, out_type=str)


class _LlamaSide(SentencePieceSide):
    """A space opens the text once, where SentencePiece would put one after every special token too."""

    def _split(self, text: str) -> list[str]:
        opened = not text or text.startswith(" ") or self._whole.match(text)
        return super()._split(text if opened else f" {text}")

    def _split_plain(self, text: str) -> list[str]:
        # SentencePiece's own space goes before this character, which merges with nothing, and leaves with it.
        lead = "\U0010fffd"
        return super()._split_plain(lead + text)[len(super()._split_plain(lead)) :]


def marian(files: ModelFiles, options: Options) -> tuple[SentencePieceSide, SentencePieceSide]:
    def side(model: str, vocabulary: str) -> SentencePieceSide:
        end = [options.token("eos", "</s>")]
        return SentencePieceSide(open_model(files, model), read_ids(files, vocabulary), options, after=end, tags=True)

    separate = options.flag("separate_vocabs", False)
    return side("source.spm", "vocab.json"), side("target.spm", "target_vocab.json" if separate else "vocab.json")


def read(files: ModelFiles, model_type: str, options: Options) -> SentencePieceSide | None:
    file = next((file for file in FILES if file in files), None)
    if file is None:
        return None
    processor = open_model(files, file)
    pieces = processor.id_to_piece(list(range(processor.get_piece_size())))
    gemma, llama = model_type.startswith("gemma"), model_type in ("llama", "mistral")
    start, end = (
        options.token("bos", "<bos>" if gemma else "<s>"),
        options.token("eos", "<eos>" if gemma else "</s>"),
    )
    if model_type in ("t5", "mt5"):
        extra = options.integer("extra_ids", 100 if model_type == "t5" else 0, least=0)  # mT5's are among its pieces.
        special = [f"<extra_id_{n}>" for n in reversed(range(extra))]
        pieces, before, after = pieces + special, [], [end]
    elif file == "sentencepiece.bpe.model":  # XLM-R keeps the numbering of fairseq.
        special = ["<mask>"]
        pieces, before, after = ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:], *special], [start], [end]
    elif gemma or llama:
        special = [token for token in (start, end) if token in pieces]
        before, after = (
            [start] * options.flag("add_bos_token", True),
            [end] * options.flag("add_eos_token", False),
        )
    else:
        raise InputError(f"{file} is not a vocabulary of {model_type}. Save the tokenizer as tokenizer.json.")
    ids = {piece: number for number, piece in enumerate(pieces)}
    kind = _LlamaSide if llama and not options.flag("legacy", False) else SentencePieceSide
    return kind(processor, ids, options, before=before, after=after, special=special)


def open_model(files: ModelFiles, file: str) -> Any:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(files.path(file).read_bytes())
    except (RuntimeError, OSError) as error:
        raise InputError(f"{file} is not a SentencePiece model. Copy or download it again.") from error
    return processor
