"""What the built-in tasks share: their recipe, their files, and when a study of them may go on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from etils import epath

from geomjax.errors import InputError
from geomjax.models import Transformer
from geomjax.recipe import Recipe

from ...checkpoints.storage import save_bytes
from ...checkpoints.study import Description, Run, StudyCheckpoints
from ...checkpoints.vocabulary import PAD_ID, Vocabulary
from ..analyses.translation.sets import set_folder
from ..store.checksums import record_checksums
from ..store.files import save_parquet
from .design import TrainingData
from .feeds import Feed
from .settings import LearningOptions, RecipeOptions
from .trainer import scalars_of


def recipe_of(settings: LearningOptions, variant: str | None = None) -> Recipe:
    return Recipe(
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        warmup_steps=settings.warmup_steps,
        decay=settings.decay,
        adam_beta2=settings.adam_beta2,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm,
        dropout=settings.dropout,
        label_smoothing=settings.label_smoothing,
        dtype=settings.train_dtype,
        zero_embedding_id=PAD_ID,
        suppression=variant or "none",
    )


def training_data(
    settings: RecipeOptions,
    description: Description,
    *,
    runs: Sequence[Run],
    feed: Callable[[Sequence[Run], int], Feed],
    vocabularies: Mapping[str | None, Vocabulary],
    tests: Mapping[str, pd.DataFrame],
    files: Mapping[str, bytes] | None = None,
    tokens_a_step: float,
    row_width: int,
    facts: dict[str, Any],
    warnings: Sequence[str],
) -> TrainingData:
    """Completes a built-in task.

    Args:
        vocabularies: Each task's source vocabulary, and under None the target's.
        tests: Each evaluation set's references, after any sources.
        files: Further files for the study's folder.
        tokens_a_step: Of one run, generously. With `row_width`, that of its widest row, it estimates memory.
    """

    def save(folder: epath.Path) -> None:
        for name, test in tests.items():
            save_parquet(test.reset_index(names="sentence"), set_folder(folder, name) / "test.parquet")
        for task, vocabulary in vocabularies.items():
            save_bytes(vocabulary.serialised, StudyCheckpoints(folder).vocabulary_file(task))
        for name, content in (files or {}).items():
            save_bytes(content, folder / name)
        test_files = [str(set_folder(epath.Path(), name) / "test.parquet") for name in tests]
        record_checksums(folder, *test_files, *(files or ()))

    config = description.config
    shapes = jax.eval_shape(Transformer(config).initial_params, jax.random.key(0))
    weights = 4 * sum(shape.size for shape in jax.tree.leaves(shapes))
    block = 20 * settings.width + 4 * settings.feed_forward + 4 * settings.heads * row_width
    blocks = 1.5 * config.stack().layers + (config.encoder or config.stack()).layers
    if settings.warmup_steps >= settings.steps:
        warnings = [
            f"Training ends within its {settings.warmup_steps:,} warm-up steps. Lower --warmup_steps?",
            *warnings,
        ]
    return TrainingData(
        description=description,
        runs=runs,
        objective=lambda variant: recipe_of(settings, variant).objective(config),
        feed=feed,
        weight_bytes=weights,
        working_bytes=2 * weights + 4 * tokens_a_step * (blocks * block + 3 * config.stack().vocabulary_size),
        facts=facts,
        check_resumed=functools.partial(check_resumed, settings, facts),
        save=save,
        columns=functools.partial(logged_rate, settings),
        warnings=warnings,
    )


def logged_rate(settings: LearningOptions, run: Run, step: int) -> dict[str, float]:
    scalars = {name: value for name, value in run.condition if name in scalars_of(run)}
    return {"learning_rate": float(recipe_of(settings).under(scalars).rate(step))}


def check_resumed(settings: LearningOptions, facts: dict[str, Any], manifest: dict[str, Any], furthest: int) -> None:
    if facts["data"] != manifest["data"]:
        raise InputError(
            "the corpora now give other training examples than the study began with. Resume it with the versions in "
            "its manifest.json."
        )
    before, steps = manifest["flags"]["steps"], np.arange(1, furthest + 1)
    now = dataclasses.replace(recipe_of(settings), learning_rate=1.0)
    changed = steps[now.rate(steps) != dataclasses.replace(now, steps=before).rate(steps)]
    if len(changed):
        raise InputError(
            f"--steps was {before}, not {settings.steps}. Under --decay={settings.decay} that changes the "
            f"rate from step {changed[0]} on, and the study has reached step {furthest}. Train afresh in "
            "another --out; under --decay=constant or inverse_sqrt, a study can always go on."
        )
