"""Marian's two kinds of vocabulary: a SentencePiece model, or a list of words or pieces."""

import logging
import pathlib
from collections.abc import Sequence

from geomjax.errors import InputError

from ..huggingface.files import in_folder
from ..huggingface.tokenizer.options import Options, read_ids
from ..huggingface.tokenizer.sentence_piece import SentencePieceSide, open_model
from ..huggingface.tokenizer.sides import Side
from ..spans import Spelling, spell_sentence_piece
from .files import read_yaml

_LOG = logging.getLogger(__name__)
START, END, UNKNOWN = "<pad>", "</s>", "<unk>"  # The first is our own, under its name in OPUS-MT's conversions.


class _Numbered:
    """Pieces and their ids."""

    def __init__(self, ids: dict[str, int], size: int) -> None:
        self.ids = ids
        self._pieces = {number: piece for piece, number in ids.items()} | {size: START}
        self._special = {ids[END], ids[UNKNOWN], size}

    def piece(self, number: int) -> str | None:
        return self._pieces.get(number)

    def spelling(self, number: int) -> Spelling:
        return None if number == self.ids[UNKNOWN] else spell_sentence_piece(self._pieces[number])

    def _written(self, ids: Sequence[int]) -> list[int]:
        return [number for number in ids if number in self._pieces and number not in self._special]


class _Words(_Numbered):
    """The text comes split at spaces already, and is given back so."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        unknown, end = self.ids[UNKNOWN], self.ids[END]
        return [[*(self.ids.get(word, unknown) for word in text.split(" ") if word), end] for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(self._pieces[number] for number in self._written(ids))


class _SentencePieces(_Numbered):
    def __init__(self, file: pathlib.Path, size: int) -> None:
        self._processor = open_model(in_folder(file.parent), file.name)
        pieces = self._processor.id_to_piece(list(range(self._processor.get_piece_size())))
        if len(pieces) != size:
            raise InputError(f"{file} has {len(pieces)} pieces, but the model {size}. Give it its own vocabulary.")
        super().__init__(_with_special({piece: number for number, piece in enumerate(pieces)}, file), size)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*ids, self.ids[END]] for ids in self._processor.encode(list(texts))]

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(self._written(ids))


def read_side(file: pathlib.Path, size: int, splitter: pathlib.Path | None) -> tuple[Side, dict[str, int]]:
    """A vocabulary, and the ids of its pieces. `splitter` is a SentencePiece model that raw text passes first."""
    if file.suffix == ".fsv":
        raise InputError(f"{file.name} is a factored vocabulary, which is not implemented.")
    if file.suffix == ".spm":
        side = _SentencePieces(file, size)
        return side, side.ids
    ids = _with_special({piece: number for piece, number in _read_list(file).items() if number < size}, file)
    if splitter is None:
        _LOG.warning("%s only lists pieces. Give text that is split as the training data was.", file.name)
        return _Words(ids, size), ids
    processor = open_model(in_folder(splitter.parent), splitter.name)
    return SentencePieceSide(processor, {START: size} | ids, Options({}), after=[END], tags=True), ids


def _read_list(file: pathlib.Path) -> dict[str, int]:
    if file.suffix not in (".yml", ".yaml", ".json"):
        return {piece: number for number, piece in enumerate(in_folder(file.parent).lines(file.name))}
    if file.suffix == ".json":
        return read_ids(in_folder(file.parent), file.name)
    listed = read_yaml(file.read_bytes(), file.name, as_text=True)
    for piece, number in listed.items():
        if not str(number).isdecimal():
            raise InputError(f"{file.name} gives the token {piece!r} the id {number!r}, which is no whole number.")
    return {piece: int(number) for piece, number in listed.items()}


def _with_special(ids: dict[str, int], file: pathlib.Path) -> dict[str, int]:
    for token in (END, UNKNOWN):
        if token not in ids:
            raise InputError(f"{file} lacks the token {token}. Give the vocabulary that the model was trained with.")
    return ids
