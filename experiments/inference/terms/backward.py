"""Runs the backward pass of `geomjax.attribution` on sentences, within the memory, and checks that its parts sum."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from geomjax.attribution import Asked, Contributions, by_neuron, by_token
from geomjax.errors import InputError
from geomjax.ledger import INTERVENTION
from geomjax.models import Batch, Intervention, Tokens, Transformer
from geomjax.models.stack import rematerialising

from ....checkpoints.bundle import Checkpoint
from ..batching import Ids, decoder_input, padded_length, power_of_two_from
from ..loop import Inference
from ..memory_budget import BlockSize
from ..packing import tokens_a_device
from .budget import Budget
from .request import Sentence

RULES = ("secant", "tangent")
NEURONS = "neurons"  # In place of a rule.
_MOST_A_PASS = 4  # Logits of one row. More would mostly be padding in a short answer.
_MOST_ERROR = 0.01  # Of the logit, or of 1 if it is smaller.


class Query(NamedTuple):
    """Some logits of one sentence."""

    sentence: Sentence
    positions: Sequence[int]
    ids: Ids
    versus: int | None = None

    def read(self, checkpoint: Checkpoint) -> Ids:
        """What the last stack reads."""
        return decoder_input(checkpoint, self.sentence.ids) if self.sentence.source_ids else self.sentence.ids


def check_rule(rule: str) -> None:
    if rule not in RULES:
        raise InputError(f"there is no rule {rule!r}. Choose {' or '.join(RULES)}.")


def split_logits(
    inference: Inference, budget: Budget, queries: Sequence[Query], rule: str, intervention: Intervention | None = None
) -> list[Contributions]:
    """Each query's logits [Q] and their parts [Q, ...], without padding."""
    by_shape: dict[tuple[int, int], list[int]] = {}
    for number in np.argsort([len(one.ids) for one in queries], kind="stable").tolist():
        width = padded_length(queries[number].sentence.longer_side)
        by_shape.setdefault((width, 1 if len(queries[number].ids) == 1 else width), []).append(number)
    found = {}
    for (width, count), numbers in by_shape.items():
        rows, chunk, recomputes = _plan(inference.checkpoint, budget, queries[numbers[0]].sentence, count)
        rows = min(rows, power_of_two_from(len(numbers)))
        for first in range(0, len(numbers), rows):
            some = {number: queries[number] for number in numbers[first : first + rows]}
            by_row = _laid_out(inference.checkpoint, list(some.values()), rows, width, count)
            arrays = inference.run(_split, *by_row, static=(rule, chunk, recomputes), shared=(intervention,))
            for row, (number, query) in enumerate(some.items()):
                found[number] = _unpadded(arrays, row, query, budget)
    return [found[number] for number in range(len(queries))]


def error_of(split: Contributions) -> float:
    """The most by which the parts miss a logit, as a share of that logit, or of 1 if it is smaller."""
    sums = sum(np.asarray(part, float).reshape(len(part), -1).sum(1) for part in split.parts.values())
    return float(np.max(abs(sums - split.logits) / np.maximum(abs(split.logits), 1)))


def _plan(checkpoint: Checkpoint, budget: Budget, sentence: Sentence, count: int) -> tuple[int, int, bool]:
    """The rows of a batch, the logits of a backward pass, and whether that computes each layer again to save memory."""
    config, width = checkpoint.model.config, padded_length(sentence.longer_side)
    chunk = min(count, _MOST_A_PASS, max(tokens_a_device() // width, 1))
    block, layers = BlockSize.of(config.stack()), sum(one.layers for one in (config.encoder, config.decoder) if one)
    a_layer = 6 * block.width + 2 * block.inner + block.heads * width * (1 + config.is_encoder_decoder)
    working = block.a_token(width) + chunk * ((layers + 6) * block.width + 2 * block.inner) + 2 * count

    def a_row(recomputes: bool) -> int:
        return (
            budget.itemsize * width * (working + (a_layer + layers * block.width if recomputes else layers * a_layer))
        )

    allowed = budget.memory.allowed()
    # Otherwise narrow weights would all be kept, widened, for the backward pass.
    recomputes = checkpoint.model.widens or a_row(False) > allowed
    budget.memory.require(a_row(recomputes), f"{sentence.where}, at {sentence.longer_side} tokens,", ["split the text"])
    rows = min(tokens_a_device() // (width * chunk), allowed // a_row(recomputes))
    return min(int(max(rows, 1)) * jax.local_device_count(), budget.batch_size), chunk, recomputes


def _laid_out(checkpoint: Checkpoint, queries: list[Query], rows: int, width: int, count: int) -> tuple[Batch, Asked]:
    sentences, first = [one.sentence for one in queries], queries[0]
    tokens = Tokens.pad([one.read(checkpoint) for one in queries], (rows, width))
    if first.sentence.types:
        tokens = tokens._replace(types=Tokens.pad([one.types or () for one in sentences], (rows, width)).ids)
    source = Tokens.pad([one.source_ids or () for one in sentences], (rows, width)) if first.sentence.source else None
    positions: Any = Tokens.pad([one.positions for one in queries], (rows, count))
    ids: Any = Tokens.pad([one.ids for one in queries], (rows, count)).ids
    versus: Any = (
        None if first.versus is None else Tokens.pad([[one.versus or 0] * count for one in queries], ids.shape).ids
    )
    return Batch(tokens, source), Asked(positions.ids, ids, positions.mask.sum(-1), versus)


def _split(
    model: Transformer, rule: Any, chunk: int, recomputes: bool, params: Any, intervention: Any, *by_row: Any
) -> Contributions:
    split = by_neuron if rule == NEURONS else functools.partial(by_token, rule=rule, chunk=chunk)
    with rematerialising(recomputes):
        return split(model, params, *by_row, intervention=intervention)


def _unpadded(arrays: Contributions, row: int, query: Query, budget: Budget) -> Contributions:
    sentence = query.sentence
    logits, parts = jax.tree.map(lambda x: x[row, : len(query.ids)].copy(), arrays)
    for side, ids in (("target", sentence.ids), ("source", sentence.source_ids or ())):
        if side in parts:
            parts[side] = parts[side][:, : len(ids)]
    if not budget.request.is_edited:
        del parts[INTERVENTION]
    error = error_of(split := Contributions(logits, parts))
    if not np.isfinite(error):
        raise InputError(f"{sentence.where}: the terms are not finite. Check the model's weights and tokenizer.")
    if error > _MOST_ERROR:
        raise InputError(
            f"{sentence.where}: the contributions cancel so much that they miss the logit by {error:.0%}. Use "
            f"{budget.float64_option}."
        )
    return split
