"""The geometry and quality of one checkpoint on the test sentences."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from geomjax.directional.measuring import MEASURES
from geomjax.errors import InputError
from geomjax.indicators import INDICATORS
from geomjax.ledger import Layout
from geomjax.models import TransformerConfig
from geomjax.schemes import find_scheme

from ....checkpoints.bundle import Checkpoint
from ...harness.averaging import Exactness, mean
from ...harness.batching import check_fits
from ...harness.inference import Inference
from ...harness.kinds import DIRECTIONAL
from ...harness.translate import length_limit, translate
from .options import Measuring
from .quality import score
from .reading import read_sentences, sites_of

_ROWS_A_PART = 50_000


@dataclasses.dataclass(frozen=True)
class TestSet:
    sources: Sequence[str] | None  # None for a language model.
    references: Sequence[str]
    is_running_text: bool = False  # The references are its lines, and are read in windows that span them.


class Measurement(NamedTuple):
    geometry: pd.DataFrame  # decoding, scheme, layer, term, indicator, value
    quality: dict[str, float]
    sentences: Iterator[pd.DataFrame] | None  # In parts: there is a row for each series and sentence.
    exactness: Exactness
    signatures: dict[str, str]


def measure_checkpoint(checkpoint: Checkpoint, test: TestSet, settings: Measuring) -> Measurement | None:
    """None if the model's outputs are not finite. It computes in the type of its weights."""
    if checkpoint.model.config.is_encoder_decoder != (test.sources is not None):
        raise InputError("the table mixes translation models with language models. Study them apart.")
    return _measure(Inference(checkpoint), test, settings)


def series_of(config: TransformerConfig, schemes: Sequence[str]) -> pd.DataFrame:
    """scheme, layer, term, indicator: in the order of the schemes' flattened (layers, K, I) arrays."""
    stack, rows = config.stack(), []
    for scheme in schemes:
        if scheme == DIRECTIONAL:
            rows += itertools.product([scheme], range(1, stack.layers + 1), sites_of(config), MEASURES)
            continue
        names, longer = (
            find_scheme(scheme).names(Layout(stack.layers, stack.heads, n, n if config.is_encoder_decoder else None))
            for n in (1, 2)
        )
        if names != longer:
            raise InputError(f"the terms of --scheme={scheme} differ by sentence. Use geomjax decompose for it.")
        rows += [
            (scheme, layer, term, name) for layer in range(stack.layers + 1) for term in names for name in INDICATORS
        ]
    return pd.DataFrame(rows, columns=["scheme", "layer", "term", "indicator"])


def _measure(inference: Inference, test: TestSet, settings: Measuring) -> Measurement | None:
    checkpoint = inference.checkpoint
    sources = None if test.sources is None else _encode(checkpoint, test.sources, source=True)
    if test.is_running_text:
        targets = {"forced": _windows(checkpoint, test.references)}
    else:
        targets = {"forced": _encode(checkpoint, test.references, source=False)}
    forced = read_sentences(inference, targets["forced"], sources, settings.scheme)
    if not np.isfinite(forced.sums).all() or not np.isfinite(forced.exactness.max_reconstruction_error):
        return None
    readings, signatures = {"forced": forced}, {}
    quality: dict[str, float] = {}
    of_sentence: dict[str, Any] = {}
    if sources is not None and checkpoint.search is not None:
        search = dataclasses.replace(checkpoint.search, beam_size=settings.beam_size)
        targets["beam"] = translate(inference, sources, search, length_factor=settings.length_factor)
        readings["beam"] = read_sentences(inference, targets["beam"], sources, settings.scheme)
        hypotheses = [checkpoint.tokenizer.decode(ids) for ids in targets["beam"]]
        quality, of_sentence, signatures = score(hypotheses, test.references, settings.bleu_tokenizer)
        of_sentence = {"hypothesis": hypotheses, **of_sentence}
        limits = [length_limit(checkpoint, search, settings.length_factor, len(ids)) for ids in sources]
        quality["at_length_limit"] = sum(len(ids) >= n for ids, n in zip(targets["beam"], limits, strict=True))
    if forced.counts[:, -1].any():
        quality["loss"] = float(forced.sums[:, -1].sum() / forced.counts[:, -1].sum())
        of_sentence["loss"] = mean(forced.sums[:, -1], forced.counts[:, -1])

    series, exactness = series_of(checkpoint.model.config, settings.scheme), Exactness()
    geometry, sentences = [], []
    for decoding, reading in readings.items():
        exactness.merge(reading.exactness)
        sums, counts = reading.sums[:, :-1], reading.counts[:, :-1]
        labels = pd.concat([pd.Series(decoding, series.index, name="decoding"), series], axis=1)
        geometry.append(labels.assign(value=mean(sums.sum(0), counts.sum(0))))
        if settings.sentences:
            facts = {"sentence": range(len(sums)), "length": list(map(len, targets[decoding])), **of_sentence}
            sentences.append(_by_sentence(labels, mean(sums, counts).astype(settings.dtype), pd.DataFrame(facts)))
    by_sentence = itertools.chain(*sentences) if sentences else None
    return Measurement(pd.concat(geometry, ignore_index=True), quality, by_sentence, exactness, signatures)


def _by_sentence(labels: pd.DataFrame, values: np.ndarray, facts: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for first in range(0, values.size, _ROWS_A_PART):
        series, sentence = np.divmod(np.arange(first, min(first + _ROWS_A_PART, values.size)), len(facts))
        left = labels.iloc[series].reset_index(drop=True).assign(value=values[sentence, series])
        yield pd.concat([left, facts.iloc[sentence].reset_index(drop=True)], axis=1)


def _windows(checkpoint: Checkpoint, lines: Sequence[str]) -> list[list[int]]:
    """Each opens with the last token of the one before, so that every token of the text is predicted once."""
    (ids,) = checkpoint.tokenizer.encode(["".join(f"{line}\n" for line in lines)])
    length = checkpoint.model.config.stack().max_positions or len(ids)
    return [ids[start : start + length] for start in range(0, len(ids) - 1, length - 1)]


def _encode(checkpoint: Checkpoint, texts: Sequence[str], *, source: bool) -> list[list[int]]:
    encoded = checkpoint.tokenizer.encode(texts, source=source)
    for number, (ids, text) in enumerate(zip(encoded, texts, strict=True)):
        check_fits(
            ids,
            checkpoint.model.config.stack("encoder" if source else None),
            f"test sentence {number} ({text[:30]}...)",
        )
    return encoded
