"""The geometry and quality of checkpoints on the test sentences."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from geomjax.directional.measuring import MEASURES
from geomjax.errors import InputError
from geomjax.indicators import INDICATORS
from geomjax.models import TransformerConfig
from geomjax.models.terms import layout_of
from geomjax.schemes import find_scheme

from ....checkpoints.bundle import Checkpoint
from ...inference.averaging import Exactness, mean
from ...inference.batching import check_fits
from ...inference.loop import Inference
from ...inference.translate import check_translated, length_limit, translate_each
from ...store.kinds import DIRECTIONAL
from .options import MeasureOptions
from .quality import score
from .reading import Reading, Texts, read_sentences, sites_of
from .sets import TestSet

_ROWS_A_PART = 50_000
_WIDTHS = (96, 128, 160, 192)


class BySentence(NamedTuple):
    """The table of one decoding, before it is spread out to a row for each series and sentence."""

    series: pd.DataFrame
    values: Float[np.ndarray, "sentences series"]
    sentences: pd.DataFrame

    def parts(self) -> Iterator[pd.DataFrame]:
        size = self.values.size
        for first in range(0, size, _ROWS_A_PART):
            series, sentence = np.divmod(np.arange(first, min(first + _ROWS_A_PART, size)), len(self.sentences))
            left = self.series.iloc[series].reset_index(drop=True).assign(value=self.values[sentence, series])
            yield pd.concat([left, self.sentences.iloc[sentence].reset_index(drop=True)], axis=1)


class Measurement(NamedTuple):
    geometry: pd.DataFrame  # decoding, scheme, layer, term, indicator, value
    quality: dict[str, float]
    sentences: list[BySentence]  # Empty unless asked for.
    exactness: Exactness
    signatures: dict[str, str]


class Outputs(NamedTuple):
    """What the devices found for one checkpoint. Each is by decoding: forced, and beam for a translation model."""

    texts: dict[str, Texts]
    readings: dict[str, Reading]


def compute(checkpoints: Sequence[Checkpoint], test: TestSet, settings: MeasureOptions) -> list[Outputs]:
    """Passes runs of one model through the same calls, in the type of their weights."""
    inference, search = Inference(*checkpoints), checkpoints[0].search
    references = {run: _texts(checkpoint, test, settings) for run, checkpoint in enumerate(checkpoints)}
    forced = read_sentences(inference, references, settings.scheme)
    outputs = [Outputs({"forced": texts}, {"forced": forced[run]}) for run, texts in references.items()]
    if test.sources is None or search is None:
        return outputs
    search = search.with_beam(settings.beam_size)
    sources = [(texts.sources or ()) if _is_finite(forced[run]) else () for run, texts in references.items()]
    for run, found in enumerate(translate_each(inference, sources, search, length_factor=settings.length_factor)):
        outputs[run].texts["beam"] = references[run]._replace(targets=found, loss=False)
    translated = {run: output.texts["beam"] for run, output in enumerate(outputs)}
    whole = {run: texts for run, texts in translated.items() if texts.targets and all(texts.targets)}
    for run, reading in read_sentences(inference, whole, settings.scheme).items():
        outputs[run].readings["beam"] = reading
    return outputs


def series_of(config: TransformerConfig, schemes: Sequence[str]) -> pd.DataFrame:
    """scheme, layer, term, indicator: in the order of the schemes' flattened (layers, K, I) arrays."""
    stack, rows = config.stack(), []
    for scheme in schemes:
        if scheme == DIRECTIONAL:
            rows += itertools.product([scheme], range(1, stack.layers + 1), sites_of(config), MEASURES)
            continue
        names, longer = (
            find_scheme(scheme).names(layout_of(stack, n, n if config.is_encoder_decoder else None)) for n in (1, 2)
        )
        if names != longer:
            raise InputError(f"the terms of --scheme={scheme} differ by sentence. Use geomjax decompose for it.")
        rows += [
            (scheme, layer, term, name) for layer in range(stack.layers + 1) for term in names for name in INDICATORS
        ]
    return pd.DataFrame(rows, columns=["scheme", "layer", "term", "indicator"])


def tabulate(checkpoint: Checkpoint, outputs: Outputs, test: TestSet, settings: MeasureOptions) -> Measurement | None:
    """Scores the translations and makes the tables. None if the model's outputs are not finite."""
    texts, readings = outputs
    forced, signatures = readings["forced"], {}
    if not _is_finite(forced):
        return None
    quality: dict[str, float] = {}
    of_sentence: dict[str, Any] = {}
    if "beam" in texts and checkpoint.search is not None:
        translations, sources = texts["beam"].targets, texts["beam"].sources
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
            sentences.append(BySentence(labels, mean(sums, counts).astype(settings.dtype), pd.DataFrame(facts)))
    return Measurement(pd.concat(geometry, ignore_index=True), quality, sentences, exactness, signatures)


def _is_finite(reading: Reading) -> bool:
    return bool(np.isfinite(reading.sums).all() and np.isfinite(reading.exactness.max_reconstruction_error))


def _texts(checkpoint: Checkpoint, test: TestSet, settings: MeasureOptions) -> Texts:
    if checkpoint.model.config.is_encoder_decoder != (test.sources is not None):
        raise InputError("the table mixes translation models with language models. Study them apart.")
    sources = None if test.sources is None else _encode(checkpoint, test.sources, source=True)
    if test.is_running_text:
        return Texts(_windows(checkpoint, test.references), sources)
    targets = _encode(checkpoint, test.references, source=False)
    if sources is None or checkpoint.search is None:
        return Texts(targets, sources)
    # Rows with room for the longest translation allowed spare a second program, which one babbling run would need.
    longest = length_limit(checkpoint, checkpoint.search, settings.length_factor, max(map(len, sources)))
    return Texts(targets, sources, narrowest=next((width for width in _WIDTHS if longest <= width), 128))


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
