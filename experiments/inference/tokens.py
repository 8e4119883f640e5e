"""Finds the one token that a user names, and where a masked language model is read."""

import functools
from collections.abc import Sequence

import numpy as np

from geomjax.errors import InputError

from ...checkpoints.bundle import Checkpoint, added_tokens
from .language_model import encode_open


class TokenFinder:
    """A token is named by its id, its text or its label.

    Which token a text names can depend on what precedes it: "in" is a word, and also the end of "Lehrerin".
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._tokenizer = checkpoint, checkpoint.tokenizer

    def id_of(self, token: str | int, after: str | None = None) -> int:
        """The token that continues the text `after`. Without one, a name that fits two tokens is refused."""
        if self._checkpoint.labels:
            return _label_number(self._checkpoint.labels, token)
        if after is None or not isinstance(token, str):
            return self._only(self.candidates(token), token, "")
        return self._only(self._continuing(token, after), token, after)

    def id_at_mask(self, token: str | int, text: str, number: int = 0) -> int:
        """The token that would stand in place of one of the text's masks, counted from 0."""
        if not isinstance(token, str):
            return self.id_of(token)
        mask = _mask_text(self._checkpoint)
        before = mask.join(text.split(mask)[: number + 1])
        # The space before a mask belongs to the token that it hides.
        spelt = f" {token}" if before[-1:].isspace() and not token[:1].isspace() else token
        found = self._continuing(spelt, before.rstrip())
        if not found and not token.isalnum():  # A label, such as "##ing" or "[SEP]".
            found = self._labelled(token)
        return self._only(found, spelt, before.rstrip())

    def candidates(self, token: str | int) -> list[int]:
        """Each token that the name fits, wherever it stands: the one that the tokenizer gives it alone comes first."""
        if isinstance(token, str):
            found = list(dict.fromkeys(self._next_token(token, "") + self._labelled(token)))
            return found or self._labelled(token.replace(" ", "▁"))  # Alone, " Paris" may be a space and a word.
        size = self._checkpoint.model.config.stack().vocabulary_size
        if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < size:
            raise InputError(f"a token is named by its text, or by an id from 0 to {size - 1}, not {token!r}.")
        return [int(token)]

    def _continuing(self, token: str, before: str) -> list[int]:
        """The token that adds this text to `before`. There are two where a space may have been forgotten."""
        if before.endswith(" ") and self._added_ids(token, before) is None:
            raise InputError(
                f"the text ends in a space, which this tokenizer joins to {token!r}. Move the space from the text to "
                "the token, or give an id."
            )
        found = self._next_token(token, before) or self._next_piece(token, before) or self._labelled(token)
        if before[-1:].islower() and token[:1].isupper():
            return list(dict.fromkeys(self._next_token(token, "") + found))
        return found

    def _next_token(self, token: str, before: str) -> list[int]:
        """The id that the tokenizer gives this text after `before`, if it gives just one."""
        added = self._added_ids(token, before) or []
        is_known = self._tokenizer.decode(added).strip() or token.isspace()  # An unknown token decodes to nothing.
        return added if len(added) == 1 and is_known else []

    def _next_piece(self, token: str, before: str) -> list[int]:
        """The piece that adds just this text to `before`, where the tokenizer would split the whole otherwise."""
        decode, (ids,) = self._tokenizer.decode, encode_open(self._checkpoint, [before])
        pieces = self._labelled(token.replace(" ", "▁")) + self._labelled(f"##{token}")
        return [piece for piece in pieces if decode([*ids, piece]) == decode(ids) + token][:1]

    def _added_ids(self, token: str, before: str) -> list[int] | None:
        """The ids that the text adds to those of `before`, or None where it merges with them."""
        try:
            opening, whole = encode_open(self._checkpoint, [before, before + token])
        except InputError:  # A vocabulary of whole words lacks the merged word.
            return None
        return whole[len(opening) :] if whole[: len(opening)] == opening else None

    def _labelled(self, label: str) -> list[int]:
        return [self._ids_by_label[label]] if label in self._ids_by_label else []

    @functools.cached_property
    def _ids_by_label(self) -> dict[str, int]:
        ids = range(self._checkpoint.model.config.stack().vocabulary_size)[::-1]  # Of two with one label, the first.
        return dict(zip(self._tokenizer.pieces(ids), ids, strict=True))

    def _only(self, found: list[int], token: str | int, before: str) -> int:
        if len(found) == 1:
            return found[0]
        text, as_word = str(token), f" {token}"
        if found:
            word, piece = self._tokenizer.pieces(found)
            raise InputError(
                f"{text!r} may be the word {word!r}, or the piece {piece!r} that continues a word. Write {as_word!r} "
                f"for the word, or give the id {found[1]} for the piece."
            )
        if before and not text[:1].isspace() and self._next_token(as_word, before):
            raise InputError(f"{text!r} is not one token straight after {before[-20:]!r}. A word is {as_word!r}.")
        ids = self._added_ids(text, before) or encode_open(self._checkpoint, [text])[0]
        raise InputError(f"{text!r} is not one token, but {self._tokenizer.pieces(ids)}. Choose one, or give an id.")


def mask_position(checkpoint: Checkpoint, ids: Sequence[int], remedy: str = "") -> int:
    """Where a masked language model's answer is read. `remedy` is another way out, to end a refusal's sentence."""
    if checkpoint.mask_id is None:
        raise InputError(f"an encoder is read at its mask token, and this one has none. Choose another model{remedy}.")
    if (count := ids.count(checkpoint.mask_id)) != 1:
        raise InputError(
            f"a masked language model is read at its mask token, and the text has {count}. Write "
            f"{_mask_text(checkpoint)} once{remedy}."
        )
    return ids.index(checkpoint.mask_id)


def has_end_token(checkpoint: Checkpoint, stack: str | None = None) -> bool:
    """Whether this stack is an encoder that reads a token after every text, such as [SEP]."""
    config = checkpoint.model.config
    if (stack or config.last_stack) != "encoder":
        return False
    return bool(added_tokens(checkpoint.tokenizer, source=config.is_encoder_decoder)[1])


def _label_number(labels: Sequence[str], label: str | int) -> int:
    """A classifier's logits are named by its labels, or by their numbers."""
    if isinstance(label, str) and labels.count(label) == 1:
        return labels.index(label)
    if isinstance(label, int | np.integer) and not isinstance(label, bool) and 0 <= label < len(labels):
        return int(label)
    raise InputError(f"{label!r} does not name one label. Give one of {str(list(labels))[:400]}, or its number.")


def _mask_text(checkpoint: Checkpoint) -> str:
    assert checkpoint.mask_id is not None
    return checkpoint.tokenizer.pieces([checkpoint.mask_id])[0].strip()
