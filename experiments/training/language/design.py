"""A study of suppression, as the shared stages see it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator

import numpy as np
import pandas as pd

from geomjax.errors import InputError
from geomjax.models import HeadConfig, Rotary, StackConfig, TransformerConfig

from ....checkpoints.study import Run, StudyCheckpoints
from ....checkpoints.vocabulary import UNKNOWN_ID
from ...harness.kinds import LANGUAGE_MODEL
from ..design import Design, TrainingData
from .settings import MEASURING, Suppressing
from .text import Text, TextFiles, prepare
from .windows import Windows, window_count

_LOG = logging.getLogger(__name__)

TASK = "text"  # The only one. It enters the random keys, so it must never change.
_ROTARY_BASE = 10_000
_MANY_EPOCHS = 4


def language_design(settings: Suppressing) -> Design:
    files = TextFiles.find(settings)
    return Design(
        kind=LANGUAGE_MODEL,
        settings=settings,
        hashes=files.hashes,
        contents=files.contents(),
        prepare=functools.partial(_training_data, files, settings),
        runs_together=settings.seeds,
        measuring=dataclasses.asdict(MEASURING),
    )


def llama(settings: Suppressing, pieces: int) -> TransformerConfig:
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
        norm_placement="before",
        final_norm=True,
        query_key_value_bias=False,
        attention_output_bias=False,
        activation="swish",
        gated=True,
        feed_forward_bias=False,
    )
    return TransformerConfig(decoder=decoder, head=HeadConfig())


def _training_data(files: TextFiles, settings: Suppressing, stored: StudyCheckpoints) -> TrainingData:
    text = prepare(files, settings, stored)
    counts, vocabulary = text.counts, text.tokenizer.vocabulary
    if not window_count(len(text.ids), settings.context):
        raise InputError(
            f"--input has {len(text.ids)} tokens, too few for one window. Give more text, or lower --context."
        )
    _LOG.info(f"{counts['lines']:,} lines of {counts['tokens']:,} tokens. Dropped: {counts['in_test']:,} in test.")
    test_ids = np.concatenate(vocabulary.encode(text.test))
    return TrainingData(
        config=llama(settings, len(vocabulary)),
        search=None,
        vocabularies={None: vocabulary},
        runs=[Run(TASK, seed, variant) for variant in settings.variants for seed in range(settings.seeds)],
        batches=functools.partial(Windows, text.ids, settings),
        tokens_a_step=settings.batch_size * settings.context,
        row_width=settings.context,
        counts={TASK: counts},
        test=pd.DataFrame({"reference": text.test}),
        test_counts={"lines": len(text.test), "tokens": len(test_ids)},
        warnings=list(_warnings(settings, text, test_ids)),
    )


def _warnings(settings: Suppressing, text: Text, test_ids: np.ndarray) -> Iterator[str]:
    if (epochs := settings.steps * settings.batch_size * settings.context / len(text.ids)) > _MANY_EPOCHS:
        yield f"Each run reads the text {epochs:,.0f} times over, so variants may differ only in how they overfit."
    if (unknown := np.mean(test_ids == UNKNOWN_ID)) > 0.05:
        yield f"The vocabulary has no piece for {unknown:.0%} of the test text. Is it in another language?"
    if all("\t" in line for line in text.test):
        yield "Every test line has a tab. If the file is a table, cut out its column of text: lines are read whole."
