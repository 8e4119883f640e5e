"""Beam search with a key-value cache, in one compiled loop. A finished sentence gives its row to one that waits.

The rules are those of transformers' `generate`, or Marian's for its models. W is the beam's width, N counts the
sentences, and B the rows that decode them.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Float, Int

from geomjax.decoding_rules import Rules, Text
from geomjax.errors import InputError
from geomjax.models import Tokens, Transformer
from geomjax.models.pages import PAGE, PagedCache, Pages, pages_for, pages_seen
from geomjax.models.stack import PagedSource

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
    word_penalty: float = 0.0  # Marian's: taken from the log-probability for each token.
    # False goes on while a beam could win at its present length, and "never" at the greatest. True stops once W
    # hypotheses have finished, as CTranslate2 does. So does "marian", where each of them also narrows the beam by one.
    early_stopping: bool | Literal["never", "marian"] = False
    rules: Rules | None = None
    other_method: str | None = None  # The model's settings that ask for something else than this search.

    def with_beam(self, beam_size: int | None) -> "Search":
        """This search with the user's beam, if any. That also chooses beam search over any other method."""
        return self if beam_size is None else dataclasses.replace(self, beam_size=beam_size, other_method=None)


class Hypotheses(NamedTuple):
    ids: Int[Array, "B T"]  # Without the start token, and with the end token.
    lengths: Int[Array, " B"]
    scores: Float[Array, " B"]


class Queue(NamedTuple):
    """Encoded sources, in the order in which they are taken. Each starts a page of its own."""

    encoded: Float[Any, "pages P D"]
    first_page: Int[Any, " N"]
    mask: Bool[Any, "N S"]  # True at real tokens. S is a whole number of pages.
    limits: Int[Any, " N"]  # The length at which the end token is forced.
    ids: Int[Any, "N S"]


class _Beams(NamedTuple):
    """The search in each row."""

    step: Int[Array, " B"]
    ids: Int[Array, "B W T"]
    last: Int[Array, "B W"]  # The token to be fed next.
    log_probabilities: Float[Array, "B W"]  # In falling order.
    finished_scores: Float[Array, "B W"]  # The W best so far, in falling order.
    ancestors: Bool[Array, "B W slots"]


class _State(NamedTuple):
    sentence: Int[Array, " B"]  # N or more in a row that has none.
    taken: Int[Array, ""]
    beams: _Beams
    cache: PagedCache
    best: Hypotheses


def beam_search(
    model: Transformer, params: Any, source: Tokens, search: Search, limits: Int[Array, " B"] | None = None
) -> Hypotheses:
    """The best translation of each row of `source`, whatever else is in the batch.

    The end token is forced at `search.max_length`, or at a row's own lower limit. Under `jit`, `model` and
    `search` are static.
    """
    rows, length = source.ids.shape
    pages, padding = pages_for(length), [(0, 0), (0, -length % PAGE)]
    with jax.default_matmul_precision("highest"):
        output: Any = model.apply(params, source, method=Transformer.encode)
        queue = Queue(
            encoded=jnp.pad(output.embedding, [*padding, (0, 0)]).reshape(rows * pages, PAGE, -1),
            first_page=jnp.arange(rows, dtype=jnp.int32) * pages,
            mask=jnp.pad(source.mask, padding),
            limits=jnp.full(rows, search.max_length) if limits is None else jnp.asarray(limits),
            ids=jnp.pad(source.ids, padding),
        )
        return search_queue(model, params, queue, search, rows)


def search_queue(model: Transformer, params: Any, queue: Queue, search: Search, rows: int) -> Hypotheses:
    """The best translation of each source, with so many decoded at a time. One without tokens gets length 0."""
    if search.other_method:
        raise InputError(
            f"the model's generation settings ask for {search.other_method}, which geomjax does not apply. Give "
            "--beam_size (beam_size in Python) to translate by beam search without that, or give the targets."
        )
    count, width, longest = len(queue.limits), search.beam_size, search.max_length
    projected: Any = model.apply(params, queue.encoded, method=Transformer.project_source)
    keys, values = projected
    keys = keys.swapaxes(-1, -2)
    cache = PagedCache.empty(model.config.stack("decoder"), rows, width, width * longest, keys.dtype)
    nothing_BW = jnp.full((rows, width), -jnp.inf, jnp.promote_types(keys.dtype, jnp.float32))
    fresh = _Beams(
        step=jnp.zeros(rows, jnp.int32),
        ids=jnp.full((rows, width, longest), search.end_id, jnp.int32),
        last=jnp.full((rows, width), search.start_id, jnp.int32),
        log_probabilities=nothing_BW.at[:, 0].set(0),  # The beams start alike, so only one counts.
        finished_scores=nothing_BW,
        ancestors=cache.ancestors,
    )
    end = jnp.max(jnp.where(queue.mask.any(-1), jnp.arange(count) + 1, 0))  # Only padding follows.

    def advance(state: _State) -> _State:
        number_B = jnp.minimum(state.sentence, count - 1)
        mask_BS = queue.mask[number_B] & (state.sentence < end)[:, None]
        pages = Pages(keys, values, queue.first_page[number_B], pages_seen(mask_BS))
        source = PagedSource(Tokens.from_mask(mask_BS, mask_BS), pages)
        logits_BWV, cache = _decode(model, params, source, state)

        limit_B = jnp.minimum(queue.limits[number_B], longest)
        beams = state.beams._replace(ancestors=cache.ancestors)
        if search.rules:
            logits_BWV = _under_rules(logits_BWV, beams, queue.ids[number_B], mask_BS, search, search.rules)
        beams, finished, promising_B = _select(beams, _candidates(beams, logits_BWV, limit_B, search), limit_B, search)
        real_B = mask_BS.any(-1)
        improved = jnp.where(real_B & (finished.scores > state.best.scores[number_B]), number_B, count)
        best = jax.tree.map(lambda old, new: old.at[improved].set(new, mode="drop"), state.best, finished)

        done_B = ~(real_B & promising_B & (beams.step < limit_B))
        sentence = jnp.where(done_B, state.taken + jnp.cumsum(done_B, dtype=jnp.int32) - 1, state.sentence)
        beams = jax.tree.map(
            lambda new, old: jnp.where(done_B.reshape(-1, *[1] * (old.ndim - 1)), new, old), fresh, beams
        )
        return _State(sentence, state.taken + done_B.sum(dtype=jnp.int32), beams, cache, best)

    best = Hypotheses(
        jnp.zeros((count, longest), jnp.int32), jnp.zeros(count, jnp.int32), jnp.full(count, -jnp.inf, nothing_BW.dtype)
    )
    state = _State(jnp.arange(rows, dtype=jnp.int32), jnp.int32(rows), fresh, cache, best)
    return jax.lax.while_loop(lambda state: _any(state.sentence < end), advance, state).best


@custom_vmap
def _any(flags: Array) -> Array:
    """Whether any flag is set, and under `vmap` in any run: a loop that stopped for each would copy the cache."""
    return flags.any()


_any.def_vmap(lambda _, __, flags: (_any(flags), False))


def _decode(
    model: Transformer, params: Any, source: PagedSource, state: _State
) -> tuple[Float[Array, "B W V"], PagedCache]:
    """Feeds each beam its last token. The beams of a sentence are W tokens of one row, blind to one another."""
    beams = state.beams
    step_BW = jnp.broadcast_to(beams.step[:, None], beams.log_probabilities.shape)
    tokens = Tokens(beams.last, step_BW, jnp.ones_like(step_BW))
    cache = state.cache._replace(ancestors=beams.ancestors).with_free_slots()
    result: Any = model.apply(params, tokens, source, cache, method=Transformer.decode_step)
    return result


def _under_rules(
    logits_BWV: Array, beams: _Beams, source_BS: Array, mask_BS: Array, search: Search, rules: Rules
) -> Float[Array, "B W V"]:
    """Applies the rules as transformers does: to log-probabilities, or under a beam of 1 to the logits."""

    def of_beam(scores_V: Array, ids_T: Array, step: Array, source_S: Array, mask_S: Array) -> Array:
        return rules.apply(scores_V, Text(jnp.insert(ids_T, 0, search.start_id), step + 1, step, source_S, mask_S))

    scores_BWV = logits_BWV if search.beam_size == 1 else jax.nn.log_softmax(logits_BWV)
    return jax.vmap(jax.vmap(of_beam, (0, 0, None, None, None)))(scores_BWV, beams.ids, beams.step, source_BS, mask_BS)


class _Candidates(NamedTuple):
    """The best continuations of a row's beams, in falling order."""

    totals: Float[Array, "B 2W"]
    parent: Int[Array, "B 2W"]
    token: Int[Array, "B 2W"]


def _candidates(beams: _Beams, logits_BWV: Array, limit_B: Array, search: Search) -> _Candidates:
    width, so_far_BW = search.beam_size, beams.log_probabilities
    free = _top_continuations(so_far_BW, logits_BWV, 2 * width, search)
    forced_B = jnp.where(beams.step + 1 >= limit_B, search.end_id, -1)
    if search.first_id is not None:
        forced_B = jnp.where((beams.step == 0) & (forced_B < 0), search.first_id, forced_B)
    # A forced token is certain, and nothing else may follow a beam.
    totals = jnp.pad(so_far_BW, [(0, 0), (0, width)], constant_values=-jnp.inf)
    forced = _Candidates(totals, jnp.arange(2 * width) % width, forced_B[:, None])
    return jax.tree.map(lambda x, y: jnp.where(forced_B[:, None] >= 0, x.astype(y.dtype), y), forced, free)


def _select(
    beams: _Beams, candidates: _Candidates, limit_B: Array, search: Search
) -> tuple[_Beams, Hypotheses, Bool[Array, " B"]]:
    """Of the 2W best continuations, those in the first W may finish, and the W best unfinished go on.

    Also returns the best that finished in each row, and whether the row should go on.
    """
    (_, width, longest), (totals, parent, token) = beams.ids.shape, candidates
    length_B = beams.step + 1
    if search.early_stopping == "marian":
        places_B1 = (beams.finished_scores == -jnp.inf).sum(-1, keepdims=True)
        totals = jnp.where(jnp.arange(2 * width) < places_B1, totals, -jnp.inf)

    def score(totals_BN: Array, length_B: Array) -> Array:
        length_B1 = length_B[:, None].astype(totals.dtype)
        return (totals_BN - search.word_penalty * length_B1) / length_B1**search.length_penalty

    def extended(chosen: Int[Array, "B n"]) -> Int[Array, "B n T"]:
        is_new = jnp.arange(longest) == beams.step[:, None, None]
        return jnp.where(is_new, _take(token, chosen)[..., None], _take(beams.ids, _take(parent, chosen)))

    ends = token == search.end_id
    finishing_BW = jnp.where(ends, score(totals, length_B), -jnp.inf)[:, :width]
    finished = Hypotheses(extended(finishing_BW.argmax(-1)[:, None])[:, 0], length_B, finishing_BW.max(-1))
    finished_scores, _ = jax.lax.top_k(jnp.concatenate([beams.finished_scores, finishing_BW], -1), width)

    log_probabilities, survivors = jax.lax.top_k(jnp.where(ends, -jnp.inf, totals), width)
    beams = _Beams(
        length_B,
        extended(survivors),
        _take(token, survivors),
        log_probabilities,
        finished_scores,
        _take(beams.ancestors, _take(parent, survivors)),
    )
    if search.early_stopping in (True, "marian") or width == 1:
        return beams, finished, (log_probabilities[:, 0] > -jnp.inf) & (finished_scores[:, -1] == -jnp.inf)
    best_length_B = limit_B if search.early_stopping == "never" and search.length_penalty > 0 else length_B
    return beams, finished, score(log_probabilities, best_length_B)[:, 0] > finished_scores[:, -1]


def _top_continuations(so_far_BW: Array, logits_BWV: Array, count: int, search: Search) -> _Candidates:
    """The highest totals of each row, with their beams and tokens.

    They lie in the blocks of the vocabulary whose maxima are highest, and a maximum is far cheaper than `top_k`.
    Only those blocks are turned into log-probabilities.
    """
    rows, width, vocabulary = logits_BWV.shape
    banned_V = np.isin(np.arange(vocabulary), search.banned_ids)
    allowed_BWV = logits_BWV + np.where(banned_V, -np.inf, 0).astype("float32")
    padded = jnp.pad(allowed_BWV, [(0, 0), (0, 0), (0, -vocabulary % _BLOCK)], constant_values=-jnp.inf)
    blocks = padded.reshape(rows, width, -1, _BLOCK)
    maxima = jax.lax.optimization_barrier(blocks.max(-1))  # Or XLA reads all the logits again for the next line.
    highest_BW = maxima.max(-1)
    normaliser_BW = jnp.log(jnp.exp(blocks - highest_BW[..., None, None]).sum((-2, -1)))
    if search.rules and width > 1 and not search.renormalise:
        normaliser_BW = -highest_BW  # They are log-probabilities already, and what the rules took is not shared out.
    elif banned_V.any() and not search.renormalise:
        banned = logits_BWV[..., np.flatnonzero(banned_V)] - highest_BW[..., None]
        normaliser_BW = jnp.logaddexp(normaliser_BW, jax.nn.logsumexp(banned, -1))

    def totals_of(logits: Array, highest: Array, normaliser: Array, so_far: Array) -> Array:
        return (so_far[..., None] + (logits - highest[..., None] - normaliser[..., None])).reshape(rows, -1)

    of_beams = (highest_BW, normaliser_BW, so_far_BW)
    of_blocks = totals_of(maxima, *of_beams)
    chosen = jnp.sort(jax.lax.top_k(of_blocks, min(count, of_blocks.shape[1]))[1])  # In order: ties go to the first.
    beam = chosen // maxima.shape[-1]
    logits = _take(blocks.reshape(rows, -1, _BLOCK), chosen)
    totals, best = jax.lax.top_k(totals_of(logits, *(_take(x, beam) for x in of_beams)), count)
    parent, token = jnp.divmod(_take(chosen, best // _BLOCK) * _BLOCK + best % _BLOCK, padded.shape[-1])
    return _Candidates(totals, parent, jnp.minimum(token, vocabulary - 1))


def _take(x: Array, indices: Int[Array, "B n"]) -> Array:
    """x[b, indices[b, n]]. By one flat index, which compiles to fewer kernels than two would."""
    rows, size = x.shape[:2]
    return jnp.take(x.reshape(rows * size, *x.shape[2:]), indices + size * jnp.arange(rows)[:, None], 0, mode="clip")
