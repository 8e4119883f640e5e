"""Sentences in, results out: batches by length, runs the compiled decomposition, and strips the padding."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geomjax.decomposition import Decomposition, decompose, logit_contributions
from geomjax.errors import InputError
from geomjax.ledger import Stream, Terms
from geomjax.models import Batch, Tokens, Transformer

from ...checkpoints.bundle import Checkpoint
from ..batching import decoder_input, make_batch, padded_length
from .budget import Budget, Plan
from .request import LogitChoice, Request, Sentence
from .result import LogitTerms, Result

_PREDICTED = -1  # In place of an id: whichever token has the highest logit.


class Split(NamedTuple):
    sentence: Sentence
    result: Result
    # Where terms vary, each indicator (L + 1, T) of a term that this sentence lacks: a zero vector.
    of_absent_term: dict[str, np.ndarray] | None


class _Arrays(NamedTuple):
    """One batch. B and T are the last two axes of all but vectors."""

    split: Decomposition  # Its values are the indicators by name, and the vectors or None.
    embeddings: Any
    of_absent_term: Any
    logits: Any


def dtype_of(checkpoint: Checkpoint) -> np.dtype:
    return np.dtype(jax.tree.leaves(checkpoint.params)[0].dtype)


def precision(dtype: np.dtype) -> contextlib.AbstractContextManager[Any]:
    """Allows float64 for a while, if it is needed, and leaves the rest of the user's program alone."""
    return jax.enable_x64(True) if dtype == np.float64 else contextlib.nullcontext()


class Splitter:
    """Remembers a plan for each padded length, so that a corpus compiles few shapes."""

    def __init__(self, checkpoint: Checkpoint, budget: Budget, logit: LogitChoice | None = None) -> None:
        self._checkpoint, self._budget, self._request = checkpoint, budget, budget.request
        self._logit = logit or LogitChoice()
        self._plans: dict[int, Plan] = {}

    def split(self, sentences: Sequence[Sentence]) -> Iterator[Split]:
        """Shortest first."""
        ordered = sorted(sentences, key=lambda sentence: sentence.longer_side)
        for length, group in itertools.groupby(ordered, lambda one: padded_length(one.longer_side)):
            group = list(group)
            plan = self._plan(length, len(group))
            for start in range(0, len(group), plan.rows):
                members = group[start : start + plan.rows]
                arrays = self._run(members, length, plan)
                yield from (self._unpadded(arrays, row, one) for row, one in enumerate(members))

    def _plan(self, length: int, sentences: int) -> Plan:
        known = self._plans.get(length)
        if known is None or sentences >= 8 * known.rows:
            fresh = self._budget.plan(length, sentences)
            if known is None or fresh.rows >= 4 * known.rows:  # Worth compiling again.
                self._plans[length] = fresh
        return self._plans[length]

    def _run(self, sentences: Sequence[Sentence], length: int, plan: Plan) -> _Arrays:
        checkpoint, request, shape = self._checkpoint, self._request, (plan.rows, length)
        rows = [sentence.ids for sentence in sentences]
        if request.is_source:
            batch = Batch(Tokens.pad([], (plan.rows, 1)), Tokens.pad(rows, shape))
        else:
            sources = [sentence.source_ids or () for sentence in sentences] if request.has_source else None
            batch = make_batch(checkpoint, rows, sources, shape)
        chosen = Tokens.pad(list(map(self._chosen, sentences)), shape).ids if request.logits else None
        with precision(dtype_of(checkpoint)):
            arrays = _compute(checkpoint.model, checkpoint.params, batch, chosen, request, plan.chunk)
            return jax.device_get(arrays)

    def _chosen(self, sentence: Sentence) -> Sequence[int]:
        if self._logit.token_id is not None:
            return [self._logit.token_id] * len(sentence.ids)
        if self._logit.predicted or self._request.stack == "encoder":
            return [_PREDICTED] * len(sentence.ids)
        return sentence.ids if self._request.has_source else [*sentence.ids[1:], _PREDICTED]

    def _unpadded(self, arrays: _Arrays, row: int, sentence: Sentence) -> Split:
        """Copies, so that a result does not keep its whole batch alive."""
        request, pieces, split = self._request, self._checkpoint.tokenizer.pieces, arrays.split
        read = decoder_input(self._checkpoint, sentence.ids) if request.has_source else sentence.ids
        tokens = tuple(pieces(read, source=request.is_source))
        source_tokens = tuple(pieces(sentence.source_ids, source=True)) if sentence.source_ids else ()
        terms = request.names(len(tokens), len(source_tokens))
        term_tokens = dict(zip(terms[:-1], tokens + source_tokens, strict=True)) if request.terms_are_tokens else {}
        number_of = {name: number for number, name in enumerate(split.names)}
        if lost := [term for term in terms if term not in number_of]:
            raise InputError(f"the scheme names {lost[0]} for a short sentence, but not for a longer one.")
        numbers = [number_of[term] for term in terms]

        def real(x: Any) -> np.ndarray:
            return x[:, row, : len(tokens)].copy()

        def real_terms(x: np.ndarray) -> np.ndarray:
            return x[:, :, row, : len(tokens)].take(numbers, axis=1)

        if np.isnan(real(split.error)).any():
            raise InputError(f"{sentence.where}: the terms are not finite. Check the model's weights and tokenizer.")
        logits = None
        if arrays.logits is not None:
            contributions, chosen, whole = arrays.logits
            logits = LogitTerms(
                tokens=tokens,
                chosen=tuple(pieces(chosen[row, : len(tokens)].tolist())),
                terms=terms,
                term_tokens=term_tokens,
                contributions=real(contributions)[numbers],
                logits=whole[row, : len(tokens)].copy(),
            )
        indicators, vectors = split.values
        result = Result(
            text=sentence.text,
            source=sentence.source,
            tokens=tokens,
            source_tokens=source_tokens,
            terms=terms,
            term_tokens=term_tokens,
            indicators={name: real_terms(indicators[name]) for name, _ in request.indicators},
            error=real(split.error),
            error_over_terms=real(split.error_over_terms),
            cancellation=real(split.cancellation),
            vectors=real_terms(vectors) if request.vectors else None,
            embeddings=real(arrays.embeddings) if request.vectors else None,
            logits=logits,
        )
        return Split(sentence, result, jax.tree.map(real, arrays.of_absent_term))


@functools.partial(jax.jit, static_argnames=("model", "request", "chunk"))
def _compute(model: Transformer, params: Any, batch: Batch, chosen: Any, request: Request, chunk: int) -> _Arrays:
    def reduce(z: Terms, e: Stream) -> Any:
        return _indicators(request, z, e), z if request.vectors else None

    def without_terms(z: Terms, e: Stream) -> Any:
        zero = _indicators(request, jnp.zeros_like(e)[None], e) if request.terms_vary else None
        return e[None] if request.vectors else None, zero

    split = decompose(model, params, batch, request.scheme, reduce=reduce, stack=request.stack, chunk=chunk)
    embeddings = of_absent_term = logits = None
    if request.vectors or request.terms_vary:
        # One more plain forward pass: its terms are never read, so they are compiled away.
        plain = decompose(model, params, batch, reduce=without_terms, stack=request.stack).values
        embeddings, of_absent_term = jax.tree.map(lambda x: x[:, 0], plain)
    if request.logits:
        with jax.default_matmul_precision("highest"):
            logits_BTV: Any = model.apply(params, split.embedding, method=Transformer.logits)
        chosen = jnp.where(chosen == _PREDICTED, logits_BTV.argmax(-1), chosen)
        contributions = logit_contributions(model, params, batch, chosen, request.scheme, chunk=chunk)
        logits = contributions, chosen, jnp.take_along_axis(logits_BTV, chosen[..., None], -1)[..., 0]
    return _Arrays(split.replace(embedding=None), embeddings, of_absent_term, logits)


def _indicators(request: Request, z: Terms, e: Stream) -> dict[str, Any]:
    values = {name: jnp.asarray(indicator(z, e), z.dtype) for name, indicator in request.indicators}
    for name, value in values.items():
        if value.shape != z.shape[:-1]:
            raise InputError(
                f"the indicator {name} must give a number for each term and token: from z of shape "
                f"{z.shape}, an array of shape {z.shape[:-1]}, not {value.shape}."
            )
    return values
