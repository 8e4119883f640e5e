"""The SentencePiece vocabularies of our own runs."""

import collections
import dataclasses
import io
import re
from collections.abc import Collection, Sequence
from typing import Any

import sentencepiece

from geomjax.errors import InputError

from .spans import Span, align, spell_sentence_piece

END_ID, UNKNOWN_ID, PAD_ID = 0, 1, 2
"""As in Marian, the pad token also starts decoding, and its embedding is zero."""

LANGUAGE_TAG = re.compile("^>>.*?<<")
"""Marian's way to name the target language: the source opens with a tag such as >>fra<<."""

_BYTE_PIECES = 256
_THREADS = 4  # Fixed, because the pieces found depend on it.


class Vocabulary:
    """One side's pieces."""

    def __init__(self, serialised: bytes) -> None:
        self.serialised = serialised
        self._processor: Any = sentencepiece.SentencePieceProcessor(model_proto=serialised)

    @classmethod
    def train(
        cls,
        sentences: Sequence[str],
        size: int,
        *,
        alphabet: Collection[str] | None = None,
        tags: Collection[str] = (),
        whole_words: bool = False,
    ) -> "Vocabulary":
        """At most `size` pieces. Where the characters would fill half of them, the rarer are spelt as bytes.

        With an `alphabet`, nothing is normalised, and any text in those characters decodes to itself. Each of the
        language `tags` is one piece. With `whole_words`, no word is split, and other words are unknown.
        """
        if tags:
            sentences = [LANGUAGE_TAG.sub("", sentence) for sentence in sentences]
        counts = collections.Counter("".join(sentences).replace(" ", ""))
        counts.update(dict.fromkeys(set(alphabet or ()) - {" "}, 0))
        spell_bytes = len(counts) > size // 2
        room = size // 2 - _BYTE_PIECES // 2 if spell_bytes else len(counts)
        coverage = sum(count for _, count in counts.most_common(max(room, 1))) / counts.total()
        if room < 1 or coverage < _LEAST_COVERAGE:
            needed = 2 * _characters_covering(counts, _LEAST_COVERAGE) + _BYTE_PIECES
            needed = min(needed, 2 * len(counts))
            raise InputError(f"{size} pieces are too few for {len(counts)} characters: ask for {needed} or more")
        options: dict[str, Any] = {"control_symbols": sorted(tags)} if tags else {}
        if alphabet is not None:
            options |= _verbatim(() if spell_bytes else counts)
        model = io.BytesIO()
        trainer: Any = sentencepiece.SentencePieceTrainer
        try:
            trainer.train(
                sentence_iterator=iter(sentences),
                model_writer=model,
                model_type="word" if whole_words else "unigram",
                vocab_size=size,
                hard_vocab_limit=False,
                character_coverage=coverage,
                byte_fallback=spell_bytes,
                eos_id=END_ID,
                unk_id=UNKNOWN_ID,
                pad_id=PAD_ID,
                bos_id=-1,
                num_threads=_THREADS,
                minloglevel=2,
                **options,
            )
        except (RuntimeError, ValueError) as error:
            raise InputError(f"SentencePiece cannot find {size} pieces: {error}") from error
        return cls(model.getvalue())

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        tags = [self.tag_of(text) for text in texts]
        encoded = self._processor.encode(
            [text[len(tag) :] for text, tag in zip(texts, tags, strict=True)], add_eos=True
        )
        return [
            [self._processor.piece_to_id(tag), *ids] if tag else ids for tag, ids in zip(tags, encoded, strict=True)
        ]

    def id_of(self, piece: str) -> int:
        return self._processor.piece_to_id(piece)

    def tag_of(self, text: str) -> str:
        """The language tag that opens the text, if it is one piece of this vocabulary. Otherwise it is plain text."""
        found = LANGUAGE_TAG.match(text)
        return found[0] if found and self._processor.is_control(self._processor.piece_to_id(found[0])) else ""

    def spans(self, text: str) -> list[Span]:
        ids = self.encode([text])[0][:-1]
        pieces = zip(ids, self.pieces(ids), strict=True)
        return [*align(text, [None if n == UNKNOWN_ID else spell_sentence_piece(piece) for n, piece in pieces]), (0, 0)]

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._processor.id_to_piece([int(piece) for piece in ids])

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode([int(piece) for piece in ids if piece not in (END_ID, UNKNOWN_ID, PAD_ID)])


_LEAST_COVERAGE = 0.98  # SentencePiece accepts no less.


def _verbatim(characters: Collection[str]) -> dict[str, Any]:
    """SentencePiece's options for text that must come back as it went in, with a piece for each of `characters`."""
    # Its trainer skips these two, which it uses as marks of its own.
    reserved = sorted({"\t", "\u2585"}.intersection(characters))
    return {
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "required_chars": "".join(sorted(set(characters).difference(reserved))),
        "user_defined_symbols": reserved,
    }


def _characters_covering(counts: collections.Counter[str], share: float) -> int:
    left = share * counts.total()
    for number, (_, count) in enumerate(counts.most_common(), 1):
        left -= count
        if left <= 0:
            return number
    return len(counts)


@dataclasses.dataclass(frozen=True)
class VocabularyPair:
    """A run's `Tokenizer`: its task's source vocabulary, and the study's target vocabulary."""

    source: Vocabulary
    target: Vocabulary

    def encode(self, texts: Sequence[str], *, source: bool = False) -> list[list[int]]:
        return (self.source if source else self.target).encode(texts)

    def spans(self, text: str, *, source: bool = False) -> list[Span]:
        return (self.source if source else self.target).spans(text)

    def pieces(self, ids: Sequence[int], *, source: bool = False) -> list[str]:
        return (self.source if source else self.target).pieces(ids)

    def decode(self, ids: Sequence[int]) -> str:
        return self.target.decode(ids)
