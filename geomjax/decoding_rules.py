"""A model's rules for what it may write next, as the logits processors of transformers apply them."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class Text(NamedTuple):
    """One text in the making."""

    ids: Int[Array, " T"]  # What the decoder has read, from the left: a prompt or start token, then what it wrote.
    length: Int[Array, ""]
    written: Int[Array, ""]  # How many of those it wrote.
    source_ids: Int[Array, " S"]  # The encoder's input, or a decoder-only model's prompt.
    source_mask: Bool[Array, " S"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rules:
    """Each field does nothing at its default. Most have the names of their settings in transformers."""

    end_ids: tuple[int, ...] = ()
    # Added to the score of a phrase's last token, where the text ends with the rest. -inf bans the phrase.
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    repetition_penalty: float = 1.0
    encoder_repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    min_length: int = 0  # Before an end token, with the prompt or the start token.
    min_new_tokens: int = 0
    exponential_decay_length_penalty: tuple[int, float] | None = None  # After so many tokens, and by what factor.
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_tokens: int = 0  # At the start. `begin_suppress_tokens` acts on the first token after them.

    def apply(self, scores_V: Float[Array, " V"], text: Text) -> Float[Array, " V"]:
        """The scores of the next token, under these rules."""
        vocabulary = np.arange(len(scores_V))
        mask_T, is_end_V = jnp.arange(len(text.ids)) < text.length, np.isin(vocabulary, self.end_ids)
        scores_V = self._biased(scores_V, text)
        scores_V = _penalised(scores_V, text.source_ids, text.source_mask, 1 / self.encoder_repetition_penalty)
        scores_V = _penalised(scores_V, text.ids, mask_T, self.repetition_penalty)
        scores_V = _without_repeats(scores_V, text, text.ids, mask_T, self.no_repeat_ngram_size)
        scores_V = _without_repeats(
            scores_V, text, text.source_ids, text.source_mask, self.encoder_no_repeat_ngram_size
        )
        if self.exponential_decay_length_penalty:
            start, factor = self.exponential_decay_length_penalty
            boost_V = jnp.abs(scores_V) * (factor ** jnp.maximum(text.written - start, 0).astype(scores_V.dtype) - 1)
            scores_V += jnp.where(is_end_V & jnp.isfinite(scores_V), boost_V, 0)
        is_short = (text.length < self.min_length) | (text.written < self.min_new_tokens)
        is_first = text.written == self.forced_tokens
        banned_V = (is_short & is_end_V) | (is_first & np.isin(vocabulary, self.begin_suppress_tokens))
        return jnp.where(banned_V, -jnp.inf, scores_V)

    def _biased(self, scores_V: Array, text: Text) -> Array:
        for size in sorted({len(phrase) for phrase, _ in self.sequence_bias}):
            phrases, biases = map(np.array, zip(*(x for x in self.sequence_bias if len(x[0]) == size), strict=True))
            follows = (phrases[:, :-1] == _last(text, size - 1)).all(-1)
            scores_V = scores_V.at[phrases[:, -1]].add(jnp.where(follows, biases, 0).astype(scores_V.dtype))
        return scores_V


def _last(text: Text, count: int) -> Int[Array, " count"]:
    """The text's last tokens. Before its start they are -1, which matches no token."""
    places = text.length - count + jnp.arange(count)
    return jnp.where(places >= 0, text.ids[jnp.maximum(places, 0)], -1)


def _among(ids: Array, mask: Array, size: int) -> Bool[Array, " V"]:
    return jnp.zeros(size, bool).at[jnp.where(mask, ids, size)].set(True, mode="drop")


def _penalised(scores_V: Array, ids: Array, mask: Array, penalty: float) -> Array:
    """A penalty above 1 lowers the score of each of these tokens, whatever its sign."""
    if penalty == 1:
        return scores_V
    changed_V = jnp.where(scores_V < 0, scores_V * penalty, scores_V / penalty)
    return jnp.where(_among(ids, mask, len(scores_V)), changed_V, scores_V)


def _without_repeats(scores_V: Array, text: Text, ids: Array, mask: Array, size: int) -> Array:
    """Bans the tokens with which the text would end in one of the n-grams of `ids`."""
    if not 0 < size <= len(ids):
        return scores_V
    windows = np.arange(len(ids) - size + 1)[:, None] + np.arange(size)
    repeats = mask[windows].all(-1) & (ids[windows[:, :-1]] == _last(text, size - 1)).all(-1)
    return jnp.where(_among(ids[windows[:, -1]], repeats, len(scores_V)), -jnp.inf, scores_V)
