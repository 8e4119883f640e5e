"""Batched beam search with a key-value cache, in one compiled loop.

The rules are those of transformers' `generate` with `early_stopping=False`. W is the beam's width.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from geomjax.models import Tokens, Transformer
from geomjax.models.cache import Cache

__all__ = ["Hypotheses", "Search", "beam_search"]

_BLOCK = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class Search:
    start_id: int
    end_id: int
    max_length: int  # Generated tokens, the end token included.
    beam_size: int = 4
    length_penalty: float = 1.0  # A hypothesis scores its log-probability over length ** length_penalty.
    banned_ids: tuple[int, ...] = ()
    first_id: int | None = None  # Forced as the first token, as BART's is.
    renormalise: bool = False  # Share the banned tokens' probability among the rest, as OPUS-MT asks.


class Hypotheses(NamedTuple):
    ids: Int[Array, "B T"]  # Without the start token, and with the end token.
    lengths: Int[Array, " B"]
    scores: Float[Array, " B"]


class _State(NamedTuple):
    step: Int[Array, ""]
    ids: Int[Array, "B W T"]
    log_probabilities: Float[Array, "B W"]
    cache: Cache
    best: Hypotheses
    finished_scores: Float[Array, "B W"]  # The W best so far, in falling order.
    open: Bool[Array, " B"]


def beam_search(
    model: Transformer, params: Any, source: Tokens, search: Search, limits: Int[Array, " B"] | None = None
) -> Hypotheses:
    """The best translation of each row of `source`, whatever else is in the batch.

    The end token is forced at `search.max_length`, or at a row's own lower limit. Under `jit`, `model` and
    `search` are static.
    """
    rows, width, longest = source.ids.shape[0], search.beam_size, search.max_length
    limit_B = jnp.full(rows, longest) if limits is None else jnp.minimum(limits, longest)
    with jax.default_matmul_precision("highest"):
        encoded: Any = model.apply(params, source, method=Transformer.read_source)
        dtype = encoded.keys_values.keys.dtype
        nothing_BW = jnp.full((rows, width), -jnp.inf, jnp.promote_types(dtype, jnp.float32))
        state = _State(
            step=jnp.int32(0),
            ids=jnp.full((rows, width, longest), search.end_id, jnp.int32),
            log_probabilities=nothing_BW.at[:, 0].set(0),  # The beams start alike, so only one counts.
            cache=Cache.empty(model.config.stack("decoder"), rows, width, 0, dtype),
            best=Hypotheses(jnp.zeros((rows, longest), jnp.int32), jnp.zeros(rows, jnp.int32), nothing_BW[:, 0]),
            finished_scores=nothing_BW,
            open=jnp.any(source.mask, -1),
        )

        def advance(state: _State) -> _State:
            logits_BWV, cache = _decode(model, params, encoded, state, search)
            scores_BWV = _allowed(jax.nn.log_softmax(logits_BWV), state.step, limit_B, search)
            if search.renormalise:
                scores_BWV = jax.nn.log_softmax(scores_BWV)
            return _select(state._replace(cache=cache), scores_BWV, limit_B, search)

        # A step costs as much as the cache is long, and most translations are about as long as their sources.
        for steps in sorted({min(source.ids.shape[1], longest), longest}):
            state = state._replace(cache=state.cache.grown(width * steps))
            state = jax.lax.while_loop(lambda state, n=steps: state.open.any() & (state.step < n), advance, state)
        return state.best


def _decode(model: Transformer, params: Any, encoded: Any, state: _State, search: Search) -> tuple[Array, Cache]:
    """Feeds each beam its last token. The beams of a sentence are W tokens of one row, blind to one another."""
    rows, width, slots = state.cache.ancestors.shape
    last_BW = jnp.where(state.step == 0, search.start_id, state.ids[:, :, state.step - 1])
    tokens = Tokens(last_BW, jnp.full((rows, width), state.step), jnp.ones((rows, width), jnp.int32))
    filled = state.step * width
    own_slot_WS = jnp.arange(slots) == filled + jnp.arange(width)[:, None]
    cache = state.cache._replace(filled=filled, ancestors=state.cache.ancestors | own_slot_WS)
    result: Any = model.apply(params, tokens, encoded, cache, method=Transformer.decode_step)
    return result


def _allowed(scores_BWV: Array, step: Array, limit_B: Array, search: Search) -> Array:
    vocabulary = jnp.arange(scores_BWV.shape[-1])

    def only(forced: int) -> Array:
        return jnp.where(vocabulary == forced, 0, -jnp.inf)

    for banned in search.banned_ids:
        scores_BWV = jnp.where(vocabulary == banned, -jnp.inf, scores_BWV)
    if search.first_id is not None:
        scores_BWV = jnp.where(step == 0, only(search.first_id), scores_BWV)
    return jnp.where((step + 1 >= limit_B)[:, None, None], only(search.end_id), scores_BWV)


def _select(state: _State, scores_BWV: Array, limit_B: Array, search: Search) -> _State:
    """Of the 2W best continuations, those in the first W may finish, and the W best unfinished go on."""
    rows, width, _ = scores_BWV.shape
    length, row = state.step + 1, jnp.arange(rows)[:, None]
    penalty = length.astype(scores_BWV.dtype) ** search.length_penalty

    totals, parent, token = _top_continuations(state.log_probabilities[..., None] + scores_BWV, 2 * width)
    ids = state.ids[row, parent].at[:, :, state.step].set(token)
    ends = token == search.end_id

    finishing_BW = jnp.where(ends & state.open[:, None], totals / penalty, -jnp.inf)[:, :width]
    top_B, winner_B = finishing_BW.max(-1), finishing_BW.argmax(-1)
    better_B = top_B > state.best.scores
    best = Hypotheses(
        jnp.where(better_B[:, None], ids[row[:, 0], winner_B], state.best.ids),
        jnp.where(better_B, length, state.best.lengths),
        jnp.where(better_B, top_B, state.best.scores),
    )
    finished_scores, _ = jax.lax.top_k(jnp.concatenate([state.finished_scores, finishing_BW], -1), width)

    log_probabilities, kept = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), width)
    cache = state.cache._replace(ancestors=state.cache.ancestors[row, parent[row, kept]])
    promising_B = log_probabilities[:, 0] / penalty > finished_scores[:, -1]
    still_open_B = state.open & promising_B & (length < limit_B)
    return _State(length, ids[row, kept], log_probabilities, cache, best, finished_scores, still_open_B)


def _top_continuations(totals_BWV: Array, count: int) -> tuple[Array, Array, Array]:
    """The highest totals of each row, with their beams and tokens.

    They lie in the blocks of the vocabulary whose maxima are highest, and a maximum is far cheaper than `top_k`.
    """
    rows, _, vocabulary = totals_BWV.shape
    padded = jnp.pad(totals_BWV, [(0, 0), (0, 0), (0, -vocabulary % _BLOCK)], constant_values=-jnp.inf)
    maxima = padded.reshape(rows, -1, _BLOCK).max(-1)
    blocks = jnp.sort(jax.lax.top_k(maxima, min(count, maxima.shape[1]))[1])  # In order, so that ties go to the first.
    beam, token = jnp.divmod((blocks[..., None] * _BLOCK + jnp.arange(_BLOCK)).reshape(rows, -1), padded.shape[-1])
    row = jnp.arange(rows)[:, None]
    totals, best = jax.lax.top_k(totals_BWV.at[row, beam, token].get(mode="fill", fill_value=-jnp.inf), count)
    return totals, beam[row, best], jnp.minimum(token[row, best], vocabulary - 1).astype(jnp.int32)
