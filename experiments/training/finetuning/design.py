"""A fine-tuning, as the shared stages see it."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping
from typing import Any

import pandas as pd
from etils import epath

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.digests import digest_of
from ....checkpoints.storage import save_bytes
from ....checkpoints.study import Run, StudyCheckpoints
from ...analyses.translation.sets import set_folder
from ...data.labelled import Example
from ...store.checksums import record_checksums
from ...store.files import save_parquet
from ...store.kinds import FINETUNING, MAIN_SET, SENTENCES, WORDS
from ..built_in import check_resumed, logged_rate, recipe_of
from ..design import Design, TrainingData
from ..start import Start
from .batches import PackedFeed, Packer
from .settings import FinetuneOptions
from .task import Task

_LOG = logging.getLogger(__name__)

_EPOCHS, _FEWEST_STEPS = 3, 200  # A new head needs some steps, however few the examples are.
_DROPOUTS = ("hidden_dropout_prob", "dropout", "resid_pdrop", "dropout_rate", "hidden_dropout")  # In config.json.


def finetuning_design(settings: FinetuneOptions, task: Task, earlier: Mapping[str, Any]) -> Design:
    """`earlier` holds the flags of a study that is resumed. Its defaults stay as they were settled."""
    start = Start(task.model, settings)
    usual = _defaults(settings, task, start)
    settled = {name: earlier.get(name, value) for name, value in usual.items() if getattr(settings, name) is None}
    settings = dataclasses.replace(settings, **settled)
    hashes = {name: file.hashes() for name, file in task.files.items()}
    contents = {name: list(one.values()) for name, one in hashes.items()}
    return Design(
        kind=FINETUNING,
        settings=settings,
        hashes={path: content for one in hashes.values() for path, content in one.items()},
        contents={
            "input": contents["input"],
            "test": contents.get(MAIN_SET, []),
            "evaluate": [[name, contents[name]] for name in settings.evaluation_files],
        },
        prepare=functools.partial(_training_data, task, start),
        runs_together=len(settings.runs([task.objective])),
    )


def _defaults(settings: FinetuneOptions, task: Task, start: Start) -> dict[str, Any]:
    """The flags whose defaults depend on the model and the data."""
    batch_size = settings.batch_size or (8 if task.encoder.is_running_text else 32)
    fewest = _FEWEST_STEPS if task.objective in (SENTENCES, WORDS) else 1
    steps = settings.steps or max(math.ceil(_EPOCHS * len(task.training.encoded) / batch_size), fewest)
    return {
        "batch_size": batch_size,
        "steps": steps,
        "checkpoint_every": math.ceil(steps / 4),
        "warmup_steps": steps // 10,
        "learning_rate": _learning_rate(settings, start),
        "dropout": _own_dropout(task.model),
    }


def _learning_rate(settings: FinetuneOptions, start: Start) -> float:
    """A curve through the usual rates of MiniLM, BERT-base and BERT-large."""
    whole = min(1e-4 * (384 / start.config.stack().width) ** 1.5, 1e-3)
    if settings.adapter_rank:
        return float(f"{10 * whole:.2g}")
    record = start.description.start
    return float(f"{whole:.2g}") if record and any("/blocks/" in path for path in record.division.trained) else 1e-3


def _own_dropout(model: Checkpoint) -> float:
    """Llama and its like were trained with none, and name none."""
    settings = model.settings
    return next((settings.number(name) for name in _DROPOUTS if name in settings), 0.0) if settings else 0.1


def _training_data(task: Task, start: Start, stored: StudyCheckpoints, settings: FinetuneOptions) -> TrainingData:
    training, config = task.training, start.config
    packer = Packer(training.encoded, settings.batch_size)
    usual = dataclasses.replace(recipe_of(settings), zero_embedding_id=None).objective(config)
    objective = start.objective(usual.loss, usual.optimiser)
    tokens = digest_of(array for one in training.encoded for array in one if array is not None)
    counts = {name: test.counts for name, test in task.sets.items()}
    facts = {
        "data": {task.objective: training.counts | {"digest": tokens}},
        "labels": task.model.labels,
        "test": counts.pop(MAIN_SET),
        "evaluations": counts,
    }
    stack = config.stack()
    block = 20 * stack.width + 4 * stack.feed_forward_width + 4 * stack.heads * packer.width
    blocks = stack.layers + (0.5 * stack.layers + config.stack("encoder").layers if config.is_encoder_decoder else 0)
    outputs = len(task.model.labels or ()) or stack.vocabulary_size
    epochs = settings.steps * settings.batch_size / len(training.encoded)
    _LOG.info(
        f"Learning {task.objective} from {len(training.encoded):,} examples: {settings.steps:,} steps of "
        f"{settings.batch_size} ({epochs:.1f} epochs), at a peak rate of {settings.learning_rate:g}."
    )
    data = TrainingData(
        description=start.description,
        runs=[Run(*run) for run in settings.runs([task.objective])],
        objective=lambda _: objective,
        feed=functools.partial(PackedFeed, packer, task.encoder, settings),
        weight_bytes=start.weight_bytes,
        working_bytes=2 * start.weight_bytes + 4 * packer.rows * packer.width * (blocks * block + 3 * outputs),
        facts=facts,
        check_resumed=functools.partial(check_resumed, settings, facts),
        save=functools.partial(_save_sets, task),
        columns=functools.partial(logged_rate, settings),
    )
    return start.completing(data, settings)


def _save_sets(task: Task, folder: epath.Path) -> None:
    """Each set's examples by number, for its predictions; and its texts alone, for analyses."""
    for name, test in task.sets.items():
        table = pd.DataFrame(test.examples, columns=pd.Index(Example._fields)).drop(columns="words")
        table = table.loc[:, (table != "").any()].reset_index(names="example")
        save_parquet(table, set_folder(folder, name) / "test.parquet")
        lines = "".join(f"{' '.join(example.text.split())}\n" for example in test.examples)
        save_bytes(lines.encode(), folder / "texts" / f"{name}.txt")
        record_checksums(folder, str(set_folder(epath.Path(), name) / "test.parquet"), f"texts/{name}.txt")
