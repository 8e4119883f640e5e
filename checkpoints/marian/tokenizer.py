"""Marian's two kinds of vocabulary: a SentencePiece model, or a list of words or pieces."""

import functools
import pathlib
import re
from collections.abc import Sequence

from geomjax.errors import InputError

from ..huggingface.files import in_folder
from ..huggingface.tokenizer.options import Options, read_ids
from ..huggingface.tokenizer.sentence_piece import SentencePieceSide, open_model
from ..huggingface.tokenizer.sides import Side, SidedTokenizer
from ..spans import Spelling, spell_sentence_piece
from ..vocabulary import LANGUAGE_TAG
from .files import decoded, read_yaml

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

    def unsplit_word(self, text: str) -> str | None:
        """A word which shows that the text was not split as the training data was."""
        words = [word for word in text.split(" ") if len(word) > 1 and word not in (END, UNKNOWN)]
        words = [word for word in words if not LANGUAGE_TAG.fullmatch(word)]
        if self._marks_spaces:
            return next(iter(words), None) if "▁" not in text else None
        return next((word for word in words if word not in self.ids and self._can_spell(word)), None)

    @functools.cached_property
    def _marks_spaces(self) -> bool:
        """Whether these are SentencePiece's pieces."""
        return sum(piece.startswith("▁") for piece in self.ids) > len(self.ids) / 100

    def _can_spell(self, word: str) -> bool:
        """Whether the vocabulary has the word in lower case, apart from its punctuation, or in subword-nmt's pieces."""
        for spelling in (word, word.lower()):
            if all(part in self.ids for part in re.findall(r"\w+|\W", spelling)):
                return True
            starts = {0}
            for end in range(1, len(spelling)):
                starts |= {end for start in starts if f"{spelling[start:end]}@@" in self.ids}
            if any(spelling[start:] in self.ids for start in starts):
                return True
        return False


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


class MarianTokenizer(SidedTokenizer):
    """Refuses raw text for a vocabulary that only lists pieces, which would read much of it as unknown words."""

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        side = self.source if source else self.target
        if isinstance(side, _Words) and (word := next(filter(None, map(side.unsplit_word, texts)), None)):
            raise InputError(
                f"the model's vocabulary only lists pieces, and {word!r} is not split into them. Split the text as "
                f"the training data was, or put source.spm and target.spm beside the model. Write {UNKNOWN} for a "
                "word that is meant to be unknown."
            )
        return super().encode(texts, source=source)


def read_side(file: pathlib.Path, size: int, splitter: pathlib.Path | None) -> tuple[Side, dict[str, int]]:
    """A vocabulary, and the ids of its pieces. `splitter` is a SentencePiece model that raw text passes first."""
    if file.suffix == ".fsv":
        raise InputError(f"{file.name} is a factored vocabulary, which is not implemented.")
    if file.suffix == ".spm":
        side = _SentencePieces(file, size)
        return side, side.ids
    ids = _with_special({piece: number for piece, number in _read_list(file).items() if number < size}, file)
    if splitter is None:
        return _Words(ids, size), ids
    processor = open_model(in_folder(splitter.parent), splitter.name)
    return SentencePieceSide(processor, {START: size} | ids, Options({}), after=[END], tags=True), ids


def _read_list(file: pathlib.Path) -> dict[str, int]:
    if file.suffix not in (".yml", ".yaml", ".json"):
        # Only a line feed ends a line, since a piece may hold a carriage return.
        lines = re.split("\r?\n", decoded(file.read_bytes(), file.name).removesuffix("\n").removesuffix("\r"))
        return {piece: number for number, piece in enumerate(lines)}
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
