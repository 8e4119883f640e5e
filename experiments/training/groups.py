"""The runs that train together: how many fit, who they are, and their training from the last whole checkpoint."""

import contextlib
import dataclasses
import itertools
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
from tqdm import tqdm

from geomjax.errors import InputError
from geomjax.training import RunState

from ...checkpoints import orbax_store
from ...checkpoints.paths import is_url
from ...checkpoints.storage import save_json
from ...checkpoints.study import Group, Run, StudyCheckpoints
from ..inference import devices, hosts
from ..inference.hardware import Hardware
from .design import TrainingData
from .log import TrainingLog
from .settings import RunOptions
from .trainer import Trainer, loops

_LOG = logging.getLogger(__name__)

_NEVER_RECOMPUTED = 0.3  # A generous share of a step's activations.
_SPARE = 0.8  # The share of the memory that training plans for.

Saved = Callable[[Group, int], None]  # Is told of each checkpoint as it begins to be written.


def runs_that_fit(data: TrainingData, hardware: Hardware) -> int:
    """How many runs to train together, from a generous estimate of their memory."""
    smaller = "freeze more weights, train adapters" if data.description.start else "lower the model's size"
    if hardware.runs_at_once:
        together = min(hardware.runs_at_once, len(data.runs))
        least = data.shared_bytes + 3 * data.weight_bytes * math.ceil(together / jax.device_count())
        if together > 1 and least > devices.device_memory():
            raise InputError(
                f"{together} runs at once need over {least / 2**30:.1f} GiB, and a device has "
                f"{devices.device_memory() / 2**30:.1f}. Leave out --runs_at_once, so they take turns; or {smaller}."
            )
        return hardware.runs_at_once
    (state, working, room), count = _memory(data, hardware), _usable_devices(data)
    if state + working / count > room:
        needed = (state + working) / 2**30
        raise InputError(
            f"one run needs about {needed:.1f} GiB, and a device has {room / 2**30:.1f} to spare. Lower "
            f"--batch_size, or {smaller}; or to try anyway, give --runs_at_once=1."
        )
    each = int((room - working) // state if loops(hardware) else room // (state + working))
    # Where not even one run fits a device, fewer runs than devices split their batches.
    together = each * count if each > 0 else 1
    if together < len(data.runs):
        _LOG.info(f"{len(data.runs)} runs are too many for the memory, so they take turns, {together} at a time.")
    return together


def check_disk(stored: StudyCheckpoints, data: TrainingData, plan: RunOptions, checkpoints: Sequence[int]) -> None:
    """Refuses a study whose weights alone would fill the disk."""
    kept = [step for step in checkpoints if step % (plan.keep_every or 1) == 0 or step == plan.steps]
    saved = sum(len(group.runs) * len(set(group.steps()) & set(kept)) for group in stored.groups())
    needed = (len(data.runs) * len(kept) - saved) * data.weight_bytes
    if not is_url(stored.folder) and needed > (free := shutil.disk_usage(stored.folder.parent).free):
        raise InputError(
            f"{len(kept)} checkpoints of {len(data.runs)} runs need {needed / 2**30:.1f} GiB more, and the disk has "
            f"{free / 2**30:.1f} free. Raise --checkpoint_every, give --keep_every, or train fewer --seeds."
        )


def fitted(hardware: Hardware, data: TrainingData) -> Hardware:
    """Turns rematerialisation on where a run would not fit without it."""
    state, working, room = _memory(data, hardware)
    if hardware.rematerialise or state + working / _usable_devices(data) <= room:
        return hardware
    _LOG.info("To fit in memory, each block's activations are computed twice.")
    return dataclasses.replace(hardware, rematerialise=True)


def _memory(data: TrainingData, hardware: Hardware) -> tuple[float, float, float]:
    """Bytes: of one run's state, of what its step needs besides, and that a device has for those."""
    working = data.working_bytes
    if hardware.rematerialise:  # One block's activations stay, and each block's input, and the logits.
        config, gradients = data.description.config, 2 * data.weight_bytes
        blocks = sum(stack.layers for stack in (config.encoder, config.decoder) if stack)
        working = min(working, gradients + (working - gradients) * (1 / blocks + _NEVER_RECOMPUTED))
    room = _SPARE * devices.device_memory() * jax.device_count() / _usable_devices(data) - data.shared_bytes
    return _state_bytes(data), working, room


def _state_bytes(data: TrainingData) -> float:
    """Weights and two moments, and the copy that is being saved.

    On a CPU, the same memory holds the step's own copies of them, and the buffers of the files.
    """
    return 3 * data.weight_bytes * (5 if devices.on_cpu() else 2)


def _usable_devices(data: TrainingData) -> int:
    """A host's cores share its memory, so where each cannot have a run of its own, fewer serve as devices."""
    count = jax.device_count()
    if not devices.on_cpu() or jax.process_count() > 1:
        return count
    one_run = _state_bytes(data) + data.working_bytes + data.shared_bytes
    return max(1, min(count, int(_SPARE * devices.device_memory() * count // one_run)))


def _devices_for(group: Group, data: TrainingData, hardware: Hardware) -> Sequence[Any]:
    """Each core that becomes a device needs its own working memory."""
    if jax.device_count() > 1:
        return jax.devices()[: _usable_devices(data)]
    state, working, room = _memory(data, hardware)
    further = (room - len(group.runs) * state - working) // (working + data.shared_bytes)
    return devices.for_runs(len(group.runs), most=1 + int(further))


def form_groups(stored: StudyCheckpoints, runs: Sequence[Run], at_once: int) -> None:
    """Groups that have trained nothing are formed afresh, since they may not have fitted in memory.

    A group has one variant, because each variant is another compiled step. Conditions share one.
    """
    groups = stored.groups()
    while groups and not any(groups[-1].steps()):
        groups.pop().folder.rmtree()
    old = {run for group in groups for run in group.runs}
    new = [run for run in runs if run not in old]
    numbers = itertools.count(len(groups))
    for variant in dict.fromkeys(run.variant for run in new):
        alike = [run for run in new if run.variant == variant]
        for first in range(0, len(alike), at_once):
            members = [run.stored for run in alike[first : first + at_once]]
            save_json(members, stored.group_folder(next(numbers)) / "runs.json")


def train_group(
    group: Group,
    data: TrainingData,
    plan: RunOptions,
    checkpoints: Sequence[int],
    hardware: Hardware,
    log: TrainingLog,
    saved: Saved,
) -> None:
    steps = group.steps()
    done = max(steps, default=data.first_step)
    if done >= plan.steps:
        return
    if steps and group.record(done).diverged_at.all():
        log.add_diverged(group.runs, [step for step in checkpoints if step > done])
        return
    on = _devices_for(group, data, hardware)
    trainer = Trainer(data.objective(group.variant), data.feed, group.runs, plan, hardware, data.evaluations, on)
    trainer.compile_ahead(done, will_start=not steps and not data.parents)
    state = trainer.restore(group, done) if steps else first_state(trainer, data)
    orbax_store.keep_steps(group.folder, (step for step in checkpoints if {"all", str(step)} & {*plan.keep_optimiser}))
    ahead = [step for step in checkpoints if step > done or not steps]
    label = f"Training {len(group.runs)} runs" if len(group.runs) > 1 else "Training 1 run"
    label += f" of {group.variant}" if group.variant else ""
    bar = tqdm(desc=label, total=plan.steps, initial=done, unit="step", disable=not hosts.is_leader(), mininterval=1)
    with contextlib.closing(trainer), bar, orbax_store.Writer(group.folder) as writer:
        for snapshot in trainer.train(state, done, ahead, bar.update, data.is_untried):
            step, scalars, diverged_at = snapshot.step, snapshot.scalars, snapshot.diverged_at
            log.add(group.runs, step, scalars, diverged_at)  # First, so that no checkpoint lacks its rows.
            trainer.save(writer, snapshot)
            del snapshot  # Or its copy of every weight and moment would stay until the next checkpoint.
            saved(group, step)
            for run, broke_at in zip(group.runs, diverged_at, strict=True):
                if broke_at > done:
                    _LOG.warning(f"\n{run.name} diverged at step {broke_at}. Any other runs go on.")
            if diverged_at.all():
                log.add_diverged(group.runs, [later for later in checkpoints if later > step])
                return
            if step > done:
                bar.set_postfix_str(f"loss {scalars['loss'][diverged_at == 0].mean():.3g}", refresh=False)
            done = step


def first_state(trainer: Trainer, data: TrainingData) -> RunState:
    return trainer.fork(data.parents, data.first_step) if data.parents else trainer.start()


def discard_untrained(stored: StudyCheckpoints) -> None:
    """Removes a study whose first steps were refused. It has no checkpoint, and would refuse a mended config."""
    if hosts.is_leader():
        stored.folder.rmtree()
        (stored.folder.parent / "manifest.json").unlink()


def drop_weights(group: Group, keep_every: int | None, plan_steps: int, is_measured: Callable[[int], bool]) -> None:
    """Removes the checkpoints that --keep_every does not keep. The last two stay while training may need them."""
    if keep_every and hosts.is_leader():
        steps, kept = group.steps(), orbax_store.kept_steps(group.folder)
        for step in steps[: -1 if plan_steps in steps else -2]:
            if step % keep_every and step not in kept and is_measured(step):
                orbax_store.remove_step(group.folder, step)
