"""`geomjax.train`: a task of one's own, over many seeds."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from geomjax.errors import InputError
from geomjax.models import TransformerConfig
from geomjax.training import Objective

from ....checkpoints.bundle import Checkpoint
from ....checkpoints.huggingface.conversion import is_pretrained
from ....checkpoints.paths import PathLike
from ....checkpoints.references import models_in_study
from ....checkpoints.study import Description, Run, StudyCheckpoints
from ...analyses.library import Runs, load_runs
from ...inference import devices, hosts
from ...inference.hardware import Hardware
from ...inference.model import Model, ModelLike
from ...options import flag, from_keywords
from ...store.kinds import LANGUAGE_MODEL, OWN_TASK, PRETRAINING, TRANSLATION
from .. import training_stage
from ..curves import Curves
from ..design import Design
from ..forks import Parents
from ..groups import discard_untrained, drop_weights
from ..settings import ADAPTED, STREAMS, RunOptions, StartOptions
from ..start import Beginning, Start
from ..study_folder import leader_changing_tables, working_in
from ..trainer import UntrainableError, scalars_of
from .data import as_arrays, source_of
from .design import OwnTask
from .objective import objective_of

_ADAMW = optax.adamw(1e-3)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Settings(RunOptions, StartOptions):
    batch_size: int | None = flag(None, "", kind=int, least=1)
    dropout: float = flag(0.0, "", least=0, below=1)


def train(
    config: TransformerConfig | ModelLike | Runs,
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
    dropout: float | None = None,
    conditions: Mapping[str, Sequence[float]] | None = None,
    evaluate: Mapping[str, Any] | None = None,
    extra_params: Callable[[jax.Array], Mapping[str, Any]] | None = None,
    vocabulary: Sequence[str] | None = None,
    vary: Sequence[str] = STREAMS,
    freeze: Sequence[str] = (),
    adapter_rank: int = 0,
    adapter_alpha: float | None = None,
    adapt: Sequence[str] = ADAPTED,
    from_scratch: bool = False,
    checkpoint_start: bool = False,
    checkpoints_per_decade: int = 0,
    keep_every: int | None = None,
    keep_optimiser: Sequence[int] | str = (),
    tensorboard: bool = False,
    run_mapping: str = "auto",
    runs_at_once: int | None = None,
    verify: bool = True,
    rematerialise: bool = False,
) -> Runs:
    """Trains a Transformer on your task with many seeds at once, on all devices, and returns the set of runs.

    The same call resumes. With more seeds, more values of a condition or more steps, it extends what `out` holds.

    Args:
        config: The model. A `TransformerConfig` is trained from random weights. What `load` returns is trained on
            from its weights, and keeps its tokenizer. What `load_runs` returns, at one step, is forked: each run goes
            on with its optimiser's state, under `seeds` new data orders.
        data: `data(key)`, a traceable function that gives a batch: any pytree of arrays. Or a pytree of arrays with
            a row for each example. Or `data(task, seed, step)` in plain Python, with steps from 1. Or a dict of any
            one of these, by task.
        loss: `loss(model, params, batch, key)` gives a scalar, or a scalar and a dict of scalars to log.
        out: The study's folder.
        seeds: Runs of each task and condition; or forks of each parent.
        steps: The step to train up to. A fork counts its parent's.
        optimiser: One from optax; or a function that makes one from conditions, such as `optax.adamw` itself.
            Forks need their parents' kind.
        checkpoint_every: Steps between checkpoints. The last step is always saved.
        tasks: Their names, where `data` is one Python function for all, or a dict of arrays by task.
        batch_size: Rows of the arrays in each step. They are drawn in shuffled epochs.
        dropout: The model's rate: by default 0, or the parents'. The loss must call
            `model.apply(params, batch, dropout_key=key)`.
        conditions: Values by name, such as `{"learning_rate": [1e-3, 3e-3]}`. Every seed is trained under every
            combination. A value goes to the argument of that name of `loss` and of `optimiser`. "dropout" goes to
            the model. "order_seed" and "dropout_seed" cross each seed's initial weights with those streams.
        evaluate: Batches by name. At each checkpoint the loss is taken on each without dropout, and logged.
        extra_params: A function of a key to a dict of further arrays to train, which become `params["extra"]`.
        vocabulary: A word for each id, so that analyses can read text. By default the ids are written as numbers.
        vary: The random streams that differ between seeds. The key of `loss` is the stream "dropout". In a fork,
            the others stay its parent's.
        freeze: Weights of a loaded model that stay as they are, by parts of their names, such as
            `["*embedding*", "blocks/1-4"]`. A "!" before one takes weights back. All seeds share one copy.
        adapter_rank: Freeze a loaded model, but for any classifier, and train low-rank adapters of this rank.
        adapter_alpha: Adapters are scaled by this over their rank. By default it is the rank.
        adapt: The kernels that get adapters, named as in `freeze`.
        from_scratch: Confirms that the config of a pretrained model is to be trained from random weights.
        checkpoint_start: Also save the untrained weights, as step 0.
        checkpoints_per_decade: Also save this many in every tenfold of steps, log-spaced.
        keep_every: Keep only the weights of the last step and of multiples of this. The log keeps every checkpoint.
        keep_optimiser: The steps whose checkpoints stay whole, so that they can be forked; or "all". The last two do.
        tensorboard: Write the log as curves to `out/tensorboard`.
        run_mapping: How a device takes its runs: "vmap", "loop", or "auto", which is the loop on a CPU.
        runs_at_once: The most runs to train together; by default what fits.
        rematerialise: Save memory by computing each block's activations twice. Always done where a run would not fit.
        verify: On resuming, refuse functions that have changed. False takes them to be the same, and records them.
    """
    parents = Parents(config._found) if isinstance(config, Runs) else None
    if parents:
        dropout = parents.manifest["flags"]["dropout"] if dropout is None else dropout
        if batch_size is None and not any(map(callable, jax.tree.leaves(data))):
            batch_size = parents.manifest["flags"]["batch_size"]
    flags = {
        "seeds": seeds,
        "steps": steps,
        "checkpoint_every": checkpoint_every,
        "batch_size": batch_size,
        "dropout": dropout,
        "condition": [f"{name}={','.join(map(str, np.ravel(values)))}" for name, values in (conditions or {}).items()],
        "vary": vary or None,
        "freeze": freeze or None,
        "adapter_rank": adapter_rank,
        "adapter_alpha": adapter_alpha,
        "adapt": adapt,
        "keep_optimiser": keep_optimiser or None,
        "checkpoint_start": checkpoint_start,
        "checkpoints_per_decade": checkpoints_per_decade,
        "keep_every": keep_every,
        "tensorboard": tensorboard,
    }
    try:
        settings = from_keywords(_Settings, flags)
        settings = settings if vary else dataclasses.replace(settings, vary=())
        hardware = from_keywords(
            Hardware, {"run_mapping": run_mapping, "runs_at_once": runs_at_once, "rematerialise": rematerialise}
        )
        if not all(0 <= rate < 1 for rate in settings.grid.get("dropout", ())):
            raise InputError("every dropout in conditions must be at least 0 and below 1.")
        if isinstance(config, TransformerConfig) and is_pretrained(config) and not from_scratch:
            raise InputError(
                "this is the config of a pretrained model, without its weights. To go on from those, give the model "
                "itself. To train its architecture from random weights, pass from_scratch=True."
            )
        if from_scratch and not isinstance(config, TransformerConfig):
            raise InputError("from_scratch is for a config. Give model.transformer.config.")
        beginning = _beginning(parents or config, vocabulary, settings)
        source = source_of(data, tasks, settings.batch_size, settings, parents.tasks if parents else ())
        runs = [Run(*run) for run in settings.runs(source.tasks)]
        if parents:
            runs = list(parents.forks(settings))
            _check_forks(parents, source.tasks, extra_params)
            optimiser = _parents_optimiser(parents, settings.steps) if optimiser is _ADAMW else optimiser
        batch = source.first_batch()
        objective = objective_of(beginning, loss, optimiser, settings.dropout, extra_params, scalars_of(runs[0]), batch)
        evaluations = _evaluations(evaluate or {}, objective, runs[0])
        task = OwnTask(beginning, source, runs, batch, objective, evaluations, hardware, verify, optimiser is _ADAMW)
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


def _beginning(model: Any, vocabulary: Sequence[str] | None, settings: _Settings) -> Beginning:
    if not isinstance(model, TransformerConfig | Parents | Checkpoint | str | os.PathLike):
        raise InputError(
            f"config is a {type(model).__name__}. Give a TransformerConfig(decoder=..., head=...), or what load or "
            "load_runs returns."
        )
    if vocabulary is not None and not isinstance(model, TransformerConfig):
        raise InputError("a trained model has its own tokenizer. Leave out vocabulary.")
    if not isinstance(model, TransformerConfig | Parents):
        return Start(Model.of(model), settings)
    settings.check_adapters()
    if settings.freeze or settings.adapter_rank:
        raise InputError("freeze and adapters are for a model from geomjax.load. Forks train what their parents did.")
    return model if isinstance(model, Parents) else Beginning(Description(model, words=_words(vocabulary, model)))


def _check_forks(parents: Parents, tasks: Sequence[str], extra_params: Callable[..., Any] | None) -> None:
    """The parents' own `extra_params` may be given again. Its arrays are theirs, and are not drawn."""
    if set(tasks) != set(parents.tasks):
        raise InputError(f"forks keep their parents' tasks, {parents.tasks}, but the data is for {list(tasks)}.")
    names = set(jax.eval_shape(extra_params, jax.random.key(0))) if extra_params else set()
    if new := names - set(parents.description.extra or ()):
        raise InputError(f"extra_params has {min(new)!r}, for which the parents' optimiser has no state. Leave it out.")


def _parents_optimiser(parents: Parents, steps: int) -> Any:
    """The optimiser that the parents are known to have had."""
    if parents.manifest.get("default_optimiser"):
        return _ADAMW
    if parents.manifest["kind"] not in (TRANSLATION, LANGUAGE_MODEL, PRETRAINING):
        raise InputError(
            "forks go on with their parents' optimiser, and a study stores only its state. Give optimiser."
        )
    recipe = dataclasses.replace(parents.recipe, steps=max(parents.recipe.steps, steps))
    parents.check_rate(recipe.steps)

    def optimiser(learning_rate: Any = recipe.learning_rate, weight_decay: Any = recipe.weight_decay) -> Any:
        return recipe.objective(parents.config).optimiser(
            {"learning_rate": learning_rate, "weight_decay": weight_decay}
        )

    return optimiser


def _train(out: PathLike, task: OwnTask, settings: RunOptions, hardware: Hardware) -> None:
    design = Design(kind=OWN_TASK, settings=settings, prepare=task.prepare, runs_together=len(task.runs))
    with devices.as_in_a_command(), working_in(out) as folder, leader_changing_tables(folder):

        def drop(*_: Any) -> None:
            for group in StudyCheckpoints(folder).groups():
                drop_weights(group, settings.keep_every, settings.steps, is_measured=lambda _: True)

        try:
            training_stage.train(folder, design, hardware, drop, Curves(folder) if settings.tensorboard else None)
        except UntrainableError:
            discard_untrained(StudyCheckpoints(folder))
            raise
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
        params = jax.eval_shape(objective.first_params, key, objective.inherited)
        try:
            jax.eval_shape(objective.loss_of, params, objective.frozen, batch, key, scalars_of(run))
        except (TypeError, ValueError, KeyError, IndexError, AttributeError) as error:
            raise InputError(f"the loss fails on evaluate[{name!r}], which must be like a batch: {error}") from error
    return batches


def _words(vocabulary: Sequence[str] | None, config: TransformerConfig) -> list[str]:
    size = max(stack.vocabulary_size for stack in (config.encoder, config.decoder) if stack)
    words = list(map(str, range(size) if vocabulary is None else vocabulary))
    if not len(words) == len(set(words)) == size or any(word.split() != [word] for word in words):
        raise InputError(f"vocabulary needs {size} distinct words without spaces, one for each id.")
    return words
