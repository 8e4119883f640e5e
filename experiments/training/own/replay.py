"""Trains the first seed again, to tell whether a study's functions are the same where their programs cannot."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from ....checkpoints import orbax_store
from ....checkpoints.study import Group, StudyCheckpoints
from ...inference.hardware import Hardware
from ...store.files import read_own_table
from ..design import TrainingData
from ..groups import first_state
from ..sampling import typed_key
from ..settings import RunOptions
from ..trainer import Snapshot, Trainer, scalars_of

_TOLERANCE = {"rtol": 1e-4, "atol": 1e-6, "equal_nan": True}  # Other devices and versions round otherwise.


def first_difference(
    stored: StudyCheckpoints, data: TrainingData, batch: Any, plan: RunOptions, hardware: Hardware, steps: Sequence[int]
) -> str | None:
    """Where seed 0, of any task and condition, no longer gives its log or its last weights. Nothing is written.

    `steps` are those of the study's checkpoints.
    """
    log = read_own_table(stored.folder.parent / "training.csv").set_index(["run", "step"])
    for group in stored.groups():
        runs = [run for run in group.runs if run.seed == data.runs[0].seed and not any(run.fork[-1:])]
        if not runs or not group.steps():
            continue
        last = group.steps()[-1]
        # Whole runs on each device round as they did among the other seeds. No other host takes part.
        devices = jax.local_devices()[: len(runs)]
        trainer = Trainer(data.objective(group.variant), data.feed, runs, plan, hardware, data.evaluations, devices)
        with tqdm(desc="Training seed 0 again", total=last, unit="step", mininterval=1) as bar:
            for snapshot in trainer.train(
                first_state(trainer, data), data.first_step, [step for step in steps if step <= last], bar.update
            ):
                found = _in_log(trainer, snapshot, log)
                if found or (snapshot.step == last and (found := _in_weights(trainer, snapshot, group, batch))):
                    return found
    return None


def _in_log(trainer: Trainer, snapshot: Snapshot, log: pd.DataFrame) -> str | None:
    for place, run in enumerate(trainer.runs):
        if (run.name, snapshot.step) not in log.index:
            continue
        row = log.loc[run.name, snapshot.step]
        if unknown := [name for name in snapshot.scalars if name not in row]:
            return f"it logs {unknown[0]}, which the log lacks"
        for name in log.columns.difference(["task", "variant", "seed"]):
            before = float(row[name])
            now = float(snapshot.scalars[name][place]) if name in snapshot.scalars else math.nan
            if math.isfinite(before) and not np.isclose(now, before, **_TOLERANCE):
                return f"{name} of {run.name} at step {snapshot.step} is {now:.6g}, and was {before:.6g}"
    return None


def _in_weights(trainer: Trainer, snapshot: Snapshot, group: Group, batch: Any) -> str | None:
    """By the loss that they give. Weights that the loss ignores, as a key's bias, follow Adam's rounding."""
    loss, key = jax.jit(trainer.objective.loss_of), typed_key(np.zeros(2, np.uint32))
    diverged_at = group.record(snapshot.step).diverged_at
    for place, run in enumerate(trainer.runs):
        stored_place = group.runs.index(run)
        if diverged_at[stored_place] != snapshot.diverged_at[place]:
            return f"{run.name} does not diverge as it did"
        if diverged_at[stored_place]:
            continue
        now = jax.tree.map(lambda array, place=place: np.asarray(array)[place], snapshot.weights)
        before = orbax_store.read(group.folder, snapshot.step, "weights", now, stored_place)
        losses = [loss(params, trainer.objective.frozen, batch, key, scalars_of(run))[0] for params in (now, before)]
        if not np.isclose(losses[0], losses[1], **_TOLERANCE):
            return f"{run.name} has other weights at step {snapshot.step}"
    return None
