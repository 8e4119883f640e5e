"""One pass of a model over the test sentences, packed: each sentence's indicators and loss."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from geomjax.decomposition import decompose
from geomjax.directional.measuring import MEASURES, SITES, Measure, by_site
from geomjax.indicators import indicators
from geomjax.models import Batch, Transformer, TransformerConfig
from geomjax.models.sites import chain
from geomjax.training import cross_entropy

from ....checkpoints.bundle import Checkpoint
from ...harness.averaging import Exactness
from ...harness.batching import Ids, decoder_input
from ...harness.inference import Inference, sum_by_sequence
from ...harness.kinds import DIRECTIONAL
from ...harness.packing import fill_batches, row_width, tokens_a_device

_MASKED_SHARE = 0.15
_NO_LABEL = -1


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


def read_sentences(
    inference: Inference,
    targets: Sequence[Ids],
    sources: Sequence[Ids] | None,
    schemes: tuple[str, ...],
    *,
    loss: bool = True,
) -> Reading:
    """`targets` are ids as the tokenizer gives them."""
    checkpoint = inference.checkpoint
    static = (schemes, loss and checkpoint.model.config.head is not None)
    sums = counts = np.zeros(0)
    exactness = Exactness()
    for sentences, rows in _packed(checkpoint, targets, sources):
        values, checks = inference.run(_read_rows, rows, static=static, shared=(checkpoint.intervention,))
        if not sums.size:
            sums, counts = (np.zeros((len(targets), values.shape[-1]), kind) for kind in (float, int))
        numbers, own_sums, own_counts = sum_by_sequence(values, rows.batch.tokens)
        sums[sentences[numbers]], counts[sentences[numbers]] = own_sums, own_counts
        exactness.merge(Exactness(*np.where(np.isnan(checks), np.inf, checks).max((0, 1)).tolist()))
    return Reading(sums, counts, exactness)


def sites_of(config: TransformerConfig) -> list[str]:
    """The terms of the directional scheme."""
    return [site for site in SITES if site != "cross_attention" or config.is_encoder_decoder]


def _read_rows(
    model: Transformer, schemes: tuple[str, ...], loss: bool, params: Any, suppression: Any, rows: _Rows
) -> Any:
    """For each token: the columns of `Reading`, and the three checks of `Exactness` at each layer."""
    shape = rows.labels.shape
    columns, checks = [], [jnp.zeros((1, *shape, 3))]

    def run(batch: Batch, intervention: Any) -> Any:
        return model.apply(params, batch, intervention=intervention, method="run")

    output = None
    for scheme in schemes:
        if scheme == DIRECTIONAL:
            # Each update is read before any suppression, which would leave nothing parallel to measure.
            output = run(rows.batch, chain(Measure(), suppression))
            found = by_site(output.readings)
            by_term = [jnp.stack([found[site][name] for name in MEASURES], -1) for site in sites_of(model.config)]
            values_LKBTI = jnp.stack(by_term, 1)
        else:
            split = decompose(model, params, rows.batch, scheme, reduce=_stacked_indicators)
            values_LKBTI = split.values
            checks.append(jnp.stack([split.error, split.error_over_terms, split.cancellation], -1))
        columns.append(values_LKBTI.transpose(2, 3, 0, 1, 4).reshape(*shape, -1))
    losses = jnp.full(shape, jnp.nan)
    if loss:
        if rows.masked is not None:
            output = run(Batch(rows.batch.tokens._replace(ids=rows.masked)), suppression)
        elif output is None:
            output = run(rows.batch, suppression)
        logits: Any = model.apply(params, output.embedding, method="logits")
        losses = cross_entropy(logits, jnp.maximum(rows.labels, 0))
        losses = jnp.where(rows.labels == _NO_LABEL, jnp.nan, jnp.where(jnp.isnan(losses), jnp.inf, losses))
    by_row = jnp.concatenate(checks).swapaxes(0, 1).reshape(shape[0], -1, 3)
    return jnp.concatenate([*columns, losses[..., None]], -1), by_row


def _stacked_indicators(z: Any, e: Any) -> Any:
    return jnp.stack(list(indicators(z, e).values()), -1)


def _packed(
    checkpoint: Checkpoint, targets: Sequence[Ids], sources: Sequence[Ids] | None
) -> Iterator[tuple[np.ndarray, _Rows]]:
    """Batches, each with the sentence that every sequence number stands for. Long sentences get wider rows."""
    lengths_2N = np.array([list(map(len, sources or targets)), list(map(len, targets))])

    def shape_for(left: np.ndarray) -> tuple[int, int]:
        width = row_width(int(left[0]))
        return max(tokens_a_device() // width, 1) * jax.local_device_count(), width

    for placement in fill_batches(lengths_2N, shape_for):
        chosen = [targets[number] for number in placement.members]
        source = placement.lay_out([sources[n] for n in placement.members], source=True) if sources else None
        tokens = placement.lay_out([decoder_input(checkpoint, ids) for ids in chosen])
        masked, labels = map(placement.lay_out, zip(*(_question(checkpoint, ids) for ids in chosen), strict=True))
        yield (
            placement.members,
            _Rows(Batch(tokens, source), None if checkpoint.model.config.decoder else masked.ids, labels.ids),
        )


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
