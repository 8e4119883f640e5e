"""One pass of a model over the test sentences, packed: each sentence's indicators and loss."""

import functools
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geomjax.directional.measuring import MEASURES, SITES, Measure, by_site
from geomjax.indicators import indicators
from geomjax.ledger import Stream
from geomjax.models import Batch, Transformer, TransformerConfig
from geomjax.models.layers import widened
from geomjax.models.sites import chain
from geomjax.models.trained_under import carried_edit
from geomjax.training import cross_entropy

from ....checkpoints.bundle import Checkpoint
from ...inference.averaging import Exactness
from ...inference.batching import Ids, decoder_input
from ...inference.loop import Inference, Job
from ...inference.packing import Placement, fill_batches, row_width, tokens_a_device
from ...store.kinds import DIRECTIONAL

_MASKED_SHARE = 0.15
_NO_LABEL = -1
_LEAST_ROOM = 4  # Tokens set aside for a sentence, which bounds the sentences in a row.


class Texts(NamedTuple):
    """Ids as the tokenizer gives them."""

    targets: Sequence[Ids]
    sources: Sequence[Ids] | None
    loss: bool = True  # Whether to take it.
    narrowest: int = 0  # The least width of a row, for texts that should share a compiled shape with others.


class Reading(NamedTuple):
    """A column for each scheme, layer, term and indicator, in that order; then one for the loss.

    A mean is `sums / counts`. Undefined values are in neither.
    """

    sums: Float[np.ndarray, "sentences columns"]
    counts: Int[np.ndarray, "sentences columns"]
    exactness: Exactness  # Infinite where the model gave NaN.


class _Rows(NamedTuple):
    batch: Batch
    masked: Any  # The ids that the loss is taken on, where they are not those of `batch`.
    labels: Any
    places: Any  # For each token, how many sentences come before its own in the row.


def read_sentences(inference: Inference, texts: Mapping[int, Texts], schemes: tuple[str, ...]) -> dict[int, Reading]:
    """The reading of each run, by its number in `inference`."""
    readings: dict[int, Reading] = {}
    jobs = {run: _packed(inference.checkpoints[run], of_run, schemes) for run, of_run in texts.items()}
    for run, job, (sums, counts, checks) in inference.run_each(_read_rows, jobs):
        if run not in readings:
            shape = (len(texts[run].targets), sums.shape[-1])
            readings[run] = Reading(np.zeros(shape), np.zeros(shape, int), Exactness())
        reading, (sentences, places) = readings[run], job.label
        reading.sums[sentences], reading.counts[sentences] = sums[places], counts[places]
        reading.exactness.merge(Exactness(*checks.max(0).tolist()))
    return readings


def sites_of(config: TransformerConfig) -> list[str]:
    """The terms of the directional scheme."""
    return [site for site in SITES if site != "cross_attention" or config.is_encoder_decoder]


def _read_rows(model: Transformer, schemes: tuple[str, ...], params: Any, rows: _Rows) -> Any:
    """For each row: the sums and counts of its sentences, and the worst of each check of `Exactness`."""
    shape, of_terms = rows.labels.shape, [scheme for scheme in schemes if scheme != DIRECTIONAL]
    values_LKBTI, checks_B3 = {}, jnp.zeros((shape[0], 3))

    def run(batch: Batch, intervention: Any = None) -> Any:
        return model.apply(params, batch, intervention=intervention, method="run")

    output: Any = None  # The last pass, on which the loss is taken.
    if of_terms:
        output = model.apply(params, rows.batch, scheme=of_terms, reduce=_stacked_indicators)
        splits = output.decomposition
        values_LKBTI = {scheme: split.values for scheme, split in zip(of_terms, splits, strict=True)}
        checks = jnp.array([(split.error, split.error_over_terms, split.cancellation) for split in splits])
        checks_B3 = jnp.where(jnp.isnan(checks), jnp.inf, checks).max((0, 2, 4)).T
    if DIRECTIONAL in schemes:
        # Each update is read before any suppression, which would leave nothing parallel to measure.
        output = run(rows.batch, chain(Measure(), carried_edit(params)))
        found = by_site(output.readings)
        by_term = [jnp.stack([found[site][name] for name in MEASURES], -1) for site in sites_of(model.config)]
        values_LKBTI[DIRECTIONAL] = jnp.stack(by_term, 1)
    if rows.masked is not None:
        output = run(Batch(rows.batch.tokens._replace(ids=rows.masked)))

    columns = [values_LKBTI[scheme].transpose(2, 3, 0, 1, 4).reshape(*shape, -1) for scheme in schemes]
    values = jnp.concatenate([*columns, _losses(model, params, output.embedding, rows.labels)[..., None]], -1)
    defined = rows.batch.tokens.mask[..., None] & ~jnp.isnan(values)
    member_BNT = (rows.places[:, None] == jnp.arange(shape[1] // _LEAST_ROOM)[:, None]).astype(values.dtype)
    return member_BNT @ jnp.where(defined, values, 0), member_BNT @ defined.astype(values.dtype), checks_B3


def _losses(model: Transformer, params: Any, embedding: Stream, labels: Int[Array, "B T"]) -> Float[Array, "B T"]:
    """NaN where there is no label. A batch without any skips the head, and needs no program of its own for that."""
    undefined = widened(jnp.full(labels.shape, jnp.nan, embedding.dtype))
    if model.config.head is None:
        return undefined

    def compute() -> Array:
        logits: Any = model.apply(params, embedding, method="logits")
        losses = cross_entropy(logits, jnp.maximum(labels, 0))
        return jnp.where(labels == _NO_LABEL, undefined, jnp.where(jnp.isnan(losses), jnp.inf, losses))

    return jax.lax.cond((labels != _NO_LABEL).any(), compute, lambda: undefined)


def _stacked_indicators(z: Any, e: Any) -> Any:
    return jnp.stack(list(indicators(z, e).values()), -1)


def _packed(checkpoint: Checkpoint, texts: Texts, schemes: tuple[str, ...]) -> Iterator[Job]:
    """Batches, each labelled with its sentences and their rows and places. Long sentences get wider rows."""
    targets, sources = texts.targets, texts.sources
    for placement in _placements(tuple(map(len, sources or targets)), tuple(map(len, targets)), texts.narrowest):
        chosen = [targets[number] for number in placement.members]
        source = placement.lay_out([sources[n] for n in placement.members], source=True) if sources else None
        tokens = placement.lay_out([decoder_input(checkpoint, ids) for ids in chosen])
        masked, labels = None, np.full_like(tokens.ids, _NO_LABEL)
        if texts.loss:
            seen, asked = zip(*(_question(checkpoint, ids) for ids in chosen), strict=True)
            masked = None if checkpoint.model.config.decoder else placement.lay_out(seen).ids
            labels = np.where(tokens.mask, placement.lay_out(asked).ids, labels)
        places = np.cumsum(tokens.mask & (tokens.positions == 0), -1, np.int32) - 1
        label = (placement.members, (placement.rows, places[placement.rows, placement.columns[1]]))
        yield Job(_Rows(Batch(tokens, source), masked, labels, places), (schemes,), label)


@functools.lru_cache(maxsize=32)
def _placements(source_lengths: tuple[int, ...], target_lengths: tuple[int, ...], narrowest: int) -> list[Placement]:
    """Packs sentences into batches. It is cached, since every checkpoint of a task reads the same references."""
    lengths_2N = np.maximum([source_lengths, target_lengths], _LEAST_ROOM)

    def shape_for(left: np.ndarray) -> tuple[int, int]:
        width = narrowest if left[0] <= narrowest else row_width(int(left[0]))
        return max(tokens_a_device() // width, 1) * jax.local_device_count(), width

    return list(fill_batches(lengths_2N, shape_for))


def _question(checkpoint: Checkpoint, ids: Ids) -> tuple[Ids, Ids]:
    """What a masked language model sees of a sentence, and what any model should predict at each position."""
    config = checkpoint.model.config
    if config.decoder:
        return ids, ids if config.encoder else [*ids[1:], _NO_LABEL]
    if checkpoint.mask_id is None:
        return ids, [_NO_LABEL] * len(ids)
    # Drawn from the sentence itself, so that every checkpoint is asked the same. Never the two special tokens.
    inner = np.random.default_rng(zlib.crc32(np.array(ids, "<i4").tobytes())).permutation(np.arange(1, len(ids) - 1))
    hidden = np.isin(np.arange(len(ids)), inner[: max(1, round(_MASKED_SHARE * len(inner)))])
    return np.where(hidden, checkpoint.mask_id, ids).tolist(), np.where(hidden, ids, _NO_LABEL).tolist()
