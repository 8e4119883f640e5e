"""Trains a group of runs together, from its last whole checkpoint to the end."""

import logging

import jax
import numpy as np
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.models import Transformer, TransformerConfig
from geomjax.run_mesh import RunMesh
from geomjax.training import Examples, Progress, Recipe, RunState, initial_state, train_step

from ...checkpoints import orbax_store
from ...checkpoints.study import Group, Record
from ...checkpoints.vocabulary import PAD_ID
from ..harness import devices, hosts
from ..harness.hardware import Hardware
from .design import TrainingData
from .sampling import stream_key
from .settings import Learning

_LOG = logging.getLogger(__name__)


def recipe_of(settings: Learning, variant: str | None = None) -> Recipe:
    return Recipe(
        steps=settings.steps,
        learning_rate=settings.learning_rate,
        warmup_steps=settings.warmup_steps,
        decay=settings.decay,
        adam_beta2=settings.adam_beta2,
        weight_decay=settings.weight_decay,
        clip_norm=settings.clip_norm,
        label_smoothing=settings.label_smoothing,
        dtype=settings.train_dtype,
        zero_embedding_id=PAD_ID,
        suppression=variant or "none",
    )


class Trainer:
    """The compiled step of some runs of one variant, on all devices."""

    def __init__(
        self, config: TransformerConfig, settings: Learning, hardware: Hardware, runs: int, variant: str | None = None
    ) -> None:
        self.model, self.recipe = Transformer(config, settings.dropout), recipe_of(settings, variant)
        self.mesh = RunMesh.over(runs, jax.devices())
        self._loop = _loops(hardware)
        self._step = self.mesh.map(self._step_one, loop=self._loop, donate=True)

    def start(self, keys: np.ndarray) -> RunState:
        return self.mesh.map(self._start_one, loop=self._loop)(self.mesh.place(keys))

    def restore(self, group: Group, step: int) -> RunState:
        like = jax.eval_shape(self._start_one, np.zeros(2, np.uint32))
        params = group.params(step, self.model, group.all_runs)
        optimiser = orbax_store.read(group.folder, step, "optimiser", like.optimiser, group.all_runs)
        progress = Progress(np.full(len(group.runs), step, np.int32), group.record(step).diverged_at)
        return self.mesh.place(RunState(params, optimiser, progress))

    def step(self, state: RunState, examples: Examples, dropout_keys: jax.Array) -> tuple[RunState, jax.Array]:
        return self._step(state, self.mesh.place(examples, rows=True), dropout_keys)

    def _start_one(self, key: jax.Array) -> RunState:
        return initial_state(self.model, self.recipe, _typed(key))

    def _step_one(self, state: RunState, examples: Examples, key: jax.Array) -> tuple[RunState, jax.Array]:
        return train_step(self.model, self.recipe, state, examples, _typed(key))


def train_group(group: Group, data: TrainingData, settings: Learning, hardware: Hardware) -> None:
    done = max(group.steps(), default=0)
    if done >= settings.steps:
        return

    def keys(stream: str) -> np.ndarray:
        return np.stack([stream_key(run, stream, settings.vary) for run in group.runs])

    trainer = Trainer(data.config, settings, hardware, len(group.runs), group.variant)
    mesh = trainer.mesh
    batches = data.batches(group.runs, mesh.row_multiple)
    state = trainer.restore(group, done) if done else trainer.start(keys("initialisation"))
    dropout_keys = mesh.place(keys("dropout"))
    label = f"Training {len(group.runs)} runs" if len(group.runs) > 1 else "Training 1 run"
    label += f" of {group.variant}" if group.variant else ""
    bar = tqdm(
        desc=label,
        total=settings.steps,
        initial=done,
        unit="step",
        disable=not hosts.is_leader(),
        mininterval=1,
    )
    with bar, orbax_store.Writer(group.folder) as writer:
        for last in (step for step in settings.checkpoint_steps if step > done):
            losses = []
            for step in range(done + 1, last + 1):
                state, loss = trainer.step(state, batches.at(step), dropout_keys)
                # The host packs the next batch while this step runs, but gets no further ahead.
                jax.block_until_ready(losses[-1:])
                losses.append(loss)
                bar.update()
            mean_loss = np.mean([mesh.fetch(loss) for loss in losses], axis=0)
            record = Record(mesh.place(mean_loss), state.progress.diverged_at)
            writer.save(last, {"weights": {**state.params, "record": record}, "optimiser": state.optimiser})
            diverged_at = mesh.fetch(state.progress.diverged_at)
            for run, step in zip(group.runs, diverged_at, strict=True):
                if step > done:
                    _LOG.warning(f"\n{run.name} diverged at step {step}. Any other runs go on.")
            if diverged_at.all():
                return
            bar.set_postfix_str(f"loss {mean_loss[diverged_at == 0].mean():.2f}", refresh=False)
            done = last


def runs_that_fit(data: TrainingData, settings: Learning, hardware: Hardware) -> int:
    """How many runs to train together, from a generous estimate of their memory."""
    if hardware.runs_at_once:
        return hardware.runs_at_once
    config, tokens, width = data.config, data.tokens_a_step, data.row_width
    shapes = jax.eval_shape(Transformer(config).initial_params, jax.random.key(0))
    weights = 4 * sum(shape.size for shape in jax.tree.leaves(shapes))
    # Weights and two moments; on a CPU, their next values and the copy being saved share the same memory.
    state = 3 * weights * (3 if devices.on_cpu() else 1)
    block = 20 * settings.width + 4 * settings.feed_forward + 4 * settings.heads * width
    working = 2 * weights + 4 * tokens * (2.5 * settings.layers * block + 3 * config.stack().vocabulary_size)
    room = 0.8 * devices.device_memory()
    if state + working / jax.device_count() > room:
        needed = (state + working) / 2**30
        raise InputError(
            f"one run needs about {needed:.1f} GiB, and a device has {room / 2**30:.1f} to spare. Lower "
            "--batch_size or --size; or to try anyway, give --runs_at_once=1."
        )
    each = int((room - working) // state if _loops(hardware) else room // (state + working))
    # Where not even one run fits a device, fewer runs than devices split their batches.
    return each * jax.device_count() if each > 0 else 1


def _loops(hardware: Hardware) -> bool:
    return devices.on_cpu() if hardware.run_mapping == "auto" else hardware.run_mapping == "loop"


def _typed(key: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl="threefry2x32")
