"""`geomjax.train`: a task of one's own, over many seeds."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from geomjax.errors import InputError
from geomjax.models import TransformerConfig
from geomjax.training import Objective

from ....checkpoints.paths import PathLike
from ....checkpoints.references import models_in_study
from ....checkpoints.study import Run, StudyCheckpoints
from ...analyses.library import Runs, load_runs
from ...inference import devices, hosts
from ...inference.hardware import Hardware
from ...options import flag, from_keywords
from ...store.kinds import OWN_TASK
from .. import training_stage
from ..curves import Curves
from ..design import Design
from ..groups import drop_weights
from ..settings import STREAMS, RunOptions
from ..stages import leader_changing_tables, working_in
from ..trainer import scalars_of
from .data import as_arrays, source_of
from .design import OwnTask
from .objective import objective_of

_ADAMW = optax.adamw(1e-3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunOptions):
    batch_size: int | None = flag(None, "", kind=int, least=1)
    dropout: float = flag(0.0, "", least=0, below=1)


def train(
    config: TransformerConfig,
    data: Any,
    loss: Callable[..., Any],
    *,
    out: PathLike,
    seeds: int = 3,
    steps: int = 1000,
    optimiser: Any = _ADAMW,
    checkpoint_every: int = 100,
    tasks: Sequence[str] | None = None,
    batch_size: int | None = None,
    dropout: float = 0.0,
    conditions: Mapping[str, Sequence[float]] | None = None,
    evaluate: Mapping[str, Any] | None = None,
    extra_params: Callable[[jax.Array], Mapping[str, Any]] | None = None,
    vocabulary: Sequence[str] | None = None,
    vary: Sequence[str] = STREAMS,
    checkpoint_start: bool = False,
    checkpoints_per_decade: int = 0,
    keep_every: int | None = None,
    tensorboard: bool = False,
    run_mapping: str = "auto",
    runs_at_once: int | None = None,
    verify: bool = True,
) -> Runs:
    """Trains a Transformer on your task with many seeds at once, on all devices, and returns the set of runs.

    The same call resumes. With more seeds, more values of a condition or more steps, it extends what `out` holds.

    Args:
        config: The model.
        data: `data(key)`, a traceable function that gives a batch: any pytree of arrays. Or a pytree of arrays with
            a row for each example. Or `data(task, seed, step)` in plain Python, with steps from 1. Or a dict of any
            one of these, by task.
        loss: `loss(model, params, batch, key)` gives a scalar, or a scalar and a dict of scalars to log.
        out: The study's folder.
        seeds: Runs of each task and condition.
        steps: Training steps.
        optimiser: One from optax; or a function that makes one from conditions, such as `optax.adamw` itself.
        checkpoint_every: Steps between checkpoints. The last step is always saved.
        tasks: Their names, where `data` is one Python function for all, or a dict of arrays by task.
        batch_size: Rows of the arrays in each step. They are drawn in shuffled epochs.
        dropout: The model's rate. The loss must call `model.apply(params, batch, dropout_key=key)`.
        conditions: Values by name, such as `{"learning_rate": [1e-3, 3e-3]}`. Every seed is trained under every
            combination. A value goes to the argument of that name of `loss` and of `optimiser`. "dropout" goes to
            the model, and "order_seed" crosses each seed's initial weights with those data orders.
        evaluate: Batches by name. At each checkpoint the loss is taken on each without dropout, and logged.
        extra_params: A function of a key to a dict of further arrays to train, which become `params["extra"]`.
        vocabulary: A word for each id, so that analyses can read text. By default the ids are written as numbers.
        vary: The random streams that differ between seeds. The key of `loss` is the stream "dropout".
        checkpoint_start: Also save the untrained weights, as step 0.
        checkpoints_per_decade: Also save this many in every tenfold of steps, log-spaced.
        keep_every: Keep only the weights of the last step and of multiples of this. The log keeps every checkpoint.
        tensorboard: Write the log as curves to `out/tensorboard`.
        run_mapping: How a device takes its runs: "vmap", "loop", or "auto", which is the loop on a CPU.
        runs_at_once: The most runs to train together; by default what fits.
        verify: On resuming, refuse functions that have changed. False takes them to be the same, and records them.
    """
    if not isinstance(config, TransformerConfig):
        raise InputError(f"config is a {type(config).__name__}. Give a TransformerConfig(decoder=..., head=...).")
    flags = {
        "seeds": seeds,
        "steps": steps,
        "checkpoint_every": checkpoint_every,
        "batch_size": batch_size,
        "dropout": dropout,
        "condition": [f"{name}={','.join(map(str, np.ravel(values)))}" for name, values in (conditions or {}).items()],
        "vary": vary,
        "checkpoint_start": checkpoint_start,
        "checkpoints_per_decade": checkpoints_per_decade,
        "keep_every": keep_every,
        "tensorboard": tensorboard,
    }
    try:
        settings = from_keywords(_Settings, flags)
        hardware = from_keywords(Hardware, {"run_mapping": run_mapping, "runs_at_once": runs_at_once})
        if not all(0 <= rate < 1 for rate in settings.grid.get("dropout", ())):
            raise InputError("every dropout in conditions must be at least 0 and below 1.")
        source = source_of(data, tasks, settings.batch_size, settings)
        runs = [Run(*run) for run in settings.runs(source.tasks)]
        batch = source.first_batch()
        objective = objective_of(config, loss, optimiser, dropout, extra_params, scalars_of(runs[0]), batch)
        evaluations = _evaluations(evaluate or {}, objective, runs[0])
        task = OwnTask(
            config, _words(vocabulary, config), source, runs, batch, objective, evaluations, hardware, verify
        )
        _train(out, task, settings, hardware)
    except InputError as error:
        # The stages speak of flags, which here are arguments.
        message = re.sub(rf"(?<!\S)--({'|'.join([*flags, 'out', 'runs_at_once'])})\b", r"\1", str(error))
        raise InputError(message) from error.__cause__
    saved, diverged = models_in_study(out)
    if not saved:
        raise InputError(
            f"all {len(diverged)} runs diverged before their first checkpoint, by step {max(diverged.values())}. Try a "
            "lower learning rate, in another out."
        )
    return load_runs(out)


def _train(out: PathLike, task: OwnTask, settings: RunOptions, hardware: Hardware) -> None:
    design = Design(kind=OWN_TASK, settings=settings, prepare=task.prepare, runs_together=len(task.runs))
    devices.keep_freed_memory()
    with devices.caching_programs(), working_in(out) as folder, leader_changing_tables(folder):

        def drop(*_: Any) -> None:
            for group in StudyCheckpoints(folder).groups():
                drop_weights(group, settings.keep_every, settings.steps, is_measured=lambda _: True)

        training_stage.train(folder, design, hardware, drop, Curves(folder) if settings.tensorboard else None)
        drop()
        hosts.wait_for_all()


def _evaluations(evaluate: Mapping[str, Any], objective: Objective, run: Run) -> dict[str, Any]:
    if not isinstance(evaluate, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in evaluate):
        raise InputError("evaluate is a dict of batches by plain names, such as {'dev': batch}.")
    batches = {name: as_arrays(batch, f"evaluate[{name!r}]") for name, batch in evaluate.items()}
    scalars = ("loss", *objective.logs)
    columns = [*scalars, *(f"{name}_{scalar}" for name in batches for scalar in scalars)]
    if len(set(columns)) < len(columns):
        raise InputError(f"the log would have two columns {max(columns, key=columns.count)!r}. Rename one of them.")
    key = jax.random.key(0)
    for name, batch in batches.items():
        try:
            jax.eval_shape(objective.loss, jax.eval_shape(objective.initial, key), batch, key, scalars_of(run))
        except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
            raise InputError(f"the loss fails on evaluate[{name!r}], which must be like a batch: {error}") from error
    return batches


def _words(vocabulary: Sequence[str] | None, config: TransformerConfig) -> list[str]:
    size = max(stack.vocabulary_size for stack in (config.encoder, config.decoder) if stack)
    words = list(map(str, range(size) if vocabulary is None else vocabulary))
    if not len(words) == len(set(words)) == size or any(word.split() != [word] for word in words):
        raise InputError(f"vocabulary needs {size} distinct words without spaces, one for each id.")
    return words
