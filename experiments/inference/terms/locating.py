"""Where `attribute` reads a logit, and which tokens the user's names stand for there."""

from typing import NamedTuple

from geomjax.errors import InputError

from ....checkpoints.bundle import Checkpoint
from ..activations import LOGITS, read_texts
from ..language_model import encode_open
from ..tokens import TokenFinder, mask_position
from .request import LogitChoice, Sentence, logit_positions


class Question(NamedTuple):
    """The arguments of `attribute`, as the user gave them."""

    token: str | int
    versus: str | int | None
    position: int | None
    is_own_translation: bool


def locate_logit(
    checkpoint: Checkpoint, finder: TokenFinder, sentence: Sentence, question: Question
) -> tuple[int, LogitChoice]:
    """The position, from 0, and the ids."""
    length, position = len(sentence.ids), question.position
    if position is None:
        position = _default_position(checkpoint, finder, sentence, question)
    elif not -length <= position < length:
        raise InputError(f"there is no position {position}: the text has {length} tokens.")
    position %= length
    if position not in (read := logit_positions(checkpoint.model.config, sentence.ids)):
        raise InputError(f"this model classifies whole texts, and reads position {read[0]}. Leave out position.")

    def id_of(token: str | int) -> int:
        if checkpoint.labels:
            return finder.id_of(token)
        if checkpoint.model.config.decoder is None:
            if sentence.ids[position] != checkpoint.mask_id:
                return finder.id_of(token)
            return finder.id_at_mask(token, sentence.text, sentence.ids[:position].count(checkpoint.mask_id))
        if question.is_own_translation and sentence.ids[position] in finder.candidates(token):
            return sentence.ids[position]
        return finder.id_of(token, _text_read(checkpoint, sentence, position))

    versus_id = None if question.versus is None else id_of(question.versus)
    return position, LogitChoice(token_id=id_of(question.token), versus_id=versus_id)


def _default_position(checkpoint: Checkpoint, finder: TokenFinder, sentence: Sentence, question: Question) -> int:
    if classifier := checkpoint.model.config.classifier:
        if classifier.reads == "each":
            tokens = dict(enumerate(checkpoint.tokenizer.pieces(sentence.ids)))
            raise InputError(f"this model labels each token. Give position, among {str(tokens)[:400]}.")
        return classifier.position_in(sentence.ids)
    if checkpoint.model.config.decoder is None:
        # An encoder that was trained without a mask token has no other place for its answer.
        return -1 if checkpoint.mask_id is None else mask_position(checkpoint, sentence.ids, ", or give position")
    if sentence.source is None or not (
        question.is_own_translation or _is_whole(checkpoint, finder, sentence, question)
    ):
        return _last_position(checkpoint, sentence)
    positions = _positions_of(finder, sentence, question.token)
    if not positions and question.versus is not None:
        positions = _positions_of(finder, sentence, question.versus)
    if not positions:
        raise InputError(
            f"the model's translation, {sentence.text!r}, has no token {question.token!r}. Give the words before it "
            "as target, or give position."
        )
    if len(positions) > 1:
        raise InputError(f"{sentence.text!r} has that token at the positions {positions}. Give one as position.")
    return positions[0]


def _is_whole(checkpoint: Checkpoint, finder: TokenFinder, sentence: Sentence, question: Question) -> bool:
    """Whether a given target already holds the token, and the model would end it there rather than go on."""
    if not _positions_of(finder, sentence, question.token):
        return False
    logits_TV = next(read_texts(checkpoint, sentence.source, sentence.text, LOGITS, None, None))
    return logits_TV[-1].argmax() == sentence.ids[-1]


def _positions_of(finder: TokenFinder, sentence: Sentence, token: str | int) -> list[int]:
    """An encoder-decoder's position t predicts the target's token t."""
    candidates = finder.candidates(token)
    return [position for position, one in enumerate(sentence.ids) if one in candidates]


def _last_position(checkpoint: Checkpoint, sentence: Sentence) -> int:
    """The position that predicts what follows the text, and so not an end token that the tokenizer added."""
    ids = sentence.ids if sentence.source is not None else encode_open(checkpoint, [sentence.text])[0]
    return len(ids) - 1


def _text_read(checkpoint: Checkpoint, sentence: Sentence, position: int) -> str:
    """What a decoder has read by this position."""
    if position == _last_position(checkpoint, sentence):
        return sentence.text
    return checkpoint.tokenizer.decode(sentence.ids[: position + (sentence.source is None)])
