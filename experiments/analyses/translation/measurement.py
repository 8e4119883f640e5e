"""The geometry and quality of checkpoints on the test sentences."""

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
from ...harness.translate import check_translated, length_limit, translate_each
from .options import Measuring
from .quality import score
from .reading import Reading, Texts, read_sentences, sites_of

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


class Outputs(NamedTuple):
    """What the devices found for one checkpoint. Each is by decoding: forced, and beam for a translation model."""

    texts: dict[str, Texts]
    readings: dict[str, Reading]


def compute(
    checkpoints: Sequence[Checkpoint], test: TestSet, settings: Measuring, *, beam_first: bool = False
) -> list[Outputs]:
    """Passes runs of one model through the same calls, in the type of their weights.

    The order of the decodings changes no result. Threads that differ in it compile different programs at once.
    """
    inference, search = Inference(*checkpoints), checkpoints[0].search
    texts = {"forced": {run: _texts(checkpoint, test) for run, checkpoint in enumerate(checkpoints)}}
    readings = {}
    if not beam_first:
        readings["forced"] = read_sentences(inference, texts["forced"], settings.scheme)
    if test.sources is not None and search is not None:
        search = dataclasses.replace(search, beam_size=settings.beam_size)
        sources = [own.sources or () for own in texts["forced"].values()]
        translations = translate_each(inference, sources, search, length_factor=settings.length_factor)
        texts["beam"] = {run: Texts(own, sources[run], loss=False) for run, own in enumerate(translations)}
        whole = {run: own for run, own in texts["beam"].items() if all(own.targets)}
        readings["beam"] = read_sentences(inference, whole, settings.scheme)
    if beam_first:
        readings["forced"] = read_sentences(inference, texts["forced"], settings.scheme)
    return [
        Outputs(
            {decoding: of_runs[run] for decoding, of_runs in texts.items()},
            {decoding: readings[decoding][run] for decoding in texts if run in readings[decoding]},
        )
        for run in range(len(checkpoints))
    ]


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


def tabulate(checkpoint: Checkpoint, outputs: Outputs, test: TestSet, settings: Measuring) -> Measurement | None:
    """Scores the translations and makes the tables. None if the model's outputs are not finite."""
    texts, readings = outputs
    forced, signatures = readings["forced"], {}
    if not np.isfinite(forced.sums).all() or not np.isfinite(forced.exactness.max_reconstruction_error):
        return None
    quality: dict[str, float] = {}
    of_sentence: dict[str, Any] = {}
    if "beam" in texts and checkpoint.search is not None:
        translations, sources, _ = texts["beam"]
        check_translated(translations)
        hypotheses = [checkpoint.tokenizer.decode(ids) for ids in translations]
        quality, of_sentence, signatures = score(hypotheses, test.references, settings.bleu_tokenizer)
        of_sentence = {"hypothesis": hypotheses, **of_sentence}
        limits = [
            length_limit(checkpoint, checkpoint.search, settings.length_factor, len(ids)) for ids in sources or ()
        ]
        quality["at_length_limit"] = sum(len(ids) >= n for ids, n in zip(translations, limits, strict=True))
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
            facts = {"sentence": range(len(sums)), "length": list(map(len, texts[decoding].targets)), **of_sentence}
            sentences.append(_by_sentence(labels, mean(sums, counts).astype(settings.dtype), pd.DataFrame(facts)))
    by_sentence = itertools.chain(*sentences) if sentences else None
    return Measurement(pd.concat(geometry, ignore_index=True), quality, by_sentence, exactness, signatures)


def _by_sentence(labels: pd.DataFrame, values: np.ndarray, facts: pd.DataFrame) -> Iterator[pd.DataFrame]:
    for first in range(0, values.size, _ROWS_A_PART):
        series, sentence = np.divmod(np.arange(first, min(first + _ROWS_A_PART, values.size)), len(facts))
        left = labels.iloc[series].reset_index(drop=True).assign(value=values[sentence, series])
        yield pd.concat([left, facts.iloc[sentence].reset_index(drop=True)], axis=1)


def _texts(checkpoint: Checkpoint, test: TestSet) -> Texts:
    if checkpoint.model.config.is_encoder_decoder != (test.sources is not None):
        raise InputError("the table mixes translation models with language models. Study them apart.")
    sources = None if test.sources is None else _encode(checkpoint, test.sources, source=True)
    if test.is_running_text:
        return Texts(_windows(checkpoint, test.references), sources)
    return Texts(_encode(checkpoint, test.references, source=False), sources)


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
