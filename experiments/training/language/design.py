"""A study of language models, as the shared stages see it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.models import HeadConfig, Rotary, StackConfig, TransformerConfig

from ....checkpoints.study import Description, Run, StudyCheckpoints
from ....checkpoints.vocabulary import END_ID, UNKNOWN_ID, Vocabulary
from ...store.kinds import LANGUAGE_MODEL, MAIN_SET, PRETRAINING
from ..built_in import training_data
from ..design import Design, TrainingData
from . import invented_facts
from .settings import FACTS, LanguageModelOptions
from .text import MASK, Text, TextFiles, prepare
from .windows import window_count, windows

_LOG = logging.getLogger(__name__)

TASK = "text"  # The only one. It enters the random keys, so it must never change.
_ROTARY_BASE = 10_000
_MOST_UNKNOWN = 0.05
_MANY_EPOCHS = 4


def language_design(settings: LanguageModelOptions) -> Design:
    files = TextFiles.find(settings)
    return Design(
        kind=LANGUAGE_MODEL if settings.variants else PRETRAINING,
        settings=settings,
        hashes=files.hashes,
        contents=files.contents(),
        prepare=functools.partial(_training_data, files),
        runs_together=len(settings.runs([TASK])),
        measuring=dataclasses.asdict(settings.measuring),
    )


def bert(settings: LanguageModelOptions, pieces: int) -> TransformerConfig:
    encoder = StackConfig(
        vocabulary_size=pieces,
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        head_width=settings.width // settings.heads,
        feed_forward_width=settings.feed_forward,
        max_positions=settings.context,
        absolute_positions="learned",
        embedding_norm=True,
        activation="gelu",
        **settings.placement("after"),
    )
    return TransformerConfig(encoder=encoder, head=HeadConfig(bias=True, transform="gelu"))


def llama(settings: LanguageModelOptions, pieces: int) -> TransformerConfig:
    head_width = settings.width // settings.heads
    decoder = StackConfig(
        vocabulary_size=pieces,
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        head_width=head_width,
        feed_forward_width=settings.feed_forward,
        max_positions=settings.context,
        rotary=Rotary(frequencies=tuple(_ROTARY_BASE ** (-pair / head_width) for pair in range(0, head_width, 2))),
        norm="rms",
        query_key_value_bias=False,
        attention_output_bias=False,
        activation="swish",
        gated=True,
        feed_forward_bias=False,
        **settings.placement("before"),
    )
    return TransformerConfig(decoder=decoder, head=HeadConfig())


def _training_data(files: TextFiles, stored: StudyCheckpoints, settings: LanguageModelOptions) -> TrainingData:
    text = prepare(files, settings, stored)
    counts, vocabulary = text.counts, text.tokenizer.vocabulary
    if not window_count(len(text.ids), settings.context):
        raise InputError(
            f"--input has {len(text.ids)} tokens, too few for one window. Give more text, or lower --context."
        )
    _LOG.info(f"{counts['lines']:,} lines of {counts['tokens']:,} tokens. Dropped: {counts['in_test']:,} in test.")
    if not stored.model_file.exists():  # A study that has begun has been checked.
        _check_tests(files, settings, text)
    sets, set_counts = {}, {}
    for name, lines in text.sets.items():
        sets[name] = _lines_that_fit(name, lines, vocabulary, settings.context) if settings.is_masked else lines
        ids = np.concatenate(vocabulary.encode(sets[name]))
        set_counts[name] = {
            "lines": len(sets[name]),
            "tokens": len(ids),
            "too_long": len(lines) - len(sets[name]),
            "unigram_loss": _unigram_loss(text.ids, ids, len(vocabulary), settings.is_masked),
        }
    mask_id = vocabulary.id_of(MASK) if settings.is_masked else None
    config = (bert if settings.is_masked else llama)(settings, len(vocabulary))
    further = {f"{name}.txt": "".join(f"{line}\n" for line in lines).encode() for name, lines in sets.items()}
    return training_data(
        settings,
        Description(config, mask_id=mask_id),
        runs=[Run(*run) for run in settings.runs([TASK], settings.variants or [None])],
        feed=functools.partial(windows, text.ids, settings, None if mask_id is None else (mask_id, len(vocabulary))),
        vocabularies={None: vocabulary},
        tests={name: pd.DataFrame({"reference": lines}) for name, lines in sets.items()},
        files={f"texts/{name}": content for name, content in further.items()}
        | (invented_facts.relation_files() if FACTS in settings.input else {}),
        tokens_a_step=settings.batch_size * settings.context,
        row_width=settings.context,
        facts={"data": {TASK: counts}, "test": set_counts.pop(MAIN_SET), "evaluations": set_counts},
        warnings=list(_warnings(settings, text)),
    )


def _check_tests(files: TextFiles, settings: LanguageModelOptions, text: Text) -> None:
    """Refuses a set whose loss would not be that of the text that the user gave."""
    given = {MAIN_SET: files.test, **files.evaluations}
    for name, lines in text.sets.items():
        encoded = text.tokenizer.vocabulary.encode(lines)
        unknown = np.mean(np.concatenate(encoded) == UNKNOWN_ID)
        if settings.check_languages and unknown > _MOST_UNKNOWN:
            raise InputError(
                f"the vocabulary has no piece for {unknown:.0%} of the {name} text, whose loss would be that of the "
                "unknown token. Is it in another language? If that is meant, pass --nocheck_languages."
            )
        if settings.is_masked and given[name] and (longest := max(map(len, encoded))) > settings.context:
            count = sum(len(ids) > settings.context for ids in encoded)
            raise InputError(
                f"{given[name]}: {count:,} of its {len(lines):,} lines exceed --context={settings.context}, and a "
                f"masked model reads a line at a time. Pass --context={longest}, or give a sentence a line."
            )


def _lines_that_fit(name: str, lines: list[str], vocabulary: Vocabulary, context: int) -> list[str]:
    """A masked model reads a line at a time. One that was held out and is too long is dropped, and never cut."""
    fitting = [line for line, ids in zip(lines, vocabulary.encode(lines), strict=True) if len(ids) <= context]
    if not fitting:
        raise InputError(f"every {name} line is longer than --context={context}. Raise it, or give a sentence a line.")
    if len(fitting) < len(lines):
        _LOG.warning(
            f"{len(lines) - len(fitting):,} of {len(lines):,} {name} lines exceed --context, and are left out."
        )
    return fitting


def _unigram_loss(training: np.ndarray, test: np.ndarray, pieces: int, is_masked: bool) -> float:
    """The loss of a model that knows only how frequent each piece is. A masked one is never asked for line breaks."""
    parts = np.array_split(training, len(training) // 2**22 + 1)
    counts = 1 + sum(np.bincount(part, minlength=pieces) for part in parts)
    if is_masked:
        counts, test = np.where(np.arange(pieces) == END_ID, 0, counts), test[test != END_ID]
    return float(np.log(np.sum(counts) / np.take(counts, test)).mean())


def _warnings(settings: LanguageModelOptions, text: Text) -> Iterator[str]:
    epochs = settings.steps * settings.batch_size * settings.context / len(text.ids)
    if epochs > _MANY_EPOCHS and settings.variants:
        yield f"Each run reads the text {epochs:,.0f} times over, so variants may differ only in how they overfit."
