"""The geometry and quality of one checkpoint on the test sentences."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.indicators import INDICATORS
from geomjax.ledger import Layout
from geomjax.mapping import map_rows, replicate
from geomjax.models import Batch, Tokens, Transformer, TransformerConfig
from geomjax.schemes import find_scheme
from geomjax.training import cross_entropy

from ...checkpoints.bundle import Checkpoint
from ..averaging import Exactness, SentenceSums, mean, sentence_sums
from ..batching import Ids, by_length, check_fits, make_batch
from ..translate import length_limit, translate
from .quality import score
from .settings import Measuring

_TOKENS_A_BATCH = 1024
_MASKED_SHARE = 0.15


@dataclasses.dataclass(frozen=True)
class TestSet:
    sources: Sequence[str] | None  # None for a language model.
    references: Sequence[str]


class Measurement(NamedTuple):
    geometry: pd.DataFrame  # decoding, scheme, layer, term, indicator, value
    quality: dict[str, float]
    sentences: pd.DataFrame | None
    exactness: Exactness
    signatures: dict[str, str]


class _Pass(NamedTuple):
    """Every test sentence under one decoding."""

    by_scheme: tuple[SentenceSums, ...]
    loss_sums: np.ndarray
    loss_counts: np.ndarray


def measure_checkpoint(checkpoint: Checkpoint, test: TestSet, settings: Measuring) -> Measurement | None:
    """None if the model's outputs are not finite."""
    with jax.enable_x64(settings.dtype == "float64"):
        params = replicate(jax.tree.map(lambda x: np.asarray(x, settings.dtype), checkpoint.params))
        return _measure(dataclasses.replace(checkpoint, params=params), test, settings)


def series_of(config: TransformerConfig, schemes: Sequence[str]) -> pd.DataFrame:
    """scheme, layer, term, indicator: in the order of the schemes' flattened (L + 1, K, I) arrays."""
    stack, rows = config.stack(), []
    for scheme in schemes:
        names, longer = (
            find_scheme(scheme).names(
                Layout(stack.layers, stack.heads, n, n if config.is_encoder_decoder else None)
            )
            for n in (1, 2)
        )
        if names != longer:
            raise InputError(
                f"the terms of --scheme={scheme} differ by sentence. Use geomjax decompose for it."
            )
        rows += [
            (scheme, layer, term, name)
            for layer in range(stack.layers + 1)
            for term in names
            for name in INDICATORS
        ]
    return pd.DataFrame(rows, columns=["scheme", "layer", "term", "indicator"])


def _measure(checkpoint: Checkpoint, test: TestSet, settings: Measuring) -> Measurement | None:
    sources = None if test.sources is None else _encode(checkpoint, test.sources, source=True)
    targets = {"forced": _encode(checkpoint, test.references, source=False)}
    forced = _read_all(checkpoint, targets["forced"], sources, settings)
    if not np.isfinite([forced.loss_sums, *(sums.error for sums in forced.by_scheme)]).all():
        return None
    passes, signatures = {"forced": forced}, {}
    quality: dict[str, float] = {}
    of_sentence: dict[str, Any] = {}
    if sources is not None and checkpoint.search is not None:
        search = dataclasses.replace(checkpoint.search, beam_size=settings.beam_size)
        targets["beam"] = translate(checkpoint, sources, search, length_factor=settings.length_factor)
        passes["beam"] = _read_all(checkpoint, targets["beam"], sources, settings)
        hypotheses = [checkpoint.tokenizer.decode(ids) for ids in targets["beam"]]
        quality, of_sentence, signatures = score(hypotheses, test.references)
        of_sentence = {"hypothesis": hypotheses, **of_sentence}
        limits = [min(length_limit(len(ids), settings.length_factor), search.max_length) for ids in sources]
        quality["at_length_limit"] = sum(
            len(ids) >= n for ids, n in zip(targets["beam"], limits, strict=True)
        )
    if forced.loss_counts.any():
        quality["loss"] = float(forced.loss_sums.sum(dtype=float) / forced.loss_counts.sum())
        of_sentence["loss"] = mean(forced.loss_sums, forced.loss_counts)

    series, exactness = series_of(checkpoint.model.config, settings.scheme), Exactness()
    geometry, sentences = [], []
    for decoding, found in passes.items():
        for sums in found.by_scheme:
            exactness.add(sums)
        totals = np.hstack([sums.sums.reshape(len(sums.sums), -1) for sums in found.by_scheme])
        counts = np.hstack([sums.counts.reshape(len(sums.counts), -1) for sums in found.by_scheme])
        labels = pd.concat([pd.Series(decoding, series.index, name="decoding"), series], axis=1)
        geometry.append(labels.assign(value=mean(totals.sum(0, dtype=float), counts.sum(0))))
        if settings.sentences:
            facts = {
                "sentence": range(len(totals)),
                "length": list(map(len, targets[decoding])),
                **of_sentence,
            }
            sentences.append(
                _by_sentence(labels, mean(totals, counts).astype(settings.dtype), pd.DataFrame(facts))
            )
    by_sentence = pd.concat(sentences, ignore_index=True) if sentences else None
    return Measurement(pd.concat(geometry, ignore_index=True), quality, by_sentence, exactness, signatures)


def _by_sentence(labels: pd.DataFrame, values: np.ndarray, facts: pd.DataFrame) -> pd.DataFrame:
    """A row for each series and sentence."""
    series, sentence = np.divmod(np.arange(values.size), len(facts))
    left = labels.iloc[series].reset_index(drop=True).assign(value=values.T.ravel())
    return pd.concat([left, facts.iloc[sentence].reset_index(drop=True)], axis=1)


def _encode(checkpoint: Checkpoint, texts: Sequence[str], *, source: bool) -> list[list[int]]:
    encoded = checkpoint.tokenizer.encode(texts, source=source)
    for number, (ids, text) in enumerate(zip(encoded, texts, strict=True)):
        check_fits(
            ids,
            checkpoint.model.config.stack("encoder" if source else None),
            f"test sentence {number} ({text[:30]}...)",
        )
    return encoded


def _read_all(
    checkpoint: Checkpoint, targets: Sequence[Ids], sources: Sequence[Ids] | None, settings: Measuring
) -> _Pass:
    lengths = np.maximum(list(map(len, targets)), list(map(len, sources or targets))).tolist()
    most_rows = min(64, 1 << (len(targets) - 1).bit_length())
    order, parts = [], []
    for members, rows, length in by_length(lengths, tokens=_TOKENS_A_BATCH, max_rows=most_rows):
        chosen = [targets[index] for index in members]
        batch = make_batch(
            checkpoint, chosen, sources and [sources[index] for index in members], (rows, length)
        )
        questions = _questions(checkpoint, chosen, batch)
        found = map_rows(_read, (checkpoint.model, settings.scheme), checkpoint.params, batch, *questions)
        parts.append(jax.tree.map(lambda x, real=len(members): x[:real], found))
        order += members.tolist()
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[np.argsort(order)], *parts)


def _questions(checkpoint: Checkpoint, targets: Sequence[Ids], batch: Batch) -> tuple[Batch | None, Tokens]:
    """The input that the loss is taken on, if it is not `batch`; and the labels, as padding where there are none."""
    config, shape = checkpoint.model.config, batch.tokens.ids.shape
    if config.decoder:
        return None, Tokens.pad([ids if config.encoder else ids[1:] for ids in targets], (shape[0], shape[1]))
    # A masked language model: the same words, never the first or last token, are masked at every checkpoint.
    masked = np.zeros(shape, bool)
    for row, ids in enumerate(targets):
        inner = np.random.default_rng(zlib.crc32(np.int32(ids).tobytes())).permutation(
            np.arange(1, len(ids) - 1)
        )
        masked[row, inner[: max(1, round(_MASKED_SHARE * len(inner)))]] = True
    mask_id = getattr(checkpoint.tokenizer, "mask_id", None)
    if mask_id is None:
        return None, Tokens.from_mask(batch.tokens.ids, np.zeros(shape))
    hidden = batch.tokens._replace(ids=np.where(masked, mask_id, batch.tokens.ids))
    return Batch(hidden), Tokens.from_mask(batch.tokens.ids, masked)


def _read(
    model: Transformer,
    schemes: tuple[str, ...],
    params: Any,
    batch: Batch,
    asked: Batch | None,
    labels: Tokens,
) -> _Pass:
    by_scheme = tuple(sentence_sums(model, params, batch, scheme) for scheme in schemes)
    losses, scored = jnp.zeros(labels.ids.shape), labels.mask & (model.config.head is not None)
    if model.config.head:
        with jax.default_matmul_precision("highest"):
            output: Any = model.apply(params, asked or batch)
        losses = cross_entropy(output.logits, jnp.asarray(labels.ids))
    return _Pass(by_scheme, jnp.where(scored, losses, 0).sum(-1), scored.sum(-1))  # pyright: ignore[reportArgumentType]
