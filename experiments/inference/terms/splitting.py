"""Sentences in, results out: packs them, runs the compiled decomposition, and strips the padding."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geomjax.decomposition import Decomposition, decompose, logit_contributions
from geomjax.errors import InputError
from geomjax.ledger import Stream, Terms
from geomjax.models import Batch, Intervention, Tokens, Transformer

from ..batching import decoder_input, padded_length
from ..loop import Inference
from ..packing import Placement, fill_batches, row_width, tokens_a_device
from .budget import Budget, Chunking
from .request import LogitChoice, Request, Sentence, logit_positions
from .result import LogitTerms, Result, exactness_of

_PREDICTED = -1  # In place of an id: whichever token has the highest logit.


class Split(NamedTuple):
    sentence: Sentence
    result: Result
    # Where terms vary, each indicator (L + 1, T) of a term that this sentence lacks: a zero vector.
    of_absent_term: dict[str, np.ndarray] | None


class _Arrays(NamedTuple):
    """One batch, with its rows first. T is the last axis of all but vectors."""

    split: Decomposition  # Its values are the indicators by name, and the vectors or None.
    embeddings: Any
    of_absent_term: Any
    logits: Any


class Splitter:
    """Remembers a plan for each width of row, so that a corpus compiles few shapes."""

    def __init__(
        self,
        inference: Inference,
        budget: Budget,
        logit: LogitChoice | None = None,
        intervention: Intervention | None = None,
    ) -> None:
        self._inference, self._intervention = inference, intervention
        self._checkpoint, self._budget, self._request = inference.checkpoint, budget, budget.request
        self._logit = logit or LogitChoice()
        self._plans: dict[int, Chunking] = {}

    def split(self, sentences: Sequence[Sentence]) -> Iterator[Split]:
        """Yields each sentence's split, in no particular order."""
        lengths_2N = np.array([(len(one.source_ids or one.ids), len(one.ids)) for one in sentences]).reshape(-1, 2).T
        alone = not self._request.can_share_rows
        for placement in fill_batches(lengths_2N, self._shape, most=self._budget.batch_size, alone=alone):
            members = [sentences[number] for number in placement.members]
            arrays = self._run(members, placement)
            for sentence, row, column in zip(members, placement.rows, placement.columns[1], strict=True):
                yield self._unpadded(arrays, row, column, sentence)

    def _shape(self, lengths: np.ndarray) -> tuple[int, int]:
        width, rows = padded_length(lengths[0]), len(lengths)
        if self._request.can_share_rows:
            tokens = int(lengths[: self._budget.batch_size].sum())
            wide = min(row_width(int(lengths[0])), padded_length(tokens))
            width = wide if self._budget.holds_whole(wide) else width
            rows = math.ceil(tokens / width)
        return self._plan(width, min(rows, max(tokens_a_device() // width, 1))).rows, width

    def _plan(self, width: int, rows: int) -> Chunking:
        known = self._plans.get(width)
        if known is None or rows >= 4 * known.rows:
            fresh = self._budget.plan(width, rows)
            if known is None or fresh.rows >= 4 * known.rows:  # Worth compiling again.
                self._plans[width] = fresh
        return self._plans[width]

    def _run(self, sentences: Sequence[Sentence], placement: Placement) -> _Arrays:
        checkpoint, request, (rows, width) = self._checkpoint, self._request, placement.shape
        if request.has_source:
            tokens = placement.lay_out([decoder_input(checkpoint, one.ids) for one in sentences])
            batch = Batch(tokens, placement.lay_out([one.source_ids or () for one in sentences], source=True))
        else:
            tokens = placement.lay_out([one.ids for one in sentences])
            if any(one.types for one in sentences):
                tokens = tokens._replace(types=placement.lay_out([one.types or () for one in sentences]).ids)
            batch = Batch(Tokens.pad([], (rows, 1)), tokens) if request.is_source else Batch(tokens)
        chosen = placement.lay_out(list(map(self._chosen, sentences))).ids if request.logits else None
        versus = None if self._logit.versus_id is None else np.full((rows, width), self._logit.versus_id, np.int32)
        static = (request, self._plans[width].chunk)
        return self._inference.run(_compute, batch, chosen, versus, static=static, shared=(self._intervention,))

    def _chosen(self, sentence: Sentence) -> Sequence[int]:
        if self._logit.token_id is not None:
            return [self._logit.token_id] * len(sentence.ids)
        if self._logit.predicted or self._request.stack == "encoder" or self._checkpoint.labels:
            return [_PREDICTED] * len(sentence.ids)
        return sentence.ids if self._request.has_source else [*sentence.ids[1:], _PREDICTED]

    def _unpadded(self, arrays: _Arrays, row: int, column: int, sentence: Sentence) -> Split:
        """Copies, so that a result does not keep its whole batch alive."""
        request, pieces, split = self._request, self._checkpoint.tokenizer.pieces, arrays.split
        read = decoder_input(self._checkpoint, sentence.ids) if request.has_source else sentence.ids
        tokens = tuple(pieces(read, source=request.is_source))
        source_tokens = tuple(pieces(sentence.source_ids, source=True)) if sentence.source_ids else ()
        terms = request.names(len(tokens), len(source_tokens))
        term_tokens = dict(zip(terms, tokens + source_tokens, strict=False)) if request.terms_are_tokens else {}
        number_of = {name: number for number, name in enumerate(split.names)}
        if lost := [term for term in terms if term not in number_of]:
            raise InputError(f"the scheme names {lost[0]} for a short sentence, but not for a longer one.")
        numbers = [number_of[term] for term in terms]
        columns = slice(column, column + len(tokens))

        def real(x: Any) -> np.ndarray:
            return x[row, :, columns].copy()

        def real_terms(x: np.ndarray) -> np.ndarray:
            return x[row, :, :, columns].take(numbers, axis=1)

        if np.isnan(real(split.error)).any():
            raise InputError(f"{sentence.where}: the terms are not finite. Check the model's weights and tokenizer.")
        logits = None
        if arrays.logits is not None:
            contributions, chosen, whole = arrays.logits
            positions = logit_positions(request.config, read)
            at = column + np.array(positions)
            logits = LogitTerms(
                positions=tuple(positions),
                tokens=tuple(tokens[position] for position in positions),
                chosen=tuple(self._checkpoint.logit_names(chosen[row, at].tolist())),
                terms=terms,
                term_tokens=term_tokens,
                contributions=contributions[row, numbers][:, at],
                logits=whole[row, at],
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
        exactness_of(result).require_digits(sentence.where, self._budget.float64_option, self._checkpoint.dtype)
        return Split(sentence, result, jax.tree.map(real, arrays.of_absent_term))


def _compute(
    model: Transformer,
    request: Request,
    chunk: int,
    params: Any,
    intervention: Any,
    batch: Batch,
    chosen: Any,
    versus: Any,
) -> _Arrays:
    def reduce(z: Terms, e: Stream) -> Any:
        return _indicators(request, z, e), z if request.vectors else None

    def without_terms(z: Terms, e: Stream) -> Any:
        zero = _indicators(request, jnp.zeros_like(e)[None], e) if request.terms_vary else None
        return e[None] if request.vectors else None, zero

    run = functools.partial(decompose, model, params, batch, stack=request.stack, intervention=intervention)
    split = run(request.scheme, reduce=reduce, chunk=chunk)
    embeddings = of_absent_term = logits = None
    if request.vectors or request.terms_vary:
        # One more plain forward pass: its terms are never read, so they are compiled away.
        plain = run(reduce=without_terms).values
        embeddings, of_absent_term = jax.tree.map(lambda x_L1BT: x_L1BT[:, 0].swapaxes(0, 1), plain)
    if request.logits:
        logits_BTV: Any = model.apply(params, split.embedding, method=Transformer.logits)
        classifier = model.config.classifier
        if classifier:
            logits_BTV = jnp.take_along_axis(logits_BTV, classifier.read_at(batch.tokens)[..., None], 1)
        chosen = jnp.where(chosen == _PREDICTED, logits_BTV.argmax(-1), chosen)
        contributions = logit_contributions(
            model, params, batch, chosen, request.scheme, chunk=chunk, versus=versus, intervention=intervention
        )
        whole = jnp.take_along_axis(logits_BTV, chosen[..., None], -1)
        if versus is not None:
            whole -= jnp.take_along_axis(logits_BTV, versus[..., None], -1)
        elif model.config.has_softmax:
            whole -= logits_BTV.mean(-1, keepdims=True)
        logits = contributions.swapaxes(0, 1), chosen, whole[..., 0]
    values = jax.tree.map(lambda x_LKBT: jnp.moveaxis(x_LKBT, 2, 0), split.values)
    checks = jax.tree.map(lambda x_LBT: x_LBT.swapaxes(0, 1), split.replace(embedding=None, values=None))
    return _Arrays(checks.replace(values=values), embeddings, of_absent_term, logits)


def _indicators(request: Request, z: Terms, e: Stream) -> dict[str, Any]:
    values = {name: jnp.asarray(indicator(z, e), z.dtype) for name, indicator in request.indicators}
    for name, value in values.items():
        if value.shape != z.shape[:-1]:
            raise InputError(
                f"the indicator {name} must give a number for each term and token: from z of shape "
                f"{z.shape}, an array of shape {z.shape[:-1]}, not {value.shape}."
            )
    return values
