"""A translation study, as the shared stages see it."""

import functools
import logging
import math
from typing import Any

import pandas as pd

from geomjax.beam_search import Search
from geomjax.errors import InputError
from geomjax.models import HeadConfig, StackConfig, TransformerConfig

from ....checkpoints.study import Description, Run, StudyCheckpoints
from ....checkpoints.vocabulary import END_ID, PAD_ID
from ...data.test_pairs import TestPair
from ...inference.batching import check_fits
from ...store.kinds import MAIN_SET, TRANSLATION
from ..built_in import training_data
from ..design import Design, TrainingData
from .batches import Batches, row_widths
from .languages import check_languages
from .preparation import Inputs, Prepared, prepare
from .settings import TranslationOptions

_LOG = logging.getLogger(__name__)

_LEAST_POSITIONS = 512


def translation_design(settings: TranslationOptions) -> Design:
    inputs = Inputs.find(settings)
    return Design(
        kind=TRANSLATION,
        settings=settings,
        hashes=inputs.hashes,
        contents=inputs.contents(),
        prepare=functools.partial(_training_data, inputs),
        runs_together=len(settings.runs(list(inputs.tasks))),
    )


def marian(settings: TranslationOptions, target_pieces: int) -> tuple[TransformerConfig, Search]:
    positions = max(_LEAST_POSITIONS, settings.max_length)
    stack = functools.partial(
        StackConfig,
        width=settings.width,
        heads=settings.heads,
        head_width=settings.width // settings.heads,
        feed_forward_width=settings.feed_forward,
        max_positions=positions,
        embedding_scale=math.sqrt(settings.width),
        absolute_positions="sinusoidal",
        activation="swish",
        **settings.placement("after"),
    )
    encoder = stack(vocabulary_size=settings.source_vocabulary, layers=settings.encoder_layers or settings.layers)
    decoder = stack(vocabulary_size=target_pieces, layers=settings.layers)
    search = Search(start_id=PAD_ID, end_id=END_ID, max_length=positions - 1, banned_ids=(PAD_ID,), early_stopping=True)
    return TransformerConfig(encoder=encoder, decoder=decoder, head=HeadConfig(bias=True)), search


def _training_data(inputs: Inputs, stored: StudyCheckpoints, settings: TranslationOptions) -> TrainingData:
    prepared = prepare(inputs, settings, stored)
    stores, target = prepared.stores, next(iter(prepared.tokenizers.values())).target
    if settings.check_languages and not stored.model_file.exists():  # A study that has begun has been checked.
        for task, tokenizer in prepared.tokenizers.items():
            check_languages(task, inputs.tasks[task], stores[task], tokenizer, prepared.test)
    config, search = marian(settings, len(target))
    tests, counts = {}, {}
    for name, (pairs, dropped) in prepared.sets.items():
        is_given = name != MAIN_SET or inputs.test is not None
        fitting = _pairs_that_fit(pairs, prepared, config, is_given=is_given)
        tests[name] = pd.DataFrame([pair[:2] for pair in fitting], columns=["source", "reference"])
        counts[name] = {"pairs": len(fitting), "too_long": len(pairs) - len(fitting), **dropped}
        if empty := dropped.get("empty_side"):
            _LOG.warning(f"{empty} {name} pairs have an empty side, and are left out.")
    pair = max(
        len(side.ids) / store.counts["pairs"] for store in stores.values() for side in (store.source, store.target)
    )
    width = max(row_widths(stores))
    return training_data(
        settings,
        Description(config, search),
        runs=[Run(*run) for run in settings.runs(list(inputs.tasks))],
        feed=lambda runs, row_multiple: Batches(runs, stores, settings, row_multiple),
        vocabularies={None: target, **{task: tokenizer.source for task, tokenizer in prepared.tokenizers.items()}},
        tests=tests,
        tokens_a_step=1.5 * settings.batch_size * pair + width,
        row_width=width,
        facts={
            "data": {task: store.counts | _quoting(inputs, task) for task, store in stores.items()},
            "test": counts.pop(MAIN_SET),
            "evaluations": counts,
        },
        warnings=(),
    )


def _quoting(inputs: Inputs, task: str) -> dict[str, int]:
    """Kept with the counts, so that a study is never resumed on another reading of the same files."""
    files = sum(file.is_quoted() for file in filter(None, [*inputs.tasks[task], inputs.test]))
    return {"files_unquoted": files} if files else {}


def _pairs_that_fit(pairs: list[TestPair], prepared: Prepared, config: Any, *, is_given: bool) -> list[TestPair]:
    """A pair too long for the model is refused if the user chose it, and dropped if it was only held out."""
    fitting = []
    for pair in pairs:
        try:
            for tokenizer in prepared.tokenizers.values():
                check_fits(tokenizer.source.encode([pair.source])[0], config.encoder, pair.origin)
                check_fits(tokenizer.target.encode([pair.reference])[0], config.decoder, pair.origin)
            fitting.append(pair)
        except InputError:
            if is_given or (not fitting and pair is pairs[-1]):
                raise
            _LOG.warning(f"{pair.origin} is too long for the model, and is left out of the test pairs.")
    return fitting
